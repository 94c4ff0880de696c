"""The model with each part that is called lowered. A hunt judges this very module, and `apply_fix` returns it.

A part is a module, or a method such as `encode`, by its path in the model.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from trt_minimize import torch_private
from trt_minimize.backends import open_backend
from trt_minimize.backends.base import Backend, Exporter, Lowered
from trt_minimize.errors import InvalidTrial, no_room, summarize
from trt_minimize.executor.reply import counters
from trt_minimize.frontend import modelopt, saved_graph
from trt_minimize.frontend.device import choose_device
from trt_minimize.frontend.dynamo_inputs import Signature, lifted
from trt_minimize.frontend.mixed import mixed_precision
from trt_minimize.frontend.moving import moved_module
from trt_minimize.frontend.parts import wrap_part
from trt_minimize.frontend.tracing import NotExportable
from trt_minimize.graph.capture import DTYPES
from trt_minimize.report.model import Changes
from trt_minimize.runtime.model import LoweredModel
from trt_minimize.settings import Settings
from trt_minimize.torch_private import pytree

Compiled = Lowered | LoweredModel  # each knows whether the backend took anything
Function = Callable[..., Any]


def in_low_precision(model: nn.Module, settings: Settings, changes: Changes) -> nn.Module:
    """A copy in the precision that is to be shipped, which PyTorch still runs."""
    model = moved_module(model, choose_device(settings), share_parameters=False)
    for path in changes.unquantized_modules:
        modelopt.switch_off(model.get_submodule(path))
    if not settings.precision or changes.casts_graphs:
        return model
    return mixed_precision(
        model.float(),
        DTYPES[settings.precision],
        changes.fp32_modules,
        changes.fp32_outputs,
        changes.parts,
        changes.multiplying,
        not changes.low_precision_results,
    )


def for_graphs(settings: Settings, changes: Changes) -> Settings:
    """The settings with which each graph of the model that `in_low_precision` gives is built and judged."""
    return replace(
        settings.under_compile(),
        options={**settings.under_compile().options, **changes.options},
        precision=settings.precision if changes.casts_graphs else None,
        reference=None,
        metrics={},
        built=None,
        built_parts={},
        task=None,
        labels=None,
        holdout=0,
        sweep=False,
        save_fix=None,
        trust_inputs=True,
    )


def lowered(
    model: nn.Module, settings: Settings, changes: Changes, backend: Backend | None = None, exports: Path | None = None
) -> tuple[nn.Module, list[Compiled]]:
    """Gives the model, and a list that grows as first calls build its parts.

    `backend` replaces the settings' own. The folder `exports` keeps the ONNX files for the next build of the same.
    """
    model, own = in_low_precision(model, settings, changes), for_graphs(settings, changes)
    by_graph = bool(changes.pytorch_sites or changes.functional or own.precision or own.cuda_graphs or backend)
    if not (settings.compiler.compiles or by_graph):
        return model, [Lowered(model)]
    compiler, builds, numbers = backend or open_backend(own), list[Compiled](), itertools.count()

    def lower_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Function:
        return _LoweredGraph(graph, inputs, own, Changes(pytorch_sites=changes.pytorch_sites), compiler, builds)

    def just_in_time(function: Function) -> Lowered | None:
        if exports and isinstance(compiler, Exporter):
            return compiler.just_in_time(function, exports / str(next(numbers)))
        return compiler.just_in_time(function)

    def lower(function: Function) -> Function:
        in_graphs = torch_private.compile_always(function, backend=lower_graph)
        if by_graph or not (build := just_in_time(function)):
            return in_graphs
        counters.builds += 1
        builds.append(build)
        if not settings.compiler.exports:
            return build.run
        return lambda *args, **kwargs: (build.run if is_plain((args, kwargs)) else in_graphs)(*args, **kwargs)

    is_traced = own.options.get("dynamo") is False
    return compiling_parts(model, changes.parts, lower, nullcontext if is_traced else modelopt.exporting), builds


def is_plain(arguments: Any) -> bool:
    """An object such as a cache of keys and values cannot be the input of an ONNX file."""
    leaves = pytree.tree_leaves(arguments, is_leaf=lambda each: not isinstance(each, tuple | list | dict))
    return all(isinstance(each, Tensor | int | float | str | None) for each in leaves)


def compiling_parts(
    model: nn.Module,
    parts: Sequence[str],
    lower: Callable[[Function], Function],
    exporting: Callable[[], Any] = modelopt.exporting,
) -> nn.Module:
    """`exporting` gives the mode in which the parts run. A part that another one calls is lowered within that."""
    running = [False]

    def call(compiled: Function, function: Function, *args: Any, **kwargs: Any) -> Any:
        if running[0]:
            return function(*args, **kwargs)
        running[0] = True
        try:
            with exporting():
                return compiled(*args, **kwargs)
        finally:
            running[0] = False

    for part in parts:
        wrap_part(model, part, lambda function: functools.partial(call, lower(function), function))
    return model


class _LoweredGraph:
    """One of dynamo's graphs as one of ours, with its weights as constants."""

    def __init__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        settings: Settings,
        changes: Changes,
        backend: Backend,
        builds: list[Compiled],
    ) -> None:
        module, self._attributes = lifted(graph)
        self._signature = Signature(module, [*inputs, *self._attributes], choose_device(settings).type)
        self._settings, self._changes, self._backend, self._builds = settings, changes, backend, builds
        self._built: dict[Hashable, Function] = {}

    def __call__(self, *inputs: Any) -> Any:
        signature, inputs = self._signature, (*inputs, *self._attributes)
        arguments, weights = signature.arguments(inputs), {at: inputs[at] for at in signature.weights}
        if (key := (signature.constants(inputs), *map(id, weights.values()))) not in self._built:
            described = signature.described(inputs, pytree.tree_map_only(Tensor, Tensor.detach, weights))
            self._built[key] = self._build(saved_graph.with_weights(described, described["weights"], None), arguments)
        with torch.autocast(choose_device(self._settings).type, enabled=False):  # the graph has the caller's in it
            return self._built[key](*arguments)

    def _build(self, module: fx.GraphModule, arguments: tuple[Any, ...]) -> Function:
        """A graph that cannot be exported has no node to leave to PyTorch, so the backend gets it as it is."""
        try:
            model = LoweredModel(module, arguments, self._settings, self._changes, backend=self._backend)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or no_room(error):
                raise
            build = self._backend.just_in_time(module) if isinstance(error, NotExportable) else None
            if build is None:
                raise InvalidTrial(f"a graph cannot be prepared for the backend: {summarize(error)}") from error
            counters.builds += 1
            self._builds.append(build)
            return torch_private.specializing_integers(build.run)
        self._builds.append(model)
        return model
