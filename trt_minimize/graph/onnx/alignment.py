"""Lining up the values of a converted file with those of the file that it came from.

The nodes are run in order, each on the source's own values, so an error does not spread to the nodes after it. A value
has a partner only among those that the source computes from the same lined-up values. Names alone decide nothing: a
quantizer moves them, and two exports of one model number their values differently.

A wrong value is like none of the source's, so the nodes after it would share its blame. A second pass goes back from
each value that came out wrong, through the nodes that have the source's op or are right on the source's operands.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare
from trt_minimize.graph.onnx.draft import Draft
from trt_minimize.graph.onnx.evaluate import Evaluator, Values
from trt_minimize.graph.onnx.graph import CARRIERS, OnnxGraph
from trt_minimize.graph.onnx.proto import quantizes

_SAME = 2e-3  # the relative error up to which two values are one, with room for weights in fp16
_CLAMPS = ("Relu", "Clip")  # a quantizer's range may take their place
_MOST_CANDIDATES = 64


def align(file: OnnxGraph, source: OnnxGraph, known: Mapping[str, str], values: Values) -> dict[str, str]:
    """Each value of `file` with its partner among the source's `values`. `known` has the inputs and outputs.

    If outputs turn out to be in each other's places, they get their true partners, and the others are not reliable.
    """
    aligner = _Aligner(file, source, known, values).run()
    outputs = {name: known[name] for name in file.outputs if name in known}
    if len(aligner.wrong.intersection(outputs)) < 2:
        return aligner.partners | dict(known)
    unforced = _Aligner(file, source, {name: known[name] for name in file.inputs}, values).run()
    right = {name: unforced.partners[name] for name in outputs.keys() & unforced.partners.keys() - unforced.wrong}
    moved = {name: partner for name, partner in right.items() if partner != outputs[name]}
    is_swap = sorted(moved.values()) == sorted(outputs[name] for name in moved)
    return aligner.partners | dict(known) | (moved if is_swap else {})


def is_data(graph: OnnxGraph, name: str) -> bool:
    return name not in graph.constants and name not in graph.structure


def _data_read_by(graph: OnnxGraph, at: int) -> list[str]:
    return [name for name in graph.operands[at] if is_data(graph, name)]


def _kind(graph: OnnxGraph, at: int) -> str:
    """An op of another domain may have the name of one of ONNX's, and give its result in another layout."""
    return f"{graph.nodes[at].domain}{graph.op(at)}"


class _Aligner:
    def __init__(self, file: OnnxGraph, source: OnnxGraph, known: Mapping[str, str], values: Values) -> None:
        self.partners = {name: known[name] for name in file.inputs}
        self._file, self._source, self._known, self._expected = file, source, known, values
        self._values = {name: values[partner] for name, partner in self.partners.items()}
        self._taken = set(self.partners.values())
        self._frontiers = {name: self._frontier_at(name) for name in file.inputs}  # the partners that it is made from
        self._is_quantized = any(quantizes(node.op_type) for node in file.nodes)
        self.wrong: set[str] = set()  # the values that were lined up although they differ

    def run(self) -> "_Aligner":
        for at in range(len(self._file.nodes)):
            self._add(at)
        for at in reversed(range(len(self._file.nodes))):
            self._go_back(at)
        return self

    def _add(self, at: int) -> None:
        file = self._file
        frontier = frozenset[str]().union(*(self._frontiers.get(name, ()) for name in file.operands[at]))
        if file.constants.issuperset(file.results[at]):
            return
        results = self._run(at, self._values)
        for name in file.results[at]:
            if name in results:
                self._values[name] = results[name]
            if not is_data(file, name):
                continue
            self._frontiers[name] = frontier
            partner = self._known.get(name) or (name in results and self._partner(at, name, frontier))
            if partner and partner in self._expected:
                self._line_up(name, partner)
                self._frontiers[name] = self._frontier_at(name)

    def _go_back(self, at: int) -> None:
        """If the node's result came out wrong, line up its operands with those of the source's node for that result."""
        file, source = self._file, self._source
        for name in self.wrong.intersection(file.results[at]):
            partner, operands = self.partners[name], _data_read_by(file, at)
            if (made_by := source.producer.get(partner)) is None:
                continue
            theirs = _data_read_by(source, made_by)
            if file.op(at) in ("Cast", "Identity"):
                theirs = [partner]
            if len(theirs) != len(operands):
                continue
            supposed = {own: other for own, other in zip(operands, theirs, strict=True) if own not in self.partners}
            if not supposed or not all(self._may_stand_for(own, other, partner) for own, other in supposed.items()):
                continue
            got = self._run(at, self._values | {own: self._expected[other] for own, other in supposed.items()})
            is_right = name in got and _distance(self._expected[partner], got[name]) <= _SAME
            if is_right or _kind(file, at) == _kind(source, made_by):
                for own, other in supposed.items():
                    self._line_up(own, other)

    def _may_stand_for(self, name: str, partner: str, carried: str) -> bool:
        is_free = partner == carried or partner not in self._taken
        return is_free and name in self._values and self._is_like(partner, self._values[name])

    def _line_up(self, name: str, partner: str) -> None:
        if name in self._values and _distance(self._expected[partner], self._values[name]) > _SAME:
            self.wrong.add(name)
        self.partners[name], self._values[name] = partner, self._expected[partner]
        self._taken.add(partner)

    def _frontier_at(self, name: str) -> frozenset[str]:
        return frozenset([self.partners[name]] if is_data(self._file, name) else [])

    def _run(self, at: int, values: Values) -> Mapping[str, Tensor]:
        """A quantizer's result has no partner, and may have a dtype that torch lacks. So it runs with its reader."""
        file, draft = self._file, Draft(self._file)
        if file.op(at) == "QuantizeLinear":
            return {}
        nodes, read = file.upstream(file.operands[at], values.__contains__)
        for name in read:
            draft.input(name, values[name].dtype, values[name].shape)
        draft.copy(file, [*nodes, at], widens=True)
        for name in file.results[at]:
            draft.output(name, None)
        with suppress(Exception):
            return Evaluator.ONNX_RUNTIME.open(draft)(values)
        return {}

    def _partner(self, at: int, name: str, frontier: frozenset[str]) -> str | None:
        """The one with the same value, or else the closest that the graphs suggest, or else the one of that name."""
        value, op, carried = self._values[name], self._file.op(at), self._carried(at)
        made = [each for each in self._made_from(frontier) if self._is_like(each, value)]
        candidates = [each for each in carried if self._is_like(each, value)] + made
        distances = {each: _distance(self._expected[each], value) for each in candidates}

        # Both nodes of a direct pair read only values that are lined up.
        reads_partners = carried or all(x in self.partners for x in _data_read_by(self._file, at))
        direct = [each for each in made if reads_partners and frontier.issuperset(self._read_for(each))]
        ops = _CLAMPS if op == "DequantizeLinear" and carried else () if op in CARRIERS else (_kind(self._file, at),)
        alike = [each for each in direct if _kind(self._source, self._source.producer[each]) in ops]
        suggested = [each for each in candidates if each in carried or each in alike]
        same = [each for each in candidates if distances[each] <= _SAME]
        named = [name] if name in direct or (name in candidates and self._shares_names()) else []
        chosen = [each for each in same if each in suggested] or same or suggested or named
        return min(chosen, key=lambda each: (distances[each], each != name), default=None)

    def _carried(self, at: int) -> list[str]:
        """For a cast or a quantizer: the partner of what it passes on, if that has one."""
        file = self._file
        if file.op(at) not in CARRIERS:
            return []
        operand = file.operands[at][0]
        if file.op(at) == "DequantizeLinear" and operand in file.producer:
            operand = file.operands[file.producer[operand]][0]
        return [self.partners[operand]] if operand in self.partners else []

    def _read_for(self, partner: str) -> list[str]:
        return _data_read_by(self._source, self._source.producer[partner])

    def _shares_names(self) -> bool:
        """Whether a name that both graphs have has mostly stood for one value. Under quantizers no value can tell."""
        made = (name for name in self.partners if name in self._file.producer and name in self._source.producer)
        return self._is_quantized or sum(1 if self.partners[name] == name else -1 for name in made) > 0

    def _is_like(self, partner: str, value: Tensor) -> bool:
        expected = self._expected.get(partner)
        return expected is not None and (expected.shape, expected.dtype) == (value.shape, value.dtype)

    def _made_from(self, frontier: frozenset[str]) -> list[str]:
        """The source's free values that are computed from just these, the nearest first."""
        source, found = self._source, dict[str, frozenset[str]]()
        pending = {at for name in frontier for at in source.readers[name]} if frontier else self._first_layers()
        while pending and len(found) < _MOST_CANDIDATES:
            pending.remove(at := min(pending))
            data = _data_read_by(source, at)
            if all(name in frontier or name in found for name in data):
                made_from = frozenset[str]().union(*(found.get(name, [name]) for name in data))
                for name in (name for name in source.results[at] if is_data(source, name) and name not in self._taken):
                    found[name] = made_from
                    pending.update(source.readers[name])
        return [name for name, made_from in found.items() if made_from == frontier]

    def _first_layers(self) -> set[int]:
        """Those that make data out of none, as an embedding does."""
        source = self._source
        return {at for at, names in enumerate(source.operands) if not any(is_data(source, name) for name in names)}


def _distance(expected: Tensor, value: Tensor) -> float:
    gap = compare(expected, value, Rule(torch.float32))
    return math.inf if gap.relative_l2 is None else gap.relative_l2
