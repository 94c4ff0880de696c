"""The two ways to start a worker: forked from a server that has imported torch, or spawned. Imports no torch."""

import multiprocessing.spawn
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol
from unittest.mock import patch

import psutil

from trt_minimize.errors import Inconclusive
from trt_minimize.executor.worker import work_until_orphaned

_EXIT_SECONDS = 3.0


class Launcher(Protocol):
    def start(self, log: Path | None, threads: int) -> tuple[int, Connection]:
        """The pid of a new worker that is ready for tasks, and the connection to it."""

    def reap(self, pid: int) -> int | None:
        """Kill a worker if it lives. Returns its exit code, or None if that is lost."""

    def close(self) -> None: ...


def open_launcher(folder: Path, verbose: bool) -> Launcher:
    return ForkServer(folder, verbose) if hasattr(os, "fork") else Spawner(folder)


def last_line(log: Path) -> str:
    with suppress(OSError, IndexError):
        return log.read_text(errors="replace").strip().splitlines()[-1][:300]
    return ""


class ForkServer:
    """The parent's handle on `worker.serve`, which is started again if it dies."""

    def __init__(self, folder: Path, verbose: bool) -> None:
        self._folder, self._verbose = folder, verbose
        self._lock = threading.Lock()
        self._servers: list[subprocess.Popen[bytes]] = []
        self._closed = self._has_forked = False
        self._start_server()

    def _start_server(self) -> None:
        self._control, theirs = Pipe()
        code = "from trt_minimize.executor.worker import main; main()"
        # With NVML, asking whether there is a GPU does not initialise CUDA, which a fork would not survive.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with theirs, (self._folder / "server.log").open("ab") as log:
            output = 2 if self._verbose else log.fileno()
            self._servers.append(
                subprocess.Popen(
                    [sys.executable, "-c", code, str(theirs.fileno()), str(self._folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent to handle, and one signal can reach all
                )
            )

    def start(self, log: Path | None, threads: int) -> tuple[int, Connection]:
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
                self._start_server()
        raise Inconclusive(f"Worker processes cannot start: {last_line(self._folder / 'server.log')} Try --jobs 0.")

    def reap(self, pid: int) -> int | None:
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


class Spawner:
    """For systems without `fork`. Each worker is a new interpreter, and imports torch for itself."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._processes: dict[int, Any] = {}
        self._closed = False

    def start(self, log: Path | None, threads: int) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        arguments = theirs, self._folder, log, threads
        process = multiprocessing.get_context("spawn").Process(target=work_until_orphaned, args=arguments)
        # With its `__main__` hidden, the caller's script is not run again in the worker.
        with self._lock, theirs, patch.object(multiprocessing.spawn, "sys", _without_main()):
            if self._closed:
                raise Inconclusive("The pool is closed.")
            process.start()
            self._processes[pid := process.pid or 0] = process
        try:
            ours.recv()
        except (EOFError, OSError):
            raise Inconclusive(
                f"Worker processes cannot start: {last_line(log) if log else ''} Try --jobs 0."
            ) from None
        return pid, ours

    def reap(self, pid: int) -> int | None:
        with self._lock:
            process = self._processes.pop(pid, None)
        if process is None:
            return None
        with suppress(psutil.Error):
            for member in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
                member.terminate()
        process.join(_EXIT_SECONDS)
        return process.exitcode  # type: ignore[no-any-return]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for pid in list(self._processes):
            self.reap(pid)


def _without_main() -> ModuleType:
    view = ModuleType("sys")
    vars(view).update(vars(sys), modules={"__main__": ModuleType("__main__")})
    return view
