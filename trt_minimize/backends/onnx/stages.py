"""Whether a fault is already in the ONNX file. Other readers of that file tell."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy
import torch
from torch import Tensor

from trt_minimize.backends.base import IsRight
from trt_minimize.backends.onnx.export import Exported
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.errors import summarize
from trt_minimize.report.model import OnnxNode, Stage

Reader = Callable[[Path, Mapping[str, Tensor]], list[Tensor]]


def in_export(
    exported: Callable[[bool], Exported], is_right: IsRight, doubts_onnx_runtime: bool
) -> tuple[Stage, str] | None:
    """`exported` writes the file with the exporter's optimizer or without it."""
    for optimize in (False, True):
        who = "The exporter's optimizer" if optimize else "The exporter"
        stage: Stage = "optimizer" if optimize else "exporter"
        try:
            file = exported(optimize)
        except Exception:
            return stage, f"{who} fails on it."
        runtime, reference = (reads_rightly(file, reader, is_right) for reader in (unoptimized, by_reference))
        if runtime or reference:
            continue
        if reference is False or (runtime is False and not doubts_onnx_runtime):
            readers = {"ONNX's reference evaluator": reference, "ONNX Runtime": runtime}
            wrong = " and in ".join(name for name, right in readers.items() if right is False)
            return stage, f"{who} writes a graph that computes something else. It is wrong in {wrong}."
        if why := _invalid(file.path):
            return stage, f"{who} writes a graph that is not valid ONNX: {why}"
    return None


def reads_rightly(file: Exported, reader: Reader, is_right: IsRight) -> bool | None:
    """None if this reader cannot run the file."""
    with suppress(Exception):
        return is_right(lambda *inputs: file.result(reader(file.path, file.feed((inputs, {})))))
    return None


def unoptimized(path: Path, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    return RuntimeSession(str(path), "disable").run(inputs)


def by_reference(path: Path, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    from onnx.reference import ReferenceEvaluator

    outputs = ReferenceEvaluator(str(path)).run(None, {name: x.numpy(force=True) for name, x in inputs.items()})
    return [torch.from_numpy(numpy.array(each)) for each in outputs]


def op_types(path: Path) -> list[OnnxNode]:
    import onnx

    nodes = onnx.load(path, load_external_data=False).graph.node
    return [OnnxNode(node.op_type) for node in nodes if node.op_type != "Constant"]


def _invalid(path: Path) -> str:
    import onnx

    try:
        onnx.checker.check_model(path, full_check=True)
    except Exception as error:
        return summarize(error, 200)
    return ""
