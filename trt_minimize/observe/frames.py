"""Where the script is, and whether this thread is running the script's code or ours. Imports no torch."""

import inspect
import linecache
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType

from trt_minimize.frontend.sources import is_installed
from trt_minimize.observe.journal import Step
from trt_minimize.report.model import Stage

_LIBRARIES = ("torch", "torch_tensorrt", "trt_minimize")


class _Thread(threading.local):
    unobserved = False
    uncompiled = False
    graphs_in_pytorch = False  # a compiled function then runs the graphs that were traced, and not their builds


this_thread = _Thread()


@contextmanager
def unobserved(uncompiled: bool = False) -> Iterator[None]:
    """What is compiled or called in here is part of something that is being judged already.

    With `uncompiled`, a function that the script has compiled runs as it was written.
    """
    before = this_thread.unobserved, this_thread.uncompiled
    this_thread.unobserved, this_thread.uncompiled = True, uncompiled
    try:
        yield
    finally:
        this_thread.unobserved, this_thread.uncompiled = before


@contextmanager
def graphs_in_pytorch() -> Iterator[None]:
    this_thread.graphs_in_pytorch = True
    try:
        with unobserved():
            yield
    finally:
        this_thread.graphs_in_pytorch = False


def stack() -> Iterator[FrameType]:
    """The innermost first."""
    return frames_from(inspect.currentframe())


def frames_from(innermost: FrameType | None) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(innermost))


def script_lines() -> list[tuple[str, int]]:
    """The file and line of each frame of the user's own code, the innermost first."""
    frames = (each for each in stack() if str(each.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES)
    return [(frame.f_code.co_filename, frame.f_lineno) for frame in frames if is_own_file(frame.f_code.co_filename)]


def step_here(stage: Stage, detail: str = "") -> Step:
    for file, line in script_lines():
        return Step(stage, f"{Path(file).name}:{line}", linecache.getline(file, line).strip(), detail)
    return Step(stage, detail=detail)


@cache
def is_own_file(file: str) -> bool:
    return not file.startswith(("<frozen", "<eval_with_key")) and not is_installed(Path(file).resolve())
