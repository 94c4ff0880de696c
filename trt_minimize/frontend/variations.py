"""Other values for a sample, which expose a build that ignores its inputs."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from trt_minimize.frontend.binding import Arguments
from trt_minimize.graph.layout import copied, identical
from trt_minimize.torch_private import pytree


def variations(given: Arguments) -> Iterator[Arguments]:
    """The least disturbing first."""
    leaves = pytree.tree_leaves(given)
    has_only_structure = all(_is_structure(leaf) for leaf in leaves if isinstance(leaf, Tensor))
    for vary in (_inverted,) if has_only_structure else (_rotated, _scaled, _shuffled, _shifted):
        arguments = copied(given, partial(_varied, vary))
        if not all(map(identical, leaves, pytree.tree_leaves(arguments))):
            yield arguments


def _varied(vary: Callable[[Tensor], Tensor], flat: Tensor) -> Tensor:
    """There is next to no arithmetic in 8-bit floats, or in unsigned integers of more than 8 bits."""
    if flat.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return vary(flat.long()).to(flat.dtype)
    return vary(flat.float() if flat.is_floating_point() and flat.itemsize == 1 else flat).to(flat.dtype)


def _scaled(flat: Tensor) -> Tensor:
    return flat * 0.75 if flat.is_floating_point() or flat.is_complex() else flat.clone()


def _is_structure(tensor: Tensor) -> bool:
    """Whether it looks like a mask, positions or offsets. A build may rely on their order, or on no row being empty."""
    if tensor.is_floating_point() or tensor.is_complex():
        return False
    steps = (flat := tensor.long().flatten()).diff()
    return not len(flat) or bool(flat.max() <= 1 or (steps == 1).all() or ((steps >= 0).all() and flat.min() == 0))


def _rotated(flat: Tensor) -> Tensor:
    return _scaled(flat) if flat.is_floating_point() or flat.is_complex() or _is_structure(flat) else flat.roll(1)


def _shuffled(flat: Tensor) -> Tensor:
    return _scaled(flat).roll(1) if flat.is_floating_point() else flat.clone()


def _shifted(flat: Tensor) -> Tensor:
    if _is_structure(flat):
        return flat.clone()
    return flat + 0.5 if flat.is_floating_point() or flat.is_complex() else flat // 2


def _inverted(flat: Tensor) -> Tensor:
    """For a model that has no other inputs."""
    return ~flat if flat.dtype is torch.bool else flat // 2
