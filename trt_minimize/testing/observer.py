"""One observation of a whole pytest process, taken apart by test. A build may outlive the test that made it."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from trt_minimize.cli.alarm import Alarm
from trt_minimize.cli.outputs import Outputs
from trt_minimize.cli.script import forget_files, journal_from
from trt_minimize.cli.session import Session
from trt_minimize.config.suite_file import Plan
from trt_minimize.errors import InputError, Stopped
from trt_minimize.executor.pool import Pool, default_jobs, open_pool
from trt_minimize.hunt.observed import Observation
from trt_minimize.observe.journal import Id, Record
from trt_minimize.observe.patching import observing, paused
from trt_minimize.observe.process import child_environment
from trt_minimize.quiet import hushed
from trt_minimize.report.model import Entry, Suite
from trt_minimize.search.problem import Progress
from trt_minimize.store.cache import NodeCache
from trt_minimize.store.log import TrialLog


class Observer(ExitStack):
    def __init__(self, flags: Mapping[str, Any], processes: int) -> None:
        """`flags` are those of `run`. So many `processes` share the machine, each with an observer."""
        super().__init__()
        for name in (name for name in ("save", "log", "verbose") if flags[name]):
            raise InputError(f"--{name} does not work in pytest.")
        self.outputs = Outputs(flags, (), of_suite=True)
        self._flags, self._processes, self._cache = flags, processes, NodeCache(flags["cache"])
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="trt-minimize-"))
        self._journal = journal_from(flags, Path(folder))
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
        observation = Observation(self._journal, list(self._take_records()))
        suite = observation.suite(name, self._hunt, self._hunt_here, self._flags["scan"])
        self._journal.clear_notes()
        forget_files(suite)
        suite.hunts = [replace(entry, name=f"{name}: {entry.name}") for entry in suite.hunts]
        self.outputs.compare(suite)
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

    def _hunt(self, plan: Plan) -> Entry:
        with self._session() as session:
            return plan.run(session.hunt)

    def _hunt_here(self, task: Callable[[], Entry]) -> Entry | None:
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
