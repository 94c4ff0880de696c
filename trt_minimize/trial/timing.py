"""Timing builds side by side: alone on the device, in interleaved rounds, and on a GPU with CUDA events."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from trt_minimize.backends.tensorrt.launches import timing_engines
from trt_minimize.executor.memory import UNLIMITED
from trt_minimize.torch_private import compiling_side_by_side
from trt_minimize.trial.calls import Model
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.runner import Runner

_ROUNDS, _MOST_CALLS, _ROUND_MS = 7, 30, 100.0  # a round has as many calls as fit into that time, and at least one
_WARM_UP = 3


@dataclass(frozen=True)
class Timed:
    runner: Runner
    build: Callable[[Context], Model]


@dataclass(frozen=True)
class Latency:
    """Of one call with the first sample."""

    ms: float  # the median of the rounds
    spread_ms: float  # from the second fastest round to the second slowest

    def is_as_fast_as(self, other: "Latency") -> bool:
        """A difference within the spread is a tie."""
        return self.ms <= other.ms + max(self.spread_ms, other.spread_ms)


def time_builds(builds: Sequence[Timed]) -> list[Latency | None]:
    """None for one that cannot be built, or called again and again. The pool runs nothing else meanwhile."""
    runners = [each.runner for each in builds]
    pool = min(runners, key=lambda each: each.pool.size).pool  # a model that cannot be pickled stays in this process
    task = partial(_time, [(each.runner.context, each.build) for each in builds])
    result = pool.submit(task, sum(each.timeout for each in runners), UNLIMITED).result()
    return result if isinstance(result, list) else [None] * len(builds)


@compiling_side_by_side()
def _time(builds: Sequence[tuple[Context, Callable[[Context], Model]]]) -> list[Latency | None]:
    timers: dict[int, _Timer] = {}
    for at, (context, build) in enumerate(builds):
        with suppress(Failed), context.lowered_side():
            timers[at] = _Timer(context, build(context))
    counts_engines = all(timer.has_engines for timer in timers.values())  # like is compared with like
    for _round in range(_ROUNDS):
        for at, timer in list(timers.items()):
            try:
                timer.add_round(counts_engines)
            except Failed:
                del timers[at]
    return [timers[at].latency() if at in timers else None for at in range(len(builds))]


class _Timer:
    def __init__(self, context: Context, model: Model) -> None:
        self._context, self._model, self._rounds = context, model, list[float]()
        self._arguments = context.case.arguments(context.case.calls[0], cast=model.casts)
        with timing_engines(1) as launches:
            self._run(1)  # it may build
        self.has_engines = bool(launches.ms)  # which our own code calls
        self._calls = 0  # in each round

    def add_round(self, counts_engines: bool) -> None:
        """It counts the time of the engines alone, or else of the whole call. The first round warms up before."""
        ms = self._in_engines if counts_engines else lambda calls: self._run(calls) / calls
        with self._context.lowered_side():
            if not self._calls:
                self._calls = min(math.ceil(_ROUND_MS / max(ms(1), 1e-3)), _MOST_CALLS)
                ms(min(self._calls, _WARM_UP))
            self._rounds.append(ms(self._calls))

    def latency(self) -> Latency:
        rounds = sorted(self._rounds)
        return Latency(round(statistics.median(rounds), 4), round(rounds[-2] - rounds[1], 4))

    def _in_engines(self, repeats: int) -> float:
        with timing_engines(repeats) as launches:
            self._run(1)
        return sum(launches.ms)

    def _run(self, calls: int) -> float:
        """Returns the milliseconds that they took together."""
        case, hybrid = self._context.case, self._model.hybrid
        for name, tensor in hybrid.state.items() if hybrid else ():
            tensor.copy_(self._context.program.weight(name))

        def run() -> None:
            for _ in range(calls):
                case.run(self._model.call, self._arguments, case.calls[0].sample)

        return _on_gpu(run) if case.device.type == "cuda" else _on_cpu(run)


def _on_gpu(run: Callable[[], None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _on_cpu(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - started)
