"""Choosing the kind of a hunt: of one exported model, of a task on data, or of the graphs of `torch.compile`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trt_minimize.frontend import modelopt
from trt_minimize.frontend.subject import Given, NotExportable
from trt_minimize.hunt.graphs import hunt_each
from trt_minimize.hunt.loading import Loaded, OnData, Resources
from trt_minimize.hunt.single import hunt_one
from trt_minimize.hunt.task import hunt_task
from trt_minimize.hunt.unexported import UnexportedHunt
from trt_minimize.outcome import Observed
from trt_minimize.report.model import Report, Stats
from trt_minimize.settings import Settings, stored
from trt_minimize.task.evaluation import Unrepeatable


@dataclass(frozen=True)
class Hunter(Resources):
    def hunt(self, model: Any, inputs: Any, settings: Settings, observed: Observed | None = None) -> Report:
        started, builds = time.monotonic(), self.pool.builds
        try:
            return hunt_one(model, inputs, settings, self, observed)
        except NotExportable as refusal:
            asks_for_loss = settings.reference and modelopt.has_quantizers(refusal.module)
            if (settings.compiler.exports or settings.built) and not asks_for_loss:  # a verdict needs no graph of ours
                report = hunt_one(model, inputs, replace(settings, route="compile"), self, observed)
            else:
                report = UnexportedHunt(refusal, refusal.implied(settings), self, self._hunt_with).report()
            report.settings = stored(settings)
        except OnData as data:
            report = self._on_data(data.given, settings)
        report.model = str(model) if isinstance(model, str | Path) else type(model).__name__
        report.stats = Stats(self.pool.builds - builds, round(time.monotonic() - started, 2), self.pool.size)
        return report

    def _on_data(self, given: Given, settings: Settings) -> Report:
        try:
            return hunt_task(given, settings, self, partial(hunt_each, shared=self, hunt=self.hunt))
        except Unrepeatable as reason:
            samples = given.if_listed if given.is_stream else given.samples
            if settings.is_on_data or not samples:
                return Report(settings=stored(settings), message=str(reason))
            in_order = replace(given, samples=samples, if_listed=[])  # they are calls of a model with a state
            return self.hunt(in_order, None, replace(settings, holdout=0))

    def _hunt_with(self, ready: Loaded | None) -> Callable[..., Report]:
        return replace(self, ready=ready).hunt
