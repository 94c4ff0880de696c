"""Which values a low precision cannot hold. No cut may pass through one, since the cast would destroy it."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare
from trt_minimize.graph.ir import Node, call, preferring


class RangeCheck:
    """Watches a run of the model for values that are out of the range of `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._rule = dtype, Rule(dtype, one_node=True)
        self._lost: set[str] = set()
        self._tiny_from: dict[str, set[str]] = defaultdict(set)  # a value -> the operands that give it tiny elements

    def see_value(self, name: str, tensor: Tensor) -> None:
        """A value is lost if the cast does more than round it."""
        if tensor.is_floating_point() and not compare(tensor, tensor.to(self._dtype).to(tensor.dtype), self._rule).ok:
            self._lost.add(name)

    def see_call(self, node: Node, read: Callable[[str], Any], result: Any) -> None:
        """It is also lost if a few tiny elements vanish, such as an epsilon, and its reader needs them."""
        for name in node.operands if isinstance(result, Tensor) else ():
            if (tiny := self._tiny(read(name))) is not None:
                with suppress(RuntimeError):
                    without = call(node, preferring({name: read(name).masked_fill(tiny, 0)}, read))
                    if not compare(result, without, self._rule).ok:
                        self._lost.add(name)
                    elif (passed_on := self._tiny(result)) is not None and not without[passed_on].all():
                        self._tiny_from[node.name].add(name)

    def lost(self) -> set[str]:
        found = set(self._lost)
        while more := {operand for name in found for operand in self._tiny_from[name]} - found:
            found |= more
        return found

    def _tiny(self, value: Any) -> Tensor | None:
        """The elements that the cast turns to zero, if there are any."""
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return None
        tiny = (value.to(self._dtype) == 0) & (value != 0)
        return tiny if tiny.any() else None
