"""A model and its inputs, as objects or as files -> what a hunt works on."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.frontend import widening
from trt_minimize.frontend.binding import Binder, readings
from trt_minimize.frontend.imports import function_source, import_module
from trt_minimize.frontend.inputs import Sample, find_samples, is_stream, streamed
from trt_minimize.frontend.models import Model, check_model, load_model
from trt_minimize.frontend.moving import export, homes, moved_module, moved_program
from trt_minimize.frontend.tracing import Untraceable, trace
from trt_minimize.graph.functional import tagged
from trt_minimize.graph.layout import copied
from trt_minimize.graph.shapes import sizes
from trt_minimize.settings import Settings
from trt_minimize.torch_private import tracing_regions_by_node


class NotExportable(InputError):
    """The model runs in PyTorch, and torch.export refuses it. Each of `samples` reads as its arguments."""

    precision: str | None = None  # of the model as it was given, if `module` is that model in fp32

    def __init__(self, reason: str, module: nn.Module, samples: list[Sample], code: list[str]) -> None:
        super().__init__(reason)
        self.module, self.samples, self.code = module, samples, code

    def implied(self, settings: Settings) -> Settings:
        return replace(settings, precision=settings.precision or self.precision)


@dataclass(frozen=True)
class Subject:
    exported: ExportedProgram
    graph: fx.Graph  # the user's own, whose names a report uses
    samples: list[Sample]
    notes: list[str]
    code: list[str]  # the user's modules and files that loading it imported unasked
    module: nn.Module | None = None  # a copy on the hunt's device, in eval mode
    path: Path | None = None  # the archive that holds the model as it was given
    given: Model | None = None  # the model in its own half precision, if the rest of this is that model in fp32
    dtype: torch.dtype = torch.float32  # of the weights, as they were given
    widened: frozenset[str] = frozenset()  # the nodes of a given graph that named its half precision


@dataclass(frozen=True)
class Given:
    """A model and its samples, as the user has them."""

    model: Model
    samples: Iterable[Sample]  # a list, or a stream that can be read once
    notes: list[str]
    code: list[str]
    path: Path | None
    if_listed: list[Sample]  # the samples, if the one sample might itself be a list of them

    @property
    def is_stream(self) -> bool:
        return not isinstance(self.samples, list)


def load_given(model: Any, inputs: Any, settings: Settings, device: torch.device) -> Given:
    """`model` is a module, an exported program or a path. `inputs` is a sample, an iterable of them, paths, or None."""
    for spec in settings.imports:
        import_module(spec)
    embedded, code, path, notes = None, [], None, list[str]()
    if isinstance(model, str | os.PathLike):
        code = [source] if (source := function_source(os.fspath(model))) else []
        path = None if code else Path(model).resolve()
        model, embedded = load_model(os.fspath(model), settings.imports, device)
    else:
        check_model(model, "the model")
    if isinstance(model, ExportedProgram):
        embedded = model.example_inputs if embedded is None else embedded

    if paths := input_paths(inputs):
        return Given(model, find_samples(paths, settings.trust_inputs), notes, code, path, [])
    if inputs is None and embedded is None:
        raise InputError(
            "the model comes with no example inputs.\nSave some with torch.save, and pass that file as INPUTS."
        )
    if inputs is None and settings.route:
        notes.append("The script never called this module, so it was hunted on its example inputs.")
    name, inputs = ("example inputs", embedded) if inputs is None else ("inputs", inputs)
    if is_stream(inputs) or (isinstance(inputs, list) and settings.is_on_data):
        return Given(model, streamed(inputs), notes, code, path, [])
    are_samples = isinstance(inputs, list) and all(isinstance(each, Mapping | tuple | list) for each in inputs)
    return Given(model, [Sample.of(name, inputs)], notes, code, path, list(streamed(inputs)) if are_samples else [])


def load_subject(model: Any, inputs: Any, settings: Settings, device: torch.device) -> Subject:
    return subject_of(load_given(model, inputs, settings, device), settings, device)


def subject_of(loaded: Given, settings: Settings, device: torch.device) -> Subject:
    model, samples, notes, code, path = loaded.model, list(loaded.samples), [*loaded.notes], loaded.code, loaded.path
    if any(hasattr(weight, "__tensor_flatten__") for weight in widening.weights_of(model)):
        model, path = _unwrapped(model, samples, settings), None
        notes.append("Its weights are tensor subclasses, such as torchao's. It was hunted with them unwrapped.")
    dtype = widening.main_dtype(widening.weights_of(model))
    if dtype not in widening.HALVES or not (settings.reference or settings.precision):
        return replace(_as_subject(model, samples, settings, device, notes, code, path), dtype=dtype)
    wide = list(map(widening.widened_sample, samples))
    if isinstance(model, ExportedProgram):
        program = widening.widened_program(moved_program(model, device, share_parameters=True, any_strides=True))
        exported = _exported_again(program, widening.widened_sample(_as_exported(samples[0], model)), device, model)
        return Subject(exported, model.graph, wide, notes, code, path=path, given=model, dtype=dtype)
    given = moved_module(model, device, share_parameters=True)
    given = given.to(dtype) if settings.precision else given  # a cast also takes the buffers that were left in fp32
    widened = widening.widen_literals(in_fp32 := moved_module(model, device, False).float())
    try:
        subject = _as_subject(in_fp32, wide, settings, device, notes, code, path)
    except NotExportable as refusal:
        refusal.precision = widening.HALVES[dtype]
        raise
    return replace(subject, given=given, dtype=dtype, widened=widened)


def _as_subject(
    model: Model,
    samples: list[Sample],
    settings: Settings,
    device: torch.device,
    notes: list[str],
    code: list[str],
    path: Path | None,
) -> Subject:
    if isinstance(model, ExportedProgram):
        if homes(model) != {device} and "wrap_with_autocast" in model.graph_module.code:
            moved = moved_program(model, device, share_parameters=True, any_strides=True)
            exported = _exported_again(moved, _as_exported(samples[0], model), device, model)
            return Subject(exported, model.graph, samples, notes, code)
        return Subject(model, model.graph, samples, notes, code, path=path)
    try:
        exported, module = _trace(model, samples, settings, device)
    except Untraceable as refusal:
        placed = [Sample(each.name, partial(_placed, each, refusal.reading, device)) for each in samples]
        raise NotExportable(str(refusal), moved_module(model, device, share_parameters=True), placed, code) from refusal
    in_training = any(part.training and not isinstance(part, fx.GraphModule) for part in model.modules())
    if in_training:
        notes.append("The model was in training mode. It was hunted in eval mode.")
    if not code:
        names = {type(part).__module__ for part in model.modules()}
        code = sorted(
            name for name in names if name != "__main__" and not name.startswith("torch.") and name in sys.modules
        )
    graph = model.graph if isinstance(model, fx.GraphModule) else exported.graph
    return Subject(exported, graph, samples, notes, code, module)


def _unwrapped(model: Model, samples: list[Sample], settings: Settings) -> ExportedProgram:
    """With plain tensors and the ops that dequantize them, which is also the first step of Torch-TensorRT's build."""
    if settings.reference:
        raise InputError(
            "--reference float needs weights that are plain floats, and this model's are tensor subclasses."
        )
    program = model if isinstance(model, ExportedProgram) else trace(model, samples, settings.profile, None)
    try:
        return program.run_decompositions({})  # type: ignore[no-any-return]
    except Exception as error:
        raise InputError(f"torch cannot unwrap the tensor subclasses among the weights: {summarize(error)}") from error


def _placed(sample: Sample, reading: int, device: torch.device) -> Any:
    return copied(readings(sample.read())[reading], lambda tensor: tensor.to(device, copy=True))


def _trace(
    model: nn.Module, samples: list[Sample], settings: Settings, device: torch.device
) -> tuple[ExportedProgram, nn.Module | None]:
    """Export a copy on `device`. A model that cannot be copied, or that runs only where it is, is exported there."""
    try:
        with tagged(model.graph) if isinstance(model, fx.GraphModule) else nullcontext():
            module = moved_module(model, device, share_parameters=True)
    except Exception:
        return trace(model, samples, settings.profile, None), None
    try:
        return trace(moved_module(module, device, share_parameters=True), samples, settings.profile, device), module
    except InputError:
        with suppress(InputError):
            if device.type != "cpu":
                return trace(model, samples, settings.profile, None), None
        raise


def _as_exported(sample: Sample, program: ExportedProgram) -> Sample:
    """The sample as the arguments of a call."""
    binder = Binder(program)
    return Sample.of(sample.name, binder.arguments(binder.bind(sample.read(), sample.name)))


def _exported_again(
    moved: ExportedProgram, sample: Sample, device: torch.device, program: ExportedProgram
) -> ExportedProgram:
    """Trace `moved`, a changed copy of `program`. What an autocast region does depends on the device, for one."""
    binder, arguments = Binder(program), copied(sample.read(), lambda tensor: tensor.to(device))
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}

    def bounds(size: Any) -> Any:
        known = program.range_constraints.get(size)
        return known and int(known.lower), None, int(known.upper) if known and known.upper.is_Integer else None

    shapes = (enumerate(sizes(examples[name])) for name in binder.names)
    dynamic = [{dim: bounds(size) for dim, size in shape if not isinstance(size, int)} for shape in shapes]
    with tracing_regions_by_node():
        return export(moved.module(check_guards=False), arguments, dynamic)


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
        if settings.device and settings.compiler.needs_gpu and torch.cuda.is_available():
            raise InputError("TensorRT does not run on the CPU. Drop --device, or choose another --backend.")
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise Inconclusive(f"There is no {device} here: torch {torch.__version__} sees {count} CUDA GPUs.")
    return torch.device("cuda", device.index or 0)
