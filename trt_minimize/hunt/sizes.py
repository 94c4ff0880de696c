"""Which sizes of a dynamic range were tried, and `--sweep`, which tries more before the hunt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trt_minimize.frontend.prepare import Prepared
from trt_minimize.graph.resizing import Axis, Point
from trt_minimize.hunt.loading import Resources, loaded
from trt_minimize.report.model import Report, Sizes
from trt_minimize.settings import Settings
from trt_minimize.trial.sweep import read_sweep, sweep

_FIRST_DOUBTED = 3
_NOTHING = "--sweep tried no other size, since its build failed or PyTorch refused the inputs that it made."


@dataclass(frozen=True)
class Swept:
    right: Sequence[Point] = ()
    doubted: tuple[Point, ...] = ()  # the smallest first
    notes: Sequence[str] = ()

    @property
    def batches(self) -> list[tuple[Point, ...]]:
        """A hunt takes these as samples. Every value is recorded, so it takes all only if a few do not fail."""
        return list(dict.fromkeys([self.doubted[:_FIRST_DOUBTED], self.doubted]))


def swept(model: Any, inputs: Any, settings: Settings, shared: Resources) -> Swept:
    with loaded(model, inputs, settings, shared, build=False) as ready:
        axes, program = ready.prepared.axes, ready.runner.context.functional
        if not axes:
            return Swept(notes=["--sweep had nothing to try, since no size of the inputs is dynamic."])
        if program is None or program.state:
            why = ready.prepared.problem or "each call changes the model's state"
            return Swept(notes=[f"--sweep tried no other size, since {why}."])
        shared.progress.step("trying other sizes")
        (log := ready.prepared.case.folder / "sweep.jsonl").touch()
        lost, found = ready.runner.submit(sweep, axes, log).result(), read_sweep(log)
    wrong = sorted((point for point, is_right in found.items() if not is_right), key=math.prod)
    notes = [f"--sweep did not try every size: {lost.message}"] if lost else [] if found else [_NOTHING]
    return Swept([point for point, is_right in found.items() if is_right], tuple(wrong), notes)


def with_sizes(report: Report, prepared: Prepared, before: Swept) -> Report:
    tried = [*before.right, *prepared.resized.values()]
    wrong = report.calls[report.first_call - 1] if report.first_call else None
    wrong = next(iter(prepared.resized), None) if report.failure == "crash" and not wrong else wrong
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
