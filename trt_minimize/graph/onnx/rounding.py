"""An ONNX graph in fp32, with the noise that the rounding of a build may add."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy
import torch
from torch import Tensor

from trt_minimize.graph.onnx.draft import Draft, wide
from trt_minimize.graph.onnx.evaluate import Evaluate, Evaluator, Values
from trt_minimize.graph.onnx.graph import CARRIERS, CONTRACTIONS, VIEWS, OnnxGraph
from trt_minimize.graph.onnx.units import Pair

_SIGN, _SEED = "rounding sign", "rounding seed"
_PHASE = 12345.6  # the sine of so large a multiple of a value is as good as random
_TF32_EPS = 2.0**-10  # a GPU may multiply fp32 with so little
_LEAST_DOUBT = 1e-6  # a division by a scale and a product with its inverse differ by less
_EXACT = VIEWS | CARRIERS | {"Concat", "Gather", "Where", "Relu", "Max", "Min", "MaxPool", "Floor", "Ceil", "Round"}


class Rounded:
    """Moves the first operand of each inexact node by up to one last place of its precision.

    The moves are a function of the values and the seed, so a run repeats. The opposite sign moves each the other way,
    which rounds a value on the boundary of a quantization step both up and down.
    """

    def __init__(self, graph: OnnxGraph, inputs: Mapping[str, torch.dtype], outputs: Collection[str]) -> None:
        self._graph, self._inputs, self._outputs = graph, inputs, outputs

    def __call__(self, given: Values, seed: int, sign: int) -> dict[str, Tensor]:
        """There are no results if the graph refuses its values."""
        try:
            return self._evaluate({**given, _SIGN: torch.tensor(float(sign)), _SEED: torch.tensor(_PHASE * (1 + seed))})
        except Exception:
            return {}

    @cached_property
    def _evaluate(self) -> Evaluate:
        graph, draft = self._graph, Draft(self._graph)
        for name, dtype in {**self._inputs, _SIGN: torch.float32, _SEED: torch.float32}.items():
            draft.input(name, wide(dtype), None)
        for at in graph.upstream(self._outputs, self._inputs.__contains__)[0]:
            moved = {}
            if eps := _last_place(graph, at):
                if (operand := graph.operands[at][0]) in graph.weights:
                    draft.copy_weight(graph, operand, operand, widens=True)
                moved[operand] = _add_noise(draft, operand, eps, _SIGN, f"{graph.results[at][0]}/rounding")
            draft.copy(graph, [at], lambda name: moved.get(name, name), widens=True)  # noqa: B023
        for name in self._outputs:
            draft.output(name, None)
        return Evaluator.ONNX_RUNTIME.open(draft)


def with_noise(pair: Pair, units: Collection[int]) -> Draft:
    """The whole file in fp32. Each of `units` has an input, `gain_of` it, that is the relative error of its results."""
    file, draft = pair.file, Draft(pair.file)
    for name in file.inputs:
        draft.input(name, wide(pair.dtypes[name]), None)
    draft.weight(_SEED, numpy.array(_PHASE, numpy.float32))
    for at in units:
        draft.input(gain_of(at), torch.float32, [])
    for at, unit in enumerate(pair.units):
        floats = [name for name in unit.gives if at in units and wide(pair.dtypes[name]) is torch.float32]
        exact = {name: f"{name}/exact" for name in floats}
        draft.copy(file, unit.nodes, lambda name: exact.get(name, name), widens=True)  # noqa: B023
        for name in floats:
            _add_noise(draft, exact[name], math.sqrt(2), gain_of(at), name)  # a sine has an RMS of 1 / sqrt(2)
    for name in file.outputs:
        if name in file.weights:
            draft.copy_weight(file, name, name, widens=True)
        draft.output(name, None)
    return draft


def gain_of(unit: int) -> str:
    return f"error of unit {unit}"


def _add_noise(draft: Draft, value: str, eps: float, gain: str, name: str) -> str:
    """`name` is `value`, with each element moved by up to `eps` times the value of `gain`."""

    def number(of: float) -> str:
        return draft.weight(f"rounding {of}", numpy.array(of, numpy.float32))

    finite = draft.op("Min", [draft.op("Abs", [value], f"{name}/size"), number(1e4)], f"{name}/finite")
    noise = draft.op("Sin", [draft.op("Mul", [finite, _SEED], f"{name}/phase")], f"{name}/noise")
    moves = draft.op("Mul", [noise, draft.op("Mul", [number(eps), gain], f"{name}/step")], f"{name}/moves")
    return draft.op("Mul", [value, draft.op("Add", [moves, number(1)], f"{name}/factor")], name)


def _last_place(graph: OnnxGraph, at: int) -> float:
    op, operand = graph.op(at), next(iter(graph.operands[at]), None)
    dtype = graph.dtype(operand) if operand and operand not in graph.structure else None
    if dtype is None or wide(dtype) is not torch.float32:
        return 0.0
    own = 0.0 if dtype is torch.float32 else torch.finfo(dtype).eps
    if op in CONTRACTIONS:
        return max(own, _TF32_EPS)
    if op in ("QuantizeLinear", "DynamicQuantizeLinear"):
        return max(own, _LEAST_DOUBT)
    return 0.0 if op in _EXACT else own
