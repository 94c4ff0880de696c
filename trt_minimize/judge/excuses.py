"""The second step, which every miss gets: the named rules that accept a difference which is no fault.

Each runs the reference again with other arithmetic, and measures how far that moves the result. They apply in the
order of `_EXCUSES`, each on top of those before it. docs/judging.md states them for users.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import MOST_GROWTH, Rule, compare, lowest
from trt_minimize.graph.ir import Node, call
from trt_minimize.judge import noise, ties
from trt_minimize.judge.reference import Reference, Values
from trt_minimize.judge.rounding import Rounding, in_double
from trt_minimize.judge.strict import Comparison
from trt_minimize.judge.sums import HalfSums
from trt_minimize.outcome import Gap

RunAlone = Callable[[Node, Callable[[str], Any]], Any]  # what the backend gives for one node by itself, or None
Rules = dict[str, Rule]
_BY_ALLOWANCE = ("relative_l2", "element", "bulk", "bias")
_LEAST_FOR_ONE_RUN, _MOST_RUNS = 256, 4  # the noise of fewer elements is simulated several times


def excused(
    gaps: dict[str, Gap], comparison: Comparison, claimed: Collection[str], alone: RunAlone | None
) -> dict[str, Gap]:
    """`gaps` after each excuse that applies to every backend, or that this one has `claimed`."""
    review = _Review(gaps, comparison, claimed, alone)
    for name, excuse in _EXCUSES.items():
        if (name in claimed or name in _FOR_EVERY_BACKEND) and review.missed():
            excuse(review)
    return review.gaps


def widened_rules(reference: Reference, claimed: Collection[str]) -> Rules:
    """The rule for each result, widened by all the noise that can be simulated before any result is known."""
    rules = _for_low_precision(reference, {label: reference.rule(label) for label in reference.results})
    if "fp16_sums" in claimed:
        rules = _for_sums(reference, rules)
    return _for_steps(reference, rules, "tf32" in claimed) if "steps" in claimed else rules


class _Review:
    """The gaps of one call, with the references and the rules that the excuses so far have left."""

    def __init__(
        self, gaps: dict[str, Gap], comparison: Comparison, claimed: Collection[str], alone: RunAlone | None
    ) -> None:
        self.gaps, self.claimed, self.alone = dict(gaps), claimed, alone
        self.reference, self.got, self._comparison = comparison.reference, comparison.got, comparison
        self.expected = dict(self.reference.results)
        self.rules = {label: self.reference.rule(label) for label in gaps}

    def missed(self) -> list[str]:
        return [label for label, gap in self.gaps.items() if not (gap.ok or gap.misshapen)]

    def beyond_limit(self) -> list[str]:
        """The misses that a wider limit could excuse."""
        return [label for label in self.missed() if self.gaps[label].metric in _BY_ALLOWANCE]

    def retry(self, excuse: str, label: str, rule: Rule | None = None, expected: Tensor | None = None) -> None:
        rule, expected = rule or self.rules[label], self.expected[label] if expected is None else expected
        second = self._comparison.gap(label, expected, rule)
        if second.ok or not rule.noise:
            self.gaps[label] = replace(second, rules=(*second.rules, *self.gaps[label].rules, excuse))

    def widen(self, excuse: str, widen: Callable[[Reference, Rules], Rules]) -> None:
        for label, rule in widen(self.reference, {label: self.rules[label] for label in self.beyond_limit()}).items():
            if rule != self.rules[label]:
                self.rules[label] = rule
                self.retry(excuse, label)


def _unwritten(review: _Review) -> None:
    """An element of `torch.empty` that nothing writes may hold anything. It is one that follows what is filled in."""
    if not any(node.is_uninitialised for node in review.reference.trace.nodes):
        return

    def filling(number: int, node: Node, read: Callable[[str], Any]) -> Any:
        value = call(node, read)
        return value.fill_(number) if node.is_uninitialised else value

    zeros, ones = (review.reference.rerun(partial(filling, number)) for number in (0, 1))
    for label in (label for label in review.missed() if label in zeros and label in ones):
        expected, got = review.expected[label], review.got[label].to(review.expected[label].device)
        if zeros[label].shape == ones[label].shape == expected.shape:
            unwritten = (zeros[label] != ones[label]) & (zeros[label] == zeros[label])
            if unwritten.any():
                review.got[label] = torch.where(unwritten, zeros[label], got)
                review.expected[label] = zeros[label]
                review.retry("unwritten", label)


def _ties(review: _Review) -> None:
    if not any(map(ties.may_reorder, review.reference.trace.nodes)):
        return
    adopting = ties.Adopting(list(review.got.values()), review.alone, review.reference.lowered_dtype)
    results = review.reference.rerun(adopting)
    for label in (label for label in review.missed() if adopting.adopted and label in results):
        review.expected[label] = results[label]
        review.retry("ties", label)


def _low_precision(review: _Review) -> None:
    review.widen("low_precision", _for_low_precision)


def _for_low_precision(reference: Reference, rules: Rules) -> Rules:
    """Where some ops compute in a lower precision than a result has, the result gets the error that they cause."""
    floats = {label: rule for label, rule in rules.items() if reference.results[label].is_floating_point()}
    narrowest = reference.trace.narrowest if floats else torch.float64
    widened = dict(rules)
    for own in {rule.rounding for rule in floats.values() if lowest(rule.rounding, narrowest) is not rule.rounding}:
        labels = [label for label, rule in floats.items() if rule.rounding is own]
        is_small = any(reference.results[label].numel() < _LEAST_FOR_ONE_RUN for label in labels)
        for seed in range(_MOST_RUNS if is_small else 1):
            noisy = reference.rerun(rounding := Rounding(partial(_if_lower_than, own), seed))
            for label in (label for label in labels if label in noisy):
                expected, rule = reference.results[label], widened[label]
                if (
                    moved := compare(expected, noisy[label], rule).relative_l2 or 0.0
                ) > rule.rounded and rounding.rounded:
                    peak = noise.concentration(expected, noisy[label])
                    widened[label] = replace(rule, narrowest=lowest(*rounding.rounded), rounded=moved, peak=peak)
    return widened


def _if_lower_than(own: torch.dtype, _: str, value: Tensor) -> torch.dtype | None:
    return value.dtype if lowest(own, value.dtype) is not own else None


def _fp16_sums(review: _Review) -> None:
    if any(review.gaps[label].severity[1] <= MOST_GROWTH for label in review.beyond_limit()):
        review.widen("fp16_sums", _for_sums)


def _for_sums(reference: Reference, rules: Rules) -> Rules:
    trace = reference.trace
    in_half = torch.float16 in (trace.narrowest, *(rule.rounding for rule in rules.values()))
    if not (in_half and any(node.is_contraction for node in trace.nodes)):
        return rules
    noisy, widened = reference.rerun(sums := HalfSums(reference.lowered_dtype)), dict(rules)
    for label in rules.keys() & noisy.keys() if sums.unamplified else ():
        expected = reference.results[label]
        if moved := compare(expected, noisy[label], rules[label]).relative_l2:
            peak = max(rules[label].peak, noise.concentration(expected, noisy[label]))
            widened[label] = replace(rules[label], summing=min(moved, sums.unamplified), peak=peak)
    return widened


def _steps(review: _Review) -> None:
    """This excuse could hide a wrong layer too, so the miss is kept until a search has cleared every node."""
    before = {label: review.gaps[label] for label in review.beyond_limit()}
    review.widen("steps", partial(_for_steps, with_tf32="tf32" in review.claimed))
    for label in (label for label in before if review.gaps[label].ok):
        review.gaps[label] = replace(review.gaps[label], unexcused=before[label])


def _for_steps(reference: Reference, rules: Rules, with_tf32: bool) -> Rules:
    up, down = reference.across_steps(with_tf32) if rules else ({}, {})
    widened = dict(rules)
    for label in rules.keys() & up.keys() & down.keys():
        if moved := compare(up[label], down[label], rules[label]).relative_l2:
            peak = max(rules[label].peak, noise.concentration(up[label], down[label]))
            widened[label] = replace(rules[label], stepping=moved, peak=peak)
    return widened


def _cancellation(review: _Review) -> None:
    if not review.beyond_limit():
        return
    most, with_fills = noise.most_cancellation(review.reference.inputs())
    near = [label for label in review.beyond_limit() if (review.gaps[label].max_abs or math.inf) < 100 * with_fills]
    precise: Values = review.reference.rerun(in_double) if near else {}
    for label in near:
        expected = review.expected[label]
        if level := min(noise.distance(expected, precise.get(label)), most):
            nearest = noise.between(expected, precise[label], review.got[label])
            review.retry("cancellation", label, replace(review.rules[label], noise=level), nearest)


def _tf32(review: _Review) -> None:
    labels = [label for label in review.beyond_limit() if review.expected[label].is_cuda]
    if not (labels and review.reference.is_one_product):
        return
    rounded = review.reference.rerun(lambda node, read: call(node, lambda name: noise.as_tf32(read(name))))
    for label in labels:
        if level := noise.distance(review.expected[label], rounded.get(label)):
            review.retry("tf32", label, replace(review.rules[label], noise=level))


_EXCUSES: dict[str, Callable[[_Review], None]] = {
    "unwritten": _unwritten,
    "ties": _ties,
    "low_precision": _low_precision,
    "fp16_sums": _fp16_sums,
    "steps": _steps,
    "cancellation": _cancellation,
    "tf32": _tf32,
}
_FOR_EVERY_BACKEND = ("unwritten", "low_precision")
