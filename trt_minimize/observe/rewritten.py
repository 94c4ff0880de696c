"""Noticing that a backend has rewritten the model's own weights, which the reference would then read too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.compare import Rule, compare
from trt_minimize.graph.layout import identical, is_plain
from trt_minimize.observe.dynamo_graph import GraphWatch
from trt_minimize.outcome import Gap

_SAMPLED = 4096  # elements of each weight. With its sum, they stand for it, since a copy would double the memory.


class Fingerprints:
    """Those of a graph's weights, from before it was built."""

    def __init__(self, inputs: Sequence[Any], watch: GraphWatch) -> None:
        weights = [*(inputs[at] for at in watch.signature.weights), *watch.module.parameters()]
        self._before = [(weight, _fingerprint(weight)) for weight in weights if is_plain(weight)]

    def changed_by_build(self) -> Gap | None:
        """How far the first weight that has changed is from what it was."""
        return _first_change(self._before)

    def changed_by_call(self) -> Gap | None:
        """The same for the parameters. A call may write to a buffer unseen, as batch norm does."""
        return _first_change([each for each in self._before if isinstance(each[0], nn.Parameter)])


def _first_change(fingerprints: list[tuple[Tensor, Tensor]]) -> Gap | None:
    for weight, before in fingerprints:
        if is_plain(weight) and not identical(before, now := _fingerprint(weight)):
            gap = compare(before, now, Rule())
            return Gap(False, "relative_l2", gap.relative_l2, 0.0, gap.relative_l2, gap.max_abs)
    return None


@torch.no_grad()
def _fingerprint(weight: Tensor) -> Tensor:
    if weight.is_meta or weight.is_complex() or weight.is_quantized:
        return torch.zeros(0)
    flat = weight.reshape(-1)
    sampled = flat[:: len(flat) // _SAMPLED + 1].float()
    return torch.cat([sampled, sum((each.float().sum() for each in flat.split(2**24)), sampled.new_zeros(1))])
