"""A workload -> the export of its model, in which faults are sought."""

import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend import widening
from trt_minimize.frontend.binding import Binder
from trt_minimize.frontend.inputs import Sample
from trt_minimize.frontend.models import Model
from trt_minimize.frontend.moving import export, homes, moved_module, moved_program
from trt_minimize.frontend.tracing import NotExportable, trace
from trt_minimize.frontend.workload import Workload, load_workload
from trt_minimize.graph.functional import tagged
from trt_minimize.graph.layout import copied
from trt_minimize.graph.shapes import sizes
from trt_minimize.settings import Settings
from trt_minimize.torch_private import tracing_regions_by_node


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


def load_subject(model: Any, inputs: Any, settings: Settings, device: torch.device) -> Subject:
    """Raises `NotExportable` if torch.export refuses the model."""
    return _exported(load_workload(model, inputs, settings, device), settings, device)


def export_workload(workload: Workload, settings: Settings, device: torch.device) -> Subject | NotExportable:
    """The export of its model, or the reason why torch.export refuses that."""
    try:
        return _exported(workload, settings, device)
    except NotExportable as refusal:
        return refusal.with_traceback(None)


def _exported(workload: Workload, settings: Settings, device: torch.device) -> Subject:
    model, samples, notes, code, path = (
        workload.model,
        workload.samples,
        [*workload.notes],
        workload.code,
        workload.path,
    )
    if any(hasattr(weight, "__tensor_flatten__") for weight in widening.weights_of(model)):
        model, path = _unwrapped(model, samples, settings), None
        notes.append("Its weights are tensor subclasses, such as torchao's. It was hunted with them unwrapped.")
    dtype = widening.main_dtype(widening.weights_of(model))
    if dtype not in widening.HALVES or not (settings.reference or settings.precision):
        return replace(_as_subject(model, samples, settings, device, notes, code, path), dtype=dtype)
    full = list(map(widening.widened_sample, samples))
    if isinstance(model, ExportedProgram):
        program = widening.widened_program(moved_program(model, device, share_parameters=True, any_strides=True))
        exported = _exported_again(program, widening.widened_sample(_as_exported(samples[0], model)), device, model)
        return Subject(exported, model.graph, full, notes, code, path=path, given=model, dtype=dtype)
    given = moved_module(model, device, share_parameters=True)
    given = given.to(dtype) if settings.precision else given  # a cast also takes the buffers that were left in fp32
    widened = widening.widen_literals(in_fp32 := moved_module(model, device, False).float())
    subject = _as_subject(in_fp32, full, settings, device, notes, code, path)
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
    exported, module = _trace(model, samples, settings, device)
    in_training = any(part.training and not isinstance(part, fx.GraphModule) for part in model.modules())
    if in_training:
        notes.append("The model was in training mode. It was hunted in eval mode.")
    code = code or defining_modules(model)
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


def defining_modules(model: nn.Module) -> list[str]:
    """Those that a worker must import before it can load the model."""
    names = {type(part).__module__ for part in model.modules()}
    return sorted(
        name for name in names if name != "__main__" and not name.startswith("torch.") and name in sys.modules
    )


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
