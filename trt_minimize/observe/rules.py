"""The rule for each result of a live call, from the dtypes in the graph that the compiler was given.

These are the plain limits. A miss is judged again after the script, where the named exceptions apply too.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from trt_minimize.compare import Rule, compare, compare_parts, lowest
from trt_minimize.frontend.case import outputs_among
from trt_minimize.judge.metrics import by_metrics
from trt_minimize.outcome import Gap
from trt_minimize.settings import Settings
from trt_minimize.torch_private import pytree

_MATCH = Gap(True, "exact", 0.0, 0.0)


class Rules:
    def __init__(self, module: fx.GraphModule, settings: Settings, floor: torch.dtype | None) -> None:
        """`floor` is a precision to which the build lowers floats."""
        rounding = _rounding(module, floor)
        results = [node for node in pytree.tree_leaves(module.graph.output_node().args) if node is not None]
        nodes = {f"output {at}": node for at, node in enumerate(results) if isinstance(node, fx.Node)}
        self._whole = Rule(lowest(*rounding.values()), rtol=settings.rtol, atol=settings.atol)
        self._rules = {label: replace(self._whole, rounding=rounding[node]) for label, node in nodes.items()}
        self._uninitialised = {label for label, node in nodes.items() if "empty" in _name(node).split("_")}
        self._joins = {label: join for label, node in nodes.items() if (join := _join(node))}
        self._metrics, self._widens = settings.metrics, bool(settings.reference or settings.precision)
        self.floor = floor

    def gaps(self, expected: Mapping[str, Tensor], got: Mapping[str, Tensor], of_graph: bool = True) -> dict[str, Gap]:
        """Unless they are `of_graph`, the results are those of the function around it, in an order of their own."""
        if (count := len(outputs_among(got))) != (wanted := len(outputs_among(expected))):
            return {"outputs": Gap(False, "type", detail=f"expected {wanted} outputs, got {count}")}
        pairs = {label: (expected[label], self._as_expected(got[label], expected[label])) for label in expected}
        if self._metrics and pairs:
            return by_metrics(self._metrics, list(pairs.values()), [], varied=False)
        return {label: self._gap(label if of_graph else "", *pair) for label, pair in pairs.items()}

    def _gap(self, label: str, expected: Tensor, got: Tensor) -> Gap:
        rule = self._rules.get(label, self._whole)
        gap = compare(expected, got, rule)
        if label in self._uninitialised and not gap.misshapen:
            return _MATCH
        is_close = gap.ok and gap.max_abs
        if is_close and label in self._joins and not rule.overridden:
            dim, sizes = self._joins[label]
            parts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(expected.device)
            numbered = parts.expand_as(expected.movedim(dim, -1)).movedim(-1, dim)
            if part := compare_parts(expected, got, rule, numbered):
                return replace(part, rules=("parts",))
        return gap

    def _as_expected(self, got: Tensor, expected: Tensor) -> Tensor:
        if got.numel() == 1 and not expected.dim() and not expected.is_floating_point():
            return got.reshape(())  # a size or a predicate, for Python to go on with
        is_narrowed = got.dtype is self.floor or (self._widens and got.is_floating_point())
        return got.to(expected.dtype) if is_narrowed and expected.is_floating_point() else got


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _rounding(module: fx.GraphModule, floor: torch.dtype | None) -> dict[fx.Node, torch.dtype]:
    """The lowest precision that each value has passed through."""
    found: dict[fx.Node, torch.dtype] = {}
    for node in module.graph.nodes:
        own = [leaf.dtype for leaf in pytree.tree_leaves(example_of(node)) if isinstance(leaf, Tensor)]
        if node.op == "get_attr" and isinstance(body := getattr(module, str(node.target), None), fx.GraphModule):
            own += _rounding(body, None).values()
        found[node] = lowest(floor, *own, *(found[operand] for operand in node.all_input_nodes))
    return found


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _join(node: fx.Node) -> tuple[int, list[int]] | None:
    """For a concatenation of fixed sizes: its dimension, and the size of each part in it."""
    if _name(node) not in ("cat", "concat", "concatenate", "stack") or not node.args:
        return None
    dim: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis", 0))
    parts = (example_of(part) for part in pytree.tree_leaves(node.args[0]))
    sizes = [1 if _name(node) == "stack" else part.shape[dim] for part in parts if part.dim() > 1 or dim in (0, -1)]
    total = example_of(node).shape[dim]
    return (dim, sizes) if all(type(size) is int for size in (*sizes, total)) and sum(sizes) == total else None
