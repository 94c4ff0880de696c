"""A shipped ONNX file that has the model's outputs in each other's places, which is the fault of no node."""

import math
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from trt_minimize.compare import Rule, compare
from trt_minimize.explain.investigation import Cause, Investigation, Next
from trt_minimize.frontend.formats import is_onnx
from trt_minimize.frontend.results import outputs_among
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import culprit_at
from trt_minimize.trial.calls import SHIPPED
from trt_minimize.trial.context import Context
from trt_minimize.trial.shipped import ShippedFile, closest_order

_CLOSER = 10  # times, by which one output must be closer than another to be taken for the right one


def find_swapped(investigation: Investigation) -> Next:
    """A search would line up unrelated values, so none follows."""
    path, observed, runner = investigation.target.shipped, investigation.evidence.observed, investigation.build.runner
    if not (path and is_onnx(path) and observed) or investigation.build.case.task:
        return Next.GO_ON
    failure = observed.outcome
    if failure.status is not Status.MISMATCH or not failure.calls:
        return Next.GO_ON
    order = runner.submit(_better_order, failure.calls[0], lowers=()).result()
    if not isinstance(order, tuple):
        return Next.GO_ON

    moved = ", and ".join(f"output {own} in the place of output {at}" for own, at in enumerate(order) if own != at)
    said = f"It has the model's {moved}."
    is_all = runner.submit(_reordered, path, order).result().status is Status.MATCH
    said += " It matches when they are read so." if is_all else " That is not its only fault. Reorder them, and retry."
    culprit = replace(culprit_at("built_file", said, failure), source=str(path))
    investigation.causes.append(Cause(culprit, explains_all=is_all))
    return Next.STOP


def _better_order(context: Context, index: int) -> tuple[int, ...] | None:
    """Where the file gave each output in that call, if some clearly fit other places, and none of those its own."""
    reference, kept = context.case.reference(context.case.calls[index]), context.case.kept(SHIPPED, index)
    labels = outputs_among(reference)
    if not all(label in kept for label in labels):
        return None
    expected, got = [reference[label] for label in labels], [kept[label] for label in labels]
    order = closest_order(expected, got)
    moved = [(expected[own], got[own], got[at]) for own, at in enumerate(order) if own != at]
    some_fit_better = any(_is_closer(wanted, there, than=here) for wanted, here, there in moved)
    some_fit_worse = any(_is_closer(wanted, here, than=there) for wanted, here, there in moved)
    return tuple(order) if some_fit_better and not some_fit_worse else None


def _is_closer(expected: Tensor, got: Tensor, than: Tensor) -> bool:
    own, other = (compare(expected, x.to(expected.dtype), Rule()) for x in (got, than))
    if own.ok or other.ok:
        return not other.ok
    return _CLOSER * (own.relative_l2 or math.inf) < (other.relative_l2 or math.inf)


def _reordered(context: Context, path: Path, order: tuple[int, ...]) -> Outcome:
    places = ShippedFile(context, path).places()
    return ShippedFile(context, path, order=[places[at] for at in order]).judged()
