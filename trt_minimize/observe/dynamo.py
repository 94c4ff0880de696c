"""Observing `torch.compile`. Dynamo traces, guards and caches as it always does, and the backend gets every graph."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from torch import Tensor, fx

from trt_minimize import torch_private
from trt_minimize.backends import describe_compiler
from trt_minimize.compare import lowest
from trt_minimize.observe import keeping, overrides
from trt_minimize.observe.dynamo_graph import GraphWatch, WeightFiles
from trt_minimize.observe.frames import step_here, this_thread, unobserved
from trt_minimize.observe.function import FunctionCall
from trt_minimize.observe.journal import BuildRequest, Miss
from trt_minimize.observe.keeping import LiveCall
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.rewritten import Fingerprints
from trt_minimize.observe.uncompiled import Uncompiled
from trt_minimize.observe.values import pickled
from trt_minimize.observe.watch import build_failed
from trt_minimize.outcome import Gap, Outcome, Status
from trt_minimize.torch_private import Traced

_STALE = (
    "It runs a graph that was traced in an earlier call, and the code has since changed in a way that no guard saw."
)
_REWRITTEN = "The backend changed the model's own weights when it built this graph."
_MISTRACED = "The graph that torch.compile traced is not what the code computes."


@dataclass
class _Entered:
    """One call of a compiled function."""

    label: str
    number: int
    ran: list[tuple[GraphWatch, LiveCall | None]] = field(default_factory=list)  # each call, if it matched
    traced: bool = False
    has_failed: bool = False  # in a way that no call of a graph shows


class _Thread(threading.local):
    entered: _Entered | None = None


_thread = _Thread()


def patch(patches: Patches, _: ModuleType) -> None:
    observer = _Observer(patches)
    for owner, name, replacement in torch_private.dynamo_patches(observer.function, observer.graph):
        patches.replace(owner, name, replacement)


class _Observer:
    def __init__(self, patches: Patches) -> None:
        self._patches, self._journal = patches, patches.journal
        self._weight_files, self._uncompiled = WeightFiles(), Uncompiled()

    def function(self, written: Callable[..., Any], owner: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled` is what dynamo has made of `written`, which is a method of `owner` or a plain function."""
        label = getattr(written, "__name__", type(written).__name__) if owner is None else type(owner).__name__
        numbers = itertools.count(1)

        @functools.wraps(compiled)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if this_thread.uncompiled:
                return written(*args, **kwargs)
            if this_thread.unobserved or _thread.entered or not self._patches.active:
                return compiled(*args, **kwargs)
            call = None
            with self._journal.guarding(label):
                if self._journal.judges_functions:
                    call = FunctionCall.rehearsed(written, compiled, args, kwargs)
            entered = _thread.entered = _Entered(label, next(numbers))
            try:
                results = compiled(*args, **kwargs)
            finally:
                _thread.entered = None
            with self._journal.guarding(label):
                if entered.number == 1:
                    self._uncompiled.see_model(owner)
                    self._patches.at_end.append(lambda: self._uncompiled.report(self._journal))
                self._judge_whole(entered, call, results)
            return results

        return observed

    def graph(self, traced: Traced, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """Have the backend build a graph. If it cannot, PyTorch runs the graph."""
        journal = self._journal
        if this_thread.unobserved or not self._patches.active or (traced.is_torchs_own and not _thread.entered):
            return traced.build(None)
        # A function that was given to torch.compile before the observation began is seen only here.
        entered, numbers, watch = _thread.entered or _Entered(traced.name, 1), itertools.count(1), None
        unchecked: list[Fingerprints] = []
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        with unobserved():
            with journal.guarding(entered.label):
                watch = self._watch(entered, traced, module, examples)
                unchecked.append(Fingerprints([*examples, *watch.attributes], watch))
            if watch is None:
                return traced.build(None)
            built = self._built(watch, traced, entered.number, [*examples, *watch.attributes])
        # Torch-TensorRT erases the sizes among the graph's inputs, and dynamo then leaves them out of each call.
        remaining = set(module.graph.find_nodes(op="placeholder"))
        places = [at for at, node in enumerate(placeholders) if node in remaining]

        def as_traced(inputs: Sequence[Any]) -> list[Any]:
            if len(inputs) == len(placeholders):
                return [*inputs, *watch.attributes]
            held = dict(enumerate(watch.attributes, len(placeholders)))
            return watch.signature.completed(dict(zip(places, inputs, strict=True)) | held)

        if built is None:
            return lambda *inputs: watch.in_pytorch(as_traced(inputs))
        entered.traced = True
        with journal.guarding(entered.label):
            for each in unchecked:
                self._check_weights(each.changed_by_build(), watch, entered)

        def run(*inputs: Any) -> Any:
            if this_thread.graphs_in_pytorch:
                return watch.in_pytorch(as_traced(inputs))
            if not (self._patches.active and watch.can_judge(inputs)):
                return built(*inputs)
            now = _thread.entered or _Entered(watch.build.label, next(numbers))
            results, call = watch.call(functools.partial(built, *inputs), as_traced(inputs), now.number)
            now.ran.append((watch, call))
            with journal.guarding(now.label):
                if unchecked:  # a backend may build in the first call
                    self._check_weights(unchecked.pop().changed_by_call(), watch, now)
                if now is not _thread.entered:
                    self._judge_whole(now, None, results)
                self._uncompiled.see_weights([*inputs, *watch.attributes, *watch.module.parameters()])
                self._note_backward(results, now.label)
            return results

        return run

    def _watch(self, entered: _Entered, traced: Traced, module: fx.GraphModule, examples: Sequence[Any]) -> GraphWatch:
        journal = self._journal
        on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in examples) or "cuda" in module.code
        backend, options = describe_compiler(traced.backend, traced.options)
        if not isinstance(backend, str):
            backend = "" if journal.chose_backend else pickled(backend, "backend", journal)
        backend, options = overrides.chosen(journal, backend, options)
        build = BuildRequest(entered.label, "compile", backend, options, "cuda" if on_gpu else "cpu")
        watch = GraphWatch(journal, build, module, examples, self._weight_files)
        watch.guards_outputs = bool(options.get("triton.cudagraphs"))
        return watch

    def _built(
        self, watch: GraphWatch, traced: Traced, number: int, examples: Sequence[Any]
    ) -> Callable[..., Any] | None:
        """The graph and its first inputs are kept while it builds, in case the build fails or the process dies."""
        journal, record = self._journal, watch.first
        first = LiveCall(number, examples, examples, record, None)
        with journal.guarding(watch.build.label, needed=False):
            before = watch.copies(examples)
            keeping.begin(journal, first := LiveCall(number, examples, before, *watch.place(examples, before, False)))
        cache_hits = torch_private.inductor_cache_hits()
        try:
            with self._patches.building(record) as facts:
                built = traced.build(overrides.for_graph(watch) if journal.overrides else None)
        except Exception as error:
            if (cause := torch_private.backend_error(error)) is None:  # dynamo traces it again, or leaves it to PyTorch
                journal.erase(record)
                raise
            build_failed(journal, record, cause, number, first.sample)
            return None
        watch.step = step_here("engine_cache") if torch_private.inductor_cache_hits() > cache_hits else facts.step
        watch.lowers_to(facts.rounding)
        with journal.guarding(watch.build.label):
            keeping.withdraw(journal, first)
        return built

    def _check_weights(self, gap: Gap | None, watch: GraphWatch, entered: _Entered) -> None:
        if gap:
            entered.has_failed = True
            step = replace(step_here("weights", _REWRITTEN), advice="Give the backend a copy of the model.")
            miss = Miss(entered.number, Outcome(Status.MISMATCH, gap, _REWRITTEN), step=step, proven=True)
            keeping.add_proven(self._journal, watch.first, miss)

    def _judge_whole(self, entered: _Entered, call: FunctionCall | None, results: Any) -> None:
        """Without a rehearsed `call`, or if a graph went wrong, the graphs alone have the verdict."""
        matched = [each for _, each in entered.ran if each]
        if call is None or entered.has_failed or len(matched) < len(entered.ran):
            for each in matched:
                each.record.by_graph += 1
                self._journal.write(each.record)
        elif matched:
            narrowest = lowest(*(watch.criteria.narrowest for watch, _ in entered.ran))
            if gap := call.wrong_capture(results, self._journal.settings, narrowest):
                step = step_here("guard", _MISTRACED if entered.traced else _STALE)
                outcome = Outcome(Status.MISMATCH, replace(gap, weight=0))
                keeping.add_proven(
                    self._journal, matched[-1].record, Miss(entered.number, outcome, step=step, proven=True)
                )

    def _note_backward(self, results: Any, label: str) -> None:
        said = f"The script ran the compiled backward pass of {label}. Gradients are not judged."
        nodes = (x.grad_fn for x in torch_private.pytree.tree_leaves(results) if isinstance(x, Tensor))
        for node in {node for node in nodes if node and node.name() == "CompiledFunctionBackward"}:
            node.register_prehook(lambda _: self._journal.unjudged(said))
