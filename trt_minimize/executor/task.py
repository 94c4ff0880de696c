"""A task for a worker, and when it is tried again. Imports no torch."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any

from trt_minimize.executor.memory import NOTHING, Memory
from trt_minimize.executor.reply import OutOfMemory, Reply
from trt_minimize.outcome import TRIES, Outcome, Status

_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "code None")  # in the message of a crash that says nothing about the task


@dataclass(eq=False)
class Task:
    payload: bytes
    timeout: float
    future: Future[Any] = field(default_factory=Future)
    need: Memory = NOTHING
    timed_from: Event | None = None
    number: int = 0  # in the order of submission
    abandoned: bool = False
    alone: bool = False  # this try started when no other worker was allowed
    starved: bool = False  # an earlier try ran out of memory
    crash: str = ""  # how it crashed once, if that may have been its own doing
    _tries: int = 0  # from the first crash on

    def take(self, reply: Reply | Outcome, known: set[str]) -> bool:
        """Settle the future with `reply`, or return True to be tried again.

        One crash may be an earlier task's doing, or a stranger's. Two are this task's, and so is one of those
        that are `known` to have come twice.
        """
        self._tries += bool(self._tries)
        if isinstance(reply, Outcome):
            if reply.message == self.crash and self._tries == 2:
                known.add(self.crash)
            if reply.status is Status.CRASH and not self._tries and reply.message not in known:
                self._tries = 1
                self.crash = "" if any(sign in reply.message for sign in _FROM_OUTSIDE) else reply.message
                return True
            self.future.set_result(replace(reply, rate=(2, self._tries)) if self.crash and self._tries > 2 else reply)
        elif isinstance(reply.error, OutOfMemory):
            if not (self.alone and self.starved):  # the last try has a new worker, and the machine to itself
                self.starved = True
                return True
            self.future.set_result(out_of_memory(reply.error))
        elif reply.error:
            self.future.set_exception(reply.error)
        elif self.crash and self._tries < TRIES:
            return True
        else:
            self.future.set_result(reply.value)
        return False


def out_of_memory(error: Exception) -> Outcome:
    return Outcome(Status.UNKNOWN, message=f"out of memory, even with one trial at a time: {error}")
