"""What the user would really run: their program, their calls in order, and what PyTorch gives for each."""

import json
import pickle
import random
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from trt_minimize.errors import InvalidTrial, summarize
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.binding import Arguments
from trt_minimize.frontend.imports import find_function, import_module
from trt_minimize.frontend.mixed import mixed_precision
from trt_minimize.frontend.moving import export, moved_module, moved_program
from trt_minimize.frontend.pt2 import load_pt2
from trt_minimize.frontend.results import Results, labelled, with_structure
from trt_minimize.graph.layout import floats_as, identical
from trt_minimize.graph.program import Bounds, Call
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
    in_memory: nn.Module | None = None  # one that cannot be pickled, whose trials must run in this process

    def load_module(self) -> nn.Module:
        """As it was saved, with no cast."""
        if self.in_memory:
            device = next((x.device for x in self.in_memory.parameters()), torch.device("cpu"))
            return moved_module(self.in_memory, device, share_parameters=False)
        assert self.module
        sys.path += (entry for entry in self.search_path if entry not in sys.path)
        with _loading_our_copy():
            for spec in self.code:
                import_module(spec)
            module: nn.Module = torch.load(self.module, weights_only=False)
        return module

    @property
    def has_module(self) -> bool:
        return bool(self.module or self.in_memory)


@dataclass(frozen=True, eq=False)
class Case:
    folder: Path
    device: torch.device
    names: tuple[str, ...]  # of the leaves of a call's arguments; with none, they are numbered
    calls: tuple[Call, ...] = ()
    labels: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by `Call.values`: see `Results`
    dynamic: Mapping[str, Mapping[int, Bounds]] = field(default_factory=dict)
    rounding: torch.dtype = torch.float32  # the lowest precision anywhere in the model
    saved: SavedModel = SavedModel()
    output_layout: str = ""  # the pytree of its outputs as JSON, if that can be written
    part: bool = False  # one graph of a larger program, which may well give only zeros
    cpu_inputs: tuple[int, ...] = ()  # the arguments of such a graph that the user's build is given on the CPU
    specialized: bool = False  # each value of an integer argument gets a build of its own
    task: str | Callable[..., Any] | None = None  # it is called with the model, in place of the model
    is_structured: bool = False  # Python code puts a result together on both sides, so all of it is compared
    is_stateful: bool = False  # a result depends on the calls before it
    unquantized: bool = False  # the reference has its quantizers off
    floor: torch.dtype | None = None  # the lowest precision of the shipped file that is being judged
    finer: Mapping[torch.dtype | None, list[str]] = field(default_factory=dict)  # the results with another floor
    random: frozenset[str] = frozenset()  # the labels of the results that PyTorch itself does not repeat
    onnx_outputs: tuple[str, ...] = ()  # if the model is an ONNX file
    is_quantized_onnx: bool = False
    weight_bytes: int = 0
    seconds: float = 0.0  # that PyTorch took for all the calls
    variant: int = 0  # tells apart the cases that `Runner.with_case` makes of one

    @property
    def output_modules(self) -> list[str]:
        """Importing these registers the types of the model's outputs."""
        return sorted(set(re.findall(r'"type": "([\w.]+)\.\w+"', self.output_layout)) - {"builtins"})

    @property
    def output_keys(self) -> list[str]:
        """Those of a model that gives a flat dict."""
        with suppress(ValueError, TypeError):
            layout = json.loads(self.output_layout)[1]
            if all(each["type"] is None for each in layout["children_spec"]):
                return [key for key in json.loads(layout["context"]) if isinstance(key, str)]
        return []

    def varying_integers(self) -> list[str]:
        """The inputs of a captured graph that are Python integers."""
        given = self.named(self.arguments(self.calls[0])) if self.part else {}
        return [name for name, value in given.items() if type(value) is int]

    def arguments_file(self, call: Call) -> Path:
        return self.folder / f"arguments-{call.values}.pt"

    def save_arguments(self, call: Call, arguments: Arguments) -> None:
        _save(arguments, self.arguments_file(call))

    def save_returned(self, call: Call, truth: Any, value: Any) -> None:
        """Keep the sample's labels and what the task returned, for the metrics."""
        if truth is not None or self.task:
            _save((truth, on_cpu(value) if self.task else None), self.folder / f"returned-{call.values}.pt")

    def returned(self, call: Call) -> tuple[Any, Any]:
        path = self.folder / f"returned-{call.values}.pt"
        return torch.load(path, weights_only=False) if path.exists() else (None, None)

    def call(self, model: Callable[..., Any], arguments: Arguments, sample: str) -> tuple[Results, Any]:
        """Call the model or its task. Gives its results, with the inputs that it wrote to, and what it returned."""
        inputs = {name: x for name, x in self.named(arguments).items() if isinstance(x, Tensor)}
        before = {name: tensor.clone() for name, tensor in inputs.items()}
        value = self.run(model, arguments, sample)
        written = {f"input {name}": x for name, x in inputs.items() if not identical(x, before[name])}
        return (with_structure if self.is_structured else labelled)(value) | written, value

    def run(self, model: Callable[..., Any], arguments: Arguments, sample: str) -> Any:
        if not self.task:
            return model(*arguments[0], **arguments[1])
        with _seeded(sample, self.device):
            task = find_function(self.task) if isinstance(self.task, str) else self.task
            return task(model, *arguments[0], **arguments[1])

    def arguments(self, call: Call, cast: bool = False) -> Arguments:
        """A fresh copy, with the strides and the shared storage that the user gave."""
        arguments: Arguments = torch.load(self.arguments_file(call), weights_only=False)
        dtype = self.saved.cast if cast else None
        if dtype is None:
            return arguments
        leaves, layout = pytree.tree_flatten(arguments)
        low = floats_as(dtype, leaves)
        chosen = zip(leaves, low, self.saved.already_cast or [True] * len(leaves), strict=True)
        cast_ones: Arguments = pytree.tree_unflatten([new if is_cast else old for old, new, is_cast in chosen], layout)
        return cast_ones

    def named(self, arguments: Arguments) -> dict[str, Any]:
        leaves = pytree.tree_leaves(arguments)
        return dict(zip(self.names or map(str, range(len(leaves))), leaves, strict=True))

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
        """What the build of that name gave in the call at `index`."""
        return TensorStore(self.folder / f"kept-{build}-{self.variant}-{index}", self.device)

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
        if not saved.has_module:
            return self.load_program().module(check_guards=False)
        module = saved.load_module()
        if saved.cast and saved.in_fp32:
            return mixed_precision(module, saved.cast, saved.in_fp32, saved.fp32_outputs)
        return module.to(saved.cast) if saved.cast and saved.already_cast is None else module

    def load_reference(self) -> nn.Module:
        """The model as PyTorch ran it for the expected results."""
        saved = self.saved
        module = replace(self, saved=replace(saved, cast=None)).load_module()
        module = module if saved.already_cast is None else module.float()
        return modelopt.switch_off(module) if self.unquantized else module

    def load_program(self) -> ExportedProgram:
        saved = self.saved
        if saved.program is None:
            module = self.load_module()
        else:
            with _loading_our_copy():
                program = moved_program(load_pt2(saved.program, self.device), self.device, True, saved.any_strides)
            if not saved.ranged:
                return program
            module = program.module(check_guards=False)
        return export(module, self.example(), (self.dynamic.get(name, {}) for name in self.names))


def on_cpu(value: Any) -> Any:
    """With a copy of each tensor, since a view would be saved with all that it is a view of."""
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)


def _save(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(value, file, pickle_module=cloudpickle)


@contextmanager
def _loading_our_copy() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise InvalidTrial(f"trt-minimize cannot load its own copy of the model: {summarize(error)}") from error


@contextmanager
def _seeded(sample: str, device: torch.device) -> Iterator[None]:
    """A task that draws random numbers gets the same ones for a sample in each run."""
    seed, before = zlib.crc32(sample.encode()), (random.getstate(), numpy.random.get_state())
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
                set_seed(seed)
            yield
    finally:
        random.setstate(before[0])
        numpy.random.set_state(before[1])
