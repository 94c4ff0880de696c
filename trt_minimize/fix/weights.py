"""The size of a model's weights under a plan of precisions."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix.candidate import Candidate
from trt_minimize.fix.recipes import modules_of
from trt_minimize.graph.program import Program
from trt_minimize.search.module_tree import enclosing, is_at_or_inside
from trt_minimize.target.builds import OnnxBuild
from trt_minimize.trial.context import Context

_QUANTIZER = "weight_quantizer"


@dataclass(frozen=True)
class _Weights:
    parameters: dict[str, int]  # the number of values in each, by its path
    buffers: list[str]


def weight_size(investigation: Investigation, candidate: Candidate) -> int | None:
    """In bytes. A quantized weight takes one for each value. The size of a shipped file is not known."""
    changes, build = candidate.changes, investigation.build
    if investigation.target.shipped:
        return None
    if isinstance(build, OnnxBuild):
        return _size_of_file(build.path, changes.onnx_restored)
    in_fp32, unquantized = list(changes.fp32_modules), list(changes.unquantized_modules)
    if program := build.prepared.functional:
        in_fp32 += filter(None, modules_of(program, changes.fp32_nodes))
        unquantized += modules_of(program, changes.unquantized_nodes)
    weights = _of_graph(program) if program else build.runner.submit(_of_model, lowers=()).result()
    if not isinstance(weights, _Weights):
        return None

    with_buffers = {module for buffer in weights.buffers for module in enclosing(buffer)}
    total = 0
    for name, count in weights.parameters.items():
        module, _, kind = name.rpartition(".")
        quantizer = f"{module}.{_QUANTIZER}".lstrip(".")
        is_calibrated = build.case.unquantized and quantizer in with_buffers
        if kind == "weight" and is_calibrated and not _is_among(quantizer, unquantized):
            total += count
        else:
            total += count * (2 if build.settings.precision and not _is_among(module, in_fp32) else 4)
    return total


def _size_of_file(path: Path, restored: Collection[str]) -> int:
    from trt_minimize.graph.onnx.graph import open_graph

    graph = open_graph(path)
    in_fp32 = {name for at, node in enumerate(graph.nodes) if node.name in restored for name in graph.operands[at]}
    weights = ((name, each.const_value) for name, each in graph.weights.items() if each.const_value)
    return sum(max(x.nbytes, 4 * x.size) if name in in_fp32 else x.nbytes for name, x in weights)


def _of_graph(program: Program) -> _Weights:
    read = {name: path for name, path in program.weights.items() if name in program.values}
    parameters = {
        path: math.prod(program.values[name].shape) for name, path in read.items() if name in program.parameters
    }
    return _Weights(parameters, [path for path in program.weights.values() if path not in parameters])


def _of_model(context: Context) -> _Weights:
    model = context.case.load_module()
    return _Weights({name: x.numel() for name, x in model.named_parameters()}, list(dict(model.named_buffers())))


def _is_among(path: str, modules: Collection[str]) -> bool:
    return any(is_at_or_inside(path, each) for each in modules)
