"""An ONNX file beside its reference graph, in the smallest parts that can be cut out of both.

The reference of a file is the file itself in fp32, or the file that it was converted from. A unit has two forms that
read and give the same values: its own nodes, and the nodes by which the reference computes those values.
"""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trt_minimize.graph.onnx.alignment import is_data
from trt_minimize.graph.onnx.draft import Shape, declared_shape
from trt_minimize.graph.onnx.evaluate import Evaluator
from trt_minimize.graph.onnx.graph import CARRIERS, VIEWS, OnnxGraph, open_graph
from trt_minimize.graph.onnx.proto import quantizes
from trt_minimize.store.tensors import TensorStore


@dataclass(frozen=True)
class Unit:
    own: tuple[int, ...]
    nodes: tuple[int, ...]  # with those that only prepare its operands, which each of their readers has a copy of
    reads: tuple[str, ...]
    gives: tuple[str, ...]
    reference: tuple[int, ...]  # nodes of the reference graph
    reference_reads: Mapping[str, str]  # each value that those read -> the file's value that stands for it


@dataclass(frozen=True)
class Extent:
    """One value in each recorded call, and then at the corners of the user's profile."""

    shapes: tuple[tuple[int, ...], ...]
    sizes: tuple[tuple[Any, ...], ...]  # its elements, if they are a few sizes
    usual: int  # which of those a build is tuned to

    @property
    def axes(self) -> list[tuple[int, ...]] | None:
        """The sizes that each axis had. None if the rank varied."""
        return list(zip(*self.shapes, strict=True)) if len(set(map(len, self.shapes))) == 1 else None

    @property
    def is_steady(self) -> bool:
        """Whether it holds sizes that never changed, which a backend folds in the whole graph too."""
        return len(set(self.sizes)) == 1

    @property
    def profile(self) -> list[list[int]] | None:
        """The min, opt and max of its sizes or else of its shape, if those vary."""
        seen = self.sizes or self.shapes
        if len(set(seen)) == 1 or len(set(map(len, seen))) > 1:
            return None
        return [list(map(min, *seen)), list(seen[self.usual]), list(map(max, *seen))]


@dataclass(frozen=True, eq=False)
class Pair:
    folder: Path
    path: Path
    reference_path: Path
    evaluator: Evaluator  # that gets the reference graph right
    units: tuple[Unit, ...]
    partners: Mapping[str, str]  # each value at the edge of a unit -> that of the reference graph
    dtypes: Mapping[str, torch.dtype]  # that those values have in the file
    extents: Mapping[str, Extent]
    folded: frozenset[str]  # those that are the same in any call
    recorded: tuple[int, ...]  # as `Call.values`
    is_our_export: bool = False  # the reference graph was exported for this hunt
    swapped: tuple[int, ...] = ()  # where the file has each of the model's outputs, if not where they are read

    @property
    def file(self) -> OnnxGraph:
        return open_graph(self.path)

    @property
    def reference(self) -> OnnxGraph:
        return open_graph(self.reference_path)

    @property
    def is_converted(self) -> bool:
        return self.path != self.reference_path

    @cached_property
    def unit_of(self) -> dict[str, int]:
        return {name: at for at, unit in enumerate(self.units) for name in unit.gives}

    @cached_property
    def quantized(self) -> frozenset[int]:
        file = self.file
        return frozenset(at for at, unit in enumerate(self.units) if any(quantizes(file.op(n)) for n in unit.nodes))

    def values(self, call: int) -> TensorStore:
        """The reference's, by its own names."""
        return store_of(self.folder, call)

    def shape_of(self, name: str) -> Shape | None:
        """That of a value as the input of a cut. A size is dynamic if the file declares it so, or if it varied."""
        if name in self.file.inputs and (declared := declared_shape(self.file, name)) is not None:
            return declared
        if (axes := self.extents[name].axes) is None:
            return None
        return [sizes[0] if len(set(sizes)) == 1 else self._axis_names[sizes] for sizes in axes]

    def edges(self, units: Collection[int], of_reference: bool = False) -> tuple[list[str], list[str]]:
        """What these units read from the rest, and what they give to it or to the caller."""
        chosen = (self.units[at] for at in sorted(units))
        read = (name for unit in chosen for name in (unit.reference_reads.values() if of_reference else unit.reads))
        results = (name for at in sorted(units) for name in self.units[at].gives)
        return (
            [name for name in dict.fromkeys(read) if self.unit_of.get(name) not in units],
            [name for name in results if name in self.file.outputs or self._readers[name].difference(units)],
        )

    def inner_edges(self, units: Collection[int]) -> list[str]:
        """The values that these units pass to one another, in the order in which they are computed."""
        read = {name for at in units for name in self.units[at].reads}.difference(self.file.outputs)
        return [name for at in sorted(units) for name in self.units[at].gives if name in read]

    def touched(self, units: Collection[int]) -> set[str]:
        """All the values at the edges of these units."""
        return {name for at in units for name in (*self._read_by[at], *self.units[at].gives)}

    def readers_of(self, unit: int) -> list[int]:
        return sorted({at for name in self.units[unit].gives for at in self._readers[name]})

    def downstream(self, names: Iterable[str]) -> frozenset[int]:
        """The units that depend on these values."""
        reached, found = set(names), set()
        for at, unit in enumerate(self.units):
            if not reached.isdisjoint(self._read_by[at]):
                found.add(at)
                reached.update(unit.gives)
        return frozenset(found)

    @cached_property
    def _axis_names(self) -> dict[tuple[int, ...], int | str | None]:
        """One name for the axes that had the same size in each call: the file's own, if an input has such an axis.

        So a backend knows them to be equal, as it does in the whole graph. TensorRT-RTX even fails to build a node
        that broadcasts a named axis against one without a name.
        """
        names: dict[tuple[int, ...], int | str | None] = {}
        for name in (name for name in self.file.inputs if name in self.extents):
            for sizes, declared in zip(
                self.extents[name].axes or (), declared_shape(self.file, name) or (), strict=False
            ):
                names.setdefault(sizes, declared)
        for sizes in (sizes for extent in self.extents.values() for sizes in extent.axes or ()):
            names.setdefault(sizes, f"derived_size_{len(names)}")
        return names

    @cached_property
    def _readers(self) -> dict[str, set[int]]:
        found = defaultdict(set)
        for at, names in enumerate(self._read_by):
            for name in names:
                found[name].add(at)
        return found

    @cached_property
    def _read_by(self) -> list[set[str]]:
        return [{*unit.reads, *unit.reference_reads.values()} for unit in self.units]


def store_of(folder: Path, call: int) -> TensorStore:
    return TensorStore(folder / f"values-{call}", torch.device("cpu"))


def find_units(file: OnnxGraph, reference: OnnxGraph, partners: Mapping[str, str]) -> tuple[Unit, ...]:
    """A node stays with its reader if the value between them is not among `partners`."""
    live = file.upstream(file.outputs, lambda _: False)[0]
    attached = _attached(file, live, is_converted=file is not reference)
    group = {at: {at} for at in live if at not in attached}

    def is_edge(name: str) -> bool:
        return name in partners and file.producer.get(name) not in attached

    def is_own(name: str) -> bool:
        return file.producer.get(name) in group

    for at in list(group):
        for name in (
            name for name in file.upstream(file.operands[at], is_own)[1] if is_own(name) and not is_edge(name)
        ):
            if group[at] is not group[file.producer[name]]:
                joined = group[at] | group[file.producer[name]]
                group.update(dict.fromkeys(joined, joined))

    stand_ins: dict[str, str] = {}  # a value of the reference -> the latest of the file's that stands for it
    stand_ins |= {partners[name]: name for name in file.inputs}
    units = []
    for own in sorted({id(each): sorted(each) for each in group.values()}.values(), key=max):
        results = [name for at in own for name in file.results[at]]
        gives = [name for name in results if is_edge(name)]
        outside = [name for at in own for name in file.operands[at] if name not in results]
        preparing, reads = file.upstream(outside, is_edge)
        given = ChainMap({partners[name]: name for name in reads}, stand_ins)
        nodes, read = reference.upstream([partners[name] for name in gives], given.__contains__)
        units.append(
            Unit(
                own=tuple(own),
                nodes=tuple(sorted({*own, *preparing})),
                reads=tuple(name for name in reads if name not in results),
                gives=tuple(gives),
                reference=tuple(nodes),
                reference_reads={name: given[name] for name in read},
            )
        )
        stand_ins |= {partners[name]: name for name in gives}
    return tuple(units)


def _attached(file: OnnxGraph, live: Collection[int], is_converted: bool) -> set[int]:
    """The nodes that only prepare operands. A backend must see a weight's quantizers beside the layer that reads it."""
    found, quantized = set[int](), set[str]()
    for at in live:
        op, results = file.op(at), file.results[at]
        if not set(file.outputs).isdisjoint(results):
            continue
        if file.constants.issuperset(results):
            if op == "DequantizeLinear" or (op in VIEWS and not quantized.isdisjoint(file.operands[at])):
                quantized.update(results)
            if op == "Constant" or op in CARRIERS or quantized.issuperset(results):
                found.add(at)
        if is_converted and not any(is_data(file, name) for name in results):
            found.add(at)
    return found
