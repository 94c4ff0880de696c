"""A model made ready for trials: its graph, what is known of each value, and where the recorded values lie."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.graph.capture import ASSERTS, Origin
from trt_minimize.graph.ir import GETITEM, Graph, Node
from trt_minimize.store.tensors import TensorStore

Bounds = tuple[int, int, int]  # the min, opt and max of one dynamic dimension
Reader = Callable[[str], Tensor]
_READS_STRIDES = ("aten.as_strided", "prims.as_strided")


@dataclass(frozen=True)
class Value:
    """A tensor or a number that the graph takes or computes, as the first sample had it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    contiguous: bool = True
    dense: bool = True  # contiguous and alone in its storage, so that a copy has the same offset too
    number: bool = False  # a Python number in the graph; a 0-d tensor when it is stored or crosses a cut
    holdable: bool = True  # survives the cast to the hunt's precision, in every sample
    dynamic: Mapping[int, Bounds] = field(default_factory=dict)  # the dimensions that are
    data_dependent: bool = False  # some size depends on the values of the inputs


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    values: Mapping[str, Value]  # tuples have no entry; their elements do
    origins: Mapping[str, Origin]
    samples: tuple[str, ...]
    folder: Path
    device: torch.device
    precision: torch.dtype | None

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.graph.nodes}

    @cached_property
    def position(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.nodes)}

    @cached_property
    def users(self) -> Mapping[str, list[str]]:
        users = defaultdict(list)
        for node in self.graph.nodes:
            for operand in node.operands:
                users[operand].append(node.name)
        return users

    @cached_property
    def constants(self) -> frozenset[str]:
        return constant_values(self.graph)

    @cached_property
    def helpers(self) -> frozenset[str]:
        """Size arithmetic and its asserts. They are never suspects: each cut gets its own copy of those it needs."""
        return frozenset(
            node.name
            for node in self.graph.nodes
            if node.op in ASSERTS or node.op.startswith("aten.sym_") or (":" in node.op and node.op != GETITEM)
        )

    @cached_property
    def is_dynamic(self) -> bool:
        return any(self.values[name].dynamic for name in self.graph.inputs)

    @cached_property
    def units(self) -> tuple[tuple[str, ...], ...]:
        """The smallest sets of nodes that can be cut out, in the order of their last nodes."""
        leader = {name: name for name in self.nodes if name not in self.helpers}

        def find(name: str) -> str:
            while leader[name] != name:
                leader[name] = leader[leader[name]]
                name = leader[name]
            return name

        for name in leader:
            for operand in self.nodes[name].operands:
                if operand in leader and not self._can_cut(operand, self.nodes[name]):
                    leader[find(operand)] = find(name)
        groups = defaultdict(list)
        for name in leader:
            groups[find(name)].append(name)
        return tuple(sorted(map(tuple, groups.values()), key=lambda unit: self.position[unit[-1]]))

    def _can_cut(self, producer: str, consumer: Node) -> bool:
        value = self.values.get(producer)
        if value is None or not value.holdable:
            return False
        if producer in self._strided and (consumer.op.startswith(_READS_STRIDES) or consumer.name in self._strided):
            return False
        return not value.dtype.is_complex or producer in self.constants

    @cached_property
    def _strided(self) -> set[str]:
        """The runs of views that end in an op that reads strides. A copy of one would read differently."""
        found: set[str] = set()
        for node in reversed(self.graph.nodes):
            if node.op.startswith(_READS_STRIDES) or node.name in found:
                found.update(name for name in node.operands if name in self.values and not self.values[name].dense)
        return found

    def listed(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that a report may name, in order."""
        real = (name for name in names if name not in self.helpers and self.nodes[name].op != GETITEM)
        return sorted(real, key=self.position.__getitem__)

    def nbytes(self, names: Iterable[str]) -> int:
        """The size of those of `names` that are tensors."""
        values = (self.values[name] for name in names if name in self.values)
        return sum(math.prod(value.shape) * value.dtype.itemsize for value in values)

    def shelf(self, name: str) -> TensorStore:
        return TensorStore(self.folder / name, self.device)

    def reader(self, sample: int, *, twin: bool = False) -> Reader:
        """Reads recorded values, a fresh copy each time. A twin is a second sample of the same shapes."""
        constants, own = self.shelf("constants"), self.shelf(sample_shelf(sample, twin=twin))
        return lambda name: (constants if name in self.constants else own)[name]

    def unboxed(self, read: Reader) -> Callable[[str], Any]:
        """`read` as nodes need it, with numbers as numbers."""
        return lambda name: read(name).item() if self.values[name].number else read(name)


def sample_shelf(sample: int, *, twin: bool = False) -> str:
    return f"{'twin' if twin else 'sample'}-{sample}"


def constant_values(graph: Graph) -> frozenset[str]:
    """The weights, and whatever is computed from them alone."""
    found = set(graph.constants)
    for node in graph.nodes:
        if found.issuperset(node.operands):
            found.add(node.name)
    return frozenset(found)


def boxed(value: Any) -> Any:
    """A number as the 0-d tensor that stands for it outside a graph; anything else as it is."""
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float32)
    return torch.tensor(value) if isinstance(value, int) else value
