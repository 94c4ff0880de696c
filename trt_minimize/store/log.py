"""The log of trials: one line of JSON for each, appended as it ends. Imports no torch."""

import dataclasses
import hashlib
import json
import math
import threading
import time
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from trt_minimize.store.cache import TrialCache


def plain(value: Any) -> Any:
    """`value` as strict JSON can hold it, with sets in order."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in (value if isinstance(value, list | tuple) else sorted(value, key=str))]
    if isinstance(value, Enum):
        return value.value
    is_plain = isinstance(value, bool | int | str | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(plain(value)).encode()).hexdigest()[:32]


class TrialLog:
    """With no `path`, it writes no lines. With a `cache`, outcomes are also kept for later hunts."""

    def __init__(self, path: Path | None = None, cache: Path | None = None) -> None:
        self.cache, self.recalled = TrialCache(cache) if cache else None, 0
        self._path, self._lock, self._opened = path, threading.Lock(), time.monotonic()
        if path:
            path.write_bytes(b"")

    def append(self, key: str, trial: Any, outcome: Any, asked: float | None) -> None:
        """`asked` is when the trial went to the pool, or None if its outcome came from the cache."""
        self.recalled += asked is None
        if self._path:
            times = [round(each - self._opened, 2) for each in (asked, time.monotonic())] if asked else None
            entry = {"hash": key, "kind": type(trial).__name__, "trial": trial, "outcome": outcome, "seconds": times}
            self.write(json.dumps(plain(entry)) + "\n")

    def write(self, lines: str) -> None:
        if self._path:
            with self._lock, suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.write(lines)
