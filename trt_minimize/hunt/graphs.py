"""The graphs of one model: all are judged before any is searched, and a fault that several share is searched once."""

import tempfile
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trt_minimize import torch_private
from trt_minimize.config.suite_file import Plan
from trt_minimize.errors import Stopped
from trt_minimize.executor.memory import UNLIMITED
from trt_minimize.hunt.arguments import start_experiments
from trt_minimize.hunt.loading import Loaded, Resources, loaded
from trt_minimize.hunt.observed import Observation
from trt_minimize.hunt.verdict import concluded_task, settle_unlowered
from trt_minimize.observe.journal import Journal
from trt_minimize.observe.patching import observing
from trt_minimize.report.merge import NOTHING_LOWERED
from trt_minimize.report.model import Entry, Report, Suite
from trt_minimize.runtime.hybrid import with_elements
from trt_minimize.settings import MAX_CALLS, Settings, stored
from trt_minimize.trial import probes

HuntWith = Callable[[Loaded | None], Callable[..., Report]]  # gives the hunt that uses a graph which is loaded


@dataclass(frozen=True)
class Captured:
    """The graphs that `torch.compile` made while a function ran."""

    plans: list[Plan]
    journal: Journal

    def suite(self, hunts: list[Entry]) -> Suite:
        unjudged, notes = self.journal.notes()
        settle_unlowered(hunts)
        return Suite(hunts=hunts, notes=unjudged + notes, partial=bool(unjudged) or len(hunts) < len(self.plans))


def capture(call: Callable[[], Any], settings: Settings, shared: Resources, calls: int = 0) -> Captured:
    shared.progress.step("capturing the model with torch.compile")
    folder = Path(tempfile.mkdtemp(dir=shared.pool.folder))
    journal = Journal(folder, Settings(), keeps_all=True, max_calls=max(calls, MAX_CALLS))
    torch_private.reset_dynamo()
    with observing(journal), torch.no_grad():
        call()
    observation = Observation(journal)

    def as_asked(plan: Plan) -> Plan:
        imports = (*settings.imports, *plan.settings.imports)
        return replace(plan, settings=replace(settings.under_compile(), imports=imports, trust_inputs=True))

    return Captured([as_asked(observation.plan(name)) for name in observation.records], journal)


def hunt_each(call: Callable[[], Any], settings: Settings, shared: Resources, hunt: Callable[..., Report]) -> Suite:
    """Those that match are scanned too, since a task may show what one call does not."""
    captured = capture(call, settings, shared)
    return captured.suite([plan.run(hunt) for plan in captured.plans if not shared.progress.stopped])


def hunt_side_by_side(
    plans: Sequence[Plan], shared: Resources, hunt_with: HuntWith, stack: ExitStack, may_search: Callable[[], bool]
) -> list[Entry]:
    """`may_search` is asked once all are judged. For a baseline, those that match are scanned too."""
    begun = [_begin(plan, shared, stack, is_only=len(plans) == 1) for plan in plans]
    hunts = [
        replace(plan, settings=replace(plan.settings, verdict_only=True)).run(hunt_with(ready))
        for plan, ready in zip(plans, begun, strict=True)
    ]
    left = [at for at, entry in enumerate(hunts) if _needs_search(entry, plans[at].settings)]
    try:
        left = left if left and may_search() else []
        while left and not shared.progress.stopped:
            first = left.pop(0)
            searched = plans[first].run(hunt_with(begun[first]))
            if searched.exit_code == 1 or hunts[first].exit_code != 1:  # a search takes nothing from a verdict
                hunts[first] = searched
            elif shared.progress.stopped:
                left.append(first)
            kind = None if shared.progress.stopped else _kind(begun[first])
            alike = {at: ready for at in left if (ready := begun[at]) and kind and _kind(ready) == kind}
            for at in _mended(alike, searched.report):
                left.remove(at)
                hunts[at] = _explained(hunts[at], alike[at], searched)
    except Stopped:
        shared.progress.stopped = True
    for report in filter(None, (hunts[at].report for at in left)):
        report.finished, report.settings = False, stored(plans[0].settings)
        report.notes.append("The hunt was stopped before this graph was searched.")
    return hunts


def _begin(plan: Plan, shared: Resources, stack: ExitStack, is_only: bool) -> Loaded | None:
    """None if the graph cannot be loaded, which its hunt will then report."""
    settings = replace(plan.settings, fix=plan.settings.fix and is_only)  # remedies for nodes are tried in one graph
    with suppress(Exception):
        ready = stack.enter_context(loaded(plan.model, list(plan.inputs), settings, shared))
        if shared.pool.cap != UNLIMITED:  # loading the next one takes memory too
            ready.whole.result()
        if not settings.verdict_only:
            start_experiments(ready)
        return ready
    return None


def _needs_search(entry: Entry, settings: Settings) -> bool:
    if settings.verdict_only or (entry.report and entry.report.message == NOTHING_LOWERED):
        return False
    return settings.thorough or not (entry.report and entry.report.verdict == "pass")


def _kind(ready: Loaded | None) -> Hashable:
    """Equal for graphs with the same nodes and the same error. None if the functional graph may not stand for it."""
    if ready is None or (program := ready.runner.context.functional) is None:
        return None
    differs = ready.prepared.has_effects or ready.prepared.rewritten or ready.prepared.swapped
    failure = ready.whole.result()
    return (program.digest, failure.signature) if failure.status.broke and not differs else None


def _mended(graphs: dict[int, Loaded], found: Report | None) -> list[int]:
    """Those that match with the culprits of a like graph in PyTorch."""
    if not (found and found.complete and (held := [n.aten_name for each in found.culprits for n in each.nodes])):
        return []
    answers = {
        at: ready.runner.submit(probes.verify, with_elements(ready.runner.context.program, held))
        for at, ready in graphs.items()
    }
    return [at for at, answer in answers.items() if answer.result().status.right]


def _explained(entry: Entry, ready: Loaded, by: Entry) -> Entry:
    assert entry.report and by.report
    culprits = [replace(each, samples=[], first_call=None) for each in by.report.culprits]
    note = f"It fails as {by.name} does, and matches with the same nodes in PyTorch."
    report = replace(entry.report, culprits=culprits, notes=[*entry.report.notes, note], settings=by.report.settings)
    return replace(entry, report=concluded_task(report, ready.whole.result(), is_mended=True))
