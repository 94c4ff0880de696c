"""The size of a model's weights under a plan of precisions."""

from collections.abc import Collection
from pathlib import Path

from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix.candidate import Candidate
from trt_minimize.fix.recipes import modules_of
from trt_minimize.search.module_tree import is_at_or_inside
from trt_minimize.target.builds import OnnxBuild
from trt_minimize.trial.context import Context

_QUANTIZER = "weight_quantizer"


def weight_size(investigation: Investigation, candidate: Candidate) -> int | None:
    """In bytes. It is not known for a shipped file."""
    changes, build = candidate.changes, investigation.build
    if investigation.target.shipped:
        return None
    if isinstance(build, OnnxBuild):
        return _size_of_file(build.path, changes.onnx_restored)
    in_fp32, unquantized = list(changes.fp32_modules), list(changes.unquantized_modules)
    if program := build.prepared.functional:
        in_fp32 += filter(None, modules_of(program, changes.fp32_nodes))
        unquantized += modules_of(program, changes.unquantized_nodes)
    size = build.runner.submit(_size, tuple(in_fp32), tuple(unquantized), lowers=()).result()
    return size if isinstance(size, int) else None


def _size_of_file(path: Path, restored: Collection[str]) -> int:
    from trt_minimize.graph.onnx.graph import open_graph

    graph = open_graph(path)
    in_fp32 = {name for at, node in enumerate(graph.nodes) if node.name in restored for name in graph.operands[at]}
    weights = ((name, each.const_value) for name, each in graph.weights.items() if each.const_value)
    return sum(max(x.nbytes, 4 * x.size) if name in in_fp32 else x.nbytes for name, x in weights)


def _size(context: Context, in_fp32: tuple[str, ...], unquantized: tuple[str, ...]) -> int:
    """A quantized weight takes one byte for each value."""
    model, total = context.case.load_module(), 0
    calibrated = {name.rpartition(".")[0] for name, _ in model.named_buffers()} if context.case.unquantized else set()

    def is_among(path: str, modules: tuple[str, ...]) -> bool:
        return any(is_at_or_inside(path, each) for each in modules)

    for name, weight in model.named_parameters():
        module, _, kind = name.rpartition(".")
        quantizer = f"{module}.{_QUANTIZER}".lstrip(".")
        if kind == "weight" and quantizer in calibrated and not is_among(quantizer, unquantized):
            total += weight.numel()
        else:
            total += weight.numel() * (2 if context.settings.precision and not is_among(module, in_fp32) else 4)
    return total
