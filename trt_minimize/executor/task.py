"""A task for a worker, and when its answer is believed. Imports no torch."""

from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from trt_minimize.executor.health import OutOfMemory, Reply
from trt_minimize.outcome import Outcome, Status

_TRIES_AFTER_A_CRASH = 5
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "code None")  # in the message of a crash that says nothing about the task


@dataclass(eq=False)
class Task:
    payload: bytes
    timeout: float
    home: Hashable
    future: Future[Any]
    era: int  # the pool starts a new one when it abandons its tasks
    alone: bool = False  # this try started when no other worker was allowed
    doubt: str = ""  # how it crashed once, if that may have been its own doing
    _tries: int = 0
    _crashed: bool = False
    _starved: bool = False

    def take(self, reply: Reply | Outcome) -> bool:
        """Settle the future with `reply`, or return True to be tried again.

        One crash may be an earlier task's doing, or a stranger's. Two are this task's.
        """
        self._tries += 1
        if isinstance(reply, Outcome):
            if reply.status is Status.CRASH and not self._crashed:
                self._crashed, self._tries = True, 1
                self.doubt = "" if any(sign in reply.message for sign in _FROM_OUTSIDE) else reply.message
                return True
            self.future.set_result(replace(reply, rate=(2, self._tries)) if self.doubt and self._tries > 2 else reply)
        elif isinstance(reply.error, OutOfMemory):
            if not (self.alone and self._starved):  # the last try has a new worker, and the machine to itself
                self._starved = True
                return True
            self.future.set_result(out_of_memory(reply.error))
        elif reply.error:
            self.future.set_exception(reply.error)
        elif self.doubt and self._tries < _TRIES_AFTER_A_CRASH:
            return True
        else:
            self.future.set_result(reply.value)
        return False


def out_of_memory(error: Exception) -> Outcome:
    return Outcome(Status.UNKNOWN, message=f"out of memory, even with one trial at a time: {error}")
