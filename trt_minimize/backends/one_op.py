"""Asking a backend what it makes of a single op."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trt_minimize.backends.base import Backend, Source
from trt_minimize.graph.ir import GETITEM, Graph, Node, Ref, call, to_module


class OrderingOps:
    """Runs `topk`, `sort` and `argsort` by themselves. Each is built once for each shape."""

    def __init__(self, backend: Callable[[], Backend]) -> None:
        self._backend = backend
        self._built: dict[str, Callable[..., Any]] = {}

    def __call__(self, node: Node, read: Callable[[str], Any]) -> Tensor | None:
        """The indices that the backend gives, or None if it cannot build or run the op."""
        keys = read(node.operands[0])
        node = node.substituted({node.operands[0]: Ref("keys"), **{name: read(name) for name in node.operands[1:]}})
        key = repr((node.op, node.args, node.kwargs, keys.shape, keys.dtype))
        try:
            with torch.no_grad():
                if key not in self._built:
                    self._built[key] = self._build(node, keys)
                results = self._built[key](keys.contiguous().clone())
        except Exception:
            return None
        return results[-1] if isinstance(results, tuple | list) else results  # type: ignore[no-any-return]

    def _build(self, node: Node, keys: Tensor) -> Callable[..., Any]:
        backend, nodes = self._backend(), [replace(node, name="ordered")]
        if not isinstance(call(node, lambda _: keys), Tensor):
            nodes += (Node(name, GETITEM, (Ref("ordered"), at)) for at, name in enumerate(("values", "indices")))
        graph = Graph(("keys",), (), tuple(nodes), tuple(each.name for each in nodes[1:] or nodes))
        module = to_module(graph, {}, unwrap=backend.unwraps)
        return backend.lower(Source(module, [keys.contiguous().clone()], partial=True), {}, None).run
