"""TensorRT keeps a sum of fp16 products in fp16, where PyTorch uses fp32. This tells what error that explains."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from trt_minimize.graph.ir import Node, Ref, call, leaves
from trt_minimize.graph.program import Program

_ROUNDING = 2.1e-4  # the RMS relative error of rounding to fp16 once
_PRODUCTS_PER_STEP = 16  # a tensor core adds this many exactly, and then rounds the running sum


class HalfSums:
    """Runs nodes as `ir.call` does, but gives each of `contractions` the noise of its roundings."""

    def __init__(self, program: Program, contractions: Iterable[Node]) -> None:
        # On average, a running sum has half the square of the total.
        self._errors = {node.name: _ROUNDING * math.sqrt(_summing_steps(program, node) / 2) for node in contractions}
        self.unamplified = math.hypot(*self._errors.values())  # what they add up to if no node magnifies them

    def __call__(self, node: Node, read: Callable[[str], Any]) -> Any:
        value = call(node, read)
        if node.name not in self._errors:
            return value
        seeded = torch.Generator(value.device).manual_seed(zlib.crc32(node.name.encode()))
        noise = torch.randn(value.shape, generator=seeded, device=value.device) * self._errors[node.name]
        return (value * (1 + noise)).to(value.dtype)


def _summing_steps(program: Program, contraction: Node) -> int:
    """Sizes are those of the first sample."""
    args = contraction.args
    operands = (leaf.name for leaf in leaves((args, contraction.kwargs)) if isinstance(leaf, Ref))
    shapes = [program.values[name].shape for name in operands]
    match name := contraction.kind:
        case "linear" | "matmul" | "mm" | "bmm":
            return _steps(shapes[0][-1])
        case "addmm" | "baddbmm":
            return _steps(shapes[1][-1])
        case "einsum":
            return _steps(_einsum_products(args[0], shapes))
        case "scaled_dot_product_attention":  # over a key's elements, then over the keys
            return sum(map(_steps, shapes[1][-2:]))
        case _:  # a convolution sums over the channels once for each place in its kernel
            transposed = "transpose" in name or (name == "convolution" and args[6])
            return _steps(shapes[1][0 if transposed else 1]) * math.prod(shapes[1][2:])


def _steps(products: int) -> int:
    return math.ceil(products / _PRODUCTS_PER_STEP)


def _einsum_products(equation: str, shapes: Sequence[Sequence[int]]) -> int:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for labels, shape in zip(inputs.split(","), shapes, strict=True):
        leading, _, trailing = labels.partition("...")
        sizes.update(zip(leading, shape, strict=False))
        sizes.update(zip(reversed(trailing), reversed(shape), strict=False))
    return math.prod(n for label, n in sizes.items() if (label not in output if arrow else inputs.count(label) > 1))
