"""One result may hold values of unlike scales, such as boxes and scores. This finds its parts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.graph.ir import Graph, Node, Ref, ancestry, execute

_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack"})
_MOVES = frozenset(
    {"view", "reshape", "flatten", "permute", "transpose", "t", "squeeze", "unsqueeze", "contiguous", "clone"}
)
_MOST_PARTS = 64
_STEP, _MOST_SCALES = 4.0, 4  # the factor between two scales, and how many below the largest are looked at

Part = Callable[[Tensor], Tensor]  # takes its elements out of a tensor of the result's shape


def by_label(labels: Tensor) -> Iterator[Part]:
    for number in labels.unique():
        yield partial(Tensor.masked_select, mask=labels == number)


def by_scale(expected: Tensor) -> Iterator[Part]:
    """Along each dimension, the groups of slices that a wide gap sets apart from larger ones."""
    values = expected if expected.itemsize > 1 else expected.float()
    for dim in (dim for dim, size in enumerate(values.shape) if size > 1):
        slices = values.unsqueeze(-1)
        others = [each for each in range(slices.dim()) if each != dim]
        norms = torch.linalg.vector_norm(slices, dim=others, dtype=torch.promote_types(values.dtype, torch.float32))
        ordered, order = norms.nan_to_num(0, 0, 0).sort()
        starts = (ordered[1:] > _STEP * ordered[:-1]).nonzero().flatten() + 1
        for group in order.tensor_split(starts.tolist())[:-1][-_MOST_SCALES:]:
            yield partial(Tensor.index_select, dim=dim, index=group)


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
