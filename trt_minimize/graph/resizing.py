"""Inputs of other sizes, made from a sample so that they stay as valid as can be."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Point = tuple[int, ...]  # a size for each axis
Shapes = Mapping[str, Sequence[int]]  # of the inputs of one call
_MOST_SWEPT = 4  # times the sample's size, where a file names no greatest one


@dataclass(frozen=True)
class Axis:
    """One size that may vary. Each dimension that follows it is a multiple of it, plus a number."""

    dims: tuple[tuple[str, int, int, int], ...]  # an input, its dimension, the factor and the number
    low: int
    high: int
    is_bounded: bool  # otherwise `high` is only the largest sample's
    seen: tuple[int, ...]  # in each sample

    def sizes(self) -> list[int]:
        """The ends, and those around each power of two, where kernels change."""
        powers = (2**exponent + step for exponent in range(self.high.bit_length() + 1) for step in (-1, 0, 1))
        return sorted(
            n for n in {self.low, self.low + 1, self.high - 1, self.high, *powers} if self.low <= n <= self.high
        )


def other_sizes(size: int) -> list[int]:
    """The likeliest to be valid first. A model may need a multiple of some number, and a smaller size is cheaper."""
    halved = [size // 2] if size >= 4 else []
    return [each for each in dict.fromkeys([*halved, 2 * size, size + 1, size - 1]) if each > 1]


def declared_axes(ranges: Mapping[str, Sequence[tuple[float, float]]], inputs: Mapping[str, Tensor]) -> list[Axis]:
    """The axes of a file, given each dimension's range. Those that have one size in `inputs` are taken for one."""
    by_size = defaultdict(list)
    for name, dims in ranges.items():
        for dim in (dim for dim, (low, high) in enumerate(dims) if low < high):
            by_size[inputs[name].shape[dim]].append((name, dim, 1, 0))
    axes = []
    for size, own in by_size.items():
        high = min(ranges[name][dim][1] for name, dim, *_ in own)
        axes.append(
            Axis(tuple(own), 1, _MOST_SWEPT * size if high == math.inf else int(high), high < math.inf, (size,))
        )
    return [axis for axis in axes if axis.seen[0]]


def other_points(axes: Sequence[Axis]) -> Iterator[list[Point]]:
    """For each axis, the points at which it alone has another size, the likeliest to be valid first."""
    usual = [axis.seen[0] for axis in axes]
    for at, axis in enumerate(axes):
        yield [
            (*usual[:at], size, *usual[at + 1 :]) for size in other_sizes(usual[at]) if axis.low <= size <= axis.high
        ]


def points_to_try(
    axes: Sequence[Axis], seen: Sequence[Shapes], is_valid: Callable[[Point], bool], sweeps: bool
) -> Iterator[Point]:
    """For a file: a second size of each axis that has only one among the shapes `seen`, or many of every axis."""
    usual = [axis.seen[0] for axis in axes]
    for at, (axis, alternatives) in enumerate(zip(axes, other_points(axes), strict=True)):
        name, dim, *_ = axis.dims[0]
        if sweeps:
            sizes = (size for size in axis.sizes() if size != usual[at])
            yield from filter(is_valid, ((*usual[:at], size, *usual[at + 1 :]) for size in sizes))
        elif all(shapes[name][dim] == usual[at] for shapes in seen if name in shapes):
            yield from itertools.islice(filter(is_valid, alternatives), 1)


def shapes_at(point: Point, axes: Sequence[Axis], inputs: Mapping[str, Any]) -> dict[str, list[int]]:
    """Of the inputs that vary."""
    shapes = {name: list(inputs[name].shape) for axis in axes for name, *_ in axis.dims}
    for size, axis in zip(point, axes, strict=True):
        for name, dim, factor, number in axis.dims:
            shapes[name][dim] = factor * size + number
    return shapes


def inputs_at(point: Point, axes: Sequence[Axis], inputs: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(inputs)
    for name, shape in shapes_at(point, axes, inputs).items():
        for dim, size in enumerate(shape):
            found[name] = _along(found[name], dim, size)
    return found


def _along(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Values are repeated or cropped. But positions go on counting, and no row of a mask is cropped to nothing.

    Repeats of floats are made smaller at random, or they would make exact ties.
    """
    length, index = tensor.shape[dim], torch.arange(size, device=tensor.device)
    head = tensor.index_select(dim, index % length)
    if size > length > 1 and not tensor.is_floating_point() and (tensor.long().diff(dim=dim) == 1).all():
        turns = (index - index % length).view(-1, *[1] * (tensor.dim() - 1 - dim))
        return (head + turns).to(tensor.dtype)
    if size > length and tensor.is_floating_point() and not _is_mask(tensor):
        repeats, seeded = head.narrow(dim, length, size - length), torch.Generator().manual_seed(dim)
        repeats.copy_(repeats.double() * (1 - torch.rand(repeats.shape, generator=seeded) / 2).to(head.device))
    if size < length and (tensor.any(dim) & ~head.any(dim)).any():
        order = (tensor == 0).byte().argsort(dim=dim, stable=True)
        return tensor.gather(dim, order).narrow(dim, 0, size).contiguous()
    return head


def _is_mask(tensor: Tensor) -> bool:
    """Whether it holds only whole numbers and infinities, as masks, counts and positions do."""
    return bool((tensor.double() == tensor.double().round()).all())
