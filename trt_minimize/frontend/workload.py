"""A model and its inputs, as objects or as files -> the workload: what is called, and on which samples."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.export import ExportedProgram

from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.binding import Binder, describe, readings
from trt_minimize.frontend.case import Case
from trt_minimize.frontend.imports import function_source, import_module
from trt_minimize.frontend.inputs import Sample, find_samples, is_stream, streamed
from trt_minimize.frontend.models import Model, check_model, load_model
from trt_minimize.frontend.moving import moved_module
from trt_minimize.frontend.onnx_model import RANDOM_INPUTS, OnnxModel
from trt_minimize.graph.layout import copied
from trt_minimize.graph.program import Call
from trt_minimize.settings import HOLDOUT, LEAST_FOR_HOLDOUT, Settings
from trt_minimize.torch_private import pytree


@dataclass(frozen=True)
class Files:
    """The model and the inputs as the user named them, where they are not objects."""

    model: str | None = None
    inputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    """Files, a list and a stream all become the same samples, which are called in order."""

    model: Model
    samples: list[Sample]
    notes: list[str]
    code: list[str]  # the user's modules and files that loading it imported unasked
    path: Path | None  # the archive that holds the model
    files: Files = Files()
    may_hold_labels: bool = False  # its samples look as if they do, and --labels was not given

    @classmethod
    def of(cls, case: Case, files: Files) -> "Workload":
        """The reference of a hunt with the user's samples, for another hunt."""
        first = {call.sample: call for call in reversed(case.calls) if not call.varied}
        samples = [
            Sample(name, partial(case.arguments, call), partial(_truth, case, call), held_out=call.held_out)
            for name, call in sorted(first.items(), key=lambda each: each[1].values)
        ]
        return cls(case.load_reference(), samples, [], list(case.saved.code), None, files)

    def without_quantizers(self, device: torch.device) -> "Workload":
        module = self.model.module(check_guards=False) if isinstance(self.model, ExportedProgram) else self.model
        return replace(self, model=modelopt.switch_off(moved_module(module, device, share_parameters=True)), path=None)


def _truth(case: Case, call: Call) -> Any:
    return case.returned(call)[0]


def load_workload(
    model: Any, inputs: Any, settings: Settings, device: torch.device, folder: Path | None = None
) -> Workload:
    """`model` is a module, an exported program or a path. `inputs` is a sample, an iterable of them, paths, or None.

    A stream is read once. Its samples go into `folder`, if there is one, so that only one is in memory at a time.
    """
    for spec in settings.imports:
        import_module(spec)
    embedded, code, path, notes = None, [], None, list[str]()
    model_file = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if model_file is not None:
        code = [source] if (source := function_source(model_file)) else []
        path = None if code else Path(model_file).resolve()
        model, embedded = load_model(model_file, settings.imports, device)
    else:
        check_model(model, "the model")
    if isinstance(model, ExportedProgram) and embedded is None:
        embedded = model.example_inputs
    if inputs is None and isinstance(model, OnnxModel):
        samples = model.fitted([model.random_sample(settings.profile)])
        return Workload(model, samples, [RANDOM_INPUTS], code, path, Files(model_file))
    if inputs is None and embedded is None:
        raise InputError(
            "the model comes with no example inputs.\nSave some with torch.save, and pass that file as INPUTS."
        )
    if inputs is None and settings.route:
        notes.append("The script never called this module, so it was hunted on its example inputs.")
    name, inputs = ("example inputs", embedded) if inputs is None else ("inputs", inputs)

    may_be_text = bool(settings.task) or name != "inputs"
    if paths := input_paths(inputs, must_exist=may_be_text):
        samples = find_samples(paths, settings.trust_inputs)
    elif is_stream(inputs) or _is_list_of_samples(inputs, model, settings, device):
        samples = [
            _stored(each, folder / f"sample-{at}.pt") if folder else each for at, each in enumerate(streamed(inputs))
        ]
    else:
        samples = [Sample.of(name, inputs)]
    if not samples:
        raise InputError("the inputs hold no sample.")
    may_hold_labels = settings.labels is None and is_stream(inputs) and isinstance(samples[0].read(), list | dict)
    if settings.labels is not None:
        samples = [_with_labels_apart(sample, settings.labels) for sample in samples]
    if isinstance(model, OnnxModel):
        samples = model.fitted(samples)
    files = Files(model_file, tuple(map(str, paths)))
    workload = Workload(
        model, _with_some_held_out(samples, settings.holdout), notes, code, path, files, may_hold_labels
    )
    return workload.without_quantizers(device) if settings.unquantized else workload


def input_paths(inputs: Any, must_exist: bool = False) -> list[Path]:
    """The files or folders that `inputs` names; none if it is a sample itself. A task's samples may be text."""
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if not all(isinstance(item, str | os.PathLike) for item in listed):
        return []
    is_text = must_exist and any(isinstance(item, str) and not os.path.exists(item) for item in listed)  # noqa: PTH110
    return [] if is_text else [Path(item) for item in listed]


def _is_list_of_samples(inputs: Any, model: Model, settings: Settings, device: torch.device) -> bool:
    """A list may also be the arguments of one call, or the only argument. It is that if the model takes it so."""
    if not isinstance(inputs, list):
        return False
    if settings.task or settings.holdout or settings.labels is not None:
        return True
    if not (inputs and all(isinstance(each, Mapping | tuple | list) for each in inputs)):
        return False
    return not _takes(model, Sample.of("inputs", inputs).read(), device)


def _takes(model: Model, inputs: Any, device: torch.device) -> bool:
    if isinstance(model, ExportedProgram):
        with suppress(InputError):
            Binder(model).bind(inputs, "inputs")
            return True
        return False
    for reading in readings(inputs):
        with suppress(Exception), torch.no_grad():
            args, kwargs = copied(reading, lambda tensor: tensor.to(device, copy=True))
            moved_module(model, device, share_parameters=True)(*args, **kwargs)
            return True
    return False


def _stored(sample: Sample, path: Path) -> Sample:
    inputs = pytree.tree_map_only(Tensor, _without_the_rest, sample.read())
    with path.open("wb") as file:
        torch.save(inputs, file, pickle_module=cloudpickle)
    return Sample(sample.name, partial(torch.load, path, "cpu", weights_only=False))


def _without_the_rest(tensor: Tensor) -> Tensor:
    """A batch that is a slice of a data set would be saved with all of that."""
    is_slice = tensor.is_contiguous() and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes
    return tensor.clone() if is_slice else tensor


def _with_labels_apart(sample: Sample, labels: str | int) -> Sample:
    def part(at: int) -> Callable[[], Any]:
        return lambda: _split(sample.read(), labels, sample.name)[at]

    return replace(sample, read=part(0), truth=part(1))


def _split(inputs: Any, labels: str | int, sample: str) -> tuple[Any, Any]:
    """A sample's inputs and its labels."""
    if isinstance(inputs, Mapping):
        if labels not in inputs:
            raise InputError(f"{sample}: {unknown('key in --labels', str(labels), map(str, inputs))}")
        return {key: value for key, value in inputs.items() if key != labels}, inputs[labels]
    rest = list(inputs) if isinstance(inputs, tuple | list) else []
    try:
        truth = rest.pop(int(labels))
    except (ValueError, IndexError):
        raise InputError(f"--labels {labels} is not in {sample}, which is {describe(inputs)}.") from None
    are_keywords = len(rest) == 1 and isinstance(rest[0], Mapping)
    return rest[0] if are_keywords else tuple(rest), truth


def _with_some_held_out(samples: list[Sample], share: float | None) -> list[Sample]:
    """They are spread evenly, since data often comes sorted."""
    if share is None:
        share = HOLDOUT if len(samples) >= LEAST_FOR_HOLDOUT else 0
    return [
        replace(sample, held_out=math.floor((at + 1) * share) > math.floor(at * share))
        for at, sample in enumerate(samples)
    ]
