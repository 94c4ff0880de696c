"""One hunt from start to finish: prepare, canary, search, diagnose, report."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trt_minimize import describe
from trt_minimize.backends.base import Traits
from trt_minimize.diagnose import diagnose
from trt_minimize.diagnose.faults import Case
from trt_minimize.diagnose.levels import refine
from trt_minimize.errors import Inconclusive, Stopped
from trt_minimize.executor.pool import Pool
from trt_minimize.frontend.pt2 import OP_PACKAGES
from trt_minimize.frontend.subject import choose_device, input_paths, load_subject
from trt_minimize.graph.capture import capture
from trt_minimize.graph.functional import calls_of
from trt_minimize.graph.program import Program
from trt_minimize.graph.record import inspect_reference, record
from trt_minimize.hooks import Hooks
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Report, Stats
from trt_minimize.scope import Scope, between, find_scope
from trt_minimize.search.auto import Search
from trt_minimize.search.classic import traverse
from trt_minimize.search.problem import Finding, Progress, in_order
from trt_minimize.settings import PLAIN, Settings
from trt_minimize.trial import probes
from trt_minimize.trial.canary import Canary
from trt_minimize.trial.context import Context
from trt_minimize.trial.oracle import Trials

_GPU_BYTES_PER_WORKER = 2**30 + 2**29  # a CUDA context and a builder, before any weights


class Hunt:
    def __init__(
        self, model: Any, inputs: Any, settings: Settings, hooks: Hooks, pool: Pool, progress: Progress
    ) -> None:
        self._model, self._inputs, self._settings, self._hooks = model, inputs, settings, hooks
        self._pool, self._progress = pool, progress
        self._path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._report = Report(model=self._path or type(model).__name__, settings=describe.settings(settings))
        self._started = time.monotonic()
        self._user_names: list[str] = []
        self._traits = Traits()

    def run(self) -> Report:
        """Raises `InputError`. Every other end gives a report, with what was found by then."""
        report, builds = self._report, self._pool.builds
        try:
            with self._prepared(start_whole=True) as trials:
                self._hunt(trials)
        except (Inconclusive, Stopped) as reason:
            if report.verdict == "inconclusive":
                report.message = str(reason) + " There is no verdict yet." * isinstance(reason, Stopped)
            else:
                report.notes.append(str(reason))
                report.complete = False
        report.notes += self._pool.notes
        self._pool.notes.clear()
        seconds = round(time.monotonic() - self._started, 2)
        report.stats = Stats(self._pool.builds - builds, seconds, self._pool.size, report.stats.first_suspect_seconds)
        return report

    def run_range(self, every_value: bool) -> Outcome:
        """Only lower the nodes in scope as one graph and compare its outputs or, with `every_value`, all its nodes'."""
        with self._prepared(start_whole=False) as trials:
            names = trials.names(frozenset(self._scope(trials.program).nodes))
            outcome: Outcome = trials.submit(probes.probe, names, PLAIN, names if every_value else ()).result()
            return outcome

    @contextmanager
    def _prepared(self, start_whole: bool) -> Iterator[Trials]:
        device = choose_device(self._settings)
        settings = self._settings = replace(self._settings, device=str(device))
        if settings.cuda_graphs and device.type != "cuda":
            raise Inconclusive("CUDA graphs need a CUDA GPU, and this hunt would run on the CPU.")
        canary = Canary(settings, self._hooks, self._pool)  # the workers start while the model loads
        folder = Path(tempfile.mkdtemp(dir=self._pool.folder))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.callback(self._pool.abandon)
            if device.type == "cuda":  # as it is in a worker, since trials may run here
                stack.enter_context(torch.cuda.device(device))
            self._report.environment = describe.environment(device)
            program = self._load(device, folder)
            trials = Trials(Context(program, self._settings, self._hooks), self._pool)
            if device.type == "cuda":
                torch.cuda.empty_cache()
                self._pool.fit(torch.cuda.mem_get_info(device)[1] // _GPU_BYTES_PER_WORKER - 2)
            if start_whole:  # the longest trial need not wait for the canary
                trials.whole()
            self._progress.step("checking the backend")
            self._traits = canary.traits()
            self._report.environment |= self._traits.environment
            self._report.notes += inspect_reference(program) + trials.context.plan.notes()
            yield trials

    def _load(self, device: torch.device, folder: Path) -> Program:
        """When this returns, nothing in this process holds the weights of a model that came from a file."""
        settings = self._settings
        self._progress.step("loading the model")
        subject = load_subject(self._model, self._inputs, settings, device)
        self._user_names = list(calls_of(subject.graph))
        between(self._user_names, settings.start, settings.end, settings.skip)
        self._report.samples = [sample.name for sample in subject.samples]
        self._report.notes += subject.notes
        self._progress.step("running the model in PyTorch")
        model = capture(subject.exported, subject.graph, settings)
        if libraries := model.graph.op_libraries():  # the workers need whatever registered them here
            own = (name for name in libraries if name in OP_PACKAGES)
            self._settings = replace(settings, imports=tuple(dict.fromkeys((*settings.imports, *subject.code, *own))))
        try:
            return record(model, subject.bound_samples(), settings, folder)
        except OSError as error:
            raise Inconclusive(
                f"The recorded values cannot be stored: {error}. Set TMPDIR to a disk with room."
            ) from error

    def _scope(self, program: Program) -> Scope:
        return find_scope(program, self._user_names, self._settings)

    def _hunt(self, trials: Trials) -> None:
        settings, report = self._settings, self._report
        whole = trials.whole()
        if settings.verdict_only or settings.level != "aten" or self._pool.size < 2:
            self._progress.step("compiling the whole model")
            if settings.verdict_only or not (whole.result().status.failed or whole.result().status is Status.MATCH):
                describe.give_verdict(report, trials.program, whole.result())
                report.complete = report.verdict == "pass"
                return
        if settings.level == "aten":
            search = self._search(trials, verdict=True)
        else:  # the user's own graph gives the verdict, whatever its pieces do
            describe.give_verdict(report, trials.program, whole.result())
            self._progress.step(f"decomposing to {settings.level}")
            try:
                trials, _ = refine(trials, None, settings.level, whole.result().status.broke)
            except Inconclusive as reason:
                report.notes.append(f"It was hunted at the ATen level: {reason}")
            search = self._search(trials, verdict=False)
        if report.verdict == "fail" and report.culprits:
            findings = in_order(search.found.culprits)
            paths = [str(path) for path in input_paths(self._inputs)]
            diagnose(Case(trials, self._traits, report, findings, self._path, paths, self._progress))

    def _search(self, trials: Trials, verdict: bool) -> Search:
        settings, report, program = self._settings, self._report, trials.program
        scope = self._scope(program)
        search = Search(trials.topology(), trials, scope.nodes, self._progress, partial(self._announce, program))
        try:
            if settings.strategy == "auto":
                search.auto()
            else:
                self._progress.step(f"{settings.strategy} traversal")
                for finding in traverse(settings, scope.steps, scope.skipped, trials):
                    search.add(finding)
                search.settle(dig=False)
        finally:
            search.reconcile()
            if verdict and search.found.whole:
                describe.give_verdict(report, program, search.found.whole)
            describe.fill(report, program, search.found)
        if not verdict and (search.found.whole or Outcome(Status.UNKNOWN)).status.failed != (report.verdict == "fail"):
            report.latent, report.culprits = report.latent + report.culprits, []
            report.complete = report.verdict == "pass"
            state = "right" if report.verdict == "fail" else "wrong"
            report.notes.append(f"Decomposed to {settings.level}, the model is {state}. Hunt it with --level aten.")
        elif report.verdict == "fail" and not report.complete:
            if settings.strategy != "auto":
                found = (
                    "did not explain all of the failure" if report.culprits else "found nothing, yet the model fails"
                )
                report.notes.append(f"The {settings.strategy} traversal {found}. Try --strategy auto.")
            if settings.start or settings.end or settings.skip:
                report.notes.append("There may be a fault outside the nodes that were searched.")
        return search

    def _announce(self, program: Program, finding: Finding) -> None:
        stats = self._report.stats
        if stats.first_suspect_seconds is None:
            stats.first_suspect_seconds = round(time.monotonic() - self._started, 2)
        names = dict.fromkeys(node.name for node in describe.nodes(program, finding))
        self._progress.suspect(", ".join(list(names)[:4]))
