"""The hunt of a model that cannot be exported. It is built whole, and so is each of its graphs."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from trt_minimize import torch_private
from trt_minimize.errors import InputError, Stopped, summarize
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.reference import LEAST_CALLS
from trt_minimize.frontend.subject import Given, NotExportable
from trt_minimize.hunt.graphs import HuntWith, capture, hunt_each, hunt_side_by_side
from trt_minimize.hunt.loading import Resources
from trt_minimize.hunt.task import HuntGraphs, hunt_task
from trt_minimize.hunt.verdict import without_proof
from trt_minimize.hunt.whole import WholeModel
from trt_minimize.hunt.whole_fix import fix_whole
from trt_minimize.report import wording
from trt_minimize.report.merge import NO_VERDICT, as_one
from trt_minimize.report.model import Changes, Fix, Report, Suite
from trt_minimize.settings import Settings, stored
from trt_minimize.task.evaluation import Unrepeatable


@dataclass(frozen=True)
class UnexportedHunt:
    refusal: NotExportable
    settings: Settings
    shared: Resources
    hunt_with: HuntWith

    def report(self) -> Report:
        settings = self.settings
        if settings.reference and modelopt.has_quantizers(self.refusal.module):  # no graph shows where they are
            return self._as_task(partial(hunt_each, shared=self.shared, hunt=self.hunt_with(None)))
        with ExitStack() as stack:
            report = replace(self, settings=replace(settings, sweep=False, save_fix=None))._hunt(stack)
        if settings.sweep:
            report.notes.append("--sweep tried no other size, since the model has no declared range.")
        if settings.save_fix:
            report.notes.append(f"{settings.save_fix} was not written, since such a file holds an export of the model.")
        reason = str(self.refusal).partition("\n")[0]
        report.notes.insert(0, f"It was built by torch.compile, graph by graph, because {reason}")
        return report

    def _hunt(self, stack: ExitStack) -> Report:
        settings, shared = self.settings, self.shared
        names, whole, report = [sample.name for sample in self.refusal.samples], None, None

        def may_search() -> bool:
            assert whole
            if (failed := whole.failure_so_far()) and failed.failure != "wrong_value":  # a named rule may excuse that
                shared.progress.verdict(wording.verdict(replace(failed, settings=stored(settings))))
            return settings.thorough or not whole.meets_metrics()

        try:
            whole = WholeModel(self.refusal, settings, shared, stack)
            of_graphs = replace(settings, metrics={}) if whole.ready else settings  # a metric is for its outputs
            captured = capture(self._call, of_graphs, shared, len(names))
            graphs = captured.suite(hunt_side_by_side(captured.plans, shared, self.hunt_with, stack, may_search))
            if (so_far := as_one(graphs, names)).verdict == "fail":
                report = so_far
            shared.progress.step("compiling the whole model")
            report = whole.judged(so_far)
            if report.verdict == "fail" and not (shared.progress.stopped or settings.verdict_only):
                return self._verified(report, graphs, whole)
            return report
        except Stopped as reason:
            shared.progress.stopped = True
            if report := report or (whole.failure_so_far() if whole else None):
                return replace(report, finished=False, notes=list(dict.fromkeys([*report.notes, str(reason)])))
            return Report(message=f"{reason} {NO_VERDICT}", finished=False)

    def _verified(self, report: Report, graphs: Suite, whole: WholeModel) -> Report:
        """A fix, and the list for a baseline, are tested on the whole model."""
        settings = self.settings
        if not (settings.fix or (settings.thorough and report.complete and whole.ready)):
            return report
        self.shared.progress.step("looking for a fix" if settings.fix else "verifying")
        fix = self._plan(graphs) if settings.precision else fix_whole(whole, graphs, report)
        if settings.fix:
            report = replace(whole.judged(as_one(graphs, report.samples, fix)), fix=fix)
        return report if fix.verified or not (report.complete and whole.ready) else without_proof(report)

    def _plan(self, graphs: Suite) -> Fix:
        """Precision is planned module by module, as it is for a task."""
        try:
            report = replace(self, settings=replace(self.settings, fix=True))._as_task(lambda *_: graphs)
        except InputError as error:
            return Fix(False, str(error), Changes())
        return report.fix or Fix(False, report.message or "no plan of precisions was needed or found.", Changes())

    def _as_task(self, by_graph: HuntGraphs) -> Report:
        refusal, samples = self.refusal, self.refusal.samples
        given = Given(refusal.module, samples * math.ceil(LEAST_CALLS / len(samples)), [], refusal.code, None, [])
        try:
            report = hunt_task(given, replace(self.settings, holdout=0), self.shared, by_graph)
        except Unrepeatable as reason:
            return Report(message=str(reason))
        fix = report.fix and replace(report.fix, samples_searched=len(samples))
        return replace(report, fix=fix, samples=report.samples[: len(samples)])

    def _call(self) -> None:
        compiled: Callable[..., object] = torch_private.compile_always(self.refusal.module, backend="eager")
        try:
            for sample in self.refusal.samples:
                args, kwargs = sample.read()
                compiled(*args, **kwargs)
        except Exception as error:
            raise InputError(f"{self.refusal}\ntorch.compile cannot run it either: {summarize(error, 200)}") from error
