"""Which nodes were right in earlier hunts. That steers a search, and is never evidence. Imports no torch."""

import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_BYTES = 256 * 2**20
_UNUSABLE = OSError, sqlite3.Error  # a damaged or read-only cache only makes a hunt slower


class NodeCache:
    """In `folder`, which any number of hunts may share; with None, in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._entries: Any = {}
        with suppress(*_UNUSABLE):
            self._entries = _open(folder / "nodes-v1") if folder else {}
        self.is_lasting = folder is not None

    def was_right(self, key: str) -> bool | None:
        with suppress(*_UNUSABLE):
            return {0: False, 1: True}.get(self._entries.get(key))
        return None

    def note(self, key: str, is_right: bool) -> None:
        with suppress(*_UNUSABLE):
            self._entries[key] = int(is_right)


def _open(folder: Path) -> Any:
    import diskcache

    class NoPickles(diskcache.Disk):  # type: ignore[misc]
        def fetch(self, mode: int, filename: str, value: Any, read: bool) -> Any:
            return value

    return diskcache.Cache(str(folder), disk=NoPickles, size_limit=MAX_BYTES)
