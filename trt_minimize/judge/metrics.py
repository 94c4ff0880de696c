"""`--metric`: judging one call of the whole model by what matters to its user. To add one, add it to `_BUILT_IN`."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from trt_minimize.compare import Rule, compare
from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend.binding import describe
from trt_minimize.frontend.imports import find_function
from trt_minimize.frontend.results import STRUCTURE, outputs_among
from trt_minimize.judge.measures import Pair, cosine_error, kl_error, right_labels, top1_error
from trt_minimize.judge.reference import Reference
from trt_minimize.judge.structure import as_tokens, compare_structure
from trt_minimize.judge.varied import few_differ
from trt_minimize.outcome import SLACK, Gap
from trt_minimize.torch_private import pytree

_SCORING = ("linear", "addmm", "mm", "matmul", "softmax", "_softmax", "log_softmax", "_log_softmax")
_KEEPING = (
    "view",
    "reshape",
    "to",
    "_to_copy",
    "clone",
    "contiguous",
    "slice",
    "select",
    "squeeze",
    "add",
    "mul",
    "div",
)
_GROSS = 0.25  # the relative error that counts on a varied call


@dataclass(frozen=True)
class Returned:
    """What a metric may need beyond tensors: the labels of the sample, and what a task returned on each side."""

    truth: Any = None
    values: tuple[Any, Any] | None = None


class _Outputs:
    """Both sides of one call."""

    def __init__(self, reference: Reference, got: Mapping[str, Any], returned: Returned) -> None:
        self.reference, self.got, self.returned = reference, got, returned
        self.pairs: dict[str, Pair] = {}
        for label, expected in reference.results.items():
            if label != STRUCTURE and label in got:
                tokens = as_tokens(expected, got[label]) if returned.values else None
                self.pairs[label] = tokens or (expected, got[label].to(expected.device))

    @cached_property
    def rows(self) -> list[Pair]:
        """The outputs that are scores or, if none looks like that, the first that has rows of floats."""
        rows = {k: (a, b) for k, (a, b) in self.pairs.items() if a.is_floating_point() and a.numel() > 1 < a.shape[-1]}
        scores = [pair for label, pair in rows.items() if len(rows) > 1 and looks_like_scores(self.reference, label)]
        return scores or list(rows.values())[:1]

    @cached_property
    def values(self) -> tuple[Any, Any]:
        """As a function of the user's takes them, on the CPU."""
        if self.returned.values:
            return self.returned.values
        sides = zip(*(pair for label, pair in self.pairs.items() if not label.startswith("input ")), strict=True)
        expected, got = (
            pytree.tree_map_only(Tensor, Tensor.cpu, side[0] if len(side) == 1 else side) for side in sides
        )
        return expected, got

    def needs(self, metric: str, what: str, pairs: Sequence[Pair]) -> Sequence[Pair]:
        if not pairs:
            given = ", ".join(describe(a) for a, _ in self.pairs.values()) or "no tensor"
            raise InputError(f"--metric {metric} needs an output of {what}, and this model gives {given}.")
        return pairs


def looks_like_scores(reference: Reference, label: str) -> bool:
    """Whether a result may be a row of two or more floats for each item, from a last linear layer or a softmax."""
    value, trace = reference.results[label], reference.trace
    if not (value.is_floating_point() and value.dim() in (2, 3) and value.shape[-1] > 1):
        return False
    if label not in (trace.producers or {}):
        return True
    nodes = {node.name: node for node in trace.nodes}
    node = nodes.get((trace.producers or {})[label])
    while node and node.kind in _KEEPING:
        node = nodes.get(node.operands[0])
    return node is not None and node.kind in _SCORING


def _gap(name: str, error: float, allowed: float, weight: int) -> Gap:
    return Gap(error <= allowed + SLACK, name, error if math.isfinite(error) else None, allowed, weight=weight)


def _top1(outputs: _Outputs, limit: float) -> Gap:
    labels = [(a, b) for a, b in outputs.pairs.values() if not (a.is_floating_point() or a.is_complex()) and a.numel()]
    error, rows = top1_error(outputs.needs("top1", "labels, or rows of two or more scores", outputs.rows + labels))
    return _gap("top1", error, 1 - limit, rows)


def _cosine(outputs: _Outputs, limit: float) -> Gap:
    floats = [(a, b) for a, b in outputs.pairs.values() if a.is_floating_point()]
    outputs.needs("cosine", "several floats", [(a, b) for a, b in floats if a.numel() > 1])
    return _gap("cosine", cosine_error(floats)[0], 1 - limit, 1)


def _kl(outputs: _Outputs, limit: float) -> Gap:
    error, rows = kl_error(outputs.needs("kl", "rows of two or more scores", outputs.rows))
    return _gap("kl", error, limit, rows)


def _accuracy(outputs: _Outputs, limit: float) -> Gap:
    tensors = [outputs.pairs[label] for label in outputs_among(outputs.pairs)] or list(outputs.pairs.values())
    (before, count), (after, _) = (
        right_labels([pair[side] for pair in tensors], outputs.values[side], outputs.returned.truth) for side in (0, 1)
    )
    if not count:
        return Gap(True, "exact", 0.0, 0.0)
    return replace(_gap("accuracy", (before - after) / count, limit, count), reference_score=before / count)


def _users(metric: Any, outputs: _Outputs, limit: float) -> Gap:
    function, truth = metric if callable(metric) else find_function(metric), outputs.returned.truth
    try:
        takes_labels = truth is not None and len(inspect.signature(function).parameters) > 2
        error = float(function(*outputs.values, truth) if takes_labels else function(*outputs.values))
    except Exception as cause:
        raise InputError(f"the metric {metric} must return a number, but ended in {summarize(cause)}") from cause
    return _gap(getattr(metric, "__name__", metric), math.inf if math.isnan(error) else error, limit, 1)


_BUILT_IN: dict[Any, Callable[[_Outputs, float], Gap]] = {
    "top1": _top1,
    "cosine": _cosine,
    "kl": _kl,
    "accuracy": _accuracy,
}


def refuse_unless_met(own: Iterable[Gap]) -> None:
    """`own` are the gaps of the reference against itself."""
    for gap in (gap for gap in own if not gap.ok):
        raise InputError(
            f"the metric {gap.metric} gives an error of {gap.value or math.inf:.3g} for the reference against itself, "
            f"and its limit is {gap.allowed:.3g}.\nA metric is an error, for which 0 is best."
        )


def by_metrics(
    limits: Mapping[Any, float], reference: Reference, got: Mapping[str, Any], varied: bool, returned: Returned
) -> dict[str, Gap]:
    """A gap for each metric, and one for whatever no metric excuses. Raises `InputError` if one cannot judge."""
    # The user's own function may judge a task's result of any form, and accuracy judges text.
    takes_any_form = bool(returned.values) and any(each not in _BUILT_IN or each == "accuracy" for each in limits)
    unlike = compare_structure(reference.results, got)
    if not unlike and not all(isinstance(got[label], Tensor) for label in reference.results):
        unlike = Gap(False, "type", detail="expected tensors")
    if unlike and not takes_any_form:
        return {"outputs": unlike}
    outputs = _Outputs(reference, got, returned)
    plain = [(compare(a, b, Rule()), a, b) for a, b in outputs.pairs.values()]
    misshapen = next((gap for gap, *_ in plain if gap.misshapen), None)
    if misshapen and (not takes_any_form or limits.keys() & _BUILT_IN.keys()):
        return {"outputs": misshapen}
    if not (outputs.pairs or returned.values):
        return {}

    floats = [math.inf if gap.relative_l2 is None else gap.relative_l2 for gap, a, _ in plain if a.is_floating_point()]
    garbled = [gap for gap, a, _ in plain if gap.metric == "exact" and not few_differ(gap, a)]
    distance = max(floats or [gap.relative_l2 or 0.0 for gap, *_ in plain], default=0.0)
    is_gross = bool(garbled) or _GROSS < max(floats, default=0.0) < math.inf
    gaps = {}
    for metric, limit in limits.items():
        if varied and (metric == "accuracy" or (returned.truth is not None and metric not in _BUILT_IN)):
            continue  # the labels are those of other inputs
        gap = _BUILT_IN.get(metric, partial(_users, metric))(outputs, limit)
        relative_l2 = distance if math.isfinite(distance) else None
        gaps[gap.metric] = replace(gap, ok=gap.ok or (varied and not is_gross), relative_l2=relative_l2)
    if garbled and all(metric in ("cosine", "kl") for metric in limits):
        gaps["integers"] = garbled[0]
    for gap, a, b in plain:
        if gap.metric == "non_finite" and not varied and (b.isnan() & ~a.isnan()).any():
            gaps["outputs"] = gap
    return gaps
