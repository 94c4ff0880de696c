"""The other end of the pool: a server that imports torch once, and the workers that it forks.

The server never touches CUDA, so forking it is safe, and a worker that dies is replaced without a second import.
It also cleans up after a parent that was killed: its control socket closes, and it takes everything down.
"""

import gc
import importlib
import os
import pickle
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.executor import workspace
from trt_minimize.executor.health import OutOfMemory, run_task

_PRELOADED = ("trt_minimize.trial.oracle", "torch._dynamo", "torch.export._trace")


def serve(control: Connection, folder: Path) -> None:
    """Answer ("fork", log, threads) with a pid, and ("reap", pid) with that worker's exit code."""
    workers = set()
    try:
        gc.disable()  # imports make no garbage worth the scans
        for module in _PRELOADED:
            importlib.import_module(module)
        gc.freeze()
        gc.enable()
        while True:
            request, *details = control.recv()
            if request == "fork":
                handle = recv_handle(control)
                if (pid := os.fork()) == 0:
                    try:
                        control.close()
                        _work(Connection(handle), folder, *details)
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
        workspace.remove(folder)
        os.killpg(0, signal.SIGKILL)  # whatever the workers started


def _work(connection: Connection, folder: Path, log: Path | None, threads: int) -> None:
    if log:
        handle = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(handle, 1)
        os.dup2(handle, 2)
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    sys.modules["torch"].set_num_threads(threads)
    with suppress(EOFError, ConnectionError):
        while True:
            task = connection.recv_bytes()
            reply = run_task(lambda: pickle.loads(task)())  # noqa: B023
            if reply.error and type(reply.error) not in (InputError, Inconclusive, OutOfMemory):
                reply = replace(reply, error=RuntimeError("".join(traceback.format_exception(reply.error))))
            sys.stdout.flush()
            connection.send(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))
