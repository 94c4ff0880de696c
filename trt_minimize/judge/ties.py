"""Exact ties in `topk` and `sort` may come in any order: the reference adopts the backend's if it is valid."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trt_minimize.graph.ir import Node, call, resolve
from trt_minimize.graph.program import Program
from trt_minimize.torch_private import schema

_ORDERING = ("aten.topk.", "aten.sort.", "aten.argsort.")


def free_indices(program: Program, node: Node) -> str | None:
    """The name of the indices that `node` gives, if it may break ties as it likes."""
    if not node.op.startswith(_ORDERING) or _argument(node, "stable"):
        return None
    if node.name in program.values:
        return node.name
    return next((user for user in program.users[node.name] if program.nodes[user].args[1] == 1), None)


def has_ties(node: Node, keys: Tensor) -> bool:
    if keys.dim() == 0:
        return False
    ordered = keys.movedim(_argument(node, "dim"), -1).sort().values
    return _argument(node, "sorted") is False or bool((ordered[..., 1:] == ordered[..., :-1]).any())


def call_adopting(node: Node, read: Callable[[str], Any], proposed: Any) -> Any:
    """Run `node`, giving the indices `proposed` in place of PyTorch's if they pick the same values, each once."""
    result, keys, dim = call(node, read), read(node.operands[0]), _argument(node, "dim")
    ours = result if isinstance(result, Tensor) else result[1]
    if (
        not isinstance(proposed, Tensor)
        or (proposed.shape, proposed.dtype) != (ours.shape, ours.dtype)
        or not ours.dim()
    ):
        return result
    proposed = proposed.to(ours.device)
    in_range = bool(((proposed >= 0) & (proposed < keys.shape[dim])).all())
    if not in_range or not proposed.sort(dim).values.diff(dim=dim).all():
        return result
    picked = keys.gather(dim, proposed)
    theirs, expected = picked, keys.gather(dim, ours)
    if _argument(node, "sorted") is False:
        theirs, expected = theirs.sort(dim).values, expected.sort(dim).values
    if not torch.allclose(theirs, expected, rtol=0, atol=0, equal_nan=True):
        return result
    return proposed if isinstance(result, Tensor) else (picked, proposed)


def _argument(node: Node, name: str) -> Any:
    for at, parameter in enumerate(schema(resolve(node.op)).arguments):
        if parameter.name == name:
            return node.args[at] if at < len(node.args) else node.kwargs.get(name, parameter.default_value)
    return None
