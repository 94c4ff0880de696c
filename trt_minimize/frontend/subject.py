"""A model and its inputs, as objects or as files -> what a hunt works on."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.frontend.binding import Binder
from trt_minimize.frontend.imports import function_source, import_module
from trt_minimize.frontend.inputs import Sample, find_samples
from trt_minimize.frontend.models import check_model, load_model
from trt_minimize.frontend.tracing import trace
from trt_minimize.settings import Settings


@dataclass(frozen=True)
class Subject:
    exported: ExportedProgram
    graph: fx.Graph  # the user's own, whose names a report uses
    samples: list[Sample]
    notes: list[str]
    code: list[str]  # the user's modules and files that loading it imported unasked

    def bound_samples(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        binder = Binder(self.exported)
        return ((sample.name, binder.bind(sample.read(), sample.name)) for sample in self.samples)


def load_subject(model: Any, inputs: Any, settings: Settings, device: torch.device) -> Subject:
    """`model` is a module, an exported program or a path. `inputs` is one sample, one or more paths, or None."""
    for spec in settings.imports:
        import_module(spec)
    embedded, code = None, []
    if isinstance(model, str | os.PathLike):
        code = [source] if (source := function_source(os.fspath(model))) else []
        model, embedded = load_model(os.fspath(model), settings.imports, device)
    else:
        check_model(model, "the model")
    if isinstance(model, ExportedProgram):
        embedded = model.example_inputs if embedded is None else embedded

    if paths := input_paths(inputs):
        samples = find_samples(paths, settings.trust_inputs)
    elif inputs is not None:
        samples = [Sample.of("inputs", inputs)]
    elif embedded is not None:
        samples = [Sample.of("example inputs", embedded)]
    else:
        raise InputError(
            "the model comes with no example inputs.\nSave some with torch.save, and pass that file as INPUTS."
        )

    if isinstance(model, ExportedProgram):
        return Subject(model, model.graph, samples, [], code)
    exported = trace(model, samples, settings.profile)
    in_training = any(part.training and not isinstance(part, fx.GraphModule) for part in model.modules())
    notes = ["The model was in training mode. It was hunted in eval mode."] if in_training else []
    if not code:
        names = {type(part).__module__ for part in model.modules()}
        code = sorted(
            name for name in names if name != "__main__" and not name.startswith("torch.") and name in sys.modules
        )
    return Subject(exported, model.graph if isinstance(model, fx.GraphModule) else exported.graph, samples, notes, code)


def input_paths(inputs: Any) -> list[Path]:
    """The files or folders that `inputs` names; none if it is a sample itself."""
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    return [Path(item) for item in listed] if all(isinstance(item, str | os.PathLike) for item in listed) else []


def choose_device(settings: Settings) -> torch.device:
    """The device asked for, else the GPU if there is one. Indexed, because graphs compare devices."""
    try:
        device = torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"unknown device {settings.device!r}. Use cpu, cuda or cuda:N.") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"unsupported device {settings.device!r}. Use cpu, cuda or cuda:N.")
    if device.type == "cpu":
        if settings.device and settings.backend == "tensorrt" and torch.cuda.is_available():
            raise InputError("TensorRT does not run on the CPU. Drop --device, or choose another --backend.")
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise Inconclusive(f"There is no {device} here: torch {torch.__version__} sees {count} CUDA GPUs.")
    return torch.device("cuda", device.index or 0)
