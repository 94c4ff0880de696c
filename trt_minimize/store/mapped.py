"""Tensors that lie in the user's own files. They are mapped from there, and are never copied."""

import struct
import zipfile
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

Place = tuple[str, int]  # a file, and an offset in it

_ALIGNMENT = 16
_places: dict[Hashable, Place] = {}  # by storage


class Archive:
    """The members of a zip file that can be mapped, by their paths below its top folder."""

    def __init__(self, path: Path) -> None:
        self._path, self._members = str(path.resolve()), {}
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            for member in archive.infolist():
                file.seek(member.header_offset + 26)  # the lengths of the name and the padding that precede its data
                start = member.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
                if member.compress_type == zipfile.ZIP_STORED and member.file_size and not start % _ALIGNMENT:
                    self._members[member.filename.partition("/")[2]] = start, member.file_size
        self._storage = torch.UntypedStorage.from_file(self._path, False, path.stat().st_size)

    def flat(self, name: str, dtype: torch.dtype) -> Tensor | None:
        if name not in self._members:
            return None
        start, size = self._members[name]
        tensor = torch.empty(0, dtype=dtype).set_(self._storage[start : start + size])
        _places[StorageWeakRef(tensor.untyped_storage())] = self._path, start
        return tensor


def place_of(tensor: Tensor) -> Place | None:
    """Where the elements of a contiguous tensor from an `Archive` lie."""
    place = _places.get(StorageWeakRef(tensor.untyped_storage())) if tensor.is_contiguous() else None
    return place and (place[0], place[1] + int(tensor.storage_offset()) * tensor.itemsize)


def map_flat(place: Place, dtype: torch.dtype, count: int) -> Tensor:
    """The mapping is private, so a write to the tensor does not reach the file."""
    path, start = place
    end = start + count * dtype.itemsize
    tensor = torch.empty(0, dtype=dtype)
    return tensor.set_(torch.UntypedStorage.from_file(path, False, end)[start:end]) if count else tensor
