"""Which sizes of a dynamic range were tried, and `--sweep`, which tries more before the hunt."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trt_minimize.frontend.prepare import Prepared
from trt_minimize.graph.resizing import Axis, Point
from trt_minimize.hunt.loading import Resources, loaded
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Report, Sizes
from trt_minimize.settings import Settings
from trt_minimize.trial.sweep import sweep

_MOST_DOUBTED = 3


@dataclass(frozen=True)
class Swept:
    right: Sequence[Point] = ()
    doubted: tuple[Point, ...] = ()  # the smallest first; the hunt takes them as samples
    notes: Sequence[str] = field(default_factory=list)


def swept(model: Any, inputs: Any, settings: Settings, shared: Resources) -> Swept:
    with loaded(model, inputs, settings, shared, build=False) as ready:
        axes, program = ready.prepared.axes, ready.runner.context.functional
        if not axes:
            return Swept(notes=["--sweep had nothing to try, since no size of the inputs is dynamic."])
        if program is None or program.state:
            why = ready.prepared.problem or "each call changes the model's state"
            return Swept(notes=[f"--sweep tried no other size, since {why}."])
        shared.progress.step("trying other sizes")
        found: Mapping[Point, bool] | Outcome = ready.runner.submit(sweep, axes).result()
    if isinstance(found, Outcome):  # its worker was lost at some size
        ends = tuple(axis.low for axis in axes), tuple(axis.high for axis in axes)
        return Swept(doubted=ends, notes=[f"The sweep ended early, so only the ends were tried: {found.message}"])
    wrong = sorted((point for point, is_right in found.items() if not is_right), key=math.prod)
    return Swept([point for point, is_right in found.items() if is_right], tuple(wrong[:_MOST_DOUBTED]))


def with_sizes(report: Report, prepared: Prepared, before: Swept) -> Report:
    tried = [*before.right, *prepared.resized.values()]
    wrong = report.calls[report.first_call - 1] if report.first_call else None
    return replace(
        report,
        sizes=[_sizes(axis, [*axis.seen, *(point[at] for point in tried)]) for at, axis in enumerate(prepared.axes)],
        smallest_failing_shape=wrong if wrong in prepared.resized else None,
        notes=[*report.notes, *before.notes],
    )


def _sizes(axis: Axis, tried: list[int]) -> Sizes:
    name, dim, factor, number = axis.dims[0]
    low, high, *sizes = (factor * size + number for size in (axis.low, axis.high, *sorted(set(tried))))
    return Sizes(name, dim, low, high if axis.is_bounded else None, sizes)
