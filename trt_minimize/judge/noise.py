"""The error that honest rounding causes where terms cancel, which the result's own size understates."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from trt_minimize.compare import Size, furthest, in_chunks, sizes, where

_CANCELLATION_ULPS = 16  # fp32 noise is believed up to this many last places of the inputs' norm


def most_cancellation(inputs: Iterable[Tensor]) -> float:
    floats = (x for x in inputs if x.is_floating_point())
    norm = max((sizes(where(in_chunks(x, x), Tensor.isfinite))[0].norm for x in floats), default=1.0)
    return _CANCELLATION_ULPS * torch.finfo(torch.float32).eps * norm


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


def as_tf32(tensor: Tensor) -> Tensor:
    """Rounded to the 10 bits of mantissa that tensor cores multiply."""
    if tensor.dtype is not torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
