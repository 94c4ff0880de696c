"""What was observed of a script -> a report for each build. Only one that went wrong is hunted. Imports no torch."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from trt_minimize.config.suite_file import Plan, write_capture
from trt_minimize.errors import InputError
from trt_minimize.frontend.imports import absolute
from trt_minimize.hunt.steps import culprit_of
from trt_minimize.hunt.verdict import concluded, settle_unlowered
from trt_minimize.observe.journal import Journal, Miss, Record, Step
from trt_minimize.outcome import Observed, Outcome, Status
from trt_minimize.report.model import Coverage, Entry, Report, Suite
from trt_minimize.search.classify import classify
from trt_minimize.settings import Settings, stored

Hunting = Callable[[Plan], Entry]
InScript = Callable[[Callable[[], Entry]], Entry | None]

_UNFINISHED = "{} was compiled, and its process ended before a call of it did. It was built again to be judged."
_NEEDS_SCRIPT = "It was hunted in the script's own process, with the passes, converters and settings that it has."
_ONLY_LIVE = "{} went wrong in the script, in a way that a fresh build of the saved graph does not show."
_NO_CAUSE = {
    "right": "A fresh build of this graph is right on the calls that were kept, so no node is blamed. The fault may "
    "need the calls before it, which a larger --max-calls keeps.",
    "different": "A fresh build of this graph fails in another way, so it cannot show which node is at fault.",
}


@dataclass(frozen=True)
class Observation:
    """The records of a journal, as the hunts of a suite."""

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
        return self.plan(next(name for name, each in self.records.items() if each.misses)).settings

    def plan(self, name: str) -> Plan:
        record, folder, flags = self.records[name], self.journal.folder, self.journal.settings
        settings = record.build.settings(flags, folder)
        settings = replace(settings, imports=(*flags.imports, *record.imports), trust_inputs=True)
        return Plan(name, str(folder / (record.model or "")), tuple(folder / each for each in record.samples), settings)

    def suite(self, script: str, hunt: Hunting, in_script: InScript, scan: bool) -> Suite:
        unjudged, notes = self.journal.notes()
        unjudged += (_UNFINISHED.format(name) for name, each in self.records.items() if _is_unfinished(each))
        hunts = [self._entry(name, hunt, in_script, scan) for name in self.records]
        settle_unlowered(hunts)
        return Suite(script=script, hunts=hunts, notes=unjudged + notes, partial=bool(unjudged))

    def save(self, suite: Suite | None) -> None:
        """List the graphs in a suite file. With no `suite`, the hunts have not ended."""
        unsaved = [name for name, record in self.records.items() if not _can_be_hunted(record)]
        only_live = [
            each.name
            for each in (suite.hunts if suite else ())
            if each.report and each.report.verdict == "fail" and self.records[each.name].failed
            if each.report.fresh_build != "same" or _NEEDS_SCRIPT in each.report.notes
        ]
        notes = [*(f"{name} could not be saved." for name in unsaved), *map(_ONLY_LIVE.format, only_live)]
        tables = [self._table(name, record) for name, record in self.records.items() if name not in unsaved]
        is_partial = suite is None or suite.partial or bool(notes)
        write_capture(self.journal.folder / "suite.toml", tables, [*(suite.notes if suite else ()), *notes], is_partial)

    def _table(self, name: str, record: Record) -> dict[str, Any]:
        flags, build = self.journal.settings, record.build
        table = {
            "name": name,
            "model": record.model,
            "inputs": record.samples,
            "route": build.route,
            "device": build.settings(flags, Path()).device,
            "backend": build.backend,
            "options": build.options,
            "import": [*map(absolute, flags.imports), *record.imports],
            "trust_inputs": build.route == "export",
            "metric": dict(flags.metrics),
        }
        table |= {key: getattr(flags, key) for key in ("precision", "reference", "rtol", "atol", "cuda_graphs")}
        return {key: value for key, value in table.items() if value is not False and value not in (None, [], {})}

    def _entry(self, name: str, hunt: Hunting, in_script: InScript, scan: bool) -> Entry:
        record, plan = self.records[name], self.plan(name)
        if isinstance(record.refusal, InputError):
            return Entry(name, error=str(record.refusal))
        if _is_unfinished(record) and _can_be_hunted(record):
            return hunt(plan)
        report, misses = self._as_observed(record, plan), [each for each in record.misses if not each.proven]
        if record.failed and misses and not _can_be_hunted(record):
            report.notes.append("It could not be hunted, since its graph or its inputs were not saved.")
        elif _can_be_hunted(record) and (misses if record.failed else scan and report.verdict == "pass"):
            plan = replace(plan, observed=self._observed(record, misses))
            report = self._hunted(plan, record, report, hunt, in_script)
        if report.verdict != "fail" and (proven := [each for each in record.misses if each.proven]):
            report = self._as_observed(replace(record, misses=proven), plan)
        if report.verdict == "fail":
            self._blame_steps(report, record, misses)
        report.calls_compared, report.compared_with = record.judged, _reference(record)
        report.notes = list(dict.fromkeys(record.notes + report.notes))
        return Entry(name, report)

    def _as_observed(self, record: Record, plan: Plan) -> Report:
        report = Report(model=plan.model, settings=stored(plan.settings), environment=record.environment)
        report.samples = [each.name for each in plan.inputs]
        report.calls = list(report.samples)
        left = record.in_pytorch
        report.coverage = Coverage(record.nodes, max(0, record.nodes - len(left)) if record.lowered else 0, left)
        if record.failed:
            outcome = record.misses[0].outcome
            return concluded(report, outcome, classify(outcome, by_step=all(each.proven for each in record.misses)))
        if record.refusal or not record.judged:
            return replace(report, message=str(record.refusal or "No call of it could be compared with PyTorch."))
        if not record.lowered:
            return concluded(report, Outcome(Status.NOT_LOWERED))
        return concluded(report, Outcome(Status.MATCH, next(iter(record.means.values()), record.worst)))

    def _observed(self, record: Record, misses: list[Miss]) -> Observed:
        if not record.failed:
            return Observed(Outcome(Status.MATCH, record.worst))
        first = min(misses, key=lambda each: not each.outcome.status.broke)
        results = {Path(m.sample).name: self.journal.folder / m.results for m in misses if m.sample and m.results}
        gaps = (each.outcome.gap for each in misses)
        is_bounded = record.missed == len(misses) or all(gap and gap.allowed and gap.value for gap in gaps)
        kept = results if len(results) == len(misses) and is_bounded else {}
        return Observed(first.outcome, kept, has_step=self._step(record) is not None)

    def _hunted(self, plan: Plan, record: Record, as_observed: Report, hunt: Hunting, in_script: InScript) -> Report:
        """By the workers, if they can show the fault. A hunt that cannot run leaves the verdict as it was observed."""
        entry = None if record.needs_script else hunt(plan)
        report = entry and entry.report
        if not (report and self._is_settled(report, record)):
            own = in_script(partial(hunt_in_this_process, plan))
            if own and own.report and own.report.fresh_build == "same":
                report = own.report
                report.notes.append(_NEEDS_SCRIPT)
            elif own and report is None:
                report = own.report
        if report and report.verdict != "inconclusive":
            return report
        why = report.message if report else entry.error if entry else "It needs the script's process, which has ended."
        return replace(as_observed, notes=[f"It could not be hunted: {why}"], finished=not report or report.finished)

    def _is_settled(self, report: Report, record: Record) -> bool:
        """Whether a hunt in the script's process has nothing to add."""
        if report.verdict == "pass" or report.fresh_build == "same":
            return True
        is_stopped = not report.finished and "Stopped" in " ".join([report.message, *report.notes])
        return is_stopped or (report.fresh_build == "right" and self._step(record) is not None)

    def _blame_steps(self, report: Report, record: Record, misses: list[Miss]) -> None:
        def place(miss: Miss) -> tuple[str, int]:
            sample = Path(miss.sample or f"call-{max(miss.call, 1)}.pt").name
            if sample not in report.calls:
                report.calls.append(sample)
            return sample, report.calls.index(sample) + 1

        report.first_call = place(record.misses[0])[1] if record.misses else report.first_call
        step = self._step(record) if report.fresh_build == "right" else None
        blamed = [(step, misses[0])] if step else []
        proven = {each.step.stage: (each.step, each) for each in reversed(record.misses) if each.proven and each.step}
        report.culprits += (culprit_of(step, miss, *place(miss)) for step, miss in (*blamed, *proven.values()))
        if not step and report.fresh_build in _NO_CAUSE:
            report.notes.append(_NO_CAUSE[str(report.fresh_build)])

    def _step(self, record: Record) -> Step | None:
        """The first step in the build's life after which it went wrong."""
        parent = next((each for each in self.records.values() if each.id == record.parent), None)
        if parent and parent.failed:
            return self._step(parent)
        return next((miss.step for miss in record.misses if not miss.proven), None)


def _is_unfinished(record: Record) -> bool:
    if record.failed or record.refusal:
        return False
    return record.running or not record.judged


def _can_be_hunted(record: Record) -> bool:
    return bool(record.model and (record.samples or record.build.route == "export"))


def _reference(record: Record) -> Any:
    return "program" if record.build.route == "export" else "graph" if record.by_graph else "function"


def hunt_in_this_process(plan: Plan) -> Entry:
    """It may be the script's process, as it ends."""
    from trt_minimize.executor.pool import InlinePool
    from trt_minimize.hunt.hunter import Hunter
    from trt_minimize.quiet import hushed
    from trt_minimize.torch_private import compiling_afresh

    with hushed(), compiling_afresh(), InlinePool() as pool:
        return plan.run(Hunter(pool).hunt)
