"""`apply_fix`: a report's fix as a module to call."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.subject import choose_device, load_given
from trt_minimize.quiet import hushed
from trt_minimize.report.files import read_report
from trt_minimize.report.model import Changes, Report
from trt_minimize.runtime.model import LoweredModel
from trt_minimize.settings import APPLIED, Settings
from trt_minimize.task.lowering import as_module, lowered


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
    given = {key: value for key, value in data.get("settings", {}).items() if key in APPLIED}
    given["profile"] = {name: tuple(map(tuple, shapes)) for name, shapes in given.get("profile", {}).items()}
    known = {field.name: changes[field.name] for field in fields(Changes) if field.name in changes}
    with hushed():
        if known.get("parts"):
            return _for_task(model, Settings(**given), Changes(**known))
        return LoweredModel(model, inputs, Settings(**given), Changes(**known), data["fix"].get("graph", ""))


def _for_task(model: Any, settings: Settings, changes: Changes) -> nn.Module:
    """The result is called as the task calls it, so it needs no samples."""
    given = load_given(model, {}, settings, device := choose_device(settings))
    module, settings = as_module(given.model, settings, device)
    paths = dict(module.named_modules(remove_duplicate=False))
    for path in {*changes.parts, *changes.fp32_modules, *changes.unquantized_modules} - paths.keys():
        raise InputError(f"this fix is for another model: {unknown('module', path, paths)}")
    return lowered(module, settings, changes)[0]
