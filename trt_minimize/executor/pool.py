"""Where tasks run: in worker processes that may die, or in this one. All parallelism lives here. Imports no torch."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil

from trt_minimize.errors import Inconclusive
from trt_minimize.executor.launchers import open_launcher
from trt_minimize.executor.memory import NOTHING, UNLIMITED, Memory
from trt_minimize.executor.processes import Worker
from trt_minimize.executor.reply import OutOfMemory, Reply, run_task
from trt_minimize.executor.slot import SetUp, Slot
from trt_minimize.executor.task import Task, out_of_memory
from trt_minimize.outcome import Outcome, Status
from trt_minimize.scratch import Scratch

T = TypeVar("T")

MAX_DEFAULT_JOBS = 8
_BYTES_PER_WORKER = 3 * 2**30  # torch, TensorRT and a CUDA context
_WAKE_SECONDS = 0.2
_ABANDONED = Outcome(Status.UNKNOWN, message="the hunt had ended")


class Pool(ABC):
    """A task's future holds its value or, if the task never returned one, an `Outcome` that says why."""

    def __init__(self, size: int, inside: Path | None = None) -> None:
        self.size = size
        self.builds = self.submitted = 0
        self.cap = UNLIMITED  # the user's, for all the processes together
        self.notes: list[str] = []
        self._scratch = Scratch(inside)
        self.folder = self._scratch.path

    @abstractmethod
    def submit(
        self, task: Callable[[], T], timeout: float, need: Memory = NOTHING, timed_from: threading.Event | None = None
    ) -> Future[T | Outcome]:
        """Tasks start in order, but one whose `need` does not fit yet is passed over.

        No time counts against `timeout` until `timed_from` is set.
        """

    def set_up(self, task: Callable[[], object], timeout: float, isolation: Hashable) -> None:  # noqa: B027
        """Have each worker run `task` before any other. A new `isolation` key gets new workers."""

    def fit(self, workers: int, budget: Memory = UNLIMITED) -> None:  # noqa: B027
        """Until the next `set_up`, run at most this many workers, and tasks whose needs add up to `budget`."""

    def abandon(self, since: int = 0) -> None:  # noqa: B027
        """Drop every task that has not ended, but for the first `since` that were submitted."""

    def close(self) -> None:
        self._scratch.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_pool(jobs: int | None, verbose: bool = False) -> Pool:
    """`jobs` workers; with None, as many as cores and free memory allow; with 0, this process."""
    jobs = default_jobs() if jobs is None else jobs
    return ProcessPool(jobs, verbose) if jobs else InlinePool()


def default_jobs() -> int:
    return max(1, min(cores(), free_memory() // _BYTES_PER_WORKER, MAX_DEFAULT_JOBS))


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's share; "max" if it has no limit
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, max(1, quota // period))
    return count


def free_memory() -> int:
    """Of the machine or, if that is less, of its container. What the page cache holds counts as free."""
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # the limit is "max" if there is none
        used = dict(map(str.split, Path("/sys/fs/cgroup/memory.stat").read_text().splitlines()))
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free


class Lazy(Future[T]):
    """Runs when its result is asked for, so that speculation which loses costs nothing."""

    def __init__(self, compute: Callable[[], T]) -> None:
        super().__init__()
        self._compute = compute

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            self.set_result(self._compute())
        return super().result()


class _Interruptible(Future[T]):
    """Wakes now and then while it waits, since on Windows no signal handler runs during a wait."""

    def result(self, timeout: float | None = None) -> T:
        while not self.done():
            wait([self], _WAKE_SECONDS)
        return super().result()


class InlinePool(Pool):
    """Runs tasks in this process. Nothing bounds their time, and a crash is this process's own."""

    def __init__(self, inside: Path | None = None) -> None:
        super().__init__(0, inside)

    def submit(
        self, task: Callable[[], T], timeout: float, need: Memory = NOTHING, timed_from: threading.Event | None = None
    ) -> Future[T | Outcome]:
        return Lazy(lambda: self._run(task))

    def _run(self, task: Callable[[], Any]) -> Any:
        for _ in range(2):  # as a task in a worker, it gets a second try after running out of memory
            reply = run_task(task)
            self.builds += reply.builds
            if reply.corrupted:
                raise Inconclusive("A trial broke this process's CUDA context. Give the hunt workers with --jobs.")
            if reply.error is None:
                return reply.value
            if not isinstance(error := reply.error, OutOfMemory):
                raise error
        return out_of_memory(error)


class ProcessPool(Pool):
    """One thread here tends each slot.

    When a task runs out of memory, half the workers stop. They come back once enough tasks have ended without that,
    and it takes twice as many each time.
    """

    def __init__(self, size: int, verbose: bool) -> None:
        super().__init__(size)
        self._launcher = open_launcher(self.folder, verbose)
        self._changed = threading.Condition()  # guards everything below
        self._queue: list[Task] = []
        self._running: dict[Task, Slot] = {}
        self._set_up = SetUp()
        self._most = self._limit = size  # slots from `_limit` on stand empty; it grows back to `_most`
        self._calm, self._calm_needed = 0, 1
        self._budget = UNLIMITED
        self._crashes: set[str] = set()  # the messages of those that have repeated since the last `set_up`
        self._closed = False
        logs = [None if verbose else self.folder / f"worker-{number}.log" for number in range(size)]
        start = partial(Worker, self._launcher, threads=max(1, cores() // size))
        self._slots = [Slot(partial(start, log), self._set_up) for log in logs]
        for slot in self._slots:
            threading.Thread(target=self._tend, args=(slot,), daemon=True).start()

    def submit(
        self, task: Callable[[], T], timeout: float, need: Memory = NOTHING, timed_from: threading.Event | None = None
    ) -> Future[T | Outcome]:
        entry = Task(cloudpickle.dumps(task), timeout, _Interruptible(), need, timed_from)
        with self._changed:
            entry.number, self.submitted = self.submitted, self.submitted + 1
            if self._closed:
                entry.future.cancel()
            self._queue.append(entry)
            self._changed.notify_all()
        return entry.future

    def set_up(self, task: Callable[[], object], timeout: float, isolation: Hashable) -> None:
        with self._changed:
            self._set_up = SetUp(cloudpickle.dumps(task), timeout, isolation)
            self._most = self._limit = self.size
            self._calm_needed, self._budget, self._crashes = 1, UNLIMITED, set()
            self._changed.notify_all()

    def fit(self, workers: int, budget: Memory = UNLIMITED) -> None:
        with self._changed:
            self._budget = budget
            self._slots.sort(key=lambda slot: slot not in self._running.values())  # idle workers are the first to go
            self._most = self._limit = max(1, min(self.size, workers))
            self._changed.notify_all()

    def abandon(self, since: int = 0) -> None:
        with self._changed:
            for task in self._running:
                task.abandoned |= task.number >= since
            for task in [each for each in self._queue if each.number >= since]:
                self._queue.remove(task)
                if not task.future.cancel():  # it is waiting for its second try
                    task.future.set_result(_ABANDONED)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.abandon()
            self._changed.notify_all()
        self._launcher.close()
        super().close()

    def _tend(self, slot: Slot) -> None:
        while chore := self._wait_for_chore(slot):
            chore()

    def _wait_for_chore(self, slot: Slot) -> Callable[[], None] | None:
        """What `slot` should do next, outside the lock. None once the pool is closed."""
        with self._changed:
            while not self._closed:
                allowed, set_up = slot in self._slots[: self._limit], self._set_up
                if slot.is_stale(set_up) or (slot.occupied and not allowed):
                    return partial(self._vacate, slot)
                if allowed and slot.set_up is not set_up:
                    slot.occupied = True
                    return partial(self._prepare, slot, set_up)
                if allowed and (task := self._take()):
                    slot.occupied, self._running[task] = True, slot
                    return partial(self._run, slot, set_up, task)
                self._changed.wait()
        return None

    def _take(self) -> Task | None:
        if any(slot.occupied for slot in self._slots[self._limit :]):
            return None  # workers over the limit must give their memory back first
        used = sum((task.need for task in self._running), NOTHING)
        for task in [each for each in self._queue if not self._running or (used + each.need).fits(self._budget)]:
            self._queue.remove(task)
            if task.future.running() or task.future.set_running_or_notify_cancel():
                task.alone = self._limit == 1
                return task
        return None

    def _vacate(self, slot: Slot) -> None:
        slot.vacate()
        with self._changed:
            slot.occupied = False
            self._changed.notify_all()

    def _prepare(self, slot: Slot, set_up: SetUp) -> None:
        with suppress(Exception):  # the slot's first task meets the same trouble, and reports it
            slot.prepare(set_up)

    def _run(self, slot: Slot, set_up: SetUp, task: Task) -> None:
        try:
            reply = slot.call(set_up, task)
        except Exception as error:
            reply = Reply(None, error)
        with self._changed:
            del self._running[task]
            if task.abandoned:
                task.future.set_result(_ABANDONED)
                return
            self.builds += reply.builds if isinstance(reply, Reply) else 1
            if not isinstance(reply, Reply) or reply.corrupted:
                slot.set_up = SetUp()  # so its next worker gets ready before it takes a task that others could do
            if task.take(reply, self._crashes):
                self._queue.insert(0, task)
            elif task.crash and isinstance(reply, Reply):
                self.notes.append(f"A crash did not repeat when its trial was tried again: {task.crash}")
            self._resize(starved=isinstance(reply, Reply) and isinstance(reply.error, OutOfMemory))
            self._changed.notify_all()

    def _resize(self, starved: bool) -> None:
        self._calm = 0 if starved else self._calm + 1
        if starved:
            self._limit = max(1, self._limit // 2)
        may_grow = self._limit < self._most and self._calm >= self._calm_needed
        if may_grow and not any(task.starved for task in (*self._queue, *self._running)):
            self._limit = min(self._most, 2 * self._limit)
            self._calm, self._calm_needed = 0, 2 * self._calm_needed
