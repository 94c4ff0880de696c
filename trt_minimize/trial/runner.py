"""Sending trials to the pool. No trial runs twice, and each goes into the log when it ends."""

from concurrent.futures import Future
from functools import partial
from typing import Any

from trt_minimize.executor.pool import Pool
from trt_minimize.store.log import TrialLog, digest
from trt_minimize.trial.context import Context
from trt_minimize.trial.specs import Trial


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
            self._futures[key] = self.pool.submit(partial(trial.run, self.context), self.context.settings.timeout)
            self._futures[key].add_done_callback(partial(self._record, key, trial))
        return self._futures[key]

    def _record(self, key: str, trial: Trial, future: Future[Any]) -> None:
        if not future.cancelled() and not future.exception():
            self.log.append(hash=key, kind=type(trial).__name__, trial=trial, outcome=future.result())
