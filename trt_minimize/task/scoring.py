"""How far the results of a task are from the expected ones: in one sample, and over many."""

import inspect
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from trt_minimize.compare import Rule, compare, worst
from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend.binding import describe
from trt_minimize.frontend.imports import find_function
from trt_minimize.judge.metrics import by_metrics
from trt_minimize.outcome import Gap
from trt_minimize.report.wording import plural
from trt_minimize.settings import METRICS, Settings
from trt_minimize.torch_private import pytree

_SLACK = 1e-12
_MOST_OF_LIMIT, _STANDARD_ERRORS = 0.8, 2.0  # the room that a plan leaves for samples which it has not seen
_ENDED = -1  # the token with which a shorter sequence is padded


@dataclass(frozen=True)
class Score:
    """Of one sample."""

    gaps: dict[str, Gap]  # by metric. Those with a weight are judged on their mean.
    distance: float  # tells the worse of two samples that the metrics rate alike
    sequences: int = 0
    changed: int = 0
    parting: str = ""  # where the first sequence that changed does so
    right: int = 0  # the labels that the reference gets right

    @property
    def badness(self) -> tuple[Any, ...]:
        return max(gap.severity for gap in self.gaps.values()), self.distance


def score(expected: Any, got: Any, labels: Any, settings: Settings, rounding: torch.dtype) -> Score:
    wanted, found = _leaves(expected), _leaves(got)
    if not wanted:
        raise InputError(f"the task returns {describe(expected)}, which holds nothing to compare.")
    is_alike = len(wanted) == len(found)
    pairs = [_aligned(a, b) for a, b in zip(wanted, found, strict=True)] if is_alike else []
    rule = Rule(rounding, rtol=settings.rtol, atol=settings.atol)
    unlike = Gap(False, "type", detail=f"expected {plural(len(wanted), 'result')}, got {len(found)}")
    plain = worst([_gap(a, b, rule) for a, b in pairs] or [unlike])
    tensors = [(a, b) for a, b in pairs if isinstance(a, Tensor)]
    gaps, right = {}, 0
    for metric, limit in settings.metrics.items():
        if metric == "accuracy":
            right, count = _accuracy(wanted, labels)
            drop = (right - (0 if plain.misshapen else _accuracy(found, labels)[0])) / count
            gaps[metric] = Gap(drop <= limit, metric, drop, limit, weight=count)
        elif metric in METRICS:
            gaps |= {"outputs": plain} if plain.misshapen else by_metrics({metric: limit}, tensors, [], varied=False)
        else:
            error, name = _call(metric, expected, got, labels), getattr(metric, "__name__", metric)
            gaps[name] = Gap(error <= limit, name, error if math.isfinite(error) else None, limit, weight=1)
    partings = [each for a, b in pairs if settings.task for each in _partings(a, b)]
    changed = list(filter(None, partings))
    distance = 0.0 if plain.ok and not plain.relative_l2 else plain.relative_l2 or math.inf
    return Score(gaps or {"outputs": plain}, distance, len(partings), len(changed), "".join(changed[:1]), right)


def overall(scores: Sequence[Score]) -> Gap:
    """The measure that comes closest to its limit, over all these samples."""
    gap = worst([_merged(gaps) for gaps in _by_metric(scores)])
    if gap.metric == "accuracy" and gap.value is not None:
        reference = sum(each.right for each in scores) / gap.weight
        said = f"accuracy {reference - gap.value:.2%} against the reference's {reference:.2%}"
        return replace(gap, detail=f"{said}, and it may drop by {100 * (gap.allowed or 0):g} points")
    if not gap.weight and (total := sum(each.sequences for each in scores)):
        changed = sum(each.changed for each in scores)
        if changed or gap.metric == "exact":
            return replace(gap, detail=f"{changed} of {plural(total, 'sequence')} changed")
    return gap


def has_room(scores: Sequence[Score]) -> bool:
    """Whether the limits are met so well that more samples of this kind will likely meet them too."""
    for gaps in _by_metric(scores):
        if not (gap := _merged(gaps)).ok:
            return False
        spread = statistics.stdev(each.value or 0 for each in gaps) if gap.weight and len(gaps) > 1 else 0.0
        value, allowed = gap.value or 0.0, gap.allowed or 0.0
        if allowed and max(value / _MOST_OF_LIMIT, value + _STANDARD_ERRORS * spread / math.sqrt(len(gaps))) > allowed:
            return False
    return True


def _by_metric(scores: Sequence[Score]) -> Iterator[list[Gap]]:
    for name in dict.fromkeys(name for each in scores for name in each.gaps):
        yield [each.gaps[name] for each in scores if name in each.gaps]


def _merged(gaps: list[Gap]) -> Gap:
    if not (weight := sum(gap.weight for gap in gaps)):
        return worst(gaps)
    mean = sum((math.inf if gap.value is None else gap.value) * gap.weight for gap in gaps) / weight
    ok = mean <= (gaps[0].allowed or 0) + _SLACK
    return Gap(ok, gaps[0].metric, mean if math.isfinite(mean) else None, gaps[0].allowed, weight=weight)


def _leaves(result: Any) -> list[Any]:
    """Tensors and texts. A list of integers is one sequence of tokens."""

    def is_tokens(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)

    found: list[Any] = []
    for leaf in pytree.tree_leaves(result, is_leaf=is_tokens):
        if isinstance(leaf, Tensor | str):
            found.append(leaf)
        elif isinstance(leaf, list | numpy.ndarray | numpy.generic | int | float):
            found.append(torch.tensor([leaf] if isinstance(leaf, list) else leaf))
        elif leaf is not None:
            raise InputError(f"the task returns a {type(leaf).__name__}.\nReturn tensors, arrays, numbers or text.")
    return found


def _is_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and value.dtype in (torch.int32, torch.int64)


def _aligned(a: Any, b: Any) -> tuple[Any, Any]:
    if _is_tokens(a) and _is_tokens(b):
        length = max(a.shape[1], b.shape[1])
        a, b = (pad(x, (0, length - x.shape[1]), value=_ENDED) for x in (a, b))
    return a, b


def _gap(a: Any, b: Any, rule: Rule) -> Gap:
    return compare(a, b, rule) if isinstance(a, Tensor) else Gap(a == b, "exact", float(a != b), 0.0)


def _partings(a: Any, b: Any) -> Iterator[str]:
    """For each sequence, where it leaves the expected one, or "" if it does not."""
    if isinstance(a, str) and isinstance(b, str):
        yield "" if a == b else f"gives {b[:80]!r} in place of {a[:80]!r}"
    elif _is_tokens(a) and _is_tokens(b) and a.shape == b.shape:
        for row, (wanted, found) in enumerate(zip(a.tolist(), b.tolist(), strict=True)):
            at = next((at for at, token in enumerate(wanted) if token != found[at]), None)
            if at is None:
                yield ""
            else:
                given, due = ("the end" if each[at] == _ENDED else each[at] for each in (found, wanted))
                yield f"parts at index [{row}, {at}], with {given} in place of {due}"


def _accuracy(leaves: list[Any], labels: Any) -> tuple[int, int]:
    """How many labels the first result that fits them gets right, and their number."""
    truth = torch.as_tensor(labels)
    for leaf in (leaf for leaf in leaves if isinstance(leaf, Tensor) and truth.numel()):
        are_scores = leaf.is_floating_point() and leaf.dim() > 0 and leaf.shape[-1] > 1
        chosen = leaf.argmax(-1).masked_fill(leaf.isnan().any(-1), _ENDED) if are_scores else leaf
        are_integers = not (chosen.is_floating_point() or truth.is_floating_point())
        if are_integers and chosen.squeeze().shape == truth.squeeze().shape:
            return int((chosen.flatten() == truth.flatten()).sum()), truth.numel()
    raise InputError(
        f"--metric accuracy needs integer labels, and a result that has a label or a row of scores for each.\n"
        f"The labels are {describe(truth)}, and the results are {', '.join(map(describe, leaves[:6]))}."
    )


def _call(metric: Any, expected: Any, got: Any, labels: Any) -> float:
    function = metric if callable(metric) else find_function(metric)
    try:
        takes_labels = labels is not None and len(inspect.signature(function).parameters) > 2
        error = float(function(expected, got, labels) if takes_labels else function(expected, got))
    except Exception as cause:
        raise InputError(f"the metric {metric} must return a number, but ended in {summarize(cause)}") from cause
    return math.inf if math.isnan(error) else error
