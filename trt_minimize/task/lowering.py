"""The model with each part that its task calls lowered. A hunt judges this very module, and `apply_fix` returns it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from trt_minimize import torch_private
from trt_minimize.backends import open_backend
from trt_minimize.backends.base import Lowered
from trt_minimize.errors import InputError
from trt_minimize.executor.reply import tally
from trt_minimize.frontend import modelopt, saved_graph, widening
from trt_minimize.frontend.mixed import mixed_precision
from trt_minimize.frontend.models import Model
from trt_minimize.frontend.moving import moved_module
from trt_minimize.frontend.subject import NotExportable, choose_device
from trt_minimize.graph.capture import DTYPES
from trt_minimize.observe.dynamo_inputs import Signature, lifted
from trt_minimize.report.model import Changes
from trt_minimize.runtime.model import LoweredModel
from trt_minimize.settings import Settings
from trt_minimize.task.census import replace_forward
from trt_minimize.torch_private import pytree

Build = Lowered | LoweredModel  # each knows whether the backend took anything


def as_module(model: Model, settings: Settings, device: torch.device) -> tuple[nn.Module, Settings]:
    """Beside a reference in fp32, a model that was given in half precision is that reference under a cast."""
    if not isinstance(model, nn.Module):
        if settings.precision or settings.reference:
            raise InputError(
                "on a task, on labels or on held-out samples, a model is cast module by module, and an exported "
                "program has no modules.\nPass the model as file.py:function."
            )
        model = model.module(check_guards=False)
    model, dtype = moved_module(model, device, share_parameters=True), widening.main_dtype(widening.weights_of(model))
    if dtype in widening.HALVES and (settings.reference or settings.precision):
        precision = settings.precision or widening.HALVES[dtype]
        return moved_module(model, device, False).float(), replace(settings, precision=precision)
    return model, settings


def narrowed(model: nn.Module, settings: Settings, changes: Changes) -> nn.Module:
    """A copy in the precision that is to be shipped, which PyTorch still runs."""
    model = moved_module(model, choose_device(settings), share_parameters=False)
    for path in changes.unquantized_modules:
        modelopt.switch_off(model.get_submodule(path))
    if not settings.precision:
        return model
    dtype = DTYPES[settings.precision]
    return mixed_precision(
        model.float(), dtype, changes.fp32_modules, changes.fp32_outputs, changes.parts, changes.multiplying
    )


def as_given(settings: Settings) -> Settings:
    """For a build of a model that is narrow already."""
    return replace(
        settings,
        precision=None,
        built=None,
        reference=None,
        metrics={},
        task=None,
        labels=None,
        holdout=0,
        trust_inputs=True,
    )


def lowered(model: nn.Module, settings: Settings, changes: Changes) -> tuple[nn.Module, list[Build]]:
    """The list grows as parts are built, which happens in their first calls."""
    model, own = narrowed(model, settings, changes), as_given(settings)
    if not settings.compiler.compiles:
        return model, [Lowered(model)]
    own = replace(own, options={**own.options, **changes.options}).under_compile()
    backend, builds, held = open_backend(own), list[Build](), Changes(pytorch_sites=changes.pytorch_sites)

    def by_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _LoweredGraph(graph, inputs, own, held, builds)

    def lower(forward: Callable[..., Any]) -> Callable[..., Any]:
        in_graphs = torch_private.compile_always(forward, backend=by_graph)
        if held.pytorch_sites or changes.functional or not (build := backend.just_in_time(forward)):
            return in_graphs
        tally.builds += 1
        builds.append(build)
        if not settings.compiler.exports:
            return build.run
        return lambda *args, **kwargs: (build.run if _is_plain((args, kwargs)) else in_graphs)(*args, **kwargs)

    is_traced = own.options.get("dynamo") is False
    return compiling_parts(model, changes.parts, lower, nullcontext if is_traced else modelopt.exporting), builds


def _is_plain(arguments: Any) -> bool:
    """An object such as a cache of keys and values cannot be the input of an ONNX file."""
    leaves = pytree.tree_leaves(arguments, is_leaf=lambda each: not isinstance(each, tuple | list | dict))
    return all(isinstance(each, Tensor | int | float | str | None) for each in leaves)


def compiling_parts(
    model: nn.Module,
    parts: Sequence[str],
    lower: Callable[..., Callable[..., Any]],
    exporting: Callable[[], Any] = modelopt.exporting,
) -> nn.Module:
    """`exporting` gives the mode in which the parts run."""
    for part in map(model.get_submodule, parts):

        def run(*args: Any, _compiled: Any = lower(part.forward), **kwargs: Any) -> Any:  # noqa: B008
            with exporting():
                return _compiled(*args, **kwargs)

        replace_forward(part, run)
    return model


class _LoweredGraph:
    """One of dynamo's graphs as one of ours, with its weights as constants."""

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], settings: Settings, held: Changes, builds: list[Build]
    ) -> None:
        module, self._attributes = lifted(graph)
        self._signature = Signature(module, [*inputs, *self._attributes], choose_device(settings).type)
        self._settings, self._held, self._builds = settings, held, builds
        self._built: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *inputs: Any) -> Any:
        signature, inputs = self._signature, (*inputs, *self._attributes)
        arguments, weights = signature.arguments(inputs), {at: inputs[at] for at in signature.weights}
        if (key := (signature.constants(inputs), *map(id, weights.values()))) not in self._built:
            described = signature.described(inputs, pytree.tree_map_only(Tensor, Tensor.detach, weights))
            module = saved_graph.with_weights(described, described["weights"], None)
            tally.builds += 1
            self._built[key] = self._build(module, arguments)
        with torch.autocast(choose_device(self._settings).type, enabled=False):  # the graph has the caller's in it
            return self._built[key](*arguments)

    def _build(self, module: fx.GraphModule, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        """A graph that cannot be exported has no node that could be held, so the backend gets it as it is."""
        try:
            self._builds.append(model := LoweredModel(module, arguments, self._settings, self._held))
        except NotExportable:
            if not (build := open_backend(self._settings).just_in_time(module)):
                raise
            self._builds.append(build)
            return torch_private.specializing_integers(build.run)
        return model
