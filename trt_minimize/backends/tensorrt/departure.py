"""Where a value inside TensorRT's network first has another dtype or shape than in PyTorch.

It cannot be seen from outside, since an engine casts its outputs to the dtypes that PyTorch has.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from torch import Tensor, fx

from trt_minimize.backends.tensorrt.engine_file import DTYPES
from trt_minimize.backends.tensorrt.messages import tensorrt_errors
from trt_minimize.graph.ir import dtype_name, tag_of
from trt_minimize.report.model import Departure


def find_departure(build: Callable[[], object]) -> Departure | None:
    """Of a value that reaches the node at which `build` fails. Its nodes are tags."""
    from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter

    convert, carried, rejected = TRTInterpreter.run_node, dict[fx.Node, Departure](), list[Departure]()

    def following(interpreter: Any, node: fx.Node) -> Any:
        given, tag = [carried[each] for each in node.all_input_nodes if each in carried], tag_of(node) or ""
        try:
            with tensorrt_errors(running=True):  # TensorRT checks a layer when its result is asked about
                own = _departure(tag, result := convert(interpreter, node), node.meta.get("val"))
        except Exception:
            rejected.extend(replace(each, rejected_by=tag) for each in given)
            raise
        if own:
            carried[node] = next((each for each in given if each.got == own.got or each.of == own.of == "shape"), own)
        return result

    with patch.object(TRTInterpreter, "run_node", following), suppress(Exception):
        build()
    return max(rejected, key=lambda each: each.got != "int32", default=None)  # int32 often stands for int64


def _departure(tag: str, got: Any, expected: Any) -> Departure | None:
    if not (isinstance(expected, Tensor) and type(got).__name__ == "ITensor"):
        return None
    shape, dtype = list(got.shape), DTYPES.get(got.dtype.name, expected.dtype)
    if dtype is not expected.dtype:
        return Departure(tag, "dtype", dtype_name(dtype), dtype_name(expected.dtype))
    is_fixed = all(type(size) is int and size >= 0 for size in (*shape, *expected.shape))
    if is_fixed and shape != list(expected.shape) and max(math.prod(shape), expected.numel()) > 1:
        return Departure(tag, "shape", str(shape), str(list(expected.shape)))
    return None
