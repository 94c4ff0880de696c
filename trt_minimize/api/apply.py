"""`apply_fix`: a report's fix as a module to call."""

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.device import choose_device
from trt_minimize.frontend.parts import as_module, owner_of
from trt_minimize.frontend.workload import load_workload
from trt_minimize.quiet import hushed
from trt_minimize.report.files import read_report
from trt_minimize.report.model import Changes, Report
from trt_minimize.runtime.model import LoweredModel
from trt_minimize.runtime.parts import lowered
from trt_minimize.settings import APPLIED, FASTEST, Settings
from trt_minimize.torch_private import pytree


def apply_fix(model: Any, inputs: Any, report: Report | Mapping[str, Any] | str | os.PathLike[str]) -> nn.Module:
    """Compile `model` as its hunt did, with the fix that `--fix` found, and return a module that is called like it.

    `model` and `inputs` are what `TensorRTMinimizer` takes. `report` is a report, its dict, or its JSON file; only
    its `settings` and its `fix` are read.
    """
    loaded = read_report(Path(report)) if isinstance(report, str | os.PathLike) else report
    data = loaded.to_dict() if isinstance(loaded, Report) else loaded
    fix = data.get("fix") if isinstance(data, Mapping) else None
    changes = fix.get("changes") if isinstance(fix, Mapping) and fix.get("verified", True) else None
    if not isinstance(data, Mapping) or not isinstance(changes, Mapping):
        raise InputError("this report has no verified fix. Hunt one model with --fix to get one.")
    made = Changes(**{field.name: changes[field.name] for field in fields(Changes) if field.name in changes})
    given = {key: value for key, value in data.get("settings", {}).items() if key in APPLIED}
    if given.get("precision") == FASTEST:
        given |= {"precision": made.precision, "unquantized": made.unquantized, "reference": "float"}
    given["profile"] = {name: tuple(map(tuple, shapes)) for name, shapes in given.get("profile", {}).items()}
    settings = Settings(**given, labels=data.get("settings", {}).get("labels"))

    if made.edits_onnx:
        raise InputError("this fix edits an ONNX file. Write that file with --save-fix OUT.onnx.")

    @hushed()
    def build(samples: Any) -> LoweredModel:
        return LoweredModel(model, samples, settings, made, data["fix"].get("graph", "")).build()

    if made.parts:
        return _with_parts_lowered(model, Settings(**given), made)
    if inputs is None and isinstance(model, nn.Module):
        settings = Settings(**given)
        return _BuiltWhenCalled(build)
    return build(inputs)


@hushed()
def _with_parts_lowered(model: Any, settings: Settings, changes: Changes) -> nn.Module:
    """The result is called as the task calls it, so it needs no samples."""
    workload = load_workload(model, {}, settings, device := choose_device(settings))
    module, settings = as_module(workload.model, settings, device)
    for path in {*changes.parts, *changes.fp32_modules, *changes.unquantized_modules}:
        try:
            owner_of(module, path)
        except AttributeError:
            known = dict(module.named_modules(remove_duplicate=False))
            raise InputError(f"this fix is for another model: {unknown('module', path, known)}") from None
    return lowered(module, settings, changes)[0]


class _BuiltWhenCalled(nn.Module):
    """For a module that comes with no samples. It is built once for each set of shapes."""

    def __init__(self, build: Callable[[Any], nn.Module]) -> None:
        super().__init__()
        self._build, self._built = build, dict[Hashable, nn.Module]()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves, layout = pytree.tree_flatten((args, kwargs))
        if (key := (str(layout), *(getattr(leaf, "shape", leaf) for leaf in leaves))) not in self._built:
            self._built[key] = self._build((args, kwargs))
        return self._built[key](*args, **kwargs)
