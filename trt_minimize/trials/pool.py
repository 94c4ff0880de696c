"""Where tasks run: in worker processes that may die, or in this one. All parallelism lives here. Imports no torch."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil

from trt_minimize.errors import Inconclusive
from trt_minimize.outcome import Outcome, Status
from trt_minimize.trials import workspace
from trt_minimize.trials.health import OutOfMemory, Reply, run_task
from trt_minimize.trials.processes import ForkServer, Worker
from trt_minimize.trials.task import Task, out_of_memory

T = TypeVar("T")

_MAX_DEFAULT_JOBS = 8
_BYTES_PER_WORKER = 3 * 2**30  # torch, TensorRT and a CUDA context
_SET_UP_SECONDS = 300.0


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
    """One thread here tends each worker."""

    def __init__(self, size: int, verbose: bool) -> None:
        super().__init__(size)
        self._server = ForkServer(self.folder, verbose)
        self._verbose = verbose
        self._changed = threading.Condition()  # guards everything below
        self._queue: list[Task] = []
        self._homes: dict[Hashable, int] = {}
        self._set_up: bytes | None = None
        self._isolation: Hashable = None
        self._limit = size  # slots from here on stand empty
        self._living: set[int] = set()
        self._era = 0
        self._closed = False
        for slot in range(size):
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
            self._set_up, self._isolation, self._limit = cloudpickle.dumps(task), isolation, self.size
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

    def _tend(self, slot: int) -> None:
        worker: Worker | None = None
        isolation: Hashable = None  # what `worker` was started for
        done: bytes | None = None  # the last set-up that this slot saw through

        def unwanted() -> bool:
            return worker is not None and (not worker.alive or slot >= self._limit or isolation != self._isolation)

        while True:
            with self._changed:
                task = None
                while not (self._closed or unwanted() or (slot < self._limit and done is not self._set_up)):
                    if task := self._take(slot):
                        break
                    self._changed.wait()
                if self._closed:
                    return
                set_up, retire = self._set_up, unwanted()
                if worker is None:
                    isolation = self._isolation
                    self._living.add(slot)
            try:
                if worker and retire:
                    if worker.alive:
                        worker.stop()
                    worker = None
                    with self._changed:
                        self._living.discard(slot)
                        self._changed.notify_all()
                    continue
                if worker is None or done is not set_up:
                    done = set_up
                    log = None if self._verbose else self.folder / f"worker-{slot}.log"
                    worker = worker or Worker(self._server, log, max(1, cores() // self.size))
                    lost = set_up and worker.call(set_up, _SET_UP_SECONDS, lambda: not self._closed)
                if task:
                    self._run(task, worker, lost)
            except Exception as error:
                if task and not task.future.done():
                    task.future.set_exception(error)

    def _take(self, slot: int) -> Task | None:
        """The first task that this slot may run."""
        if slot >= self._limit or any(other >= self._limit for other in self._living):
            return None  # workers over the limit must give their memory back first
        self._queue = [task for task in self._queue if not task.future.cancelled()]
        for task in self._queue:
            home = self._homes.get(task.home, slot)
            if home == slot or home >= self._limit:
                self._queue.remove(task)
                if not (task.future.running() or task.future.set_running_or_notify_cancel()):
                    return self._take(slot)
                if task.home is not None:
                    self._homes[task.home] = slot
                task.alone = self._limit == 1
                return task
        return None

    def _run(self, task: Task, worker: Worker, set_up_reply: Any) -> None:
        reply: Reply | Outcome = set_up_reply
        if worker.alive:
            reply = worker.call(task.payload, task.timeout, lambda: task.era == self._era)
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


_ABANDONED = Outcome(Status.INVALID, message="the hunt had ended")
