"""The export of the user's own model. It is made once, and that very file is built, timed, searched and saved."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from trt_minimize.backends.onnx.export import Dynamic, Exported, export
from trt_minimize.backends.onnx.options import for_exporter
from trt_minimize.frontend.binding import Arguments
from trt_minimize.frontend.case import Case
from trt_minimize.store.log import digest


def export_once(case: Case, model: Any, example: Arguments, dynamic: Dynamic, options: Mapping[str, Any]) -> Exported:
    """The arguments are those of the `case`. The file lasts as long as its folder."""
    key = digest([repr(case.saved), case.calls[0].values, repr(dynamic), for_exporter(options)])
    kept = case.folder / f"export-{key}.pickle"
    with suppress(Exception):  # it is not there yet, or names a class of outputs that this process cannot import
        return cloudpickle.loads(kept.read_bytes())  # type: ignore[no-any-return]

    folder = Path(tempfile.mkdtemp(dir=case.folder))
    exported = export(model, example, dynamic, options, folder / "model.onnx", case.names)
    case.keep_onnx_nodes(exported.made)
    with suppress(Exception):
        (draft := kept.with_suffix(f".{os.getpid()}")).write_bytes(cloudpickle.dumps(exported))
        draft.replace(kept)
    return exported
