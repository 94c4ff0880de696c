"""The other end of the pool: the workers, and a server that imports torch once and forks them.

The server never touches CUDA, so forking it is safe, and a worker that dies is replaced without a second import.
When the parent is killed, the server or else each worker notices, and removes the temporary files.
"""

import gc
import importlib
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.executor.reply import OutOfMemory, run_task


def main() -> None:
    serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))


def serve(control: Connection, folder: Path) -> None:
    """Answer ("fork", log, threads) with a pid, and ("reap", pid) with that worker's exit code."""
    workers = set()
    try:
        _preload()
        while True:
            request, *details = control.recv()
            if request == "fork":
                handle = recv_handle(control)
                if (pid := os.fork()) == 0:
                    try:
                        control.close()
                        _redirect_output(details[0])
                        _work(Connection(handle), folder, details[1])
                    finally:
                        os._exit(1)
                os.close(handle)
                workers.add(pid)
                control.send(pid)
            else:
                workers.remove(pid := details[0])
                os.kill(pid, signal.SIGKILL)
                control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except (EOFError, ConnectionError):
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        for pid in workers:
            os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # whatever the workers started


def work_until_orphaned(connection: Connection, folder: Path, log: Path | None, threads: int) -> None:
    """A spawned worker."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    threading.Thread(target=watch, daemon=True).start()
    _redirect_output(log)
    _preload()
    connection.send("ready")
    _work(connection, folder, threads)


def _preload() -> None:
    gc.disable()  # imports make no garbage worth the scans
    for module in ("trt_minimize.trial.oracles", *importlib.import_module("trt_minimize.torch_private").PRELOADED):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _redirect_output(log: Path | None) -> None:
    if log:
        handle = os.open(log, os.O_WRONLY | os.O_APPEND)
        os.dup2(handle, 1)
        os.dup2(handle, 2)


def _work(connection: Connection, folder: Path, threads: int) -> None:
    with suppress(OSError):  # on a full disk, the first task that writes says so
        folder = Path(tempfile.mkdtemp(dir=folder))
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    sys.modules["torch"].set_num_threads(threads)
    with suppress(EOFError, ConnectionError):
        while True:
            task = connection.recv_bytes()
            reply = run_task(lambda: pickle.loads(task)())  # noqa: B023
            if reply.error and not isinstance(reply.error, InputError | Inconclusive | OutOfMemory | OSError):
                told = "".join(traceback.format_exception(reply.error))
                reply = replace(reply, error=RuntimeError(f"{summarize(reply.error)}\n\n{told}"))
            with suppress(OSError):
                sys.stdout.flush()
            connection.send(reply)
