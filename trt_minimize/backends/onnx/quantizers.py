"""ModelOpt's quantizer as a QuantizeLinear and a DequantizeLinear, which neither exporter knows by itself.

A reproducer may hold a copy of this code.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset20

# By its bits, the bits of its exponent, and whether it is unsigned: a format's type, and its largest value.
_FORMATS = {
    (8, 0, False): (TensorProto.INT8, 127),
    (8, 0, True): (TensorProto.UINT8, 255),
    (8, 4, False): (TensorProto.FLOAT8E4M3FN, 448),
}
_TINIEST = 2.0**-24  # the least value above zero in fp16


def translations() -> dict[Any, Callable[..., Any]]:
    """For the new exporter. The old one keeps a table of its own."""
    with suppress(AttributeError):  # ModelOpt has not been imported
        target = torch.ops.tensorrt.quantize_op.default
        torch.onnx.register_custom_op_symbolic("tensorrt::quantize_op", _for_old_exporter, 13)
        return {target: _for_new_exporter}
    return {}


def _for_new_exporter(  # the exporter reads the signature, which must be the op's
    x: Any,
    amax: Any,
    num_bits: int,
    exponent_bits: int,
    unsigned: bool,
    narrow_range: bool,
    trt_high_precision_dtype: str = "",
    block_size: int = 0,
    axis: int = 0,
) -> Any:
    def op(name: str, *inputs: Any, **attributes: Any) -> Any:
        return getattr(opset20, name)(*inputs, **attributes)

    def constant(value: Any) -> Any:
        kind = f"value_{type(value[0]).__name__}s" if isinstance(value, list) else "value_float"
        return op("Constant", **{kind: value})

    kind = num_bits, exponent_bits, bool(unsigned)
    return _rounded(op, constant, x, amax, list(amax.shape), kind, is_fp16=x.dtype == TensorProto.FLOAT16)


def _for_old_exporter(graph: Any, x: Any, amax: Any, *arguments: Any) -> Any:
    def op(name: str, *inputs: Any, **attributes: int) -> Any:
        return graph.op(name, *inputs, **{f"{key}_i": value for key, value in attributes.items()})

    def constant(value: Any) -> Any:
        return graph.op("Constant", value_t=torch.tensor(value))

    kind = tuple(int(each.node().t("value")) for each in arguments[:3])
    return _rounded(op, constant, x, amax, amax.type().sizes(), kind, is_fp16=x.type().scalarType() == "Half")


def _rounded(
    op: Callable[..., Any],
    constant: Callable[[Any], Any],
    x: Any,
    amax: Any,
    shape: Sequence[int],
    kind: Any,
    is_fp16: bool,
) -> Any:
    """`amax` has the `shape` in which it broadcasts against `x`."""
    axes = [at - len(shape) for at, size in enumerate(shape) if size > 1]
    if kind not in _FORMATS or len(axes) > 1:
        raise NotImplementedError("only INT8 and FP8 quantizers with one axis at most have a form in ONNX")
    code, largest = _FORMATS[kind]
    amax = op("Cast", amax, to=TensorProto.FLOAT)
    amax = op("Reshape", amax, constant([-1])) if axes else op("Squeeze", amax) if shape else amax
    least = _TINIEST * largest if is_fp16 else _TINIEST  # TensorRT refuses a scale that has rounded to zero
    scale = op("CastLike", op("Div", op("Max", amax, constant(least)), constant(float(largest))), x)
    zeros = constant([0.0] * shape[axes[0]] if axes else 0.0)  # TensorRT takes only a constant, or a cast of one
    zero, axis = op("Cast", zeros, to=code), {"axis": axes[0]} if axes else {}
    return op("DequantizeLinear", op("QuantizeLinear", x, scale, zero, **axis), scale, zero, **axis)
