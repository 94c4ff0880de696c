"""A result that PyTorch itself does not repeat. Only its shape, dtype, finiteness and spread can be checked."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from trt_minimize.compare import Rule, compare
from trt_minimize.outcome import Gap

_LEAST = 64  # elements, of which a spread says something
_FACTOR = 2.0  # by which two draws' spreads may differ


def random_among(first: Mapping[str, Tensor], second: Mapping[str, Tensor], rule: Rule) -> frozenset[str]:
    """The labels in which two runs of the reference differ."""
    return frozenset(label for label in first if not compare(first[label], second.get(label), rule).ok)


def compare_spread(expected: Tensor, got: Any) -> Gap:
    if (gap := compare(expected, got, Rule())).misshapen:
        return gap
    if expected.isfinite().all() and not got.isfinite().all():
        return replace(gap, metric="non_finite", ok=False)
    if expected.numel() < _LEAST or expected.is_complex():
        return Gap(True, "exact", 0.0, 0.0, rules=("random",))
    wanted, found = (float(x.double().nan_to_num(0, 0, 0).std()) for x in (expected, got))
    ratio = max(wanted, found) / min(wanted, found) if wanted and found else 1.0 if wanted == found else math.inf
    if ratio <= _FACTOR:
        return Gap(True, "exact", 0.0, 0.0, rules=("random",))
    said = f"a random result has a standard deviation of {found:.3g}, where PyTorch's has {wanted:.3g}"
    return Gap(False, "type", detail=said, rules=("random",))


def names_random(labels: frozenset[str]) -> str:
    return (
        f"Only the shape, dtype, finiteness and spread of {', '.join(sorted(labels))} were checked, since it is random."
    )
