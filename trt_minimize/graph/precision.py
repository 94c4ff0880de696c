"""The dtype of every value on the lowered side, and the casts that bring it about.

`--precision` does what `model.half()` would: inputs and weights are cast, and an explicit cast in the model stays.
The plan is made once for the whole model, so that a node has the same dtypes in every cut.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, lowest
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.ir import GETITEM, Graph, Node, Ref, dtype_name, leaves
from trt_minimize.graph.program import Program
from trt_minimize.settings import PLAIN, Settings, Variant

_CAST = "aten._to_copy.default"
_FP32_MAX = torch.finfo(torch.float32).max
_HEADROOM = 8.0
_COPY = "aten.clone.default"
_CASTS = (_CAST, "aten.to.", "aten.type_as.")


@dataclass(frozen=True)
class Typed:
    """A cut's graph with its casts in place."""

    graph: Graph
    edges: dict[str, torch.dtype]  # the dtype of each input, constant and output of the cut that is a float


class Dtypes:
    def __init__(self, program: Program, variant: Variant = PLAIN) -> None:
        self._program, self._widen, self._unquantized = program, variant.widen, variant.unquantized
        self._recorded = {n: v.dtype for n, v in program.values.items() if v.dtype.is_floating_point and not v.number}
        self._dtype = dict(self._recorded)  # what each float is between nodes
        self._compute: dict[str, torch.dtype] = {}  # what a node's float operands are brought to, if anything
        if low := program.precision:
            self._dtype.update({name: low for name in self._recorded if name not in program.nodes})
            for node in program.graph.nodes:
                self._cast_down(node, low)

    def dtype(self, name: str) -> torch.dtype | None:
        """The dtype that the value has on the lowered side; None for a tuple."""
        value = self._program.values.get(name)
        return self._dtype.get(name, value.dtype if value else None)

    def notes(self) -> list[str]:
        """What `--precision` leaves untested."""
        low, program = self._program.precision, self._program
        floats = (name for name in program.listed(program.nodes) if name in self._dtype)
        kept = [program.origins[name].name for name in floats if low and self._dtype[name].itemsize > low.itemsize]
        if not kept:
            return []
        return [
            f"{len(kept)} of the nodes, starting with {kept[0]}, still compute in a wider dtype, since the graph "
            "names that dtype. If the model says `.to(x.dtype)` there, they were not tested as a cast model runs them. "
            "To test that, cast the model before it is exported or compiled, and use --reference float."
        ]

    def rules(self, cut: Cut, settings: Settings, floor: torch.dtype | None) -> dict[str, Rule]:
        """What each output is allowed, by what it has been through in the cut. The backend lowers floats to `floor`.

        Where the reference itself computes some values in half precision, the judge measures what that costs.
        """
        graph = cut.graph
        own = (node.name for node in graph.nodes if node.name in self._program.nodes)
        one_node = not cut.whole and len(self._program.listed(own)) == 1

        def passed_on(name: str) -> torch.dtype:
            dtype = lowest(self.dtype(source := cut.source(name)))
            is_measured = dtype.itemsize < 4 and dtype is self._recorded.get(source) and not one_node
            return lowest(floor, torch.float32 if is_measured else dtype)

        rounding = {name: passed_on(name) for name in (*graph.inputs, *graph.constants)}
        for node in graph.nodes:
            rounding[node.name] = lowest(passed_on(node.name), *(rounding[name] for name in node.operands))
        rounding |= {name: lowest(rounding[name], self.dtype(cut.source(name))) for name in graph.outputs}
        grids = {} if cut.whole else {name: self._round_trip(name, rounding) for name in graph.outputs}
        mixed = set(rounding) if cut.whole else set()  # the values that are more than elementwise in the cut's inputs
        for node in graph.nodes:
            if not (node.is_elementwise and mixed.isdisjoint(node.operands)):
                mixed.add(node.name)
        rule = Rule(one_node=one_node, rtol=settings.rtol, atol=settings.atol)
        return {
            n: replace(rule, rounding=rounding[n], grid=grids.get(n), pointwise=n not in mixed) for n in graph.outputs
        }

    def _round_trip(self, name: str, inside: Collection[str]) -> torch.dtype | None:
        """The low precision, if `name` is a cast down and back up. There, rounding is what the model asks for."""
        nodes = self._program.nodes
        if name not in nodes or not nodes[name].op.startswith(_CASTS):
            return None
        (inner,), outer = nodes[name].operands[:1], self._dtype.get(name)
        if inner not in nodes or not nodes[inner].op.startswith(_CASTS) or nodes[inner].operands[0] not in inside:
            return None
        grid = self._dtype.get(inner)
        return grid if grid and outer and grid.itemsize < outer.itemsize else None

    def apply(self, cut: Cut) -> Typed:
        kept = (Node(n.name, _COPY, n.args[:1]) if n.name in self._unquantized else n for n in cut.graph.nodes)
        graph = replace(cut.graph, nodes=tuple(kept))
        if not self._program.precision and not self._widen:
            return Typed(graph, {})
        in_fp32 = {o for node in graph.nodes if node.name in self._widen for o in (node.name, *node.operands)}
        edges = {
            name: (self._recorded if name in in_fp32 else self._dtype)[cut.source(name)]
            for name in (*graph.inputs, *graph.constants, *graph.outputs)
            if cut.source(name) in self._recorded
        }
        actual = {name: edges[name] for name in (*graph.inputs, *graph.constants) if name in edges}
        nodes: list[Node] = []
        casts: dict[tuple[str, torch.dtype], str] = {}

        def as_dtype(name: str, dtype: torch.dtype) -> str:
            if actual[name] != dtype and (name, dtype) not in casts:
                casts[name, dtype] = f"{name}_as_{dtype_name(dtype)}"
                nodes.append(Node(casts[name, dtype], _CAST, (Ref(name),), {"dtype": dtype}))
            return casts.get((name, dtype), name)

        computes: dict[str, torch.dtype | None] = {}
        for node in graph.nodes:
            floats = [name for name in node.operands if name in actual]
            follows = _names_dtype(node) and self._follows(node.name) and node.name not in self._widen
            if follows:
                node = node.mapped(lambda leaf: self._program.precision if leaf is torch.float32 else leaf)
            if node.name not in self._widen and (dtype := self._compute.get(node.name) or self._dtype.get(node.name)):
                node = node.mapped(partial(clamp_extreme, dtype))
            in_place = node.name in self._program.writes or node.name in self._program.aliases
            compute = torch.float32 if node.name in self._widen else self._compute.get(node.name)
            computes[node.name] = computes[node.operands[0]] if node.op == GETITEM else compute if floats else None
            refs = {name: Ref(as_dtype(name, compute or self._dtype[cut.source(name)])) for name in floats}
            nodes.append(node if in_place else node.substituted(refs))  # a cast would take the write away
            if node.name in cut.overwrites and floats:
                actual[node.name] = actual[floats[0]]
            elif follows:
                actual[node.name] = self._dtype[node.name]
            elif node.name in self._recorded:
                actual[node.name] = (None if _names_dtype(node) else computes[node.name]) or self._recorded[node.name]
        outputs = tuple(as_dtype(name, edges[name]) if name in edges else name for name in graph.outputs)
        return Typed(replace(graph, nodes=tuple(nodes), outputs=outputs), edges)

    def _follows(self, name: str) -> bool:
        program = self._program
        return name in self._recorded and name in program.origins and program.origins[name].name in program.follows

    def _cast_down(self, node: Node, low: torch.dtype) -> None:
        values = self._program.values
        floats = [name for name in node.operands if name in self._recorded]
        if any(values[name].dtype.is_complex for name in (node.name, *node.operands) if name in values):
            if floats:  # there is next to no half-precision complex arithmetic
                self._compute[node.name] = self._recorded[floats[0]]
            return
        if _names_dtype(node):
            if self._follows(node.name):
                self._dtype[node.name] = low
            return
        dtypes = {self._dtype[name] for name in [name for name in floats if values[name].shape] or floats}
        if node.op == GETITEM:
            dtypes = {self._compute.get(node.operands[0], low)}
        elif len(dtypes) > 1:  # pointwise ops promote; the others refuse mixed operands and get the model's dtype
            pointwise = node.has_tag(torch.Tag.pointwise)
            dtypes = {min(dtypes, key=lambda dtype: torch.finfo(dtype).eps) if pointwise else low}
        dtype = dtypes.pop() if dtypes else low
        if floats:
            self._compute[node.name] = dtype
        if node.name in self._recorded:
            self._dtype[node.name] = low if self._follows(node.name) else dtype


def clamp_extreme(dtype: torch.dtype, value: Any) -> Any:
    """An export in fp32 has that type's extreme where the model says `torch.finfo(x.dtype).min`, as most masks do."""
    is_scalar = isinstance(value, Tensor) and value.dtype is torch.float32 and value.numel() == 1
    if dtype.itemsize != 2 or not (is_scalar or type(value) is float) or abs(float(value)) != _FP32_MAX:
        return value
    extreme = math.copysign(torch.finfo(dtype).max, float(value))
    return torch.full_like(value, extreme) if is_scalar else extreme


def _names_dtype(node: Node) -> bool:
    return any(isinstance(leaf, torch.dtype) for leaf in leaves((node.args, node.kwargs)))


def has_headroom(peak: float, dtype: torch.dtype) -> bool:
    """Whether a value that has reached `peak` on some samples can be cast to `dtype` on others."""
    return peak * _HEADROOM <= torch.finfo(dtype).max
