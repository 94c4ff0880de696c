"""A model, its inputs and the settings -> all that a hunt needs, with the user's own build under way."""

import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from trt_minimize.backends.base import Traits
from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.executor.pool import Pool
from trt_minimize.frontend.case import Case
from trt_minimize.frontend.prepare import Prepared, prepare, prepare_unexported
from trt_minimize.frontend.subject import Given, NotExportable, Subject, choose_device, load_given, subject_of
from trt_minimize.frontend.widening import weights_of
from trt_minimize.graph.functional import calls_of
from trt_minimize.hunt.scope import between
from trt_minimize.judge.hooks import Hooks
from trt_minimize.outcome import Outcome
from trt_minimize.output import Guard
from trt_minimize.registry import Form
from trt_minimize.search.problem import Progress
from trt_minimize.settings import LEAST_FOR_HOLDOUT, PLAIN, Settings
from trt_minimize.store.cache import NodeCache
from trt_minimize.store.log import TrialLog
from trt_minimize.trial import budget, direct
from trt_minimize.trial.ahead import Ahead
from trt_minimize.trial.canary import Canary
from trt_minimize.trial.context import Context
from trt_minimize.trial.runner import Runner


class OnData(InputError):
    """What was given is for `hunt.task`."""

    def __init__(self, given: Given) -> None:
        super().__init__("a task, labels and a stream of samples need a hunt of the whole model.")
        self.given = given


@dataclass(frozen=True)
class Resources:
    """What the hunts of one command share."""

    pool: Pool
    progress: Progress = field(default_factory=Progress)
    log: TrialLog = field(default_factory=TrialLog)
    cache: NodeCache = field(default_factory=NodeCache)
    hooks: Hooks = field(default_factory=Hooks)
    guard: Guard = field(default_factory=Guard)
    ready: "Loaded | None" = None  # the next hunt's model, if that has been loaded and its build begun


@dataclass(frozen=True)
class Loaded:
    prepared: Prepared
    runner: Runner  # of the user's own build
    traits: Traits
    takes_any_graph: bool  # the backend is promised no functional graph

    @property
    def whole(self) -> Future[Outcome]:
        return self.runner.submit(direct.whole, PLAIN, True)

    def with_case(self, **changes: Any) -> "Loaded":
        """The same model, called in another way."""
        runner, functional = self.runner.with_case(**changes), self.prepared.functional
        case = runner.context.case
        prepared = replace(self.prepared, case=case, functional=functional and replace(functional, calls=case.calls))
        return replace(self, prepared=prepared, runner=runner)


@contextmanager
def loaded(model: Any, inputs: Any, settings: Settings, shared: Resources, build: bool = True) -> Iterator[Loaded]:
    pool, device = shared.pool, choose_device(settings)
    settings = replace(settings, device=str(device))
    if settings.cuda_graphs and device.type != "cuda":
        raise Inconclusive("CUDA graphs need a CUDA GPU, and this hunt would run on the CPU.")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder := Path(tempfile.mkdtemp(dir=pool.folder)), ignore_errors=True)
        stack.callback(pool.abandon, pool.submitted)
        if device.type == "cuda":  # as it is in a worker, since trials may run here
            stack.enter_context(torch.cuda.device(device))
        if ready := shared.ready:
            asked = replace(ready.prepared.settings, verdict_only=settings.verdict_only, fix=settings.fix)
            yield replace(ready, prepared=replace(ready.prepared, settings=asked))
            return
        canary = Canary(settings, shared.hooks, pool)  # the workers start while the model loads
        budget.limit_workers(pool, device)
        form = None if shared.hooks.lower else settings.compiler.form_on(settings.route)
        prepared, ahead = _prepared(model, inputs, settings, form, folder, shared, build)
        agreeing = None if prepared.problem else prepared.functional
        context = Context(prepared.case, prepared.settings, shared.hooks, agreeing, prepared.functional)
        if context.builds_our_graph and form and prepared.has_effects:
            context = replace(context, searched=prepared.original())
        if context.builds_our_graph and context.searched is None:
            raise Inconclusive(f"A plug-in takes functional graphs, and {prepared.problem}")
        runner = Runner(context, pool, shared.log)
        budget.allot(pool, budget.need(context.searched, None, settings), device)
        if build:  # the longest trial need not wait for the canary
            runner.submit(direct.whole, PLAIN, True, begun=ahead.judged_by(context) if ahead else None)
        shared.progress.step("checking the backend")
        yield Loaded(prepared, runner, canary.traits(), form is not None)


def load_once(model: Any, inputs: Any, settings: Settings, shared: Resources) -> Given:
    """The result can stand for `model` from then on. A function may give another model each time that it is called."""
    with shared.guard.protecting_reads():
        return model if isinstance(model, Given) else load_given(model, inputs, settings, choose_device(settings))


def _prepared(
    model: Any, inputs: Any, settings: Settings, form: Form | None, folder: Path, shared: Resources, build: bool
) -> tuple[Prepared, Ahead | None]:
    """When this returns, nothing in this process holds the weights of a model that came from a file."""
    shared.progress.step("loading the model")
    repeat = not shared.hooks.builds_on_each_run
    try:
        if isinstance(model, NotExportable):  # an earlier try has shown that
            raise model
        with shared.guard.protecting_reads():
            subject = _subject(load_once(model, inputs, settings, shared), settings, shared)
    except NotExportable as refusal:
        if not settings.route:
            raise
        if form != "module" and build:
            raise Inconclusive(f"This backend takes only exported graphs, and {refusal}") from refusal
        return prepare_unexported(refusal, refusal.implied(settings), repeat, folder), None
    need = budget.check_weights(shared.pool, weights_of(subject.exported), settings)
    between(list(calls_of(subject.graph)), settings.start, settings.end, settings.skip)
    shared.progress.step("running the model in PyTorch")
    ahead = None

    def begin(case: Case, implied: Settings) -> None:
        nonlocal ahead
        early = Context(case, implied, shared.hooks, None, None)
        if build and not early.builds_our_graph and budget.fits_beside_recording(shared.pool, need, case.device):
            ahead = Ahead(early, shared.pool, need)

    return prepare(subject, settings, form, repeat, folder, begin), ahead


def _subject(given: Given, settings: Settings, shared: Resources) -> Subject:
    if given.is_stream or settings.is_on_data or _needs_holdout(given, settings, shared):
        raise OnData(given)
    try:
        return subject_of(given, settings, choose_device(settings))
    except InputError as error:
        if len(given.if_listed) > 1 and not isinstance(error, NotExportable):
            if settings.is_of_nodes:  # it needs one graph, so they are calls in order
                return subject_of(replace(given, samples=given.if_listed), settings, choose_device(settings))
            raise OnData(replace(given, samples=iter(given.if_listed))) from error
        raise


def _needs_holdout(given: Given, settings: Settings, shared: Resources) -> bool:
    """A plan of precisions is tuned to its samples, so it is tested on others wherever there are enough.

    A backend that takes an export must be asked for that, since such a hunt builds through `torch.compile`.
    """
    is_tuned = settings.fix and (settings.precision or settings.reference) and settings.holdout is None
    has_modules = isinstance(given.model, torch.nn.Module) and not isinstance(given.model, torch.fx.GraphModule)
    is_plain = settings.compiler.form == "module" and not settings.is_of_nodes and shared.hooks == Hooks()
    return bool(is_tuned and has_modules and is_plain and len(list(given.samples)) >= LEAST_FOR_HOLDOUT)
