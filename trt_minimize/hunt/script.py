"""What was observed of a script -> the evidence on each build. Only one that went wrong is hunted. Imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from trt_minimize.config.suite_file import SuiteHunt, write_capture
from trt_minimize.errors import InputError
from trt_minimize.frontend.imports import absolute
from trt_minimize.hunt.steps import culprit_of
from trt_minimize.observe.graphs import CapturedGraphs
from trt_minimize.observe.journal import Record, Step
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Coverage, Suite
from trt_minimize.verdict.decide import decide
from trt_minimize.verdict.evidence import End, Evidence, Finding, Observation, Reason
from trt_minimize.verdict.report import entries_of

Gather = Callable[..., Evidence]  # as `pipeline.gather`, with the resources already given
InScript = Callable[[Callable[[], Evidence]], Evidence | None]  # runs a function in the script's process, if it can
Gathered = Sequence[tuple[str, Evidence]]

_UNFINISHED = "{} was compiled, and its process ended before a call of it did. It was built again to be judged."
_NEEDS_SCRIPT = "It was hunted in the script's own process, with the passes, converters and settings that it has."
_NOT_SWEPT = "Under `run`, --sweep tries only ONNX files. Pass this model itself to sweep it."
_ONLY_LIVE = "{} went wrong in the script, in a way that a fresh build of the saved graph does not show."


@dataclass(frozen=True)
class ScriptHunts:
    graphs: CapturedGraphs
    command: str
    keeps_files: bool  # the graphs' files outlast the report, which may then name them

    def gather(self, by_workers: Gather, in_script: InScript, scan: bool) -> Gathered:
        """With `scan`, the graphs that match are searched too."""
        return [(name, self._evidence(name, by_workers, in_script, scan)) for name in self.graphs.records]

    def suite(self, gathered: Gathered, ending: str = "") -> Suite:
        """`ending` says how the script failed, if it did."""
        unjudged, notes = self.graphs.journal.notes()
        unjudged = [ending, *unjudged] if ending else unjudged
        unjudged += (_UNFINISHED.format(name) for name, each in self.graphs.records.items() if _is_unfinished(each))
        return Suite(script=self.command, hunts=entries_of(gathered), notes=unjudged + notes, partial=bool(unjudged))

    def save(self, gathered: Gathered = (), suite: Suite | None = None) -> None:
        """List the graphs in a suite file. With no `suite`, the hunts have not ended."""
        records = self.graphs.records
        unsaved = [name for name, record in records.items() if not _can_be_hunted(record)]
        notes = [f"{name} could not be saved." for name in unsaved]
        for name, evidence in gathered:
            is_reproduced = evidence.setup.fresh_build == "same" and not evidence.is_from_script_process
            if records[name].failed and decide(evidence).verdict == "fail" and not is_reproduced:
                notes.append(_ONLY_LIVE.format(name))

        tables = [self._table(name, record) for name, record in records.items() if name not in unsaved]
        is_partial = suite is None or suite.partial or bool(notes)
        path = self.graphs.journal.folder / "suite.toml"
        write_capture(path, tables, [*(suite.notes if suite else ()), *notes], is_partial)

    def _table(self, name: str, record: Record) -> dict[str, Any]:
        flags, build = self.graphs.journal.settings, record.build
        table = {
            "name": name,
            "model": record.model,
            "inputs": record.inputs,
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

    def _evidence(self, name: str, by_workers: Gather, in_script: InScript, scan: bool) -> Evidence:
        record, hunt = self.graphs.records[name], self.graphs.hunt(name)
        if _is_unfinished(record) and _can_be_hunted(record):
            return by_workers(*hunt.arguments, self._blank(hunt))

        observed = self._as_observed(record, hunt)
        if _is_converted_wrongly(record):
            return self._with_its_nodes(observed, record, hunt, by_workers)
        if record.failed:
            is_wanted = any(not miss.proven for miss in record.misses)
        else:
            is_in_doubt = record.worst is not None and record.worst.unexcused is not None
            is_wanted = observed.end is None and record.lowered and (scan or is_in_doubt)
        if not is_wanted:
            observed.is_explained = True
            return observed
        if not _can_be_hunted(record):
            observed.notes.append("It could not be hunted, since its graph or its inputs were not saved.")
            return observed

        evidence = None if record.needs_script else by_workers(*hunt.arguments, self._as_observed(record, hunt))
        if evidence is None or not _is_settled(evidence):
            own = in_script(partial(_gather_in_this_process, hunt, self._as_observed(record, hunt)))
            if own and own.setup.fresh_build == "same":
                own.notes.append(_NEEDS_SCRIPT)
                evidence = own
            evidence = evidence or own
        if evidence and not (evidence.end and evidence.end.reason is Reason.REFUSED):
            return evidence
        why = evidence.end.message if evidence and evidence.end else "It needs the script's process, which has ended."
        observed.notes.append(f"It could not be hunted: {why}")
        return observed

    def _with_its_nodes(self, observed: Evidence, record: Record, hunt: SuiteHunt, by_workers: Gather) -> Evidence:
        """The step that converted a file is known to be at fault. A hunt of that file tells which of its nodes are."""
        observed.is_explained = True
        settings = replace(hunt.settings, built=self.graphs.journal.folder / str(record.built))
        own = by_workers(hunt.model, list(hunt.inputs), settings, self._blank(hunt))
        observed.setup.stats = own.setup.stats
        if found := next((each for each in own.findings if each.onnx_file and each.culprits), None):
            observed.findings.append(replace(found, onnx_file="the converted file"))
            observed.details, observed.fixes = own.details, own.fixes
        return observed

    def _blank(self, hunt: SuiteHunt) -> Evidence:
        evidence = Evidence.of(hunt.model, hunt.settings)
        evidence.setup.script = None if self.keeps_files else self.command
        return evidence

    def _as_observed(self, record: Record, hunt: SuiteHunt) -> Evidence:
        evidence, left = self._blank(hunt), record.in_pytorch
        samples = [each.name for each in hunt.inputs]
        evidence.setup = replace(
            evidence.setup,
            environment=dict(record.environment),
            samples=samples,
            calls=list(samples),
            coverage=Coverage(record.nodes, max(0, record.nodes - len(left)) if record.lowered else 0, left),
            calls_compared=record.judged,
            compared_with=_reference_of(record),
        )
        evidence.notes += record.notes
        if self.graphs.journal.settings.sweep and not hunt.settings.compiler.exports:
            evidence.notes.append(_NOT_SWEPT)
        if isinstance(record.refusal, InputError):
            evidence.end = End(Reason.REFUSED, str(record.refusal))
        elif record.failed:
            self._add_misses(record, evidence)
        elif record.refusal or not record.judged:
            evidence.end = End(Reason.UNKNOWN, str(record.refusal or "No call of it could be compared with PyTorch."))
        elif record.lowered:
            means = tuple(record.means.values())
            evidence.observations.append(
                Observation(Outcome(Status.MATCH, means[0] if means else record.worst, metrics=means))
            )
        else:
            evidence.observations.append(Observation(Outcome(Status.NOT_LOWERED)))
        return evidence

    def _add_misses(self, record: Record, evidence: Evidence) -> None:
        """Of the misses whose cause is unknown, a fresh build must show the first error, or else the first miss."""
        unexplained = [miss for miss in record.misses if not miss.proven]
        shown = min(unexplained or record.misses, key=lambda miss: not miss.outcome.status.broke)
        outcome = replace(shown.outcome, metrics=tuple(record.means.values()))
        evidence.observations.append(Observation(outcome, sample=record.misses[0].sample_name))
        if unexplained and (step := self._step(record)):
            evidence.script_step = culprit_of(step, unexplained[0])

        proven = {miss.step.stage: (miss.step, miss) for miss in reversed(record.misses) if miss.proven and miss.step}
        if proven:
            culprits = [culprit_of(step, miss) for step, miss in proven.values()]
            evidence.findings.append(Finding(culprits, None if unexplained else "build"))

    def _step(self, record: Record) -> Step | None:
        """The first step in the build's life after which it went wrong."""
        parent = next((each for each in self.graphs.records.values() if each.id == record.parent), None)
        if parent and parent.failed:
            return self._step(parent)
        return next((miss.step for miss in record.misses if not miss.proven), None)


def _reference_of(record: Record) -> Literal["function", "graph", "program"]:
    if record.by_graph:
        return "graph"
    return "program" if record.build.route == "export" and not record.example else "function"


def _is_settled(evidence: Evidence) -> bool:
    """Whether a hunt in the script's process has nothing to add."""
    fresh_build = evidence.setup.fresh_build
    if decide(evidence).verdict == "pass" or fresh_build == "same":
        return True
    is_stopped = evidence.end is not None and evidence.end.reason is Reason.STOPPED
    return is_stopped or (fresh_build == "right" and evidence.script_step is not None)


def _is_unfinished(record: Record) -> bool:
    if record.failed or record.refusal:
        return False
    return record.running or not record.judged


def _is_converted_wrongly(record: Record) -> bool:
    stages = {miss.step.stage if miss.proven and miss.step else None for miss in record.misses}
    return stages == {"conversion"} and bool(record.built) and _can_be_hunted(record)


def _can_be_hunted(record: Record) -> bool:
    return bool(record.model and (record.samples or record.build.route == "export"))


def _gather_in_this_process(hunt: SuiteHunt, evidence: Evidence) -> Evidence:
    """It may be the script's process, as it ends."""
    from trt_minimize.executor.pool import InlinePool
    from trt_minimize.hunt.pipeline import gather
    from trt_minimize.quiet import hushed
    from trt_minimize.target.resources import Resources
    from trt_minimize.torch_private import compiling_afresh

    evidence.is_from_script_process = True
    with hushed(), compiling_afresh(), InlinePool() as pool:
        return gather(*hunt.arguments, evidence, Resources(pool))
