"""For files in the place of modules: which of them are at fault. Each is then hunted on its module's own calls."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trt_minimize.explain.investigation import Cause, Investigation, Next, observe
from trt_minimize.frontend.binding import Arguments
from trt_minimize.frontend.inputs import Sample
from trt_minimize.frontend.parts import Function, owner_of
from trt_minimize.frontend.workload import Workload
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import culprit_at
from trt_minimize.target.choose import Workspace, choose_target
from trt_minimize.trial.shipped_parts import Parts, shipped_parts, watch_parts
from trt_minimize.verdict.decide import decide
from trt_minimize.verdict.evidence import Evidence, Proof

_WORST_SAMPLES, _CALLS_AT_EACH_END = 2, 2
_NO_NODE = "The results match when PyTorch runs {} in place of this file. No node of the file was found to be at fault."


def search(investigation: Investigation, explain: Callable[[Investigation], None]) -> Next:
    """`explain` searches one file, as it would any that is shipped."""
    parts, observed = investigation.target.shipped_parts, investigation.evidence.observed
    if not (parts and observed):
        return Next.GO_ON
    if not observed.outcome.status.failed:
        return Next.STOP
    investigation.step("finding the files at fault")
    faulty = _at_fault(investigation, parts)
    investigation.evidence.proofs.append(Proof(bool(faulty)))
    for part, path in faulty:
        if not _hunt_file(investigation, part, path, observed.outcome, explain):
            culprit = culprit_at("built_file", _NO_NODE.format(part or "the model"), observed.outcome)
            investigation.causes.append(Cause(replace(culprit, source=str(path)), explains_all=False))
    return Next.STOP


def _at_fault(investigation: Investigation, parts: Parts) -> Parts:
    """Each of them breaks the results beside the files that are cleared, with which the results hold."""

    def holds(files: Parts) -> bool:
        return bool(investigation.build.runner.submit(shipped_parts, files).result().status.right)

    cleared: Parts = ()
    for each in parts:
        if holds((*cleared, each)):
            cleared = *cleared, each
    return tuple(each for each in parts if each not in cleared) if cleared or holds(()) else ()


def _hunt_file(
    investigation: Investigation, part: str, path: Path, failure: Outcome, explain: Callable[[Investigation], None]
) -> bool:
    """Returns whether the file fails by itself, and has culprits."""
    build, resources, stack = investigation.build, investigation.resources, investigation.stack
    module, method = owner_of(build.case.load_reference(), part)
    if method != "forward":
        return False
    unset: dict[str, Any] = {"task": None, "labels": None, "save_fix": None, "built_parts": {}, "metrics": {}}
    settings = replace(build.settings, built=path, holdout=0, **unset)
    evidence = Evidence.of(path, settings)
    with evidence.keeping_errors():
        workload = Workload(module, _samples_of(investigation, part, failure), [], list(build.case.saved.code), None)
        own = observe(choose_target(workload, Workspace.open(settings, resources, stack)), evidence, resources, stack)
        explain(own)
        if decide(evidence).culprits:
            investigation.graphs[str(path)] = own
            investigation.evidence.graphs.append((str(path), evidence))
            return True
    return False


def _samples_of(investigation: Investigation, part: str, failure: Outcome) -> list[Sample]:
    """The module's first and last calls in the worst samples."""
    case, samples = investigation.build.case, list[Sample]()
    for index in failure.worst_calls[:_WORST_SAMPLES] or (0,):
        seen: list[Arguments] = []

        def note(_part: str, _function: Function, arguments: Arguments, _result: Any) -> None:
            seen.append(arguments)  # noqa: B023

        watch_parts(investigation.build.runner.context, case.load_reference(), [part], [case.calls[index]], note)
        chosen = sorted({*range(len(seen))[:_CALLS_AT_EACH_END], *range(len(seen))[-_CALLS_AT_EACH_END:]})
        samples += (Sample.of(f"{case.calls[index].sample}, call {at + 1}", seen[at]) for at in chosen)
    return samples
