"""Choosing the kind of a hunt: of one exported model, of a task on data, or of the graphs of `torch.compile`."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trt_minimize import torch_private
from trt_minimize.config.suite_file import Plan
from trt_minimize.errors import InputError, Stopped, summarize
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.reference import LEAST_CALLS
from trt_minimize.frontend.subject import Given, NotExportable
from trt_minimize.hunt.graphs import hunt_side_by_side
from trt_minimize.hunt.loading import OnData, Resources
from trt_minimize.hunt.observed import Observation
from trt_minimize.hunt.single import hunt_one
from trt_minimize.hunt.task import HuntGraphs, hunt_task
from trt_minimize.hunt.verdict import settle_unlowered
from trt_minimize.hunt.whole import WholeModel
from trt_minimize.observe.journal import Journal
from trt_minimize.observe.patching import observing
from trt_minimize.outcome import Observed
from trt_minimize.report.merge import as_one
from trt_minimize.report.model import Fix, Report, Stats, Suite
from trt_minimize.settings import MAX_CALLS, Settings, stored
from trt_minimize.task.evaluation import Unrepeatable


@dataclass(frozen=True)
class Hunter(Resources):
    def hunt(self, model: Any, inputs: Any, settings: Settings, observed: Observed | None = None) -> Report:
        started, builds = time.monotonic(), self.pool.builds
        try:
            return hunt_one(model, inputs, settings, self, observed)
        except NotExportable as refusal:
            if settings.reference and modelopt.has_quantizers(refusal.module):  # no graph shows where they are
                report = self._as_task(refusal, refusal.implied(settings), self._by_graph)
            elif settings.compiler.exports or settings.built:  # a verdict needs no graph of ours
                report = hunt_one(model, inputs, replace(settings, route="compile"), self, observed)
                return replace(report, settings=stored(settings))
            else:
                report = self._unexported(refusal, refusal.implied(settings))
            report.settings = stored(settings)
        except OnData as data:
            try:
                report = hunt_task(data.given, settings, self, self._by_graph)
            except Unrepeatable as reason:
                if not (data.given.is_stream or settings.is_on_data):  # they are calls in order, with a state
                    return self.hunt(model, inputs, replace(settings, holdout=0))
                report = Report(settings=stored(settings), message=str(reason))
        report.model = str(model) if isinstance(model, str | Path) else type(model).__name__
        report.stats = Stats(self.pool.builds - builds, round(time.monotonic() - started, 2), self.pool.size)
        return report

    def _unexported(self, refusal: NotExportable, settings: Settings) -> Report:
        def call() -> None:
            compiled = torch_private.compile_always(refusal.module, backend="eager")
            try:
                for sample in refusal.samples:
                    args, kwargs = sample.read()
                    compiled(*args, **kwargs)
            except Exception as error:
                raise InputError(f"{refusal}\ntorch.compile cannot run it either: {summarize(error, 200)}") from error

        names, of_graphs = [sample.name for sample in refusal.samples], replace(settings, sweep=False, save_fix=None)
        with ExitStack() as stack:
            whole = WholeModel(refusal, of_graphs, self, stack)
            report = as_one(graphs := self._by_graph(call, of_graphs, names, scan=False), names)
            if report.verdict == "pass":
                self.progress.step("compiling the whole model")
                report = whole.judged(report)
            elif settings.fix and report.culprits and not self.progress.stopped:
                report = self._with_fix(report, graphs, partial(self._fix, refusal, of_graphs, graphs, whole))
        if settings.sweep:
            report.notes.append("--sweep tried no other size, since the model has no declared range.")
        if settings.save_fix:
            report.notes.append(f"{settings.save_fix} was not written, since such a file holds an export of the model.")
        reason = str(refusal).partition("\n")[0]
        report.notes.insert(0, f"It was hunted as torch.compile splits it, graph by graph, because {reason}")
        return report

    def _with_fix(self, report: Report, graphs: Suite, find: Callable[[], Fix | None]) -> Report:
        self.progress.step("looking for a fix")
        try:
            return as_one(graphs, report.samples, find())
        except Stopped as reason:
            self.progress.stopped = True
            return replace(report, finished=False, notes=[*report.notes, str(reason)])

    def _fix(self, refusal: NotExportable, settings: Settings, graphs: Suite, whole: WholeModel) -> Fix | None:
        """Precision is planned module by module, as it is for a task."""
        if not settings.precision:
            return whole.fix(graphs)
        try:
            return self._as_task(refusal, settings, lambda *_: graphs).fix
        except InputError:
            return None

    def _as_task(self, refusal: NotExportable, settings: Settings, by_graph: HuntGraphs) -> Report:
        samples = refusal.samples * math.ceil(LEAST_CALLS / len(refusal.samples))
        given = Given(refusal.module, samples, [], refusal.code, None, [])
        try:
            report = hunt_task(given, replace(settings, holdout=0), self, by_graph)
        except Unrepeatable as reason:
            return Report(message=str(reason))
        fix = report.fix and replace(report.fix, samples_searched=len(refusal.samples))
        return replace(report, fix=fix, samples=report.samples[: len(refusal.samples)])

    def _by_graph(
        self, call: Callable[[], Any], settings: Settings, samples: Sequence[str] = (), scan: bool = True
    ) -> Suite:
        """Hunt each graph that `torch.compile` makes while `call` runs.

        Without `scan`, all are judged first, and those that match are not searched.
        """
        self.progress.step("capturing the model with torch.compile")
        folder = Path(tempfile.mkdtemp(dir=self.pool.folder))
        journal = Journal(folder, Settings(), keeps_all=True, max_calls=max(len(samples), MAX_CALLS))
        torch_private.reset_dynamo()
        with observing(journal), torch.no_grad():
            call()
        findings = Observation(journal)
        plans = [_as_asked(plan, settings) for plan in map(findings.plan, findings.records)]
        if scan:
            hunts = [plan.run(self.hunt) for plan in plans if not self.progress.stopped]
        else:
            hunts = hunt_side_by_side(plans, self, lambda ready: replace(self, ready=ready).hunt)
        unjudged, notes = journal.notes()
        suite = Suite(hunts=hunts, notes=unjudged + notes, partial=bool(unjudged) or len(hunts) < len(findings.records))
        settle_unlowered(hunts)
        return suite


def _as_asked(plan: Plan, settings: Settings) -> Plan:
    imports = (*settings.imports, *plan.settings.imports)
    own = replace(settings.under_compile(), imports=imports, trust_inputs=True)
    return replace(plan, settings=own)
