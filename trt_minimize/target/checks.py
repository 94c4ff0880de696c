"""Settings that can be checked only once the model is loaded."""

from collections.abc import Sequence

from trt_minimize.compare import Rule
from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.case import Case
from trt_minimize.judge.judge import Criteria, judge
from trt_minimize.judge.metrics import Returned, refuse_unless_met
from trt_minimize.judge.reference import CallReference
from trt_minimize.judge.tally import Tally
from trt_minimize.settings import Settings


def between(names: Sequence[str], start: str | None, end: str | None, skip: Sequence[str] = ()) -> Sequence[str]:
    """The names from `start` to `end`, both included. Raises `InputError` for a name that is not among them."""
    for name in (start, end, *skip):
        if name is not None and name not in names:
            raise unknown("node", name, names)
    first, last = names.index(start) if start else 0, names.index(end) if end else len(names) - 1
    if start and end and first > last:
        raise InputError(f"the start node {start!r} comes after the end node {end!r}.")
    return names[first : last + 1]


def check_metrics(case: Case, settings: Settings) -> None:
    """Raises `InputError` for a metric that the reference misses against itself, or that no build could miss."""
    totals, criteria = Tally(case.calls), Criteria(settings.metrics)
    first = {
        call.values: at for at, call in reversed(list(enumerate(case.calls))) if settings.metrics and not call.varied
    }
    for index in first.values():
        expected, (truth, value) = case.reference(case.calls[index]), case.returned(case.calls[index])
        returned = Returned(truth, (value, value) if case.task else None)
        totals.add(
            index, judge(CallReference(expected, Rule(), list, None), expected, criteria, returned=returned).values()
        )
    means = {gap.metric: gap for gap in totals.outcome(lowered=True).metrics}
    refuse_unless_met(means.values())
    if "accuracy" in settings.metrics:
        score = (means["accuracy"].reference_score or 0.0) if "accuracy" in means else 0.0
        if score <= settings.metrics["accuracy"]:
            raise InputError(
                f"the reference itself gets {score:.1%} of the labels right, so no build could miss "
                f"--metric accuracy={settings.metrics['accuracy']:g}.\nCheck that --labels names this model's classes."
            )
