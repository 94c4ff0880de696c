"""A concatenation may join values of unlike scales, such as boxes and scores. Each part is judged on its own."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trt_minimize.graph.ir import Graph, Node, ancestry, execute

_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack"})
_MOVES = frozenset(
    {"view", "reshape", "flatten", "permute", "transpose", "t", "squeeze", "unsqueeze", "contiguous", "clone"}
)
_SMALLEST_PART = 16  # elements; fewer are too few to have a scale of their own
_MOST_PARTS = 64


def concatenated_parts(graph: Graph, name: str, read: Callable[[str], Any]) -> Iterator[Tensor]:
    """A mask over the value `name` for each tensor that was joined into it.

    The nodes that only join and move elements are run on tensors of labels, which shows where each part ends up.
    """
    movers = [node for node in graph.nodes if _kind(node) in _JOINS | _MOVES]
    feeding = ancestry(movers, [name])
    movers = [node for node in movers if node.name in feeding]
    if not any(_kind(node) in _JOINS for node in movers) or len(feeding) - len(movers) > _MOST_PARTS:
        return
    numbers = itertools.count()

    def labelled(operand: str) -> Any:
        value = read(operand)
        return torch.full_like(value, next(numbers), dtype=torch.uint8) if isinstance(value, Tensor) else value

    labels = dict(execute(movers, labelled))[name]
    masks = (labels == number for number in range(next(numbers)))
    yield from (mask for mask in masks if mask.sum() >= _SMALLEST_PART)


def _kind(node: Node) -> str:
    return node.op.split(".")[1] if node.op.startswith("aten.") and not node.op.endswith(".dtype") else ""
