"""A workload whose model is an ONNX file -> its case."""

from pathlib import Path

import torch

from trt_minimize.compare import lowest
from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.frontend.binding import Arguments
from trt_minimize.frontend.case import Case, SavedModel
from trt_minimize.frontend.onnx_model import OnnxModel
from trt_minimize.frontend.prepare import Prepared
from trt_minimize.frontend.reference import run_reference
from trt_minimize.frontend.workload import Workload
from trt_minimize.graph.capture import DTYPES
from trt_minimize.graph.program import Program
from trt_minimize.settings import Settings

_NEEDS_PYTORCH = {  # a setting, its flag, and what to do instead
    "task": ("--task", "Pass the PyTorch model, and this file with --built MODULE=FILE."),
    "built_parts": ("--built MODULE=FILE", "Give a file for the whole model as --built FILE."),
    "reference": ("--reference", "To judge its quantization, pass the file in float, and this one with --built."),
}


def check_settings(settings: Settings, model: OnnxModel) -> None:
    """Raises `InputError` for a setting that has no meaning for an ONNX file."""
    path = model.path
    if not settings.compiler.exports:
        raise InputError(f"{path} is an ONNX model.\nRun it with --backend onnx-tensorrt or --backend onnxruntime.")
    for name, (flag, advice) in _NEEDS_PYTORCH.items():
        if getattr(settings, name):
            raise InputError(f"{flag} needs a PyTorch model, and {path} is an ONNX file.\n{advice}")
    if settings.precision and model.file.floor:
        raise InputError(f"--precision needs a file in fp32, and {path} is in a lower precision already.")
    if settings.strategy != "auto" or settings.level != "aten":
        raise InputError(f"--strategy and --level need a PyTorch model, and {path} is an ONNX file.")


def file_to_build(model: OnnxModel, settings: Settings, folder: Path) -> Path:
    """The model's own, or its copy in the precision that is asked for."""
    if not settings.precision:
        return model.path
    from trt_minimize.graph.onnx.narrowing import write_narrowed

    return write_narrowed(model.graph, DTYPES[settings.precision], folder / f"{settings.precision}.onnx")


def prepare_onnx(workload: Workload, model: OnnxModel, settings: Settings, folder: Path) -> Prepared:
    device, file, graph = torch.device(settings.device or "cpu"), model.file, model.graph
    random = frozenset(f"output {at}" for at, name in enumerate(model.outputs) if name in graph.random)
    if len(random) == len(model.outputs):
        raise Inconclusive(f"Every output of {model.path} is random, so there is no reference to compare with.")

    def placed(inputs: tuple[torch.Tensor, ...]) -> Arguments:
        return tuple(x.to(device, copy=True) for x in inputs), {}

    torch.save(model, saved := folder / "module.pt")
    case = Case(
        folder,
        device,
        names=tuple(file.inputs),
        rounding=lowest(torch.float32, file.half),
        saved=SavedModel(module=saved),
        floor=file.half,
        random=random,
        onnx_outputs=tuple(model.outputs),
        is_quantized_onnx=file.is_quantized,
        weight_bytes=sum(each.const_value.nbytes for each in graph.weights.values() if each.const_value),
    )
    case, notes = run_reference(case, lambda: model, [each.mapped(placed) for each in workload.samples], repeat=True)

    def original() -> Program:
        raise RuntimeError("an ONNX file has no PyTorch graph.")

    return Prepared(case, None, "", original, False, False, False, settings, workload.notes + notes)
