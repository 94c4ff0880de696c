"""One observation of a whole pytest process, taken apart by test. A build may outlive the test that made it."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from unittest.mock import patch

from trt_minimize.cli.alarm import Alarm
from trt_minimize.cli.outputs import Outputs
from trt_minimize.cli.script import journal_from
from trt_minimize.cli.session import Session
from trt_minimize.errors import InputError, Stopped
from trt_minimize.executor.pool import Pool, default_jobs, open_pool
from trt_minimize.hunt.script import ScriptHunts
from trt_minimize.observe.graphs import CapturedGraphs
from trt_minimize.observe.journal import Id, Record
from trt_minimize.observe.patching import observing, paused
from trt_minimize.observe.process import child_environment
from trt_minimize.quiet import hushed
from trt_minimize.report.model import Suite
from trt_minimize.scratch import Scratch
from trt_minimize.search.problem import Progress
from trt_minimize.settings import Settings
from trt_minimize.store.cache import NodeCache
from trt_minimize.store.log import TrialLog
from trt_minimize.verdict.evidence import Evidence


class Observer(ExitStack):
    def __init__(self, flags: Mapping[str, Any], processes: int) -> None:
        """`flags` are those of `run`. So many `processes` share the machine, each with an observer."""
        super().__init__()
        for name in (name for name in ("save", "log", "verbose") if flags[name]):
            raise InputError(f"--{name} does not work in pytest.")
        self.outputs = Outputs(flags, (), of_suite=True)
        self._flags, self._processes, self._cache = flags, processes, NodeCache(flags["cache"])
        folder = self.enter_context(Scratch())
        self._journal = journal_from(flags, folder)
        self._patches = self.enter_context(observing(self._journal))
        self._seen: dict[Id, Record] = {}

    def begin_tests(self) -> None:
        """From now on, child processes are observed too. What was built so far is judged where it is called."""
        self._patches.at_end.clear()
        self.enter_context(patch.dict(os.environ, child_environment(self._journal)))

    def end_test(self) -> None:
        self._patches.end()

    def judge(self, name: str) -> Suite | None:
        """Hunt in what went wrong since the last time. None if nothing compiled was called."""
        hunts = ScriptHunts(CapturedGraphs(self._journal, list(self._take_records())), name, keeps_files=False)
        gathered = hunts.gather(self._gather, self._gather_here, self._flags["scan"])
        suite = self.outputs.compared(hunts.suite([(f"{name}: {graph}", evidence) for graph, evidence in gathered]))
        self._journal.clear_notes()
        return suite if suite.hunts or suite.partial else None

    def _take_records(self) -> Iterator[Record]:
        """With only the misses that are new. A record that is used again is written again."""
        for record in self._journal.records():
            self._journal.erase(record)
            before, self._seen[record.id] = self._seen.get(record.id, Record(record.build)), record
            has_missed = (record.missed, record.proven) != (before.missed, before.proven)
            misses = record.misses[len(before.misses) :] or (record.misses if has_missed else [])
            news = replace(record, misses=misses, judged=max(0, record.judged - before.judged))
            if not news.is_unused:
                yield news

    def _gather(self, model: str, inputs: Any, settings: Settings, evidence: Evidence) -> Evidence:
        with self._session() as session:
            return session.gather(model, inputs, settings, evidence)

    def _gather_here(self, task: Callable[[], Evidence]) -> Evidence | None:
        with self._session() as session, suppress(Stopped), session.stoppable():
            return task()
        return None

    @contextmanager
    def _session(self) -> Iterator[Session]:
        with Alarm(self._flags["time_limit"]) as alarm, hushed(), paused():
            yield Session(lambda: self._pool, Progress(), alarm, TrialLog(), self._cache, self.outputs.guard)
        if alarm.signal:
            raise KeyboardInterrupt

    @cached_property
    def _pool(self) -> Pool:
        jobs = self._flags["jobs"]
        pool = self.enter_context(open_pool(max(1, default_jobs() // self._processes) if jobs is None else jobs))
        pool.cap = self._flags["max_memory"]
        return pool
