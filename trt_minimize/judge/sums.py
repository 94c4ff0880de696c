"""TensorRT keeps a sum of fp16 products in fp16, where PyTorch uses fp32. This tells what error that explains."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare
from trt_minimize.graph.ir import Node, Ref, call, leaves, map_leaves

_ROUNDING = 2.1e-4  # the RMS relative error of rounding to fp16 once
_LAST_ROUNDINGS = 2  # steps that stand for rounding the finished score, which is larger than any running sum
_PRODUCTS_PER_STEP = 16  # a tensor core adds this many exactly, and then rounds the running sum


class HalfSums:
    """Runs nodes as `ir.call` does, but gives each contraction that is lowered to fp16 the noise of its roundings."""

    def __init__(self, lowered_dtype: Callable[[str, Tensor], torch.dtype]) -> None:
        self._lowered_dtype = lowered_dtype
        self.unamplified = 0.0  # what the errors so far add up to, if no later node magnifies them

    def __call__(self, node: Node, read: Callable[[str], Any]) -> Any:
        exact = call(node, read)
        if not node.is_contraction or self._lowered_dtype(node.name, exact) is not torch.float16:
            return exact
        value = self._noisy(node, read, exact)
        self.unamplified = math.hypot(self.unamplified, compare(exact, value, Rule()).relative_l2 or 0.0)
        return value

    def _noisy(self, node: Node, read: Callable[[str], Any], exact: Tensor) -> Tensor:
        seeded = torch.Generator(read(node.operands[0]).device).manual_seed(zlib.crc32(node.name.encode()))

        def noisy(total: Tensor, squares: Tensor, steps: int) -> Tensor:
            """`squares` is the sum of the products' squares. Where products cancel, running sums exceed the total."""
            size = (total.float().square() / 3 + squares / 6).sqrt()
            noise = torch.randn(total.shape, generator=seeded, device=total.device)
            return (total + _ROUNDING * math.sqrt(steps) * noise * size).to(total.dtype)

        if node.kind == "scaled_dot_product_attention":
            return _attention(
                noisy, *map_leaves(node.args, partial(_value, read)), **map_leaves(node.kwargs, partial(_value, read))
            )
        squares = call(node, lambda name: x.float().square() if isinstance(x := read(name), Tensor) else x)
        return noisy(exact, squares.abs(), _summing_steps(node, read))


def _value(read: Callable[[str], Any], leaf: Any) -> Any:
    return read(leaf.name) if isinstance(leaf, Ref) else leaf


def _attention(
    noisy: Callable[[Tensor, Tensor, int], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The softmax turns the absolute error of a score into a relative one, so large scores make a large error."""
    dtype, (query, key, value) = query.dtype, (x.float() for x in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = noisy(query @ key.mT, query.square() @ key.mT.square(), _steps(key.shape[-1]) + _LAST_ROUNDINGS)
    scores = scores * (key.shape[-1] ** -0.5 if scale is None else scale)
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril() if is_causal else attn_mask
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    weights = scores.softmax(-1).nan_to_num(0)
    return noisy(weights @ value, weights.square() @ value.square(), _steps(key.shape[-2])).to(dtype)


def _summing_steps(contraction: Node, read: Callable[[str], Any]) -> int:
    args = contraction.args
    operands = (leaf.name for leaf in leaves((args, contraction.kwargs)) if isinstance(leaf, Ref))
    shapes = [x.shape for x in map(read, operands) if isinstance(x, Tensor)]
    match name := contraction.kind:
        case "linear" | "matmul" | "mm" | "bmm":
            return _steps(shapes[0][-1])
        case "addmm" | "baddbmm":
            return _steps(shapes[1][-1])
        case "einsum":
            return _steps(_einsum_products(args[0], shapes))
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
