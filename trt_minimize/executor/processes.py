"""Calling a worker process, which may hang or die. Imports no torch."""

import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trt_minimize.executor.launchers import Launcher, last_line
from trt_minimize.executor.reply import OutOfMemory, Reply
from trt_minimize.executor.task import Task
from trt_minimize.outcome import Outcome, Status

_POLL_SECONDS = 0.1
_SIGNALS = {-number: number.name for number in signal.Signals}


class Worker:
    def __init__(self, launcher: Launcher, log: Path | None, threads: int) -> None:
        self._launcher, self._log = launcher, log
        if log:
            log.touch()
        self._pid, self._connection = launcher.start(log, threads)
        self.alive = True

    def call(self, task: Task) -> Reply | Outcome:
        """The worker's reply, or how it was lost. A task that overruns or is no longer wanted costs the worker."""
        if self._log:
            self._log.write_bytes(b"")
        oom_kills, deadline = _oom_kills(), time.monotonic() + task.timeout
        try:
            self._connection.send_bytes(task.payload)
            while not self._connection.poll(_POLL_SECONDS):
                if task.timed_from and not task.timed_from.is_set():
                    deadline = time.monotonic() + task.timeout
                if time.monotonic() > deadline or task.abandoned:
                    self.stop()
                    return Outcome(Status.TIMEOUT, message=f"no answer within {task.timeout:g} s")
                if not _is_running(self._pid):  # a process that it started may hold the connection open
                    raise EOFError
            reply: Reply = self._connection.recv()
        except (EOFError, OSError):
            name = _SIGNALS.get((code := self.stop()) or 0)
            if name == "SIGKILL" and _oom_kills() > oom_kills:
                return Reply(None, OutOfMemory("the kernel killed a worker for memory"), 1, corrupted=True)
            how = f"died of {name}" if name else f"exited with code {code}"
            said = last_line(self._log) if self._log else ""
            return Outcome(Status.CRASH, message=f"the process {how}" + (f": {said}" if said else ""))
        if reply.corrupted or isinstance(reply.error, OutOfMemory):
            self.stop()
        return reply

    def stop(self) -> int | None:
        self.alive = False
        code = self._launcher.reap(self._pid)
        self._connection.close()
        return code


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _oom_kills() -> int:
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])
    return 0
