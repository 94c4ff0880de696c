"""`--backend`, `--precision` and `--option` under `run`: the build that takes the place of the script's own."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from trt_minimize.backends import open_backend
from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.frontend import saved_graph
from trt_minimize.frontend.imports import import_module
from trt_minimize.graph.layout import identical
from trt_minimize.observe.dynamo_graph import GraphWatch
from trt_minimize.observe.journal import Journal
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.program import ProgramWatch
from trt_minimize.observe.values import plain_options
from trt_minimize.observe.watch import Watch
from trt_minimize.runtime.model import LoweredModel
from trt_minimize.settings import Settings
from trt_minimize.torch_private import pytree


def chosen(journal: Journal, backend: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The backend, and its options as a suite holds them. Choosing another backend drops the script's options."""
    settings = journal.settings
    if journal.chose_backend and settings.backend != backend:
        backend, options = settings.backend, {}
    return backend, plain_options({**options, **settings.options}, journal)


def patch(patches: Patches, _: ModuleType) -> None:
    """A backend that is overridden need not be installed."""
    compile_ = torch.compile

    @functools.wraps(compile_)
    def compile_with_known(*args: Any, **kwargs: Any) -> Any:
        if isinstance(name := kwargs.get("backend"), str) and name not in torch.compiler.list_backends(exclude_tags=()):
            kwargs |= {"backend": "eager", "options": None, "mode": None}
        return compile_(*args, **kwargs)

    patches.replace(torch, "compile", compile_with_known)


def for_graph(watch: GraphWatch) -> Callable[..., Any]:
    """A backend for dynamo. One that takes dynamo's graphs gets them as they are, and any other gets ours."""
    settings = _settings(watch)
    own = None if settings.precision or settings.cuda_graphs else open_backend(settings).for_dynamo()
    return own or (lambda *_: _LoweredGraph(watch, settings))


def for_program(watch: ProgramWatch) -> fx.GraphModule:
    """A module with the signature of the script's program, which runs the overriding build."""
    lowered = LoweredModel(watch.placed, watch.examples(), _settings(watch)).build()
    module = watch.new_module()
    type(module).forward = lambda _, *args, **kwargs: lowered(*args, **kwargs)  # type: ignore[method-assign]
    watch.floor, watch.record.lowered = lowered.rounding, lowered.compiled
    return module


def _settings(watch: Watch) -> Settings:
    for spec in watch.journal.settings.imports:
        import_module(spec)
    return watch.build.settings(watch.journal.settings, watch.journal.folder)


class _LoweredGraph:
    """It is built in its first call, with the weights as constants. If those change, they become inputs."""

    def __init__(self, watch: GraphWatch, settings: Settings) -> None:
        self._watch, self._settings = watch, replace(settings, device=settings.device or watch.build.device)
        self._built: dict[Hashable, LoweredModel] = {}
        self._weights: dict[int, Tensor] | None = None

    def __call__(self, *inputs: Any) -> Any:
        watch, inputs = self._watch, (*inputs, *self._watch.attributes)
        try:
            return self._call(inputs)
        except (InputError, Inconclusive) as error:  # it is our graph that cannot be made, and no build failed
            watch.first.refusal = Inconclusive(str(error))
            return watch.in_pytorch(inputs)

    def _call(self, inputs: Sequence[Any]) -> Any:
        watch, signature = self._watch, self._watch.signature
        if self._weights is None:
            self._weights = {at: inputs[at].detach().clone() for at in signature.weights}
        if not all(identical(inputs[at].detach(), weight) for at, weight in self._weights.items()):
            self._weights, self._built = {}, {}
        arguments = (*signature.arguments(inputs), *(inputs[at] for at in signature.weights if at not in self._weights))
        if (key := signature.constants(inputs)) not in self._built:
            described = signature.described(inputs, self._weights)
            module = saved_graph.with_weights(described, described["weights"], None)
            self._built[key] = LoweredModel(module, arguments, self._settings)
        lowered = self._built[key]
        needs_gradient = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        differentiable = watch.module(*_clones(inputs, signature.read_only_parameters)) if needs_gradient else None
        with torch.autocast(watch.build.device, enabled=False):  # the graph has the caller's autocast in it
            results = lowered(*pytree.tree_map_only(Tensor, Tensor.detach, arguments))
        watch.lowers_to(lowered.rounding)
        return results if differentiable is None else tuple(map(_with_gradient, results, differentiable))


def _clones(inputs: Sequence[Any], shared: set[int]) -> list[Any]:
    return [x.clone() if isinstance(x, Tensor) and at not in shared else x for at, x in enumerate(inputs)]


def _with_gradient(value: Any, differentiable: Any) -> Any:
    """The build's value with PyTorch's gradient, so that a script that trains goes on."""
    if not (isinstance(value, Tensor) and differentiable.requires_grad and value.shape == differentiable.shape):
        return value
    (result := differentiable.clone()).data.copy_(value)
    return result
