"""Temporary folders that are removed however the process ends, since they hold the user's weights and inputs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

_PREFIX = "trt-minimize-"
_GONE = 0.5  # seconds, in which whatever else wrote to the folder notices that its owner was killed
_JANITOR = f"""
import json, shutil, sys, time
folder = json.loads(sys.stdin.read())
for _ in range(2):
    shutil.rmtree(folder, ignore_errors=True)
    time.sleep({_GONE})
"""
_open: weakref.WeakSet["Scratch"] = weakref.WeakSet()


class Scratch:
    """It lasts until `close`, or for as long as this object. If the process is killed, a small one removes it."""

    def __init__(self, inside: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=inside))
        is_covered = any(parent.name.startswith(_PREFIX) for parent in self.path.parents)
        janitor = None if is_covered else _start_janitor(self.path)
        self.close = weakref.finalize(self, _remove, self.path, janitor, os.getpid())
        _open.add(self)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def shared_folder() -> Path:
    """One that all the workers of a pool have in common. A process that is no worker has one of its own."""
    temporary = Path(tempfile.gettempdir())
    outer = (each for each in reversed([temporary, *temporary.parents]) if each.name.startswith(_PREFIX))
    return next(outer, None) or _own().path


@cache
def _own() -> Scratch:
    return Scratch()


def close_all() -> None:
    """For a process that ends without running its exit handlers."""
    for each in list(_open):
        each.close()


def _start_janitor(folder: Path) -> "subprocess.Popen[str]":
    """It reads from us until our end of the pipe closes."""
    janitor = subprocess.Popen(
        [sys.executable, "-ISc", _JANITOR],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )
    print(json.dumps(str(folder)), file=janitor.stdin, flush=True)
    return janitor


def _remove(folder: Path, janitor: "subprocess.Popen[str] | None", owner: int) -> None:
    if os.getpid() != owner:  # a forked child
        return
    shutil.rmtree(folder, ignore_errors=True)
    if janitor:
        with suppress(OSError), janitor:
            janitor.terminate()
