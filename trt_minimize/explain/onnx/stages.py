"""Why a culprit of an ONNX file fails: the file itself, its precision, or a stage of what builds it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnx_ir as ir
import torch

from trt_minimize.compare import Rule, compare
from trt_minimize.graph.onnx.assemble import Edits, cuts
from trt_minimize.graph.onnx.graph import CARRIERS, OnnxGraph
from trt_minimize.graph.onnx.units import Pair
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Stage
from trt_minimize.search.log import Suspect
from trt_minimize.trial.context import Context
from trt_minimize.trial.onnx.oracle import OnnxOracle
from trt_minimize.trial.onnx.pairing import pair_in
from trt_minimize.trial.onnx.probes import Cut, Recorded, Units, fused_layers, probe
from trt_minimize.trial.onnx.quantization import results_in_fp32

_EXPLANATIONS: dict[Stage, str] = {
    "precision": "It is right in fp32, so its values need more range or precision than the file gives them.",
    "optimizer": "The file is right until ONNX Runtime's own graph optimizations rewrite it.",
    "parser": "The graph is right in the reference, and TensorRT's parser refuses it.",
    "engine": "The graph is right in the reference, so the fault is in what the backend builds from it.",
}
_SOMETHING_ELSE = "Even in fp32, it computes something else than the model does."


def start_stage(oracle: OnnxOracle, suspect: Suspect) -> Callable[[], dict[str, Any]]:
    """Start the experiments. The result gives fields of the culprit."""
    context, witness = oracle.runner.context, suspect.witness
    if suspect.source == "quantization":
        return dict
    differs = None
    if suspect.outcome.status is Status.ERROR:
        differs = oracle.submit(_invalid, oracle.folder, witness)
    elif oracle.pair.is_converted:
        differs = oracle.submit(_difference, oracle.folder, suspect.nodes)
    is_fused = len(witness) > 1 and not suspect.drift
    layers = oracle.submit(fused_layers, oracle.folder, witness) if is_fused else None

    def facts() -> dict[str, Any]:
        found: dict[str, Any] = {}
        if layers and isinstance(layers.result(), list):
            found["fused_layers"] = [" + ".join(nodes) for nodes in layers.result()]
        if differs and isinstance(said := differs.result(), str) and said:
            return found | {"stage": "built_file", "explanation": said}
        if context.settings.explain or has_halves(oracle.pair, suspect.nodes):  # then the backend may be blameless
            found["stage"] = stage = _stage(oracle, suspect)
            found["explanation"] = _EXPLANATIONS[stage]
        return found

    return facts


def has_halves(pair: Pair, units: Units) -> bool:
    nodes = (node for at in units for node in pair.units[at].own)
    names = (name for at in nodes for name in (*pair.file.operands[at], *pair.file.results[at]))
    return any(pair.dtypes.get(name) in (torch.float16, torch.bfloat16) for name in names)


def _stage(oracle: OnnxOracle, suspect: Suspect) -> Stage:
    if suspect.outcome.message.startswith("ParserError"):
        return "parser"
    if suspect.drift:
        return "precision" if has_halves(oracle.pair, suspect.nodes) else "engine"
    honest = oracle.submit(_without_optimizations, oracle.folder, suspect.witness)
    is_overflow_possible = has_halves(oracle.pair, suspect.nodes) and not suspect.outcome.status.broke
    in_fp32 = oracle.probe(suspect.witness, edits=Edits(restored=suspect.nodes)) if is_overflow_possible else None
    if honest.result().status is Status.MATCH:
        return "optimizer" if oracle.runner.context.settings.backend == "onnxruntime" else "engine"
    return "precision" if in_fp32 and in_fp32.result().status is Status.MATCH else "engine"


def _without_optimizations(context: Context, folder: Path, units: Units) -> Outcome:
    """In ONNX Runtime, whatever the backend. It rounds each fp16 result, and does nothing else to them."""
    own = context.settings.options if context.settings.backend == "onnxruntime" else {}
    settings = replace(context.settings, backend="onnxruntime", options={**own, "graph_optimization_level": "disable"})
    return probe(replace(context, settings=settings), folder, units)


def _invalid(context: Context, folder: Path, units: Units) -> str:
    """What ONNX's own check of types says against these units. It is empty if they pass."""
    try:
        onnx.shape_inference.infer_shapes(
            cuts(pair_in(folder), [units]).serialized(), check_type=True, strict_mode=True
        )
    except onnx.shape_inference.InferenceError as error:
        return f"It is not valid ONNX: {str(error).splitlines()[0]}"
    except Exception:  # it is too large for that check
        return ""
    return ""


def _difference(context: Context, folder: Path, units: Units) -> str:
    """How the units of a converted file depart from their source, even in fp32. It is empty if they do not."""
    pair = pair_in(folder)
    for call in {call.values: call for call in context.case.calls if call.values in pair.recorded}.values():
        for at in sorted(units):
            values, cut = Recorded(pair, call), Cut(context, pair, frozenset([at]))
            with suppress(Exception):
                if not all(gap.ok for gap in cut.gaps(call, values, results_in_fp32(pair, at, values)).values()):
                    constants = (said for each in (at, *sorted(units)) for said in _other_constants(pair, each))
                    return next(chain(constants, _other_op(pair, at)), _SOMETHING_ELSE)
    return ""


def _other_op(pair: Pair, at: int) -> Iterator[str]:
    """How a unit that is one node in both files differs in its op or its attributes."""

    def computing(graph: OnnxGraph, nodes: tuple[int, ...]) -> list[ir.Node]:
        return [graph.nodes[each] for each in nodes if graph.op(each) not in (*CARRIERS, "Constant")]

    match computing(pair.file, pair.units[at].own), computing(pair.reference, pair.units[at].reference):
        case [own], [theirs] if own.op_type != theirs.op_type:
            yield f"Its op is {own.op_type}, where the model has {theirs.op_type}."
        case [own], [theirs]:
            for name in sorted(own.attributes.keys() & theirs.attributes.keys()):
                value, expected = own.attributes[name].value, theirs.attributes[name].value
                if isinstance(value, int | float | str | Sequence) and value != expected:
                    yield f"Its attribute {name} is {value}, where the model has {expected}."


def _other_constants(pair: Pair, at: int) -> Iterator[str]:
    """Of the unit's constants that are like one of the reference's, those that have the value of none."""
    theirs = list(_constants(pair.reference, pair.units[at].reference))
    for own in _constants(pair.file, pair.units[at].nodes) if at not in pair.quantized else ():
        alike = [each.value.view_as(own.value) for each in theirs if own.is_like(each)]
        if alike and not any(compare(x, own.value, Rule(torch.float16)).ok for x in alike):
            if own.value.numel() == 1:
                yield f"Its constant {own.name} is {float(own.value):g}, where the model has {float(alike[0]):g}."
            elif not any(compare(_sorted(x), _sorted(own.value), Rule(torch.float16)).ok for x in alike):
                yield f"The file is stale or was changed: its weight {own.name} is not the model's."


def _sorted(weight: torch.Tensor) -> torch.Tensor:
    """An optimizer may put a weight's values in another order."""
    return weight.flatten().sort().values


@dataclass(frozen=True)
class _Constant:
    name: str
    value: torch.Tensor
    reader: str  # the op

    def is_like(self, other: "_Constant") -> bool:
        """A single number is known only by what reads it."""
        if self.value.numel() == other.value.numel() == 1:
            return self.reader == other.reader
        return self.value.shape == other.value.shape


def _constants(graph: OnnxGraph, nodes: tuple[int, ...]) -> Iterator[_Constant]:
    for at in nodes:
        for name in graph.operands[at]:
            if (tensor := ir.convenience.get_const_tensor(graph.values[name])) is not None:
                yield _Constant(name, torch.from_numpy(tensor.numpy().astype(numpy.float32)), graph.op(at))
