"""Sending trials to the pool. No trial runs twice, and each goes into the log when it ends.

A trial is a function of a `Context` and of frozen data, which is all that a worker is sent and that the log keeps.
"""

import inspect
import itertools
import threading
import time
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from trt_minimize.executor.memory import Memory
from trt_minimize.executor.pool import Pool
from trt_minimize.graph.program import Program
from trt_minimize.store.log import TrialLog, digest
from trt_minimize.trial import budget
from trt_minimize.trial.context import Context

_variants = itertools.count(1)
_SLOWDOWN = 20  # a build may take --timeout, and the calls of a task this many times as long as in PyTorch


class Runner:
    def __init__(self, context: Context, pool: Pool, log: TrialLog) -> None:
        self.context, self.pool, self.log = context, pool, log
        self._futures: dict[str, Future[Any]] = {}
        self._changed: dict[Hashable, Runner] = {}
        self._lock = threading.Lock()  # the steps of diagnosis run side by side

    @property
    def timeout(self) -> float:
        """Of one trial."""
        case = self.context.case
        return self.context.settings.timeout + (_SLOWDOWN * case.seconds if case.task else 0)

    def on(self, program: Program) -> "Runner":
        """One whose trials cut `program`."""
        same = program is self.context.searched
        return self if same else Runner(replace(self.context, searched=program), self.pool, self.log)

    def with_case(self, **changes: Any) -> "Runner":
        """One whose case has these changes. The same changes give the same runner, and so the same builds."""
        if (key := repr(changes)) not in self._changed:
            context, case = self.context, replace(self.context.case, variant=next(_variants), **changes)
            programs = filter(None, {context.searched, context.functional})
            same: Any = {
                each: replace(each, calls=case.calls, cut_calls=None, spared=frozenset()) for each in programs
            }.get
            context = replace(context, case=case, functional=same(context.functional), searched=same(context.searched))
            self._changed[key] = Runner(context, self.pool, self.log)
        return self._changed[key]

    def submit(
        self,
        trial: Callable[..., Any],
        *arguments: Any,
        attempt: int = 0,
        lowers: Collection[str] | None = None,
        begun: Future[Any] | None = None,
    ) -> Future[Any]:
        """The future holds what `trial` gives, or an `Outcome` if its worker was lost.

        Another `attempt` is another build. `lowers` has the nodes that it builds, if those are not the whole model.
        A trial that has `begun` is not sent again.
        """
        (bound := inspect.signature(trial).bind(context := self.context, *arguments)).apply_defaults()
        given = dict(list(bound.arguments.items())[1:]) | {"attempt": attempt}
        key = digest([context.digest, kind := trial.__name__.strip("_").title().replace("_", ""), given])

        def log(done: Future[Any]) -> None:
            if not (done.cancelled() or done.exception()):
                self.log.append(key, kind, given, done.result(), started)

        with self._lock:
            if key not in self._futures or self._futures[key].cancelled():
                started, need = time.monotonic(), budget.need(context, lowers)
                task = partial(_run, trial, bound.args, need)
                self._futures[key] = begun or self.pool.submit(task, self.timeout, need)
                self._futures[key].add_done_callback(log)
            return self._futures[key]


def _run(trial: Callable[..., Any], arguments: tuple[Any, ...], need: Memory) -> Any:
    _ = arguments[0].backend  # this registers the graph's ops. An error in it is of the set-up, and of no build.
    try:
        return trial(*arguments)
    finally:
        budget.release(need)
