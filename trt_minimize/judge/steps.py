"""A value on the boundary between two quantization steps may round either way, and later layers amplify it."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import rms
from trt_minimize.graph.ir import Node, call, preferring

_LEAST_DOUBT = 1e-6  # of a value's size: a division by the scale and a product with its inverse differ by less
_TF32_DOUBT = 5e-4


@dataclass(frozen=True)
class Nudged:
    """Runs nodes as `ir.call` does, but moves the input of each quantizer by as much as honest arithmetic may.

    Two runs with opposite `signs` round every value that is on a boundary in both ways, and no other value.
    """

    quantizers: Mapping[str, bool]  # whether the input of each was computed from a sum of products
    lowered_dtype: Callable[[str, Tensor], torch.dtype]
    with_tf32: bool
    sign: int

    def __call__(self, node: Node, read: Callable[[str], Any]) -> Any:
        if node.name not in self.quantizers:
            return call(node, read)
        is_sum, value = self.quantizers[node.name], read(node.operands[0])
        least = _TF32_DOUBT if self.with_tf32 and is_sum and value.is_cuda else _LEAST_DOUBT
        doubt = max(torch.finfo(self.lowered_dtype(node.operands[0], value)).eps, least)
        seeded = torch.Generator(value.device).manual_seed(zlib.crc32(node.name.encode()))
        signs = torch.randint(2, value.shape, generator=seeded, device=value.device) * 2 - 1
        size = value.abs() + is_sum * rms(value.float().nan_to_num(0, 0, 0))
        moved = (value + self.sign * doubt * signs * size).to(value.dtype)
        return call(node, preferring({node.operands[0]: moved}, read))


def quantizers(nodes: Iterable[Node]) -> dict[str, bool]:
    """For each quantizer, whether its input has the error of a sum of products. An input of the graph is exact."""
    summed, found = set[str](), {}
    for node in nodes:
        if node.is_contraction or not summed.isdisjoint(node.operands):
            summed.add(node.name)
        if node.quantizes:
            found[node.name] = node.operands[0] in summed
    return found
