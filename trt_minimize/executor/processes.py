"""Starting, calling and killing worker processes. Imports no torch."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path

import psutil

from trt_minimize.errors import Inconclusive
from trt_minimize.executor.health import OutOfMemory, Reply
from trt_minimize.outcome import Outcome, Status

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3.0


class ForkServer:
    """The parent's handle on `worker.serve`, which is started again if it dies."""

    def __init__(self, folder: Path, verbose: bool) -> None:
        self._folder, self._verbose = folder, verbose
        self._lock = threading.Lock()
        self._servers: list[subprocess.Popen[bytes]] = []
        self._closed = self._has_forked = False
        self._start()

    def _start(self) -> None:
        self._control, theirs = Pipe()
        command = [sys.executable, "-m", "trt_minimize.executor.worker", str(theirs.fileno()), str(self._folder)]
        # With NVML, asking whether there is a GPU does not initialise CUDA, which a fork would not survive.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with theirs, (self._folder / "server.log").open("ab") as log:
            output = 2 if self._verbose else log.fileno()
            self._servers.append(
                subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent to handle, and one signal can reach all
                )
            )

    def fork(self, log: Path | None, threads: int) -> tuple[int, Connection]:
        with self._lock:
            for _ in range(3):
                ours, theirs = Pipe()
                with theirs, suppress(EOFError, OSError):
                    self._control.send(("fork", log, threads))
                    send_handle(self._control, theirs.fileno(), self._servers[-1].pid)
                    pid, self._has_forked = self._control.recv(), True
                    return pid, ours
                if self._closed:
                    raise Inconclusive("The pool is closed.")
                self._start()
        raise Inconclusive(f"Worker processes cannot start: {last_line(self._folder / 'server.log')} Try --jobs 0.")

    def reap(self, pid: int) -> int | None:
        """Kill a worker if it lives. Returns its exit code, or None if its server is gone."""
        with self._lock, suppress(EOFError, OSError):
            if os.getpgid(pid) == self._servers[-1].pid:
                self._control.send(("reap", pid))
                return int(self._control.recv())
            if any(os.getpgid(pid) == server.pid for server in self._servers):
                os.kill(pid, signal.SIGKILL)
        return None

    def close(self) -> None:
        self._closed = True
        if self._has_forked and self._lock.acquire(timeout=1):  # let the server collect its workers
            self._control.close()
            self._lock.release()
            with suppress(subprocess.TimeoutExpired):
                self._servers[-1].wait(_EXIT_SECONDS)
        for server in self._servers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


class Worker:
    def __init__(self, server: ForkServer, log: Path | None, threads: int) -> None:
        self._server, self._log = server, log
        self._pid, self._connection = server.fork(log, threads)
        self.alive = True

    def call(self, task: bytes, timeout: float, wanted: Callable[[], bool]) -> Reply | Outcome:
        """The worker's reply, or how it was lost. A task that overruns or is no longer wanted costs the worker."""
        if self._log:
            self._log.write_bytes(b"")
        oom_kills, deadline = _oom_kills(), time.monotonic() + timeout
        try:
            self._connection.send_bytes(task)
            while not self._connection.poll(_POLL_SECONDS):
                if time.monotonic() > deadline or not wanted():
                    self.stop()
                    return Outcome(Status.TIMEOUT, message=f"no answer within {timeout:g} s")
                if not _is_running(self._pid):  # a process that it started may hold the connection open
                    raise EOFError
            reply: Reply = self._connection.recv()
        except (EOFError, OSError):
            code = self.stop()
            if code == -signal.SIGKILL and _oom_kills() > oom_kills:
                return Reply(None, OutOfMemory("the kernel killed a worker for memory"), 1, spoiled=True)
            names = {-number: number.name for number in signal.Signals}
            how = f"died of {names[code]}" if code in names else f"exited with code {code}"
            said = last_line(self._log) if self._log else ""
            return Outcome(Status.CRASH, message=f"the process {how}" + (f": {said}" if said else ""))
        if reply.spoiled or isinstance(reply.error, OutOfMemory):
            self.stop()
        return reply

    def stop(self) -> int | None:
        self.alive = False
        code = self._server.reap(self._pid)
        self._connection.close()
        return code


def last_line(log: Path) -> str:
    with suppress(OSError, IndexError):
        return log.read_text(errors="replace").strip().splitlines()[-1][:300]
    return ""


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _oom_kills() -> int:
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])
    return 0
