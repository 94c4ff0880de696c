"""Turning signals and the time limit into `Stopped`, while a hunt runs and never during clean-up."""

import _thread
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from trt_minimize.errors import InputError, Stopped

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_REPEAT_SECONDS = 1.0  # in case some library swallows the exception


class Alarm:
    def __init__(self, time_limit: float | None) -> None:
        self.reason: str | None = None
        self.signal: int | None = None
        self._time_limit, self._armed = time_limit, False
        self._ringing, self._closed = False, threading.Event()

    def __enter__(self) -> "Alarm":
        # Under nohup, a hang-up is to be ignored. The timer needs its SIGINT whatever the shell has set.
        handled = [n for n in _SIGNALS if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
        if threading.current_thread() is not threading.main_thread():  # where no signal arrives
            if self._time_limit:
                raise InputError("a time limit works only on the main thread.")
            handled = []
        self._before = {number: signal.signal(number, self._handle) for number in handled}
        self._timer = threading.Thread(target=self._keep_time, daemon=True)
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._timer.join()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextmanager
    def armed(self) -> Iterator[None]:
        try:
            self._armed = True
            if self.reason:
                raise Stopped(self.reason)
            yield
        finally:
            self._armed = False

    def _keep_time(self) -> None:
        deadline = time.monotonic() + (self._time_limit or math.inf)

        def left() -> float:
            return deadline - time.monotonic()

        while not self._closed.wait(_REPEAT_SECONDS if self.reason else min(_REPEAT_SECONDS, left())):
            if left() <= 0:
                self.reason = self.reason or f"Stopped at the time limit of {self._time_limit:g} s."
            if self.reason and self._armed:
                self._ringing = True
                if hasattr(signal, "pthread_kill"):  # only a real signal ends a sleep
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                else:
                    _thread.interrupt_main()

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._ringing and number == signal.SIGINT:
            self._ringing = False
        else:
            self.reason, self.signal = f"Stopped by {signal.Signals(number).name}.", number
        if self._armed and not _is_stopping():
            raise Stopped(self.reason)


def _is_stopping() -> bool:
    error = sys.exc_info()[1]
    while error and not isinstance(error, Stopped):
        error = error.__context__
    return error is not None
