"""A concatenation may join values of unlike scales, such as boxes and scores. Each part is judged on its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trt_minimize.graph.ir import Graph, Node, Ref, ancestry, execute

_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack"})
_MOVES = frozenset(
    {"view", "reshape", "flatten", "permute", "transpose", "t", "squeeze", "unsqueeze", "contiguous", "clone"}
)
_MOST_PARTS = 64


def labelling(graph: Graph, name: str, is_tensor: Callable[[str], bool]) -> list[Node]:
    """Nodes that number each element of the value `name` by the tensor that it was joined from, if it was joined.

    They are the graph's own joins and moves, run on tensors of labels. The last gives the result.
    """
    movers = [node for node in graph.nodes if _kind(node) in _JOINS | _MOVES]
    feeding = ancestry(movers, [name])
    movers = [node for node in movers if node.name in feeding]
    if not any(_kind(node) in _JOINS for node in movers) or len(feeding) - len(movers) > _MOST_PARTS:
        return []
    labels = {each: Ref(f"{each}_labels") for each in sorted(feeding) if is_tensor(each)}
    parts = sorted(labels.keys() - {node.name for node in movers})
    nodes = [
        Node(labels[part].name, "aten.full_like.default", (Ref(part), number), {"dtype": torch.uint8})
        for number, part in enumerate(parts)
    ]
    return nodes + [replace(node.substituted(labels), name=labels[node.name].name) for node in movers]


def part_labels(nodes: list[Node], read: Callable[[str], Any]) -> Tensor | None:
    return dict(execute(nodes, read))[nodes[-1].name] if nodes else None


def _kind(node: Node) -> str:
    return node.kind if node.op.startswith("aten.") and not node.op.endswith(".dtype") else ""
