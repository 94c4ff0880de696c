"""One op written with other ops: by its function body, a DFT as a matrix product, or a Q/DQ pair in floats."""

from contextlib import suppress
from pathlib import Path

import numpy
import onnx
import onnx.inliner
import onnx_ir as ir
import torch

from trt_minimize.graph.onnx.draft import Draft, Rename
from trt_minimize.graph.onnx.graph import OnnxGraph
from trt_minimize.graph.onnx.units import Pair
from trt_minimize.scratch import Scratch

_LONGEST_DFT = 4096
_AXIS_AS_INPUT = 20  # the opset from which a DFT has that


def add_rewritten(draft: Draft, pair: Pair, at: int, rename: Rename) -> bool:
    """Returns whether the node has another form, which is then in `draft`."""
    by_op = {"DFT": _add_dft, "DequantizeLinear": _add_rounding}
    return by_op.get(pair.file.op(at), _add_body)(draft, pair, at, rename)


def can_rewrite(pair: Pair, unit: int) -> bool:
    return any(add_rewritten(Draft(pair.file), pair, at, str) for at in pair.units[unit].own)


def _add_body(draft: Draft, pair: Pair, at: int, rename: Rename) -> bool:
    file, node, alone = pair.file, pair.file.nodes[at], Draft(pair.file)
    edges = {*file.operands[at], *file.results[at]}
    with suppress(Exception), Scratch() as folder:  # few ops have a body for every type and attribute
        for name in file.operands[at]:
            shape = file.values[name].shape
            alone.input(name, file.dtype(name), shape and list(shape))  # type: ignore[arg-type]
        alone.copy(file, [at])
        for name in file.results[at]:
            alone.output(name, file.dtype(name))
        model = onnx.load(path := alone.save(Path(folder) / "node.onnx"))
        chosen = [(node.domain, node.op_type)]
        onnx.save(onnx.inliner.inline_selected_functions(model, chosen, inline_schema_functions=True), path)
        body = OnnxGraph(path)
        if all(each.op_identifier() != node.op_identifier() for each in body.nodes):
            for name in (name for name in file.operands[at] if name in file.weights):
                draft.copy_weight(file, name, rename(name))
            inner = f"{rename(file.results[at][0])}/"
            draft.copy(body, range(len(body.nodes)), lambda name: rename(name) if name in edges else inner + name)
            return True
    return False


def _add_rounding(draft: Draft, pair: Pair, at: int, rename: Rename) -> bool:
    """A pair with one scale gives the same values, but no backend then computes in 8 bits."""
    file, result = pair.file, pair.file.results[at][0]
    quantizer = file.producer.get(file.operands[at][0])
    if quantizer is None or file.op(quantizer) != "QuantizeLinear":
        return False
    value, *parameters = file.operands[quantizer]
    constants = [ir.convenience.get_const_tensor(file.values[name]) for name in parameters]
    scale, zero, *_ = (*(x.numpy() for x in constants if x is not None and x.size == 1), None, None)
    if len(constants) != 2 or scale is None or zero is None or zero.dtype.kind not in "iu":
        return False

    name, steps = rename(result), numpy.iinfo(zero.dtype)
    step = draft.weight(f"{name}/scale", scale.reshape(()))
    low, high = (
        draft.weight(f"{name}/{end}", numpy.array(end - int(zero.item()), scale.dtype))
        for end in (steps.min, steps.max)
    )
    rounded = draft.op("Round", [draft.op("Div", [rename(value), step], f"{name}/steps")], f"{name}/rounded")
    draft.op("Mul", [draft.op("Clip", [rounded, low, high], f"{name}/clipped"), step], name)
    return True


def _add_dft(draft: Draft, pair: Pair, at: int, rename: Rename) -> bool:
    """The signal's axis and its real and imaginary parts become one last axis, which a matrix multiplies."""
    file, node = pair.file, pair.file.nodes[at]
    signal, result = file.operands[at][0], file.results[at][0]
    length, axis = (_integer(pair, each) for each in (*node.inputs[1:], None, None)[:2])
    if signal not in pair.extents or any(
        x is None for each, x in zip(node.inputs[1:], (length, axis), strict=False) if each
    ):
        return False
    shapes, is_inverse = pair.extents[signal].shapes, node.attributes.get_int("inverse", 0)
    rank, is_onesided = len(shapes[0]), node.attributes.get_int("onesided", 0)
    default = -2 if file.opset >= _AXIS_AS_INPUT else node.attributes.get_int("axis", 1)
    axis = (default if axis is None else axis) % rank
    given, parts = shapes[0][axis], shapes[0][-1]
    length = length or given
    if any(shape[axis] != given for shape in shapes) or length > _LONGEST_DFT or (is_inverse and is_onesided):
        return False

    bins = length // 2 + 1 if is_onesided else length
    angles = (2 if is_inverse else -2) * numpy.pi * numpy.outer(numpy.arange(given), numpy.arange(bins)) / length
    turns = numpy.exp(1j * angles) * (numpy.arange(given) < length)[:, None] / (length if is_inverse else 1)
    rows = numpy.stack([turns, 1j * turns][:parts], 1)
    matrix = numpy.stack([rows.real, rows.imag], -1).reshape(given * parts, 2 * bins)

    name, order = rename(result), [*(dim for dim in range(rank - 1) if dim != axis), axis, rank - 1]
    kept = [0] * (rank - 2)
    weight = draft.weight(f"{name}/matrix", torch.from_numpy(matrix).to(pair.dtypes[signal]))
    moved = draft.op("Transpose", [rename(signal)], f"{name}/moved", perm=order)
    flat = draft.op(
        "Reshape", [moved, draft.weight(f"{name}/rows", numpy.array([*kept, given * parts]))], f"{name}/flat"
    )
    product = draft.op("MatMul", [flat, weight], f"{name}/product")
    split = draft.op("Reshape", [product, draft.weight(f"{name}/bins", numpy.array([*kept, bins, 2]))], f"{name}/split")
    draft.op("Transpose", [split], name, perm=numpy.argsort(order).tolist())
    return True


def _integer(pair: Pair, value: ir.Value | None) -> int | None:
    """That of an operand which is the same in any call."""
    if value is None:
        return None
    if value.name in pair.folded:
        return int(pair.values(pair.recorded[0])[pair.partners[value.name]])
    constant = ir.convenience.get_const_tensor(value)
    return None if constant is None else int(constant.numpy().item())
