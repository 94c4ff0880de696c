"""What an ONNX graph means: its results with every float in fp32, and with no optimization."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum

import numpy
import onnx.reference
import onnxruntime
import torch
from torch import Tensor

from trt_minimize.graph.onnx.draft import Draft, declared_shape, wide
from trt_minimize.graph.onnx.graph import OnnxGraph
from trt_minimize.scratch import Scratch

Values = Mapping[str, Tensor]
Evaluate = Callable[[Values], dict[str, Tensor]]  # it leaves out any result that is no tensor
_HELD = ("float", "double", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


class Evaluator(Enum):
    ONNX_RUNTIME = "ONNX Runtime"
    ONNX = "ONNX's reference evaluator"  # it is slow, and knows more ops

    def open(self, draft: Draft) -> Evaluate:
        folder = Scratch() if draft.is_large else None
        model = str(draft.save(folder.path / "graph.onnx")) if folder else draft.serialized()
        run = _in_onnx_runtime(model) if self is Evaluator.ONNX_RUNTIME else _in_onnx(model)
        return lambda given, _folder=folder: run(given)  # type: ignore[misc]


def _in_onnx_runtime(model: str | bytes) -> Evaluate:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = [each.name for each in session.get_inputs()]
    outputs = [each.name for each in session.get_outputs() if each.type.removeprefix("tensor(")[:-1] in _HELD]
    return lambda given: _tensors(outputs, session.run(outputs, _arrays(inputs, given)))


def _in_onnx(model: str | bytes) -> Evaluate:
    evaluator = onnx.reference.ReferenceEvaluator(model)
    return lambda given: _tensors(evaluator.output_names, evaluator.run(None, _arrays(evaluator.input_names, given)))


def _arrays(names: Sequence[str], given: Values) -> dict[str, numpy.ndarray]:
    return {name: given[name].to("cpu", wide(given[name].dtype)).contiguous().numpy() for name in names}


def _tensors(names: Sequence[str], results: Iterable[object]) -> dict[str, Tensor]:
    pairs = ((name, x) for name, x in zip(names, results, strict=True) if isinstance(x, numpy.ndarray | numpy.generic))
    return {name: torch.from_numpy(numpy.array(x)) for name, x in pairs if x.dtype.kind in "biuf" and x.dtype.isbuiltin}


def in_fp32(graph: OnnxGraph, outputs: Collection[str]) -> Draft:
    """The whole graph, widened."""
    draft = Draft(graph)
    for name in graph.inputs:
        draft.input(name, wide(graph.dtype(name) or torch.float32), declared_shape(graph, name))
    draft.copy(graph, range(len(graph.nodes)), widens=True)
    for name in dict.fromkeys(outputs):
        if name in graph.weights:
            draft.copy_weight(graph, name, name, widens=True)
        draft.output(name, None)
    return draft
