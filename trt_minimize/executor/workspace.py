"""The temporary folder of one pool. Imports no torch."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def create() -> Path:
    return Path(tempfile.mkdtemp(prefix="trt-minimize-"))


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for cache in folder.parent.glob("torchinductor_*"):  # importing torch's compiler makes it; it stays if it is used
        with suppress(OSError):
            cache.rmdir()
