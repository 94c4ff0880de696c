"""The reports of one program's graphs, taken together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trt_minimize.report.model import Coverage, Culprit, Fix, GraphNode, Report, Stats, Suite, Unscanned
from trt_minimize.report.wording import in_one_line

_CALL = re.compile(r"call-(\d+)(?:\.\d+)?\.pt")


@dataclass(frozen=True)
class Merged:
    """What the graphs add to the report of their program, which has its own `message` and `fix`."""

    reports: Sequence[tuple[str, Report]]
    message: str
    fix: Fix | None

    @property
    def notes(self) -> list[str]:
        return [
            note if self._is_common(note) else f"{in_one_line(graphs)}: {note}" for note, graphs in self._said.items()
        ]

    @property
    def notes_on_graphs(self) -> list[str]:
        return [note for note in self.notes if note not in self._said]

    @property
    def unscanned(self) -> list[Unscanned]:
        return [entry for _, each in self.reports for entry in each.unscanned]

    @property
    def tolerance_rules(self) -> set[str]:
        return {rule for _, each in self.reports for rule in each.tolerance_rules}

    @property
    def graph(self) -> list[GraphNode]:
        return [node for _, each in self.reports for node in each.graph]

    @property
    def onnx_file(self) -> str | None:
        return " and ".join(each.onnx_file for _, each in self.reports if each.onnx_file) or None

    @property
    def coverage(self) -> Coverage:
        own = [each.coverage for _, each in self.reports]
        left = [node for each in own for node in each.in_pytorch]
        return Coverage(sum(each.nodes for each in own), sum(each.lowered for each in own), left)

    @cached_property
    def _said(self) -> dict[str, list[str]]:
        """Each note, and the graphs that have it."""
        said: dict[str, list[str]] = {}
        for graph, each in self.reports:
            notes = list(each.notes)
            if each.verdict == "inconclusive" and each.message != self.message:
                notes.insert(0, each.message)
            if each.fix and not (self.fix and self.fix.verified):
                notes.append(f"{'a verified fix is to' if each.fix.verified else 'no fix:'} {each.fix.description}")
            for note in notes:
                said.setdefault(note, []).append(graph)
        return said

    def _is_common(self, note: str) -> bool:
        return len(set(self._said[note])) == len(self.reports)


def program_call(calls: Sequence[str], number: int | None) -> int | None:
    """Which call of the compiled function a graph's call of that number was part of."""
    return _script_call(calls[number - 1]) if number and calls else None


def in_graph(culprit: Culprit, graph: str, calls: Sequence[str] | None, samples: Sequence[str] = ()) -> Culprit:
    """A graph's culprit, with the program's `samples` and calls in place of the graph's own `calls`."""
    if calls is None:
        return replace(culprit, graph=graph, samples=[], first_call=None)

    def named(sample: str) -> str:
        at = _script_call(sample)
        return sample if at is None else samples[at - 1] if at <= len(samples) else f"call {at}"

    return replace(
        culprit, graph=graph, samples=[*map(named, culprit.samples)], first_call=program_call(calls, culprit.first_call)
    )


def for_display(suite: Suite) -> Report:
    """A script's suite as one report, so that a terminal shows each fault once. Its exit code is the suite's own."""
    named = [(entry.name, entry.report or Report(message=entry.error or "")) for entry in suite.hunts]
    reports = [report for _, report in named]
    leading, fix = _leading(reports, suite.partial), _one_fix(reports)
    merged = Merged(named, leading.message, fix)

    def listed(section: str) -> list[Culprit]:
        return [in_graph(each, name, its.calls) for name, its in named for each in getattr(its, section) or ()]

    last = max((_script_call(sample) or 0 for report in reports for sample in report.calls), default=0)
    references = {each.compared_with for each in reports}
    complete = all(each.complete for each in reports) and bool(reports) and not suite.partial
    bases = {each.verified_by for each in reports if complete}
    seconds = round(sum(each.stats.seconds for each in reports), 2)
    return replace(
        leading,
        complete=complete,
        verified_by=next((each for each in ("reproduction", "rebuilt_graph", "build") if each in bases), None),  # type: ignore[arg-type]
        finished=all(each.finished for each in reports),
        culprits=listed("culprits"),
        latent=listed("latent"),
        suspects=listed("suspects"),
        fixed=None if leading.fixed is None else listed("fixed"),
        unscanned=merged.unscanned,
        tolerance_rules=sorted(merged.tolerance_rules),
        regression=" ".join(dict.fromkeys(each.regression for each in reports if each.regression)),
        calls_compared=sum(each.calls_compared or 0 for each in reports) or None,
        compared_with=next((each for each in ("graph", "program", "function") if each in references), None),  # type: ignore[arg-type]
        cosine=leading.cosine if len(reports) == 1 else None,
        first_call=program_call(leading.calls, leading.first_call),
        notes=suite.notes + merged.notes,
        notes_on_graphs=merged.notes_on_graphs,
        fix=fix,
        coverage=merged.coverage,
        sizes=[],
        samples=[],
        calls=[f"call {at}" for at in range(1, last + 1)],
        stats=Stats(sum(each.stats.builds for each in reports), seconds, leading.stats.jobs),
        graph=[],
    )


def _leading(reports: Sequence[Report], is_partial: bool) -> Report:
    """The one that fails earliest, or has no verdict, or else has the largest error."""

    def earliest(report: Report) -> tuple[int, int]:
        return ("fail", "inconclusive", "pass").index(report.verdict), program_call(
            report.calls, report.first_call
        ) or 0

    leading = min(reports, key=earliest, default=Report(message="No graph was compiled."))
    if leading.verdict != "pass":
        return leading
    if is_partial:
        message = "Every call that was judged matches, but not all of the program was judged."
        return Report(message=message, settings=leading.settings, environment=leading.environment, stats=leading.stats)
    return max(reports, key=lambda each: (each.error.value or 0, each.error.allowed or 0) if each.error else (0, 0))


def _script_call(sample: str) -> int | None:
    """Which call of the compiled function a captured sample was part of."""
    return int(match[1]) if (match := _CALL.match(sample)) else None


def _one_fix(reports: Sequence[Report]) -> Fix | None:
    """If every failing graph has a verified fix. It has code only where one piece of code is the fix of them all."""
    failing = [each.fix for each in reports if each.verdict == "fail"]
    if not failing or len(fixes := [fix for fix in failing if fix and fix.verified]) < len(failing):
        return None
    worst = max(fixes, key=lambda fix: (fix.error_after and fix.error_after.value) or 0)
    words, recipes = (list(dict.fromkeys(getattr(fix, key) for fix in fixes)) for key in ("description", "recipe"))
    return replace(
        worst,
        description=", and ".join(words),
        code="",
        recipe=recipes[0] if len(recipes) == 1 else "",
        latency_is_steady=worst.latency_is_steady and len(reports) == 1,
    )
