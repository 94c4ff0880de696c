"""A model made ready for trials: its graph, what is known of each value, and where the recorded values lie."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.graph import ir
from trt_minimize.graph.capture import ASSERTS, Origin
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.ir import (
    GETITEM,
    LAYOUT,
    RESHAPE,
    Graph,
    Node,
    ancestry,
    execute,
    quantization_is_simulated,
    refs,
)
from trt_minimize.store.log import digest
from trt_minimize.store.tensors import TensorStore

Bounds = tuple[int, int, int]  # the min, opt and max of one dynamic dimension
Reader = Callable[[str], Tensor]
_READS_STRIDES = ("aten.as_strided", "prims.as_strided")


@dataclass(frozen=True)
class Call:
    """One call of the model. Every build gets the same calls, in the same order."""

    sample: str
    values: int  # calls with the same number compute the same values, which are stored once
    fresh: bool = False  # the model's state starts anew here
    varied: bool = False  # the sample's values are changed, to show a build that ignores its inputs
    held_out: bool = False  # no plan of precisions may be tuned to it
    resized: bool = False  # it is varied in a size that is declared dynamic, so the build must not raise
    is_extra: bool = False  # it only gives a race one more chance to show, so it is not made after a miss


@dataclass(frozen=True)
class Value:
    """A tensor or a number that the graph takes or computes, as the first sample had it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    contiguous: bool = True
    dense: bool = True  # contiguous and alone in its storage, so that a copy has the same offset too
    number: bool = False  # a Python number in the graph; a 0-d tensor when it is stored or crosses a cut
    representable: bool = True  # survives the cast to the hunt's precision, in every sample
    dynamic: Mapping[int, Bounds] = field(default_factory=dict)  # the dimensions that are
    data_dependent: bool = False  # some size depends on the values of the inputs

    @classmethod
    def of(cls, value: Any) -> "Value":
        tensor = boxed(value)
        dense = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        return cls(tensor.dtype, tuple(tensor.shape), tensor.is_contiguous(), dense, tensor is not value)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    values: Mapping[str, Value]  # tuples have no entry; their elements do
    origins: Mapping[str, Origin]
    weights: Mapping[str, str]  # these five are as in `Capture`
    parameters: Mapping[str, bool]
    state: tuple[str, ...]
    results: tuple[Any, ...]
    mutations: Mapping[str, str]
    calls: tuple[Call, ...]
    folder: Path
    device: torch.device
    precision: torch.dtype | None
    follows: frozenset[str] = frozenset()  # the user's nodes that give the model's own dtype, whatever it is
    unquantized: bool = False  # its values were recorded with every quantizer off
    stored: frozenset[int] = frozenset()  # the `Call.values` of which all are on disk, and not only the ends
    room: int = 0  # for so many of those
    cut_calls: frozenset[int] | None = None  # the indices of the calls on which cuts are tried, if not all
    spared: frozenset[int] = frozenset()  # those of the calls in which a search counts only a gross error
    original: bool = False  # the user's own graph, with its in-place writes, and not the functional form
    bases: Mapping[str, str] = field(default_factory=dict)  # a value in written memory -> the first value in it
    writes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # a node -> the bases that it overwrites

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
        return frozenset(self.graph.constants) if self.original else constant_values(self.graph)

    @cached_property
    def aliases(self) -> frozenset[str]:
        """Views of memory that some node writes. An engine would copy one, so each cut takes its own."""
        return frozenset(n for n in self.nodes if self.bases.get(n, n) != n and n not in self.writes)

    @cached_property
    def predecessors(self) -> dict[str, tuple[str, ...]]:
        """What must run before each node: its operands, and the writes and reads of memory that it must follow."""
        writer: dict[str, str] = {}
        readers: dict[str, list[str]] = defaultdict(list)
        found = {}
        for node in self.graph.nodes:
            touched = [self.bases[name] for name in node.operands if name in self.bases]
            found[node.name] = (*node.operands, *(writer[base] for base in touched if base in writer))
            for base in self.writes.get(node.name, ()):
                found[node.name] += tuple(readers.pop(base, ()))
                writer[base] = node.name
            for base in touched:
                readers[base].append(node.name)
        return found

    @cached_property
    def digest(self) -> str:
        """Equal for graphs in which each name means the same node, whatever their weights and sizes are."""
        listed = (self.nodes[name] for name in self.listed(self.nodes))
        return digest(
            [
                (node.name, "view" if node.is_view or node.op == RESHAPE else node.op, self.origins[node.name].module)
                for node in listed
            ]
        )[:12]

    def is_tensor(self, name: str) -> bool:
        return name in self.values and not self.values[name].number

    def is_layout(self, name: str) -> bool:
        """Whether the node stands for the strides of an input."""
        return self.original and self.nodes[name].op == LAYOUT and self.origins[name].name in self.graph.inputs

    def outside_writes(self, name: str) -> list[str]:
        """The inputs and buffers that the node overwrites."""
        return [base for base in self.writes.get(name, ()) if base in self.graph.inputs]

    @cached_property
    def shown(self) -> frozenset[str]:
        """The outputs that reach the model's caller: all but the state that no later result depends on."""
        found = {*refs(self.results), *(out for target, out in self.mutations.items() if target not in self.state)}
        while more := {self.mutations[n] for n in ancestry(self.graph.nodes, found) & self.mutations.keys()} - found:
            found |= more
        return frozenset(found)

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

    @cached_property
    def unit_of(self) -> dict[str, int]:
        return {name: index for index, unit in enumerate(self.units) for name in unit}

    def _can_cut(self, producer: str, consumer: Node) -> bool:
        value = self.values.get(producer)
        if value is None or not value.representable or producer in self.quantized:
            return False
        if producer in self._strided and (consumer.op.startswith(_READS_STRIDES) or consumer.name in self._strided):
            return False
        return not value.dtype.is_complex or producer in self.constants

    @cached_property
    def quantized(self) -> frozenset[str]:
        """Quantized values, and views and casts of them. A backend fuses each with its readers into one kernel."""
        found: set[str] = set()
        for node in self.graph.nodes:
            if node.is_quantization or (node.is_aliasing and not found.isdisjoint(node.operands[:1])):
                found.add(node.name)
        return frozenset(found)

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
        return sum(self.values[name].nbytes for name in names if name in self.values)

    def store(self, name: str) -> TensorStore:
        return TensorStore(self.folder / name, self.device)

    def weight(self, name: str) -> Tensor:
        """A fresh copy of a weight, or of a buffer's first value."""
        return self.store("weights")[self.weights[name]]

    def reader(self, call: Call) -> Reader:
        """Reads the values of a call, a fresh copy each time.

        Those that were not stored are computed again, in one pass for as long as they are read in order.
        """
        computed: Iterator[tuple[str, Tensor]] = iter(())
        reached = len(self.nodes)

        def read(name: str) -> Tensor:
            nonlocal computed, reached
            store, key = self._locate(name, call)
            if key in store or name not in self.nodes:
                return store[key]
            if self.position[name] <= reached:
                computed = self._computed(call)
            reached = len(self.nodes)  # if a node raises, the pass is over
            with exactly():
                found = next(value for each, value in computed if each == name)
            reached = self.position[name]
            return found.clone()

        return read

    def with_stored(self, calls: Iterable[Call]) -> "Program":
        """Store all the values of these calls, for the many trials that will read them."""
        new = {call.values: call for call in calls if call.values not in self.stored}
        with exactly():
            for call in new.values():
                for name, value in self._computed(call):
                    store, key = self._locate(name, call)
                    if key not in store:
                        store[key] = value
        return replace(self, stored=self.stored.union(new)) if new else self

    def _computed(self, call: Call) -> Iterator[tuple[str, Tensor]]:
        def run_node(node: Node, read: Callable[[str], Any]) -> Any:
            is_off = self.unquantized and quantization_is_simulated(node.op)
            return read(node.operands[0]) if is_off else ir.call(node, read)

        values = execute(self.graph.nodes, self.unboxed(self.reader(call)), run_node)
        return ((name, boxed(value)) for name, value in values if name in self.values)

    def _locate(self, name: str, call: Call) -> tuple[TensorStore, str]:
        if name not in self.constants:
            return self.store(f"values-{call.values}"), name
        return (self.store("weights"), self.weights[name]) if name in self.weights else (self.store("constants"), name)

    @cached_property
    def distinct_calls(self) -> list[Call]:
        """The first call of each of the user's samples that has values of its own."""
        return list({call.values: call for call in reversed(self.calls) if not call.varied}.values())[::-1]

    def unboxed(self, read: Reader) -> Callable[[str], Any]:
        """`read` as nodes need it, with numbers as numbers."""
        return lambda name: read(name).item() if self.values[name].number else read(name)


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
