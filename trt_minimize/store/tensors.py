"""Tensors on disk, one file each, which every process maps.

The page cache is the only copy in host memory: it is shared by all workers, and the kernel gives it up under
pressure. A mapping is private, so whoever writes to a tensor changes nobody else's.
"""

import hashlib
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from trt_minimize.store.mapped import map_flat, place_of

# After the data comes JSON, and then its length: the dtype, the shape, whether the tensor belongs on the CPU, and
# where its data is if that lies in a file of the user's.
_LENGTH = 4


@dataclass(frozen=True)
class TensorStore:
    folder: Path
    device: torch.device

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.put(name, tensor, on_cpu=tensor.device.type == "cpu")

    def put(self, name: str, tensor: Tensor, *, on_cpu: bool) -> None:
        """Store a tensor, which comes back contiguous, on the CPU or else on the store's device."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._path(name).unlink(missing_ok=True)  # a mapping of the old file stays whole
        with self._path(name).open("wb") as file:
            if not (place := place_of(tensor)) and tensor.numel():
                flat = tensor.detach().resolve_conj().resolve_neg().to("cpu").contiguous().view(-1)
                file.write(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
            trailer = json.dumps([str(tensor.dtype), tensor.shape, on_cpu, place]).encode()
            file.write(trailer + len(trailer).to_bytes(_LENGTH, "little"))

    def __getitem__(self, name: str) -> Tensor:
        tensor, on_cpu = self._read(name)
        return tensor.to("cpu" if on_cpu else self.device)

    def mapped(self, name: str) -> Tensor:
        """The tensor on the CPU, wherever it belongs."""
        return self._read(name)[0]

    def _read(self, name: str) -> tuple[Tensor, bool]:
        with (path := self._path(name)).open("rb") as file:
            file.seek(-_LENGTH, os.SEEK_END)
            file.seek(-_LENGTH - (length := int.from_bytes(file.read(), "little")), os.SEEK_END)
            dtype, shape, on_cpu, place = json.loads(file.read(length))
        flat = map_flat(place or (str(path), 0), getattr(torch, dtype.removeprefix("torch.")), math.prod(shape))
        return flat.view(shape), on_cpu

    def _path(self, name: str) -> Path:
        return self.folder / hashlib.sha1(name.encode(), usedforsecurity=False).hexdigest()
