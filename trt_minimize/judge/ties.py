"""Exact ties in `topk` and `sort` may come in any order: the reference adopts the backend's if it is valid."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_minimize.graph.ir import Node, call, preferring, resolve
from trt_minimize.torch_private import schema

_ORDERING = ("aten.topk.", "aten.sort.", "aten.argsort.")


def may_reorder(node: Node) -> bool:
    """Whether the node orders values, and may break ties as it likes."""
    return node.op.startswith(_ORDERING) and not _argument(node, "stable")


@dataclass
class Adopting:
    """Runs nodes as `ir.call` does, but breaks ties as the build's results show, or else as the backend does."""

    got: Sequence[Any]
    run_alone: Callable[[Node, Callable[[str], Any]], Any] | None
    lowered_dtype: Callable[[str, Tensor], torch.dtype]
    adopted: bool = False

    def __call__(self, node: Node, read: Callable[[str], Any]) -> Any:
        result = call(node, read)
        if may_reorder(node) and has_ties(node, keys := read(node.operands[0])):
            for proposed in itertools.chain(self.got, self._alone(node, read)):
                if (adopted := _with_indices(node, keys, result, proposed)) is not None:
                    self.adopted = True
                    return adopted
        return result

    def _alone(self, node: Node, read: Callable[[str], Any]) -> Iterator[Any]:
        keys = read(name := node.operands[0])
        if self.run_alone:
            lowered = keys.to(self.lowered_dtype(name, keys)) if keys.is_floating_point() else keys
            yield self.run_alone(node, preferring({name: lowered}, read))


def has_ties(node: Node, keys: Tensor) -> bool:
    if keys.dim() == 0:
        return False
    ordered = keys.movedim(_argument(node, "dim"), -1).sort().values
    return _argument(node, "sorted") is False or bool((ordered[..., 1:] == ordered[..., :-1]).any())


def _with_indices(node: Node, keys: Tensor, result: Any, proposed: Any) -> Any:
    """The node's `result` with the indices `proposed`, if those pick the same values, each once. Otherwise None."""
    ours, dim = result if isinstance(result, Tensor) else result[1], _argument(node, "dim")
    if not isinstance(proposed, Tensor) or proposed.dtype not in (torch.int32, torch.int64):
        return None
    if proposed.squeeze().shape != ours.squeeze().shape:
        return None
    proposed = proposed.to(ours).reshape(ours.shape)
    in_range = bool(((proposed >= 0) & (proposed < keys.shape[dim])).all())
    if not in_range or not proposed.sort(dim).values.diff(dim=dim).all():
        return None
    picked = keys.gather(dim, proposed)
    theirs, expected = picked, keys.gather(dim, ours)
    if _argument(node, "sorted") is False:
        theirs, expected = theirs.sort(dim).values, expected.sort(dim).values
    if not torch.allclose(theirs, expected, rtol=0, atol=0, equal_nan=True):
        return None
    return proposed if isinstance(result, Tensor) else (picked, proposed)


def _argument(node: Node, name: str) -> Any:
    for at, parameter in enumerate(schema(resolve(node.op)).arguments):
        if parameter.name == name:
            return node.args[at] if at < len(node.args) else node.kwargs.get(name, parameter.default_value)
    return None
