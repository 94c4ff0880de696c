"""A hunt on a task and its data. The verdict is the task's own result, and a fix must hold on held-out samples."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trt_minimize import torch_private
from trt_minimize.backends import versions
from trt_minimize.backends.base import Traits
from trt_minimize.compare import lowest
from trt_minimize.errors import Inconclusive, InputError, Stopped
from trt_minimize.frontend import modelopt, widening
from trt_minimize.frontend.moving import moved_module
from trt_minimize.frontend.subject import Given, choose_device
from trt_minimize.graph.capture import DTYPES
from trt_minimize.hunt import task_report
from trt_minimize.hunt.loading import Resources
from trt_minimize.hunt.task_report import Known
from trt_minimize.judge.hooks import Hooks
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.merge import as_one
from trt_minimize.report.model import Changes, Culprit, Report, Suite, faults
from trt_minimize.settings import Settings, stored
from trt_minimize.task.data import Data, held_out
from trt_minimize.task.evaluation import Evaluator, Judge, Scores, Unrepeatable, outcome_of
from trt_minimize.task.files import exclusions, save_fix, scores_of_file
from trt_minimize.task.lowering import as_given, as_module, compiling_parts, narrowed
from trt_minimize.task.narrowing import Cast, Narrowing, Quantized
from trt_minimize.task.planning import Planner
from trt_minimize.trial.canary import Canary

_WORST = 2  # samples that are recorded for a search of the graphs

HuntGraphs = Callable[[Callable[[], Any], Settings], Suite]  # of all that `torch.compile` makes while a function runs


def hunt_task(given: Given, settings: Settings, shared: Resources, by_graph: HuntGraphs) -> Report:
    """Raises `InputError` and `Unrepeatable`. Every other end gives a report, with what was found by then."""
    known = Known(Report(settings=stored(settings)), settings)
    _check(settings, shared)
    with ExitStack() as stack:
        stack.callback(shared.pool.abandon)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=shared.pool.folder)))
        try:
            hunt = _TaskHunt(given, known, shared, folder)
            if hunt.observe() and not settings.verdict_only:
                hunt.keep_modules_precise()
                hunt.hold_faulty_nodes(by_graph)
                hunt.save()
        except Unrepeatable:
            raise
        except (Inconclusive, Stopped) as reason:
            shared.progress.stopped |= isinstance(reason, Stopped)
            known.ended = str(reason)
    return task_report.written(known)


def _check(settings: Settings, shared: Resources) -> None:
    if settings.is_of_nodes or shared.hooks != Hooks():
        raise InputError(
            "a hunt on a task, on labels or on a stream of samples chooses its own nodes and makes its own builds.\n"
            "Drop --start, --end, --skip, --strategy, --level, --sweep and --cuda-graphs, and any lower_fn or "
            "compare_fn. Or give the samples as a list or as files, without --task, --labels and --holdout."
        )


class _TaskHunt:
    def __init__(self, given: Given, known: Known, shared: Resources, folder: Path) -> None:
        self._known, self._shared, self._step, self._given = known, shared, shared.progress.step, given
        device = choose_device(known.settings)
        model, settings = as_module(given.model, replace(known.settings, device=str(device)), device)
        reference, self._settings = moved_module(model, device, share_parameters=True), settings
        self._is_loss = bool(settings.reference and modelopt.quantizers(model))
        if self._is_loss:
            modelopt.switch_off(reference)
            known.report.quantization = "loss"
        known.report.environment = versions(device)
        self._step("checking the backend")
        traits = Traits({"backend": settings.backend})
        if settings.compiler.compiles:
            traits = Canary(settings, shared.hooks, shared.pool).traits()
        known.report.environment |= traits.environment
        known.report.notes += [*given.notes, *traits.notes]
        dtypes = widening.main_dtype(widening.weights_of(model)), DTYPES.get(settings.precision or ""), traits.rounding
        self._data = Data(folder, device, settings.task)
        if self._is_loss and not (settings.metrics or settings.task):
            settings = replace(settings, metrics={"cosine": 0.99})
            known.report.notes.append("No --metric says how much loss is too much, so cosine=0.99 was used.")
        code = [*given.code, *settings.imports]
        self._evaluator = Evaluator(model, reference, Judge(self._data, settings, lowest(*dtypes)), shared.pool, code)

    def observe(self) -> bool:
        """Run the task on every sample, with the reference and with the build. Returns whether that fails."""
        known, evaluator = self._known, self._evaluator
        self._step("running the task in PyTorch")
        with self._shared.guard.protecting_reads():
            names = self._data.add(self._given.samples, evaluator.model, self._settings.labels)
            known.report.samples = evaluator.run_reference(names)
        self._all, known.called = range(len(known.report.samples)), evaluator.called
        known.held_out = held_out(len(self._all), self._settings)
        known.searched = sorted(set(self._all) - set(known.held_out))
        known.changes = Changes(parts=[path for path, each in evaluator.called.items() if each.is_part])
        self._step("running the task with the lowered model")
        if path := self._settings.built:
            known.unfixed = scores_of_file(path, evaluator, self._all, self._shared.pool)
            if not outcome_of(known.unfixed, self._all).status.failed or self._settings.verdict_only:
                return False
        known.fixed = evaluator.built(known.changes, self._all)
        known.unfixed = known.unfixed or known.fixed
        known.is_stale = bool(path) and outcome_of(known.fixed, self._all).status is Status.MATCH
        return outcome_of(known.fixed, self._all).status.failed

    def keep_modules_precise(self) -> None:
        """If the narrow model misses in PyTorch too, plan there, and confirm with builds."""
        known, evaluator, narrowing = self._known, self._evaluator, self._narrowing()
        if narrowing is None or known.holds(scores := evaluator.in_pytorch(known.changes, self._all)):
            return
        known.planner = planner = Planner(evaluator, narrowing, known.changes, _worst_first(scores, known.searched))
        for plan in planner.plans(self._shared.progress):
            self._step("confirming the plan")
            known.plan, known.changes, known.fixed = plan, planner.changes(plan), None
            known.fixed, known.tries = evaluator.built(known.changes, self._all), known.tries + 1
            if known.holds(known.fixed) or (isinstance(known.fixed, Outcome) and self._settings.compiler.compiles):
                return

    def hold_faulty_nodes(self, by_graph: HuntGraphs) -> None:
        """If only the build misses, hunt its graphs. A node is blamed only if the task needs it held."""
        known, evaluator = self._known, self._evaluator
        if known.fixed is None or known.holds(known.fixed) or not self._settings.compiler.compiles:
            return
        if (known.planner and not known.plan) or not known.holds(evaluator.in_pytorch(known.changes, self._all)):
            return
        self._step("searching the graphs")
        worst = _worst_first(known.fixed, known.searched)[:_WORST]
        graphs = known.graphs = as_one(self._hunt_graphs(worst, by_graph))
        if self._shared.progress.stopped:
            raise Stopped("Stopped while the graphs were searched.")
        groups = [group for group in faults(graphs.culprits + graphs.latent) if group[0].nodes]

        def holding(chosen: Sequence[list[Culprit]]) -> tuple[Changes, Scores]:
            self._step("verifying")
            sites = task_report.sites_of(each for group in chosen for each in group)
            changes = replace(known.changes, pytorch_sites=sites)
            return changes, evaluator.built(changes, self._all)

        if not groups or not known.holds((result := holding(groups))[1]):
            return
        for group in list(groups):
            if (fewer := [each for each in groups if each is not group]) and known.holds((tried := holding(fewer))[1]):
                groups, result = fewer, tried
        known.blamed, (known.changes, known.fixed) = [each for group in groups for each in group], result
        known.tries += 1

    def save(self) -> None:
        known, path = self._known, self._settings.save_fix
        if not known.holds(known.fixed):
            return
        if path:
            self._step("saving the fixed model")
            is_saved, notes = save_fix(self._evaluator, known.changes, known.holds, self._all, self._shared.guard)
            known.saved = str(path) if is_saved else None
            known.report.notes += notes
        if self._settings.fix and self._settings.compiler.exports:
            known.excluded = exclusions(self._evaluator, known.changes)

    def _narrowing(self) -> Narrowing | None:
        model, called, precision = self._evaluator.model, self._evaluator.called, self._settings.precision
        if self._is_loss:
            return Quantized(model, called)
        return Cast(model, called, DTYPES[precision], self._known.searched) if precision else None

    def _hunt_graphs(self, worst: Sequence[int], by_graph: HuntGraphs) -> Suite:
        changes, settings = self._known.changes, replace(as_given(self._settings), fix=False, save_fix=None)
        model = narrowed(self._evaluator.model, self._settings, changes)

        def run() -> None:
            compiling_parts(model, changes.parts, partial(torch_private.compile_always, backend="eager"))
            for index in worst:
                self._data.run(model, index)

        return by_graph(run, settings)


def _worst_first(scores: Scores, indices: Sequence[int]) -> list[int]:
    if isinstance(scores, Outcome):
        return sorted(indices, key=lambda index: index not in scores.calls)
    return sorted(indices, key=lambda index: scores[index].badness, reverse=True)
