"""An ONNX graph in fp16 or bf16, as `model.half()` would make it. Its inputs and outputs keep their dtypes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx.defs
import onnx_ir as ir
import torch

from trt_minimize.errors import Inconclusive
from trt_minimize.graph.ir import dtype_name
from trt_minimize.graph.onnx.assemble import with_opset
from trt_minimize.graph.onnx.draft import Draft, declared_shape
from trt_minimize.graph.onnx.file import OnnxFile
from trt_minimize.graph.onnx.graph import OnnxGraph

_TYPES = {torch.float16: "tensor(float16)", torch.bfloat16: "tensor(bfloat16)"}
_BF16_OPSET = 22  # from which a convolution takes it
_MASK = 1e9  # a constant of this size stands for infinity, and becomes the extreme of the narrower dtype


def write_narrowed(graph: OnnxGraph, dtype: torch.dtype, path: Path) -> Path:
    """A node stays in fp32 if it computes sizes, has a body, or its op does not take `dtype`.

    Raises `Inconclusive` if no node can be cast, or the graph cannot be brought to an opset that has `dtype`.
    """
    given, name = graph.path, dtype_name(dtype)
    if dtype is torch.bfloat16 and graph.opset < _BF16_OPSET:
        with suppress(Exception):
            graph = OnnxGraph(with_opset(graph, _BF16_OPSET, path.with_stem("newer")))
        if graph.opset < _BF16_OPSET:
            raise Inconclusive(f"{name} needs opset {_BF16_OPSET}, to which {given} cannot be converted.")
    if not any(_narrow_values(graph, at, dtype) for at in range(len(graph.nodes))):
        raise Inconclusive(f"No node of {given} can be cast to {name}.")
    return _narrowed(graph, dtype).save(path, external=bool(OnnxFile.read(given).external))


def _narrowed(graph: OnnxGraph, dtype: torch.dtype) -> Draft:
    draft = Draft(graph)

    for name in graph.inputs:
        draft.input(name, graph.dtype(name) or torch.float32, declared_shape(graph, name))
    for at in range(len(graph.nodes)):
        _add_node(draft, graph, at, dtype)
    for name in graph.outputs:
        if name in graph.weights:
            draft.copy_weight(graph, name, name)
        draft.output(name, graph.dtype(name), declared_shape(graph, name), graph.values[name].doc_string)
    draft.keep_overridable(graph, but={name for name in graph.weights if draft.has(f"{name}/half")})
    return draft


def _add_node(draft: Draft, graph: OnnxGraph, at: int, dtype: torch.dtype) -> None:
    """Each narrow value is a twin of one in fp32. A cast between the two is left out if nothing reads it."""
    twins = {name: f"{name}/half" for name in _narrow_values(graph, at, dtype)}
    for name in (name for name in graph.operands[at] if name in twins):
        if (constant := ir.convenience.get_const_tensor(graph.values[name])) is None:
            draft.cast(name, dtype, twins[name])
        else:
            draft.weight(twins[name], _narrow_constant(constant, dtype))
    for twin in twins.values():
        draft.declare(twin, dtype)
    draft.copy(graph, [at], lambda name: twins.get(name, name))
    for name in (name for name in graph.results[at] if name in twins):
        draft.cast(twins[name], torch.float32, name)


def _narrow_values(graph: OnnxGraph, at: int, dtype: torch.dtype) -> frozenset[str]:
    """The node's operands and results that become `dtype`. There are none if it stays as it is."""
    node = graph.nodes[at]
    has_body = any(each.type is ir.AttributeType.GRAPH for each in node.attributes.values())
    is_known = all(graph.dtype(name) for name in (*graph.operands[at], *graph.results[at]))
    if (
        node.domain
        or node.op_type == "BitCast"
        or has_body
        or not is_known
        or not onnx.defs.has(node.op_type, graph.opset)
    ):
        return frozenset()
    if graph.sizes.issuperset(graph.results[at]) and node.op_type not in ("Shape", "Size"):
        return frozenset()

    schema = onnx.defs.get_schema(node.op_type, graph.opset)
    operands, results = _typed(node.inputs, schema.inputs), _typed(node.outputs, schema.outputs)
    floats = [(str(value.name), formal) for value, formal in (*operands, *results) if value.dtype is ir.DataType.FLOAT]
    narrow = {formal.type_str for _, formal in operands if _TYPES[dtype] in formal.types}
    chosen = {name for name, formal in floats if formal.type_str in narrow}
    others = {name for name, formal in floats if formal.type_str not in narrow}
    has_free_result = node.op_type != "Cast" and not others.isdisjoint(graph.results[at])  # no rule gives its dtype
    return frozenset() if has_free_result or chosen & others else frozenset(chosen)


def _typed(values: Sequence[ir.Value | None], formals: Sequence[Any]) -> list[tuple[ir.Value, Any]]:
    """Each value with its formal parameter. The last of those may stand for many."""
    return [(value, formals[min(at, len(formals) - 1)]) for at, value in enumerate(values) if value and value.name]


def _narrow_constant(constant: ir.TensorProtocol, dtype: torch.dtype) -> torch.Tensor:
    values, largest = torch.tensor(constant.numpy()), torch.finfo(dtype).max
    is_mask = values.isfinite() & (values.abs() >= _MASK)
    return torch.where(is_mask, values.clamp(-largest, largest), values).to(dtype)
