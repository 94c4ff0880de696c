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

_TRAILER = 512  # bytes of JSON after the data: dtype, shape, and whether the tensor belongs on the CPU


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
        flat = tensor.detach().resolve_conj().resolve_neg().to("cpu").contiguous().view(-1)
        self._path(name).unlink(missing_ok=True)  # a mapping of the old file stays whole
        with self._path(name).open("wb") as file:
            if flat.numel():
                file.write(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
            file.write(json.dumps([str(tensor.dtype), tensor.shape, on_cpu]).encode().ljust(_TRAILER))

    def __getitem__(self, name: str) -> Tensor:
        path = self._path(name)
        with path.open("rb") as file:
            file.seek(-_TRAILER, os.SEEK_END)
            stored_dtype, shape, on_cpu = json.loads(file.read())
        dtype, count = getattr(torch, stored_dtype.removeprefix("torch.")), math.prod(shape)
        flat = (
            torch.from_file(str(path), shared=False, size=count, dtype=dtype) if count else torch.empty(0, dtype=dtype)
        )
        return flat.view(shape).to("cpu" if on_cpu else self.device)

    def _path(self, name: str) -> Path:
        return self.folder / hashlib.sha1(name.encode(), usedforsecurity=False).hexdigest()
