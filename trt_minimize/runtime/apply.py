"""`apply_fix`: a report's fix as a module to call."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.binding import Binder
from trt_minimize.frontend.subject import choose_device, load_subject
from trt_minimize.graph.capture import capture
from trt_minimize.graph.ir import Ref
from trt_minimize.graph.record import record
from trt_minimize.graph.shapes import Symbols
from trt_minimize.hooks import Hooks
from trt_minimize.quiet import hushed
from trt_minimize.report.files import parse, read_report
from trt_minimize.report.model import Changes, Report
from trt_minimize.runtime.hybrid import Hybrid
from trt_minimize.settings import APPLIED, Settings
from trt_minimize.trial.context import Context


def apply_fix(model: Any, inputs: Any, report: Report | Mapping[str, Any] | str | os.PathLike[str]) -> nn.Module:
    """Compile `model` as its hunt did, with the fix that `--fix` found, and return a module that is called like it.

    `model` and `inputs` are what `TensorRTMinimizer` takes. `report` is a report, its dict, or its JSON file; only
    its `settings` and its `fix` are read.
    """
    loaded = read_report(Path(report)) if isinstance(report, str | os.PathLike) else report
    data = loaded.to_dict() if isinstance(loaded, Report) else loaded
    fix = data.get("fix") if isinstance(data, Mapping) else None
    if not isinstance(data, Mapping) or not isinstance(fix, Mapping) or not fix.get("verified", True):
        raise InputError("this report has no verified fix. Hunt one model with --fix to get one.")
    given = {key: value for key, value in data.get("settings", {}).items() if key in APPLIED}
    given["profile"] = {name: tuple(map(tuple, shapes)) for name, shapes in given.get("profile", {}).items()}
    with hushed():
        return _Fixed(model, inputs, Settings(**given), parse(Changes, fix.get("changes"), "fix.changes"))


class _Fixed(nn.Module):
    def __init__(self, model: Any, inputs: Any, settings: Settings, changes: Changes) -> None:
        super().__init__()
        self._device = choose_device(settings)
        settings = replace(settings, device=str(self._device))
        subject = load_subject(model, inputs, settings, self._device)
        captured = capture(subject.exported, subject.graph, settings)
        self._state = {name: tensor.to(self._device, copy=True) for name, tensor in captured.state.items()}
        self._folder = tempfile.TemporaryDirectory(prefix="trt-minimize-")  # the weights are mapped from here
        program = record(captured, subject.bound_samples(), settings, Path(self._folder.name))
        for name in {*changes.fp32_nodes, *changes.pytorch_nodes} - program.nodes.keys():
            raise InputError(f"this fix is for another model: {unknown('node', name, program.nodes)}")
        self._binder, self._symbols = Binder(subject.exported), Symbols(captured, settings.profile)
        self._admitted: set[object] = set()
        self._results, self._mutations, self._on_cpu = captured.results, captured.mutations, captured.on_cpu
        self._numbers = {name for name, value in program.values.items() if value.number}
        self._layout = subject.exported.call_spec.out_spec
        self._hybrid = Hybrid(Context(program, settings, Hooks()), changes)
        with torch.no_grad():  # build now, not in the first call
            self._hybrid({name: program.reader(0)(name) for name in program.graph.inputs})

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._binder.bind_call((args, kwargs), "the call") | self._state
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        if (key := tuple(shapes.values())) not in self._admitted:
            self._symbols.admit("the call", shapes)
            self._admitted.add(key)
        outputs = self._hybrid({name: x if name in self._on_cpu else x.to(self._device) for name, x in inputs.items()})
        for output, target in self._mutations.items():
            inputs[target].copy_(outputs[output])
        outputs |= {name: outputs[name].item() for name in self._numbers & outputs.keys()}
        flat = [outputs[leaf.name] if isinstance(leaf, Ref) else leaf for leaf in self._results]
        return pytree.tree_unflatten(flat, self._layout)
