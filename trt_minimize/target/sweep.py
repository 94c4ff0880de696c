"""`--sweep`, which tries more sizes of a dynamic range before the hunt. Those that it doubts become samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trt_minimize.graph.resizing import Point
from trt_minimize.search.problem import Progress
from trt_minimize.target.builds import ExportBuild
from trt_minimize.trial.sweep import read_sweep, sweep

_NOTHING = "--sweep tried no other size, since its build failed or PyTorch refused the inputs that it made."


@dataclass(frozen=True)
class Swept:
    right: tuple[Point, ...] = ()
    doubted: tuple[Point, ...] = ()  # the smallest first
    notes: Sequence[str] = ()


def sweep_sizes(build: ExportBuild, progress: Progress) -> Swept:
    axes, program = build.prepared.axes, build.runner.context.functional
    if not axes:
        return Swept(notes=["--sweep had nothing to try, since no size of the inputs is dynamic."])
    if program is None or program.state:
        why = build.prepared.problem or "each call changes the model's state"
        return Swept(notes=[f"--sweep tried no other size, since {why}."])
    _ = build.traits
    progress.step("trying other sizes")
    (log := build.case.folder / "sweep.jsonl").touch()
    lost, found = build.runner.submit(sweep, axes, log).result(), read_sweep(log)
    wrong = sorted((point for point, is_right in found.items() if not is_right), key=math.prod)
    notes = []
    if lost or not found:
        notes.append(f"--sweep did not try every size: {lost.message}" if lost else _NOTHING)
    return Swept(tuple(point for point, is_right in found.items() if is_right), tuple(wrong), notes)
