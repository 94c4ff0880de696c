"""A value on the boundary between two quantization steps may round either way, and later layers amplify it."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trt_minimize.compare import lowest, rms
from trt_minimize.graph.ir import Graph, Node, call, preferring
from trt_minimize.graph.precision import Dtypes

_LEAST_DOUBT = 1e-6  # of a value's size: a division by the scale and a product with its inverse differ by less
_TF32_DOUBT = 5e-4


@dataclass(frozen=True)
class Nudged:
    """Runs nodes as `ir.call` does, but moves the input of each quantizer by as much as honest arithmetic may.

    Two runs with opposite `signs` round every value that is on a boundary in both ways, and no other value.
    """

    doubts: dict[str, tuple[float, bool]]  # a quantizer -> how far its input may be off, and whether it is a sum
    sign: int

    def __call__(self, node: Node, read: Callable[[str], Any]) -> Any:
        if node.name not in self.doubts:
            return call(node, read)
        (doubt, is_sum), value = self.doubts[node.name], read(node.operands[0])
        seeded = torch.Generator(value.device).manual_seed(zlib.crc32(node.name.encode()))
        signs = torch.randint(2, value.shape, generator=seeded, device=value.device) * 2 - 1
        size = value.abs() + is_sum * rms(value.float().nan_to_num(0, 0, 0))
        moved = (value + self.sign * doubt * signs * size).to(value.dtype)
        return call(node, preferring({node.operands[0]: moved}, read))


def doubts(graph: Graph, plan: Dtypes, floor: torch.dtype | None, tf32: bool) -> dict[str, tuple[float, bool]]:
    """An input of the graph is exact. What the graph has computed from a sum of products has that sum's error."""
    summed, found = set[str](), {}
    for node in graph.nodes:
        if node.is_contraction or not summed.isdisjoint(node.operands):
            summed.add(node.name)
        if node.quantizes:
            is_sum, ulp = node.operands[0] in summed, torch.finfo(lowest(floor, plan.dtype(node.operands[0]))).eps
            found[node.name] = max(ulp, _TF32_DOUBT if tf32 and is_sum else _LEAST_DOUBT), is_sum
    return found
