"""Facts that are read off the protobuf of an ONNX file, which is far quicker to load than its graph."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from trt_minimize.compare import QUANTIZED

_HALVES = {10: torch.float16, 16: torch.bfloat16}
_QUANTIZED_OPS = ("Quantize", "Dequantize", "DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits")


class End(NamedTuple):
    """Where an input or an output of a graph touches a node."""

    op: str
    place: int
    node: str


def quantizes(op_type: str) -> bool:
    return op_type.startswith(_QUANTIZED_OPS)


def tensors_in(model: Any) -> Iterator[Any]:
    for graph in _graphs(model.graph):
        yield from graph.initializer
    for node in _nodes(model):
        yield from (each.t for each in node.attribute if each.HasField("t"))


def _nodes(model: Any) -> Iterator[Any]:
    for outermost in (model.graph, *model.functions):
        yield from (node for graph in _graphs(outermost) for node in graph.node)


def precisions_of(model: Any) -> dict[str, frozenset[torch.dtype]]:
    """Those below fp32 that go into each output. A call of a local function has those of all the functions."""
    graph, functions = model.graph, {(each.domain, each.name) for each in model.functions}
    in_functions = {dtype for function in model.functions for node in function.node for dtype in _used_by(node)}
    given = {x.name: x.type.tensor_type.elem_type for x in graph.input}
    given |= {x.name: x.data_type for x in graph.initializer}
    pending = [(name, _HALVES[kind]) for name, kind in given.items() if kind in _HALVES]
    results_from: dict[str, list[str]] = defaultdict(list)
    for node in graph.node:
        used = _used_by(node) | (in_functions if (node.domain, node.op_type) in functions else set())
        pending += itertools.product(node.output, used)
        read = (name for each in _with_bodies(node) for name in each.input)
        passed_on = (x.name for body in _bodies(node) for x in body.output)
        for name in filter(None, (*read, *passed_on)):
            results_from[name] += node.output

    found: dict[str, set[torch.dtype]] = defaultdict(set)
    while pending:
        name, dtype = pending.pop()
        if dtype not in found[name]:
            found[name].add(dtype)
            pending += ((result, dtype) for result in results_from[name])
    return {each.name: frozenset(found[each.name]) for each in graph.output}


def _used_by(node: Any) -> set[torch.dtype]:
    """The precisions below fp32 that a node and its bodies bring in."""
    attributes = [attribute for each in _with_bodies(node) for attribute in each.attribute]
    kinds = [each.i for each in attributes if each.name == "to"]
    kinds += (each.t.data_type for each in attributes if each.HasField("t"))
    kinds += (x.data_type for body in _bodies(node) for x in body.initializer)
    steps = {QUANTIZED for each in _with_bodies(node) if quantizes(each.op_type)}
    return steps | {_HALVES[kind] for kind in kinds if kind in _HALVES}


def ends_of(graph: Any) -> dict[str, list[End]]:
    """An `Identity` only gives a value another name, so it is looked through."""
    inputs, touching = {each.name for each in graph.input}, defaultdict(set)
    origins = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    for node in (node for node in graph.node if node.op_type != "Identity"):
        read = (origins.get(name, name) for name in node.input)
        for at, name in itertools.chain(enumerate(node.output), enumerate(read)):
            if name in inputs or name in node.output:
                touching[name].add(End(node.op_type, at, node.name))
    return {x.name: sorted(touching[origins.get(x.name, x.name)]) for x in (*graph.input, *graph.output)}


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        yield from _bodies(node)


def _bodies(node: Any) -> Iterator[Any]:
    for attribute in (each for each in node.attribute if each.HasField("g")):
        yield from _graphs(attribute.g)


def _with_bodies(node: Any) -> list[Any]:
    return [node, *(inner for body in _bodies(node) for inner in body.node)]
