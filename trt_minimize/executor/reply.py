"""Running one task, and what its caller learns of it. Imports no torch."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trt_minimize.errors import ExportError, Inconclusive, InputError, no_room, summarize
from trt_minimize.outcome import Outcome, Status

_STICKY = re.compile(
    "illegal memory access|device-side assert|unspecified launch failure|illegal instruction|misaligned address"
)
_BROKEN_CAPTURE = re.compile("stream is capturing|during capture|StreamCapture")
_NO_MEMORY = re.compile("OutOfMemory|out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED|^MemoryError", re.I)


class OutOfMemory(Exception):
    """The task may succeed with fewer workers beside it. It is never held against a node."""


@dataclass
class Counters:
    """What happened in this process during the current task."""

    builds: int = 0
    corrupted: bool = False  # the CUDA context can no longer be trusted


counters = Counters()


@dataclass(frozen=True)
class Reply:
    value: Any
    error: Exception | None = None
    builds: int = 0
    corrupted: bool = False


def failure(error: BaseException) -> Outcome:
    """The outcome of a trial in which the backend raised `error`. A full disk or memory is no fault, and raises."""
    if advice := no_room(error):
        raise Inconclusive(advice) from error
    message = summarize(error)
    if isinstance(error, OutOfMemory) or _NO_MEMORY.search(message):
        raise OutOfMemory(message) from error
    if _STICKY.search(message):
        counters.corrupted = True
        return Outcome(Status.CRASH, message=message.partition("\n")[0])
    counters.corrupted |= bool(_BROKEN_CAPTURE.search(message))
    return Outcome(Status.ERROR, message=message, raised_at=error.line if isinstance(error, ExportError) else None)


def run_task(task: Callable[[], Any]) -> Reply:
    counters.builds, counters.corrupted = 0, False
    value, failed = None, None
    try:
        value = task()
    except Exception as error:
        no_memory = not isinstance(error, InputError | Inconclusive) and _NO_MEMORY.search(summarize(error))
        failed = OutOfMemory(str(error)) if no_memory else error
    return Reply(value, failed, counters.builds, counters.corrupted)
