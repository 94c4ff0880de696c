"""Sending trials to the pool. No trial runs twice, and each goes into the log when it ends."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from trt_minimize.executor.memory import Memory
from trt_minimize.executor.pool import Pool
from trt_minimize.store.log import TrialLog, digest
from trt_minimize.trial import budget
from trt_minimize.trial.context import Context
from trt_minimize.trial.specs import Trial


class Runner:
    def __init__(self, context: Context, pool: Pool, log: TrialLog) -> None:
        self.context, self.pool, self.log = context, pool, log
        self.futures: dict[str, Future[Any]] = {}

    def with_context(self, context: Context) -> "Runner":
        return Runner(context, self.pool, self.log)

    def submit(self, trial: Trial) -> Future[Any]:
        """The future holds what `trial.run` gives, or an `Outcome` if its worker was lost."""
        key = digest([self.context.digest, type(trial).__name__, trial])
        if key not in self.futures or self.futures[key].cancelled():
            self.futures[key] = self.start(key, trial)
        return self.futures[key]

    def start(self, key: str, trial: Trial) -> Future[Any]:
        context, started = self.context, time.monotonic()
        need = budget.need(context.searched, trial.lowers(context), context.settings)
        future = self.pool.submit(partial(_run, trial, context, need), context.settings.timeout, need)
        on_result(future, lambda result: self.log.append(key, trial, result, started))
        return future


def on_result(future: Future[Any], then: Callable[[Any], None]) -> None:
    future.add_done_callback(lambda done: None if done.cancelled() or done.exception() else then(done.result()))


def _run(trial: Trial, context: Context, need: Memory) -> Any:
    try:
        return trial.run(context)
    finally:
        budget.release(need)
