"""The log of trials: one line of JSON for each, appended as it ends. Imports no torch."""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_minimize.errors import InputError
from trt_minimize.settings import plain


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(plain(value)).encode()).hexdigest()[:32]


class TrialLog:
    """With no `path`, it writes no lines. `begin` empties the file, when the first line is due."""

    def __init__(self, path: Path | None = None, begin: Callable[[], None] | None = None) -> None:
        self._path, self._begin, self._lock, self._opened = path, begin, threading.Lock(), time.monotonic()

    def append(self, key: str, kind: str, trial: Any, outcome: Any, asked: float) -> None:
        """`asked` is when the trial went to the pool."""
        if self._path:
            times = [round(each - self._opened, 2) for each in (asked, time.monotonic())]
            entry = {"hash": key, "kind": kind, "trial": trial, "outcome": outcome, "seconds": times}
            self.write(json.dumps(plain(entry)) + "\n")

    def write(self, lines: str) -> None:
        if self._path:
            with self._lock, suppress(OSError, InputError):
                if self._begin:
                    self._begin()
                    self._begin = None
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(lines)
