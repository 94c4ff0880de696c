"""Several hunts on one pool: those of a suite, and those of a model that only `torch.compile` can take."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from trt_minimize import torch_private
from trt_minimize.config.suite_file import Plan, read_suite
from trt_minimize.errors import InputError, summarize
from trt_minimize.executor.pool import Pool
from trt_minimize.frontend.imports import absolute
from trt_minimize.frontend.subject import NotExportable
from trt_minimize.hunt import describe
from trt_minimize.hunt.single import Hints, Hunt
from trt_minimize.judge.hooks import Hooks
from trt_minimize.observe.patching import capturing
from trt_minimize.observe.recorder import Recorder
from trt_minimize.report.merge import as_one, settle_unlowered
from trt_minimize.report.model import Entry, Report, Suite
from trt_minimize.search.problem import Progress
from trt_minimize.settings import Settings
from trt_minimize.store.log import TrialLog


@dataclass(frozen=True)
class Hunter:
    pool: Pool
    progress: Progress = field(default_factory=Progress)
    log: TrialLog = field(default_factory=TrialLog)
    hooks: Hooks = field(default_factory=Hooks)
    hints: Hints = field(default_factory=dict)

    def prepare(self, model: Any, inputs: Any, settings: Settings) -> Hunt:
        return Hunt(model, inputs, settings, self.hooks, self.pool, self.progress, self.log, self.hints)

    def hunt(self, model: Any, inputs: Any, settings: Settings) -> Report:
        try:
            return self.prepare(model, inputs, settings).run()
        except NotExportable as refusal:
            report = self._by_graph(refusal, settings)
        report.model = str(model) if isinstance(model, str | Path) else type(model).__name__
        return report

    def captured(self, plans: Sequence[Plan], settings: Settings) -> list[Entry]:
        """Hunt the cases of a capture, each with `settings` but for what the script decided."""
        entries: list[Entry] = []
        for plan in plans:
            if self.progress.stopped:
                break
            entries.append(plan.with_settings(settings).run(self.hunt))
        return entries

    def _by_graph(self, refusal: NotExportable, settings: Settings) -> Report:
        self.progress.step("capturing the model with torch.compile")
        folder = Path(tempfile.mkdtemp(dir=self.pool.folder))
        samples = refusal.samples
        options = {"min_block_size": 1} if settings.backend == "tensorrt" else {}
        overrides: dict[str, Any] = {"backend": absolute(settings.backend), "options": options}
        overrides["import"] = [*map(absolute, settings.imports)]
        recorder = Recorder(folder, overrides, max_calls=max(len(samples), Recorder.max_calls))
        try:
            with capturing(recorder), torch.no_grad():
                compiled = torch_private.compile_always(refusal.module, backend=settings.backend)
                for sample in samples:
                    args, kwargs = sample.read()
                    compiled(*args, **kwargs)
        except Exception as error:
            raise InputError(f"{refusal}\ntorch.compile cannot run it either: {summarize(error, 200)}") from error
        listed = read_suite(folder / "suite.toml", may_be_empty=True)
        hunts = self.captured(listed.plans, settings)
        suite = Suite(hunts=hunts, notes=listed.notes, partial=listed.partial or len(hunts) < len(listed.plans))
        settle_unlowered(suite)
        report = as_one(suite, [sample.name for sample in samples])
        reason = str(refusal).partition("\n")[0]
        report.notes.insert(0, f"It was hunted as torch.compile splits it, graph by graph, because {reason}")
        return replace(report, settings=describe.settings(settings))
