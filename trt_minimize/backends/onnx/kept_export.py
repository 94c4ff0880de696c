"""An export that is made once, so that the very file that was judged is also timed, searched and saved."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from trt_minimize.backends.onnx.export import Exported
from trt_minimize.store.log import digest


def export_once(folder: Path, key: Any, export: Callable[[Path], Exported]) -> Exported:
    """`key` tells apart the exports that are kept in `folder`, by any process."""
    kept = folder / f"export-{digest(repr(key))}.pickle"
    with suppress(Exception):  # it is not there yet, or names a class of outputs that this process cannot import
        return cloudpickle.loads(kept.read_bytes())  # type: ignore[no-any-return]

    folder.mkdir(parents=True, exist_ok=True)
    exported = export(Path(tempfile.mkdtemp(dir=folder), "model.onnx"))
    with suppress(Exception):
        (draft := kept.with_suffix(f".{os.getpid()}")).write_bytes(cloudpickle.dumps(exported))
        draft.replace(kept)
    return exported
