"""What a backend is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram

from trt_minimize.errors import InvalidTrial, summarize
from trt_minimize.frontend.case import Case
from trt_minimize.graph.capture import Origin
from trt_minimize.graph.ir import tag_of
from trt_minimize.graph.shapes import sizes
from trt_minimize.report.model import Departure, OnnxNode, Stage
from trt_minimize.settings import RULES

SYNCHRONIZED = "synchronize streams"  # an option of ours: wait for the GPU before and after each engine
IsRight = Callable[[Callable[..., Any]], bool]  # it calls a model, and raises what that raises


@dataclass(frozen=True, eq=False)
class Source:
    """A graph to lower. The backend may change it."""

    module: fx.GraphModule
    inputs: Sequence[Tensor]  # examples, at the opt shapes
    dynamic: Sequence[Mapping[int, tuple[int, int]]] = ()  # for each input: a dimension -> its min and max
    partial: bool = False  # only a part of the model
    origins: Mapping[str, Origin] = field(default_factory=dict)  # by the tags of the nodes

    @cached_property
    def exported(self) -> ExportedProgram:
        shapes = [{d: Dim.AUTO(min=low, max=high) for d, (low, high) in dims.items()} for dims in self.dynamic]
        try:
            program = torch.export.export(self.module, tuple(self.inputs), dynamic_shapes=shapes or None, strict=False)
        except Exception as error:
            raise InvalidTrial(f"torch.export cannot trace it: {summarize(error)}") from error
        for node in program.graph.nodes:
            if (origin := self.origins.get(tag_of(node) or "")) and origin.stack:
                node.meta["nn_module_stack"] = dict(origin.stack)
        return program

    def traced_inputs(self) -> list[Any]:
        """The inputs as export saw them: fake tensors, with symbolic sizes where they stayed dynamic."""
        names = set(self.exported.graph_signature.user_inputs)
        return [node.meta["val"] for node in self.exported.graph.find_nodes(op="placeholder") if node.name in names]

    def stays_dynamic(self) -> bool:
        traced = zip(self.traced_inputs(), self.dynamic, strict=True)
        return all(not isinstance(sizes(example)[dim], int) for example, dims in traced for dim in dims)


@dataclass
class Lowered:
    """A backend that builds in the first call fills in the last two fields then."""

    run: Callable[..., Any]
    compiled: bool = True  # False if the backend handed everything back to PyTorch
    left: frozenset[str] = frozenset()  # tags of the nodes that PyTorch still runs, in whole or in part


@dataclass(frozen=True)
class Rewrite:
    """One of the backend's own transformations of a graph."""

    stage: str  # "decomposition" or "lowering_pass"
    name: str | None
    apply: Callable[[], fx.GraphModule]  # gives the graph after this step; call the steps in order, once each


@dataclass(frozen=True)
class Snippet:
    """Code for a reproducer. `body` sets `lowered` from the `ExportedProgram` `program` and the tuple `inputs`."""

    imports: tuple[str, ...]
    body: tuple[str, ...]
    guard: Callable[[], Any] | None = None  # a context manager, which turns a logged failure into an exception
    helpers: tuple[Callable[..., Any], ...] = ()  # the functions and classes of ours that `body` calls
    files: Mapping[str, str] = field(default_factory=dict)  # to put beside the script
    runtime: str = ""  # code that opens the ONNX file at `path`
    command: str = ""  # it runs the ONNX file that the script writes


@dataclass(frozen=True)
class Traits:
    """What a hunt needs to know of its backend. Unlike the backend, it can leave the worker."""

    environment: dict[str, Any] = field(default_factory=dict)
    rounding: torch.dtype | None = None  # a precision to which the backend lowers floats on its own, outputs included
    rules: tuple[str, ...] = RULES  # the exceptions to the tolerance that apply to it
    times_kernels: bool = True  # its builder may choose kernels by timing them, which other work would disturb
    on_build_error: str = ""  # a note for a hunt whose build fails
    call: Callable[[Mapping[str, Any]], str] | None = None  # the code by which users build a model with some options
    notes: tuple[str, ...] = ()  # on the options that it was given
    workarounds: tuple[tuple[str, Any], ...] = ()  # compile options that fix some faults, cheapest first
    rounding_workarounds: tuple[str, ...] = ()  # those of them that make it round less
    for_fp32: tuple[str, ...] = ()  # and those without which it computes fp32 no better than fp16
    exclusion_option: str | None = None  # the option that lists ops to leave to PyTorch
    fp32_option: str | None = None  # the option that lists patterns of modules which its autocast leaves alone
    other_runtime: tuple[str, Any] | None = None  # the option that picks another runtime, if there is one
    for_races: tuple[tuple[str, Any], ...] = ()  # options that may fix a fault which only some calls show
    defaults: tuple[tuple[str, Any], ...] = ()  # of the options that the user has changed
    detours: tuple[str, ...] = ()  # those of them that pick another way round a node's fault, and so are no cause


class Backend(ABC):
    traits: Traits
    unwraps = False  # it wants a graph with one output to return that bare, not in a tuple
    keeps_parameters = True  # its graphs hold the model's parameters as such, and not as buffers

    @abstractmethod
    def build(self, case: Case, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        """Compile the user's own program, as they would. The result is called as their model is."""

    @abstractmethod
    def lower(self, source: Source, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        """Compile `source` with `options` added to the hunt's own. Any exception is a build error."""

    def for_dynamo(self) -> Callable[..., Any] | None:
        """This backend as `torch.compile` would call it, if it takes the graphs that dynamo traces."""
        return None

    def just_in_time(self, function: Callable[..., Any]) -> Lowered | None:
        """`function` under `torch.compile` with this backend, if that is a way in which users call it."""
        return None

    def rewrites(self, source: Source) -> Iterator[Rewrite]:
        """The steps that precede code generation, where the backend has such steps."""
        return iter(())

    def departure(self, build: Callable[[], object]) -> Departure | None:
        """What goes wrong inside a build that fails, if the backend lets that be seen. Its nodes are tags."""
        return None

    def save(
        self,
        program: ExportedProgram,
        example: Any,
        names: Sequence[str],
        options: Mapping[str, Any],
        fallback: Collection[str],
        path: Path,
    ) -> None:
        """Write `program`, with the nodes tagged `fallback` in PyTorch. `names` are those of its flat inputs."""
        torch.export.save(program, path)

    def snippet(self, cuda_graphs: str | None, dynamic: bool) -> Snippet | None:
        """None if the backend exists only in this process."""
        return None


class Runtime(Protocol):
    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]: ...

    def fused_layers(self) -> list[list[str]]:
        """The names of the ONNX nodes in each layer that was built, where the runtime tells."""

    def layer_times(self, inputs: Mapping[str, Tensor]) -> list[tuple[list[str], float]]:
        """After a call with these inputs: the ONNX nodes and the milliseconds of each layer, if it has a profiler."""


class Exporter(Backend):
    """It writes the whole model as one ONNX file and builds that, so it can leave no node to PyTorch."""

    device: torch.device  # of the reference, to which results are moved

    @abstractmethod
    def open(self, path: Path, options: Mapping[str, Any], profile: Mapping[str, Any] | None = None) -> Runtime:
        """Build a file, with `options` added to the hunt's own. `profile` has the min, opt and max shapes by input."""

    @abstractmethod
    def just_in_time(self, function: Callable[..., Any], folder: Path | None = None) -> Lowered:
        """The exports are kept in `folder`, and those that are already there are taken for this function's."""

    @abstractmethod
    def export(self, case: Case, path: Path) -> None:
        """Write the file that `build` builds."""

    @abstractmethod
    def onnx_nodes(self, program: ExportedProgram) -> Mapping[str, list[OnnxNode]]:
        """What each node becomes. It is empty if the exporter keeps no record of that."""

    @abstractmethod
    def op_types(self, source: Source) -> list[OnnxNode]:
        """What a cut becomes. The nodes have no names, since those would not be the names in the user's file."""

    @abstractmethod
    def stage_at_fault(self, source: Source, is_right: IsRight) -> tuple[Stage, str]:
        """For a cut that fails: the stage, and a sentence on it."""
