"""Running ops with other arithmetic than PyTorch's: in float64, or with the noise of another kernel's rounding."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import rms
from trt_minimize.graph.ir import GETITEM, Node, call

_TF32_EPS = 2.0**-10  # a GPU may compute fp32 with so little
_SATURATING = ("sigmoid", "tanh", "erf", "gelu", "silu", "sin", "cos", "log", "softplus")  # approximated absolutely


def in_double(node: Node, read: Callable[[str], Any]) -> Any:
    """Run a node on float64 operands. One that returns a view or writes in place keeps its own."""
    return call(node, read if node.is_aliasing else lambda name: _doubled(read(name)))


def _doubled(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


@dataclass
class Rounding:
    """Runs nodes as `ir.call` does, but moves each inexact result by up to one last place of its precision."""

    dtype_of: Callable[[str, Tensor], torch.dtype | None]  # a value's precision, or None to leave it as it is
    seed: int
    rounded: set[torch.dtype] = field(default_factory=set)  # the precisions in which some result was inexact

    def __call__(self, node: Node, read: Callable[[str], Any]) -> Any:
        value = call(node, read)
        if node.op == GETITEM or node.only_moves or node.is_uninitialised:
            return value
        if isinstance(value, tuple):  # such as that of a norm, whose first element is its result
            return self._noisy(node, read, value[0]), *value[1:]
        return self._noisy(node, read, value)

    def _noisy(self, node: Node, read: Callable[[str], Any], value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
            return value
        if (dtype := self.dtype_of(node.name, value)) is None or not (
            inexact := _inexact(node, read, value, dtype)
        ).any():
            return value
        self.rounded.add(dtype)
        wide = value.to(torch.float64 if value.itemsize > 4 else torch.float32)
        size = wide.abs().nan_to_num(0, 0, 0)
        if not (node.is_elementwise or node.is_aliasing or node.kind == "_to_copy") or node.kind in _SATURATING:
            size = size + rms(size) / 2  # its terms may cancel
        seeded = torch.Generator(value.device).manual_seed(zlib.crc32(f"{node.name} {self.seed}".encode()))
        steps = torch.rand(value.shape, generator=seeded, device=value.device) * 2 - 1
        eps = _TF32_EPS if dtype is torch.float32 else torch.finfo(dtype).eps
        limit = torch.finfo(value.dtype).max
        noisy = torch.where(inexact, (wide + eps * steps * size).clamp(-limit, limit), wide).to(value.dtype)
        return value.copy_(noisy) if node.kind.endswith("_") else noisy


def _inexact(node: Node, read: Callable[[str], Any], value: Tensor, dtype: torch.dtype) -> Tensor:
    """The elements of `value` that `dtype` cannot hold exactly, as far as a run in float64 shows."""
    finite = value.double().isfinite()
    if node.is_contraction or node.kind.endswith("_") or node.has_tag(torch.Tag.nondeterministic_seeded):
        return finite
    wide = node.mapped(lambda leaf: torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf)
    try:
        exact = call(wide, lambda name: _doubled(read(name)))
    except RuntimeError:
        return finite
    exact = exact[0] if isinstance(exact, tuple) else exact
    if exact.shape != value.shape:
        return finite
    is_computed = node.is_elementwise or node.is_aliasing or not torch.equal(exact, value.double())
    inexact: Tensor = exact != exact.to(dtype).double()
    return finite & inexact & is_computed
