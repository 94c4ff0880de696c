"""Sending trials to the pool. No trial runs twice, and each goes into the log, and the cache, when it ends."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from trt_minimize.executor.memory import Memory
from trt_minimize.executor.pool import Pool
from trt_minimize.executor.task import FROM_OUTSIDE
from trt_minimize.outcome import Outcome, Status
from trt_minimize.store.log import TrialLog, digest
from trt_minimize.trial import budget
from trt_minimize.trial.context import Context
from trt_minimize.trial.keys import Keys
from trt_minimize.trial.specs import Probe, Scan, Trial


class Runner:
    def __init__(self, context: Context, pool: Pool, log: TrialLog) -> None:
        self.context, self.pool, self.log = context, pool, log
        self._futures: dict[str, Future[Any]] = {}

    def with_context(self, context: Context) -> "Runner":
        return Runner(context, self.pool, self.log)

    def submit(self, trial: Trial) -> Future[Any]:
        """The future holds what `trial.run` gives, or an `Outcome` if its worker was lost."""
        key = digest([self.context.digest, type(trial).__name__, trial])
        if key not in self._futures or self._futures[key].cancelled():
            self._futures[key] = (
                self._recall(key, trial) if self.log.cache and trial.cached_as else self._start(key, trial)
            )
        return self._futures[key]

    def _start(self, key: str, trial: Trial) -> Future[Any]:
        context, started = self.context, time.monotonic()
        need = budget.need(context.searched, trial.lowers(context), context.settings)
        future = self.pool.submit(partial(_run, trial, context, need), context.settings.timeout, need)
        _on_result(future, lambda result: self.log.append(key, trial, result, started))
        return future

    @cached_property
    def _keys(self) -> Keys:
        return Keys(self.context)

    def _recall(self, key: str, trial: Trial) -> Future[Any]:
        """From the cache, as far as it goes. A cut that was right stays right when other layers change."""
        cache, in_model, cuts = self.log.cache, self._keys.in_model(trial), self._cut_keys(trial)
        assert cache
        known = [cache.get(each, Outcome) for each in cuts]
        if (result := cache.get(in_model, trial.cached_as)) is None and cuts and all(known):
            result = known if isinstance(trial, Scan) else known[0]
        if result is not None:
            self.log.append(key, trial, result, None)
            (done := Future[Any]()).set_result(result)
            return done

        def keep(result: Any) -> None:
            outcomes = result if isinstance(result, list) else [result]
            if result is not None and all(_is_lasting(each) for each in outcomes if isinstance(each, Outcome)):
                cache.put(in_model, result)
            for cut, outcome in zip(cuts, outcomes, strict=True) if len(cuts) == len(outcomes) else ():
                if outcome.status.right:
                    cache.put(cut, outcome)

        if not isinstance(trial, Scan):
            _on_result(future := self._start(key, trial), keep)
            return future

        def merged(result: list[Outcome] | Outcome) -> list[Outcome] | Outcome:
            fresh = iter(result) if isinstance(result, list) else None
            return [each or next(fresh) for each in known] if fresh else result

        rest = self._start(
            key, replace(trial, units=tuple(u for u, had in zip(trial.units, known, strict=True) if not had))
        )
        _on_result(rest, lambda result: keep(merged(result)))
        return _Mapped(rest, merged)

    def _cut_keys(self, trial: Trial) -> list[str]:
        if isinstance(trial, Scan):
            return [self._keys.alone(unit, "scan") for unit in trial.units]
        if isinstance(trial, Probe) and trial.nodes is not None and not trial.also:
            return [self._keys.alone(trial.nodes, [trial.attempt, trial.variant])]
        return []


class _Mapped(Future[Any]):
    def __init__(self, source: Future[Any], change: Callable[[Any], Any]) -> None:
        super().__init__()
        self._source, self._change = source, change

    def result(self, timeout: float | None = None) -> Any:
        return self._change(self._source.result())


def _on_result(future: Future[Any], then: Callable[[Any], None]) -> None:
    future.add_done_callback(lambda done: None if done.cancelled() or done.exception() else then(done.result()))


def _is_lasting(outcome: Outcome) -> bool:
    """Whether it says something of the trial, and not of the machine's load."""
    killed = outcome.status is Status.CRASH and any(sign in outcome.message for sign in FROM_OUTSIDE)
    return outcome.status not in (Status.UNKNOWN, Status.TIMEOUT) and not killed


def _run(trial: Trial, context: Context, need: Memory) -> Any:
    try:
        return trial.run(context)
    finally:
        budget.release(need)
