"""A workload -> its case, for a model that is lowered as it is called. It has no graph until then."""

import inspect
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.compare import lowest
from trt_minimize.errors import InputError, no_room
from trt_minimize.frontend import modelopt, saved_graph, widening
from trt_minimize.frontend.binding import Arguments, describe, readings
from trt_minimize.frontend.case import Case, SavedModel
from trt_minimize.frontend.imports import find_function
from trt_minimize.frontend.moving import moved_module
from trt_minimize.frontend.parts import as_module
from trt_minimize.frontend.prepare import Prepared, with_default_metrics
from trt_minimize.frontend.reference import run_reference
from trt_minimize.frontend.subject import defining_modules
from trt_minimize.frontend.tracing import NotExportable
from trt_minimize.frontend.workload import Workload
from trt_minimize.graph.capture import DTYPES
from trt_minimize.graph.layout import copied
from trt_minimize.graph.program import Program
from trt_minimize.settings import Settings
from trt_minimize.torch_private import pytree


def prepare_uncaptured(
    workload: Workload, refusal: NotExportable | None, given: Settings, repeat: bool, folder: Path
) -> Prepared:
    """For a task, or for a model that torch.export has met with this `refusal`."""
    device = torch.device(given.device or "cpu")
    dtype = widening.main_dtype(widening.weights_of(workload.model))
    module, settings = as_module(workload.model, given, device)
    is_widened = dtype in widening.HALVES and bool(settings.precision)
    is_loss = bool(settings.reference and modelopt.quantizers(module))

    def placed(name: str, inputs: Any) -> Arguments:
        arguments = readings(inputs)[refusal.reading] if refusal else _for(settings.task, module, inputs, name)
        moved = copied(arguments, lambda tensor: tensor.to(device, copy=True))
        return copied(moved, widening.widened) if is_widened else moved

    def new_model() -> nn.Module:
        model = moved_module(module, device, share_parameters=True)
        return modelopt.switch_off(model) if is_loss else model

    samples = [sample.mapped(partial(placed, sample.name)) for sample in workload.samples]
    tensors = (x for x in (*pytree.tree_leaves(samples[0].read()), *module.parameters()) if isinstance(x, Tensor))
    case = Case(
        folder,
        device,
        names=(),
        rounding=lowest(torch.float32, *(x.dtype for x in tensors)),
        part=bool(settings.route),
        task=settings.task,
        is_structured=bool(settings.task) or not (settings.compiler.exports or settings.built),
        unquantized=is_loss,
        weight_bytes=widening.weight_bytes(module),
    )
    case, notes = run_reference(case, new_model, samples, repeat)
    if is_loss and not settings.task:
        settings = with_default_metrics(settings, case, notes)
    saved = _saved(module, workload.code or defining_modules(module), folder / "module.pt")

    def original() -> Program:
        raise RuntimeError("torch.export refuses it.")

    return Prepared(
        case=replace(case, saved=replace(saved, cast=DTYPES.get(settings.precision or ""))),
        functional=None,
        problem=str(refusal or "").partition("\n")[0],
        original=original,
        rewritten=True,
        swapped=False,
        has_effects=False,
        settings=settings,
        notes=workload.notes + notes,
        quantization="loss" if is_loss else None,
        reference=torch.float32 if is_widened else dtype,
    )


def _saved(module: nn.Module, code: list[str], path: Path) -> SavedModel:
    try:
        saved_graph.save(module, path)
    except Exception as error:
        if no_room(error):
            raise
        return SavedModel(in_memory=module)
    return SavedModel(module=path, code=tuple(code), search_path=tuple(sys.path))


def _for(task: Any, module: nn.Module, inputs: Any, sample: str) -> Arguments:
    """A sample as the arguments that the task takes after the model or, with no task, that the model takes."""
    signature = inspect.signature(find_function(task) if isinstance(task, str) else task or type(module).forward)
    for args, kwargs in readings(inputs):
        with suppress(TypeError):
            signature.bind(None, *args, **kwargs)
            return args, kwargs
    wanted = ", ".join(list(signature.parameters)[1:9])
    raise InputError(f"{sample} is {describe(inputs)}, and the {'task' if task else 'model'} takes ({wanted}).")
