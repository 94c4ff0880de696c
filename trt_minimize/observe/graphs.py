"""The records of a journal by name, each as a hunt of its saved graph. Imports no torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from trt_minimize.config.suite_file import SuiteHunt
from trt_minimize.observe.journal import Journal, Record
from trt_minimize.settings import Settings


@dataclass(frozen=True)
class CapturedGraphs:
    journal: Journal
    taken: Sequence[Record] | None = None  # in place of all that it holds

    @cached_property
    def records(self) -> dict[str, Record]:
        """By name. Graphs are numbered under their label, so that a name stays the same from run to run."""
        names, labels, cases, found = dict[Any, str](), Counter[str](), Counter[str](), {}
        for record in self.journal.records() if self.taken is None else self.taken:
            if record.build.id not in names:
                labels[record.build.label] += 1
                names[record.build.id] = f"{record.build.label} graph {labels[record.build.label]}"
            elif record.is_unused:
                continue
            cases[name := names[record.build.id]] += 1
            found[name + (f", case {cases[name]}" if cases[name] > 1 else "")] = record
        return found

    def likely_settings(self) -> Settings:
        """Those of the first hunt."""
        return self.hunt(next(name for name, each in self.records.items() if each.misses)).settings

    def hunt(self, name: str) -> SuiteHunt:
        record, folder, flags = self.records[name], self.journal.folder, self.journal.settings
        settings = record.build.settings(flags, folder)
        settings = replace(settings, imports=(*flags.imports, *record.imports), trust_inputs=True, sweep=False)
        return SuiteHunt(
            name, str(folder / (record.model or "")), tuple(folder / each for each in record.inputs), settings
        )
