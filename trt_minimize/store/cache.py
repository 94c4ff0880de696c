"""Outcomes that outlive a hunt: one small file for each, which any number of hunts may share. Imports no torch."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

MAX_BYTES = 256 * 2**20
_BLOCK = 4096  # what the smallest file takes on disk
_PRUNE_EVERY = 1000  # entries written


class TrialCache:
    """An entry is a checksum of its key and its data, and then that data as MessagePack. Any other file is a miss."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder / "trials-v1", 0
        self._prune()

    def get(self, key: str, kind: Any) -> Any:
        """The value, as the type `kind`, or None."""
        import msgspec

        with suppress(OSError, msgspec.MsgspecError):
            with (path := self._path(key)).open("rb") as file:
                checksum, data = file.read(32), file.read(MAX_BYTES)
            if checksum == _checksum(key, data):
                with suppress(OSError):  # the folder may be read-only
                    os.utime(path)
                return msgspec.msgpack.decode(data, type=kind)
        return None

    def put(self, key: str, value: Any) -> None:
        import msgspec

        with suppress(OSError, UnicodeError):
            data = msgspec.msgpack.encode(value)
            self._folder.mkdir(parents=True, exist_ok=True)
            (draft := self._path(uuid4().hex)).write_bytes(_checksum(key, data) + data)
            draft.replace(self._path(key))
        self._written += 1
        if not self._written % _PRUNE_EVERY:
            self._prune()

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.trial"

    def _prune(self) -> None:
        """Beyond the limit, the entries that were used longest ago go."""
        entries, total = [], 0
        for path in self._folder.glob("*.trial"):
            with suppress(OSError):
                entries.append((path.stat(), path))
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if (total := total + max(stat.st_size, _BLOCK)) > MAX_BYTES:
                with suppress(OSError):
                    path.unlink()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
