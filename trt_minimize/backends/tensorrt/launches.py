"""Launching an engine: at once, behind other work, or many times to time it. A reproducer may hold a copy of this."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from trt_minimize.torch_private import occupy_stream

_BUSY_CYCLES = 4_000_000  # about 2 ms, in which some hundred kernels are queued


@dataclass
class Launches:
    """How engines are launched."""

    is_busy: bool = False
    repeats: int = 0  # the launches that follow each one, back to back, and are timed
    ms: list[float] = field(default_factory=list)  # the mean of those, for each call of an engine


_current: ContextVar[Launches | None] = ContextVar("launches", default=None)


def on_a_busy_gpu(is_busy: bool) -> AbstractContextManager[Launches]:
    """An engine that is called in this block waits behind other work, as it does in a pipeline.

    Its kernels then start with no gap between them. A race among them that is rare on an idle GPU shows in most calls.
    """
    return _launching(Launches(is_busy))


def timing_engines(repeats: int) -> AbstractContextManager[Launches]:
    """Engines that are called in this block are timed by more launches on the same buffers, with no copies."""
    return _launching(Launches(repeats=repeats))


def launch(execute: Callable[[int], bool], stream: torch.cuda.Stream) -> None:
    """`execute` is an execution context's `execute_async_v3`. When this returns, the outputs are there."""

    def enqueue(times: int) -> None:
        for _ in range(times):
            if not execute(stream.cuda_stream):
                raise RuntimeError("Failed to run the engine")

    launches = _current.get() or Launches()
    if launches.is_busy:
        with torch.cuda.stream(stream):
            occupy_stream(_BUSY_CYCLES)
    enqueue(1)
    if launches.repeats:
        launches.ms.append(elapsed_ms(lambda: enqueue(launches.repeats), stream) / launches.repeats)
    stream.synchronize()


def elapsed_ms(work: Callable[[], None], stream: torch.cuda.Stream) -> float:
    """The time on the GPU of what `work` puts into the stream, between two CUDA events."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream)
    work()
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end))


@contextmanager
def _launching(launches: Launches) -> Iterator[Launches]:
    before = _current.set(launches)
    try:
        yield launches
    finally:
        _current.reset(before)
