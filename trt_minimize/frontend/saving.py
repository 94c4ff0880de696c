"""Writing the user's model where the workers find it."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from trt_minimize.errors import InputError, no_room, summarize
from trt_minimize.frontend import saved_graph
from trt_minimize.frontend.binding import Binder
from trt_minimize.frontend.case import SavedModel
from trt_minimize.frontend.pt2 import load_pt2
from trt_minimize.frontend.subject import Subject
from trt_minimize.graph.capture import DTYPES
from trt_minimize.graph.functional import tagged
from trt_minimize.registry import Form
from trt_minimize.settings import Settings
from trt_minimize.torch_private import with_weights


def save_for_workers(
    subject: Subject,
    saved: SavedModel,
    form: Form | None,
    settings: Settings,
    folder: Path,
    notes: list[str],
    low: ExportedProgram | None,
) -> SavedModel:
    """In the form that the backend takes, or in the other if that cannot be saved."""
    cast = DTYPES.get(settings.precision or "")
    given = subject.given if cast is subject.dtype else None
    if given:
        examples = Binder(low).examples if low else []
        saved = replace(saved, cast=cast, already_cast=tuple(getattr(x, "dtype", None) is cast for x in examples))
    exported = given if isinstance(given, ExportedProgram) else subject.exported

    def as_module() -> SavedModel:
        assert subject.module and saved.module
        saved_graph.save(given if isinstance(given, nn.Module) else subject.module, folder / saved.module)
        code, path = tuple(subject.code), tuple(sys.path)
        return replace(saved, module=folder / saved.module, code=code, search_path=path, cast=cast)

    def as_program() -> SavedModel:
        if subject.path is None:
            with tagged(exported.graph), (folder / "program.pt2").open("wb") as file:
                torch.export.save(with_weights(exported, {**exported.state_dict, **exported.constants}), file)
            if saved.module:  # torch saves some programs that it cannot load, and the module can then stand in
                load_pt2(folder / "program.pt2", torch.device("cpu"))
        return replace(saved, module=None, program=subject.path or folder / "program.pt2")

    if form is None or (cast and settings.route == "compile" and not given):  # dynamo has written dtypes into its graph
        return SavedModel()
    # The dynamo of torch 2.11 cannot trace the calls by which its own graphs open an autocast region.
    opens_region = settings.route == "compile" and "wrap_with_autocast" in subject.exported.graph_module.code
    ways = [as_module, as_program] if (form == "module" and not opens_region) or cast else [as_program, as_module]
    errors = []
    for way in (way for way in ways if saved.module or way is as_program):
        try:
            return (
                SavedModel() if way is as_program and cast and exported is not given else way()
            )  # an export is cast node by node
        except Exception as error:
            if no_room(error):
                raise
            errors.append(summarize(error, 160))
            if way is as_module:
                notes.append(f"The module cannot be pickled ({errors[-1]}), so its export was built.")
    raise InputError(f"the model cannot be saved for its trials: {errors[0]}")
