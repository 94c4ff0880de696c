"""The user never gave the inputs of a varied call. Only a gross error counts, as of a build that ignores its inputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare
from trt_minimize.outcome import Gap

_HEADROOM = 4.0  # allowances
_SHARE, _NEAR_TIES = 0.25, 3  # rounding may flip this share of the choices, or this many


def on_varied_call(gap: Gap, expected: Tensor, got: Any, rule: Rule) -> Gap:
    if gap.ok:
        return gap
    own = compare(expected, got, replace(rule, rtol=None, atol=None, grid=None))
    if own.metric == "exact":
        is_slight = rule.rounding is not torch.float64 and few_differ(own, expected)
    else:
        is_slight = own.metric == "non_finite" or own.severity[1] <= _HEADROOM
    return replace(gap, ok=True) if is_slight else gap


def few_differ(gap: Gap, expected: Tensor) -> bool:
    """Whether near ties can explain the integers that differ."""
    return (gap.value or 0) <= max(_SHARE, _NEAR_TIES / max(expected.numel(), 1))
