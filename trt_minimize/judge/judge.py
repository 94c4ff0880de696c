"""Whether what a build gave in one call is right. Every verdict rests on this function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from trt_minimize.frontend.results import STRUCTURE
from trt_minimize.judge.caller import ask_compare_fn
from trt_minimize.judge.excuses import RunAlone, excused
from trt_minimize.judge.metrics import Returned, by_metrics
from trt_minimize.judge.reference import Reference
from trt_minimize.judge.strict import Comparison
from trt_minimize.judge.structure import compare_structure
from trt_minimize.judge.varied import few_differ, on_varied_call
from trt_minimize.outcome import Gap


@dataclass(frozen=True)
class Criteria:
    """What counts as a match, for one backend and the user's settings."""

    metrics: Mapping[Any, float] = field(default_factory=dict)
    compare_fn: Callable[..., Any] | None = None
    excuses: tuple[str, ...] | None = ()  # those that the backend claims; with None, a miss gets no second step
    run_alone: RunAlone | None = None
    low_dtypes: tuple[torch.dtype, ...] = ()  # the build may give a wider float in one of these
    returns_to_python: bool = False  # it is a graph of `torch.compile`, whose scalars are sizes and conditions


def judge(
    reference: Reference,
    got: Mapping[str, Any],
    criteria: Criteria,
    varied: bool = False,
    returned: Returned | None = None,
) -> dict[str, Gap]:
    """A gap for each of the reference's results or, where the user's metrics judge those, for each metric.

    On a `varied` call, whose inputs the user never gave, only a gross error counts.
    """
    expected = reference.results
    given, got = got, {label: as_expected(value, expected.get(label), criteria) for label, value in got.items()}
    if criteria.metrics and reference.is_whole:
        return by_metrics(criteria.metrics, reference, got, varied, returned or Returned())
    if unlike := compare_structure(expected, got):
        return {STRUCTURE: replace(unlike, ok=varied)}
    labels = [label for label in expected if label != STRUCTURE]
    if criteria.compare_fn:
        gaps = dict.fromkeys(labels, ask_compare_fn(criteria.compare_fn, reference, labels, got))
    else:
        comparison = Comparison(reference, got)
        gaps = {label: comparison.gap(label, expected[label], reference.rule(label)) for label in labels}
        if criteria.excuses is not None and not all(gap.ok for gap in gaps.values()):
            gaps = excused(gaps, comparison, criteria.excuses, criteria.run_alone)
    for label in labels:
        if expected[label].dtype is torch.bool and got[label] is not given[label] and given[label].dim():
            gaps[label] = replace(gaps[label], rules=("predicate",))
    if any(dtype.itemsize == 1 for dtype in criteria.low_dtypes):  # quantization flips near ties
        for label in (label for label in labels if gaps[label].metric == "exact" and not gaps[label].ok):
            gaps[label] = replace(gaps[label], ok=few_differ(gaps[label], expected[label]), rules=("steps",))
    if varied:
        return {
            label: on_varied_call(gap, expected[label], got[label], reference.rule(label))
            for label, gap in gaps.items()
        }
    if STRUCTURE in expected and not gaps:  # the result is only text
        return {STRUCTURE: Gap(True, "exact", 0.0, 0.0)}
    return gaps


def as_expected(value: Any, expected: Tensor | None, criteria: Criteria) -> Any:
    """A result in the reference's dtype and shape, where the build may give it in another."""
    if not isinstance(value, Tensor) or expected is None:
        return value
    if expected.is_floating_point():
        return value.to(expected.dtype) if value.dtype in criteria.low_dtypes else value
    is_scalar = criteria.returns_to_python and not expected.dim() and value.numel() == 1
    return value.reshape(()) if is_scalar else value
