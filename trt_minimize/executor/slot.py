"""The place of one worker in a pool, which outlives the workers that fill it. Imports no torch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from trt_minimize.errors import Inconclusive
from trt_minimize.executor.processes import Worker
from trt_minimize.executor.reply import Reply
from trt_minimize.executor.task import Task
from trt_minimize.outcome import Outcome, Status


@dataclass(eq=False)
class SetUp:
    """What a worker runs before any task."""

    task: bytes | None = None
    timeout: float = 0.0
    isolation: Hashable = None  # a worker that was started under another key is not used again
    hangs: bool = False


class Slot:
    """Only the thread that tends a slot calls its methods."""

    def __init__(self, start_worker: Callable[[], Worker], set_up: SetUp) -> None:
        self.set_up = set_up  # the last one that was begun here
        self.occupied = False  # it has a worker, or is about to; the pool's lock guards this
        self._start_worker = start_worker
        self._worker: Worker | None = None

    def is_stale(self, set_up: SetUp) -> bool:
        """Whether it is occupied, but not by a worker that could be brought to `set_up`."""
        usable = self._worker is not None and self._worker.alive and self.set_up.isolation == set_up.isolation
        return self.occupied and not usable

    def prepare(self, set_up: SetUp) -> Reply | Outcome | None:
        """Have a worker ready that has run `set_up`. Returns how it was lost, if it was."""
        if self._worker and self.set_up is set_up:
            return None
        self.set_up, reply = set_up, None
        if not set_up.hangs:
            self._worker = self._worker or self._start_worker()
            reply = self._worker.call(Task(set_up.task, set_up.timeout)) if set_up.task else None
        if set_up.hangs or (isinstance(reply, Outcome) and reply.status is Status.TIMEOUT):
            set_up.hangs = True
            raise Inconclusive(
                f"A worker did not finish importing the backend and the --import modules within {set_up.timeout:g} s. "
                "One of them hangs, or --timeout is too short."
            )
        return None if self._worker and self._worker.alive else reply

    def call(self, set_up: SetUp, task: Task) -> Reply | Outcome:
        if lost := self.prepare(set_up):
            return lost
        assert self._worker
        return self._worker.call(task)

    def vacate(self) -> None:
        if self._worker and self._worker.alive:
            self._worker.stop()
        self._worker = None
