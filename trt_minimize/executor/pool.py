"""Where tasks run: in worker processes that may die, or in this one. All parallelism lives here. Imports no torch."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil

from trt_minimize.errors import Inconclusive
from trt_minimize.executor import workspace
from trt_minimize.executor.health import OutOfMemory, Reply, run_task
from trt_minimize.executor.processes import ForkServer, Worker
from trt_minimize.executor.slot import SetUp, Slot
from trt_minimize.executor.task import Task, out_of_memory
from trt_minimize.outcome import Outcome, Status

T = TypeVar("T")

_MAX_DEFAULT_JOBS = 8
_BYTES_PER_WORKER = 3 * 2**30  # torch, TensorRT and a CUDA context
_ABANDONED = Outcome(Status.UNKNOWN, message="the hunt had ended")


class Pool(ABC):
    """A task's future holds its value or, if the task never returned one, an `Outcome` that says why."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.builds = 0
        self.notes: list[str] = []
        self.folder = workspace.create()

    @abstractmethod
    def submit(self, task: Callable[[], T], timeout: float, home: Hashable = None) -> Future[T | Outcome]:
        """Tasks start in order. Those with the same `home` go to one worker, which can keep an engine for them."""

    @abstractmethod
    def spawn(self, errand: Callable[[], T]) -> Future[T]:
        """Run, in this process and beside its caller, a function that submits tasks and waits for them."""

    def set_up(self, task: Callable[[], object], isolation: Hashable) -> None:  # noqa: B027
        """Have each worker run `task` before any other, untimed. A new `isolation` key gets new workers."""

    def fit(self, workers: int) -> None:  # noqa: B027
        """Run at most this many workers until the next `set_up`."""

    def abandon(self) -> None:  # noqa: B027
        """Drop every task that has not ended."""

    def close(self) -> None:
        workspace.remove(self.folder)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_pool(jobs: int | None, verbose: bool = False) -> Pool:
    """`jobs` workers; with None, as many as cores and free memory allow; with 0, this process."""
    if jobs is None:
        jobs = max(1, min(cores(), psutil.virtual_memory().available // _BYTES_PER_WORKER, _MAX_DEFAULT_JOBS))
    return ProcessPool(jobs, verbose) if jobs else InlinePool()


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's share; "max" if it has no limit
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, max(1, quota // period))
    return count


class _Lazy(Future[T]):
    """Runs when its result is asked for, so that speculation which loses costs nothing."""

    def __init__(self, compute: Callable[[], T]) -> None:
        super().__init__()
        self._compute = compute

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            self.set_result(self._compute())
        return super().result()


class InlinePool(Pool):
    """Runs tasks in this process. Nothing bounds their time, and a crash is this process's own."""

    def __init__(self) -> None:
        super().__init__(0)

    def submit(self, task: Callable[[], T], timeout: float, home: Hashable = None) -> Future[T | Outcome]:
        return _Lazy(lambda: self._run(task))

    def spawn(self, errand: Callable[[], T]) -> Future[T]:
        return _Lazy(errand)

    def _run(self, task: Callable[[], Any]) -> Any:
        reply = run_task(task)
        self.builds += reply.builds
        if reply.spoiled:
            raise Inconclusive("A trial broke this process's CUDA context. Give the hunt worker processes (--jobs).")
        if isinstance(reply.error, OutOfMemory):
            return out_of_memory(reply.error)
        if reply.error:
            raise reply.error
        return reply.value


class ProcessPool(Pool):
    """One thread here tends each slot."""

    def __init__(self, size: int, verbose: bool) -> None:
        super().__init__(size)
        self._server = ForkServer(self.folder, verbose)
        self._changed = threading.Condition()  # guards everything below
        self._queue: list[Task] = []
        self._homes: dict[Hashable, int] = {}
        self._set_up = SetUp()
        self._limit = size  # slots from here on stand empty
        self._era = 0
        self._closed = False
        logs = [None if verbose else self.folder / f"worker-{number}.log" for number in range(size)]
        start = partial(Worker, self._server, threads=max(1, cores() // size))
        self._slots = [Slot(number, partial(start, log), self._set_up) for number, log in enumerate(logs)]
        for slot in self._slots:
            threading.Thread(target=self._tend, args=(slot,), daemon=True).start()

    def submit(self, task: Callable[[], T], timeout: float, home: Hashable = None) -> Future[T | Outcome]:
        entry = Task(cloudpickle.dumps(task), timeout, home, Future(), self._era)
        with self._changed:
            if self._closed:
                entry.future.cancel()
            self._queue.append(entry)
            self._changed.notify_all()
        return entry.future

    def spawn(self, errand: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(errand())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    def set_up(self, task: Callable[[], object], isolation: Hashable) -> None:
        with self._changed:
            self._set_up, self._limit = SetUp(cloudpickle.dumps(task), isolation), self.size
            self._changed.notify_all()

    def fit(self, workers: int) -> None:
        with self._changed:
            self._limit = max(1, min(self._limit, workers))
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self._era += 1
            for task in self._queue:
                if not task.future.cancel():  # it is waiting for its second try
                    task.future.set_result(_ABANDONED)
            self._queue.clear()
            self._homes.clear()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.abandon()
            self._changed.notify_all()
        self._server.close()
        super().close()

    def _tend(self, slot: Slot) -> None:
        while chore := self._wait_for_chore(slot):
            chore()

    def _wait_for_chore(self, slot: Slot) -> Callable[[], None] | None:
        """What `slot` should do next, outside the lock. None once the pool is closed."""
        with self._changed:
            while not self._closed:
                allowed, set_up = slot.number < self._limit, self._set_up
                if slot.is_stale(set_up) or (slot.occupied and not allowed):
                    return partial(self._vacate, slot)
                if allowed and slot.set_up is not set_up:
                    slot.occupied = True
                    return partial(self._prepare, slot, set_up)
                if allowed and (task := self._take(slot.number)):
                    slot.occupied = True
                    return partial(self._run, slot, set_up, task)
                self._changed.wait()
        return None

    def _take(self, number: int) -> Task | None:
        """The first task that the slot `number` may run."""
        if any(slot.occupied for slot in self._slots[self._limit :]):
            return None  # workers over the limit must give their memory back first
        self._queue = [task for task in self._queue if not task.future.cancelled()]
        for task in list(self._queue):
            home = self._homes.get(task.home, number)
            if home == number or home >= self._limit:
                self._queue.remove(task)
                if task.future.running() or task.future.set_running_or_notify_cancel():
                    if task.home is not None:
                        self._homes[task.home] = number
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
            reply = slot.call(set_up, task.payload, task.timeout, lambda: task.era == self._era)
        except Exception as error:
            task.future.set_exception(error)
            return
        with self._changed:
            if task.era != self._era:
                task.future.set_result(_ABANDONED)
                return
            self.builds += reply.builds if isinstance(reply, Reply) else 1
            if task.take(reply):
                self._queue.insert(0, task)
                if isinstance(reply, Reply) and isinstance(reply.error, OutOfMemory):
                    self._limit = max(1, self._limit // 2)
            elif task.doubt and isinstance(reply, Reply):
                self.notes.append(f"A crash did not repeat when its trial was tried again: {task.doubt}")
            self._changed.notify_all()
