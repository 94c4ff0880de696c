"""Timing builds side by side: alone on the device, in interleaved rounds, and on a GPU with CUDA events."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trt_minimize.backends.tensorrt.launches import elapsed_ms, timing_engines
from trt_minimize.executor.memory import UNLIMITED
from trt_minimize.frontend.case import Case
from trt_minimize.torch_private import compiling_side_by_side
from trt_minimize.trial.calls import Model
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.runner import Runner

_LEAST_ROUNDS, _MOST_ROUNDS, _SETTLING_SECONDS = 7, 49, 15.0
_MOST_CALLS, _ROUND_MS = 30, 100.0  # a round has as many calls as fit into that time, and at least one
_WARM_UP = 3
_STEADY = 0.02  # the spread on an idle GPU, as a share of the latency


@dataclass(frozen=True)
class Timed:
    runner: Runner
    build: Callable[[Context], Model]


@dataclass(frozen=True)
class Latency:
    """Of one call with the first sample."""

    ms: float  # the median of the rounds
    spread_ms: float  # the width of a confidence interval for that median

    @classmethod
    def of(cls, rounds: Sequence[float]) -> "Latency":
        """With 7 rounds, the spread runs from the second fastest to the second slowest. More rounds narrow it."""
        ordered, middle, reach = sorted(rounds), len(rounds) // 2, round(0.75 * math.sqrt(len(rounds)))
        return cls(round(statistics.median(ordered), 4), round(ordered[middle + reach] - ordered[middle - reach], 4))

    def is_as_fast_as(self, other: "Latency") -> bool:
        """A difference within the spread is a tie."""
        return self.ms <= other.ms + max(self.spread_ms, other.spread_ms)


def time_builds(builds: Sequence[Timed], settles_ties: bool = False) -> list[Latency | None]:
    """None for one that cannot be built, or called again and again. The pool runs nothing else meanwhile.

    If it `settles_ties`, rounds are added while noise hides which of two builds is faster.
    """
    runners = [each.runner for each in builds]
    pool = min(runners, key=lambda each: each.pool.size).pool  # a model that cannot be pickled stays in this process
    task = partial(_time, [(each.runner.context, each.build) for each in builds], settles_ties)
    timeout = sum(each.timeout for each in runners) + _SETTLING_SECONDS
    result = pool.submit(task, timeout, UNLIMITED).result()
    return result if isinstance(result, list) else [None] * len(builds)


@compiling_side_by_side()
def _time(builds: Sequence[tuple[Context, Callable[[Context], Model]]], settles_ties: bool) -> list[Latency | None]:
    timers: dict[int, _Timer] = {}
    for at, (context, build) in enumerate(builds):
        with suppress(Failed), context.lowered_side():
            timers[at] = _Timer(context, build(context))
    counts_engines = all(timer.has_engines for timer in timers.values())  # like is compared with like
    deadline = time.monotonic() + _SETTLING_SECONDS
    for done in range(1, _MOST_ROUNDS + 1):
        for at, timer in list(timers.items()):
            try:
                timer.add_round(counts_engines)
            except Failed:
                del timers[at]
        if done < _LEAST_ROUNDS:
            continue
        latencies = {at: Latency.of(timer.rounds) for at, timer in timers.items()}
        if not settles_ties or time.monotonic() > deadline or not _has_noisy_tie(latencies.values()):
            break
    return [latencies.get(at) for at in range(len(builds))]


def _has_noisy_tie(latencies: Iterable[Latency]) -> bool:
    pairs = itertools.combinations(sorted(latencies, key=lambda each: each.ms), 2)
    return any(
        slower.is_as_fast_as(faster) and max(slower.spread_ms, faster.spread_ms) > _STEADY * faster.ms
        for faster, slower in pairs
    )


class _Timer:
    def __init__(self, context: Context, model: Model) -> None:
        self._context, self._model, self.rounds = context, model, list[float]()
        self._call = _first_call(context.case, model)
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
            self.rounds.append(ms(self._calls))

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
                self._call()

        return _on_gpu(run) if case.device.type == "cuda" else _on_cpu(run)


def _first_call(case: Case, model: Model) -> Callable[[], Any]:
    """Our own casts around a build are left out, since the user's build of another precision has none."""
    arguments = case.arguments(case.calls[0], cast=model.casts)
    bare = model.hybrid.bare_call(case.named(arguments)) if model.hybrid else None
    return bare or partial(case.run, model.call, arguments, case.calls[0].sample)


def _on_gpu(run: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    return elapsed_ms(run, torch.cuda.current_stream())


def _on_cpu(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - started)
