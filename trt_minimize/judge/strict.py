"""The first step of a comparison: a result as a whole, and then each part of it that has a scale of its own."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare
from trt_minimize.judge.noise import distance
from trt_minimize.judge.parts import Part, by_label, by_scale
from trt_minimize.judge.reference import Reference, Values
from trt_minimize.outcome import Gap

_FEW = 16  # elements; so few may be near zero by chance
_GROSS = 10.0  # times its limit, by which such a part must miss
_FEW_HEADROOM = 4.0  # on the noise that is measured in it, which few elements give only roughly
_SIMULATIONS = 4
_UNDERFLOW = 2.0**-20  # 16 times the least number of fp16, to which a converter rounds the weights of a dead channel


class Comparison:
    """What a build gave in one call, beside its reference."""

    def __init__(self, reference: Reference, got: Mapping[str, Any]) -> None:
        self.reference, self.got = reference, dict(got)

    def gap(self, label: str, expected: Tensor, rule: Rule) -> Gap:
        got = self.got[label]
        gap = compare(expected, got, rule)
        if not (gap.ok and gap.max_abs and expected.is_floating_point()) or rule.overridden:
            return gap
        misses = list(self._wrong_parts(label, expected, got.to(expected.device), rule))
        return replace(max(misses, key=lambda each: each.severity), rules=("parts",)) if misses else gap

    def _wrong_parts(self, label: str, expected: Tensor, got: Tensor, rule: Rule) -> Iterator[Gap]:
        """A large part of a concatenation must meet the limit. Any other must also miss by more than rounding."""
        labels = self.reference.part_labels(label)
        named = list(by_label(labels)) if labels is not None else []
        scaled = list(by_scale(expected)) if self.reference.is_whole else []
        for part in (*named, *scaled):
            wanted, found = part(expected), part(got)
            if not wanted.any() or (gap := compare(wanted, found, rule)).ok:
                continue
            if rule.rounding is torch.float16 and gap.max_abs is not None and gap.max_abs < _UNDERFLOW:
                continue
            is_named = part in named
            if wanted.numel() >= _FEW:
                is_wrong = is_named or self._is_beyond_noise(label, part, wanted, found, rule, 1.0)
            else:
                is_gross = gap.severity[1] > _GROSS and (is_named or _stands_out(wanted, found, expected, got))
                is_wrong = is_gross and self._is_beyond_noise(label, part, wanted, found, rule, _FEW_HEADROOM)
            if is_wrong:
                yield gap

    def _is_beyond_noise(
        self, label: str, part: Part, wanted: Tensor, found: Tensor, rule: Rule, headroom: float
    ) -> bool:
        expected = self.reference.results[label]
        noisy = [run[label] for run in self._rounded_runs if label in run and run[label].shape == expected.shape]
        if not noisy:
            return False
        level = math.hypot(*(distance(part(expected), part(each)) for each in noisy)) / math.sqrt(len(noisy))
        return not compare(wanted, found, replace(rule, noise=max(rule.noise, headroom * level))).ok

    @cached_property
    def _rounded_runs(self) -> list[Values]:
        return [self.reference.rounded(seed) for seed in range(_SIMULATIONS)]


def _stands_out(wanted: Tensor, found: Tensor, expected: Tensor, got: Tensor) -> bool:
    """Whether a part's error is larger than the rest's. An element that is small by chance has the same error."""
    own, total = distance(wanted, found) ** 2 * wanted.numel(), distance(expected, got) ** 2 * expected.numel()
    return own / wanted.numel() > 4 * (total - own) / (expected.numel() - wanted.numel())
