"""The error that honest rounding causes where terms cancel, which the result's own size understates."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Chunks, Size, apart_from_fills, furthest, in_chunks, sizes, where

_LEAST_MASK = 500.0
_CANCELLATION_ULPS = 16  # fp32 noise is believed up to this many last places of the inputs' norm


def most_cancellation(inputs: Iterable[Tensor]) -> tuple[float, float]:
    """The most noise that the inputs' data can explain; and that they can, with the fills of their masks."""
    data, everything = [], []
    for chunks in (where(in_chunks(x, x), Tensor.isfinite) for x in inputs if x.is_floating_point()):
        everything.append(sizes(chunks)[0].norm)
        size = sizes(rest := apart_from_fills(chunks)[-1])[0]
        data.append(0.0 if size.count > 1 and _is_flat(size, rest) and size.peak > _LEAST_MASK else size.norm)
    unit = _CANCELLATION_ULPS * torch.finfo(torch.float32).eps
    return unit * (max(data, default=0.0) or 1.0), unit * max(everything, default=1.0)


def _is_flat(size: Size, chunks: Chunks) -> bool:
    """Whether it holds nothing but zeros and one other value, as an additive mask does."""
    return all(bool(((a == 0) | (a.abs() == size.peak)).all()) for a, _ in chunks())


def between(expected: Tensor, precise: Tensor | None, got: Any) -> Tensor:
    """`expected`, moved toward `got` as far as exact arithmetic lies in that direction, element by element."""
    if precise is None or precise.shape != expected.shape or not expected.is_floating_point():
        return expected
    other = precise.to(expected.dtype)
    moved = got.to(expected.device).clamp(expected.minimum(other), expected.maximum(other))
    return torch.where(moved.isfinite() & expected.isfinite(), moved, expected)


def distance(first: Tensor, second: Tensor | None) -> float:
    if second is None or first.shape != second.shape or first.is_complex():
        return 0.0
    size = Size()
    for a, b in in_chunks(first, second)():
        size.add((a - b).nan_to_num(0, 0, 0))
    return size.rms


def concentration(expected: Tensor, noisy: Tensor) -> float:
    """How many times the relative L2 error the worst element has. A model may magnify noise in a few places."""
    if not expected.is_floating_point():
        return 0.0
    size, error = sizes(chunks := where(in_chunks(expected, noisy), Tensor.isfinite))
    return furthest(chunks, size.rms) * size.rms / error.rms if 0 < error.rms < math.inf and size.rms else 0.0


def as_tf32(tensor: Any) -> Any:
    """Rounded to the 10 bits of mantissa that tensor cores multiply."""
    if not isinstance(tensor, Tensor) or tensor.dtype is not torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
