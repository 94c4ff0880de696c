"""What the user would really run: their program, their calls in order, and what PyTorch gives for each."""

import pickle
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from trt_minimize.frontend.binding import Arguments
from trt_minimize.frontend.imports import import_module
from trt_minimize.frontend.mixed import mixed_precision
from trt_minimize.frontend.moving import export, moved_program
from trt_minimize.frontend.pt2 import load_pt2
from trt_minimize.graph.layout import floats_as, identical
from trt_minimize.graph.program import Bounds, Call, boxed
from trt_minimize.graph.resizing import Axis, Point, inputs_at
from trt_minimize.graph.shapes import opt_shape, resized
from trt_minimize.report.model import OnnxNode
from trt_minimize.store.tensors import TensorStore
from trt_minimize.torch_private import pytree

LATER_CALLS = 4  # an output is looked at again after this many more calls, or after the last


@dataclass(frozen=True)
class SavedModel:
    """Where a worker finds the user's model. It has one of the two paths, or both."""

    program: Path | None = None
    module: Path | None = None
    code: tuple[str, ...] = ()  # the modules and files that define its classes
    search_path: tuple[str, ...] = ()
    any_strides: bool = False  # as in `moved_program`
    ranged: bool = False  # the ranges of its dynamic sizes come from the samples or from --profile
    cast: torch.dtype | None = None  # the module and its inputs are cast, as `module.half()` would cast them
    already_cast: tuple[bool, ...] | None = None  # if the model is in that dtype as given: which inputs are too
    in_fp32: tuple[str, ...] = ()  # these two are for `mixed_precision`, which then takes the place of the cast
    fp32_outputs: tuple[str, ...] = ()

    def load_module(self) -> nn.Module:
        """As it was saved, with no cast."""
        assert self.module
        sys.path += (entry for entry in self.search_path if entry not in sys.path)
        for spec in self.code:
            import_module(spec)
        module: nn.Module = torch.load(self.module, weights_only=False)
        return module


@dataclass(frozen=True, eq=False)
class Case:
    folder: Path
    device: torch.device
    names: tuple[str, ...]  # of the leaves of a call's arguments
    calls: tuple[Call, ...] = ()
    labels: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by `Call.values`: see `observe`
    dynamic: Mapping[str, Mapping[int, Bounds]] = field(default_factory=dict)
    rounding: torch.dtype = torch.float32  # the lowest precision anywhere in the model
    saved: SavedModel = SavedModel()
    output_layout: str = ""  # the pytree of its outputs as JSON, if that can be written
    part: bool = False  # one graph of a larger program, which may well give only zeros
    cpu_inputs: tuple[int, ...] = ()  # the arguments of such a graph that the user's build is given on the CPU
    specialized: bool = False  # each value of an integer argument gets a build of its own

    @property
    def output_modules(self) -> list[str]:
        """Importing these registers the types of the model's outputs."""
        return sorted(set(re.findall(r'"type": "([\w.]+)\.\w+"', self.output_layout)) - {"builtins"})

    def varying_integers(self) -> list[str]:
        """The inputs of a captured graph that are Python integers."""
        given = self.named(self.arguments(self.calls[0])) if self.part else {}
        return [name for name, value in given.items() if type(value) is int]

    def arguments_file(self, call: Call) -> Path:
        return self.folder / f"arguments-{call.values}.pt"

    def save_arguments(self, call: Call, arguments: Arguments) -> None:
        with self.arguments_file(call).open("wb") as file:
            torch.save(arguments, file, pickle_module=cloudpickle)

    def arguments(self, call: Call, cast: bool = False) -> Arguments:
        """A fresh copy, with the strides and the shared storage that the user gave."""
        arguments: Arguments = torch.load(self.arguments_file(call), weights_only=False)
        dtype = self.saved.cast if cast else None
        if dtype is None:
            return arguments
        leaves, layout = pytree.tree_flatten(arguments)
        narrow = floats_as(dtype, leaves)
        chosen = zip(leaves, narrow, self.saved.already_cast or [True] * len(leaves), strict=True)
        cast_ones: Arguments = pytree.tree_unflatten([new if is_cast else old for old, new, is_cast in chosen], layout)
        return cast_ones

    def named(self, arguments: Arguments) -> dict[str, Any]:
        return dict(zip(self.names, pytree.tree_leaves(arguments), strict=True))

    def resized(self, point: Point, axes: Sequence[Axis], cast: bool = False) -> Arguments:
        """The first sample at other sizes."""
        leaves, layout = pytree.tree_flatten(self.arguments(self.calls[0], cast))
        inputs = inputs_at(point, axes, dict(zip(self.names, leaves, strict=True)))
        arguments: Arguments = pytree.tree_unflatten(inputs.values(), layout)
        return arguments

    def expected(self, call: Call) -> TensorStore:
        return TensorStore(self.folder / f"expected-{call.values}", self.device)

    def expected_later(self, index: int) -> TensorStore:
        """Those outputs of the call at `index` that PyTorch itself overwrites in later calls."""
        return TensorStore(self.folder / f"later-{index}", self.device)

    def reference(self, call: Call) -> dict[str, Tensor]:
        return {label: self.expected(call)[label] for label in self.labels[call.values]}

    def kept(self, build: str, index: int) -> TensorStore:
        """What the build of that name gave in the call at `index`. One without `cpu_inputs` may run beside it."""
        return TensorStore(self.folder / f"kept-{build}-{len(self.cpu_inputs)}-{index}", self.device)

    def keep_onnx_nodes(self, made: Mapping[str, list[OnnxNode]]) -> None:
        """Those of the first export, which is the user's own. They outlast a build that then fails."""
        with suppress(FileExistsError), (self.folder / "onnx-nodes.pickle").open("xb") as file:
            pickle.dump(made, file)

    def onnx_nodes(self) -> Mapping[str, list[OnnxNode]]:
        """What each of the user's nodes became."""
        with suppress(FileNotFoundError):
            return pickle.loads((self.folder / "onnx-nodes.pickle").read_bytes())  # type: ignore[no-any-return]
        return {}

    def example(self, cast: bool = True) -> Arguments:
        """What the model is built for."""
        leaves, layout = pytree.tree_flatten(self.arguments(self.calls[0], cast))
        for at, name in enumerate(self.names):
            if self.saved.ranged and self.dynamic.get(name):
                leaves[at] = resized(leaves[at], opt_shape(leaves[at].shape, self.dynamic[name]))
        example: Arguments = pytree.tree_unflatten(leaves, layout)
        return example

    def load_module(self) -> nn.Module:
        saved = self.saved
        if saved.module is None:
            return self.load_program().module(check_guards=False)
        module = saved.load_module()
        if saved.cast and saved.in_fp32:
            return mixed_precision(module, saved.cast, saved.in_fp32, saved.fp32_outputs)
        return module.to(saved.cast) if saved.cast and saved.already_cast is None else module

    def load_program(self) -> ExportedProgram:
        saved = self.saved
        if saved.program is None:
            module = self.load_module()
        else:
            program = moved_program(load_pt2(saved.program, self.device), self.device, True, saved.any_strides)
            if not saved.ranged:
                return program
            module = program.module(check_guards=False)
        return export(module, self.example(), (self.dynamic.get(name, {}) for name in self.names))


def observe(model: Callable[..., Any], arguments: Arguments, names: Sequence[str]) -> dict[str, Tensor]:
    """Call a model. Gives its outputs, and the inputs that it wrote to, labelled as "output 0" and "input x"."""
    inputs = {n: x for n, x in zip(names, pytree.tree_leaves(arguments), strict=True) if isinstance(x, Tensor)}
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    outputs = labelled(_opened(model(*arguments[0], **arguments[1]), {}))
    return outputs | {f"input {name}": x for name, x in inputs.items() if not identical(x, before[name])}


def _opened(result: Any, seen: dict[int, Any]) -> list[Any]:
    """Its leaves. In place of an array, or of an object such as a cache, come the tensors that it holds."""

    def opened(leaf: Any) -> Any:
        if isinstance(leaf, numpy.ndarray | numpy.generic) and leaf.dtype.kind in "biufc":
            return torch.from_numpy(numpy.array(leaf))
        if isinstance(leaf, Tensor | int | float | nn.Module | ModuleType | type | FunctionType) or id(leaf) in seen:
            return leaf
        seen[id(leaf)] = leaf
        names = [each.name for each in fields(leaf)] if is_dataclass(leaf) else sorted(getattr(leaf, "__dict__", ()))
        items = leaf.values() if isinstance(leaf, dict) else leaf if isinstance(leaf, list | tuple) else ()
        inside = _opened([*items, *(getattr(leaf, name, None) for name in names)], seen)
        return [each for each in pytree.tree_leaves(inside) if isinstance(each, Tensor)]

    return list(map(opened, pytree.tree_leaves(result)))


def labelled(result: Any) -> dict[str, Tensor]:
    leaves = (x for x in map(boxed, pytree.tree_leaves(result)) if isinstance(x, Tensor))
    return {f"output {at}": leaf for at, leaf in enumerate(leaves)}


def outputs_among(labels: Any) -> list[str]:
    return [label for label in labels if label.startswith("output")]
