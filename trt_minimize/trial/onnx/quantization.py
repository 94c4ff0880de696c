"""What quantization costs in a file that is lined up with its float source. No build is made."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from trt_minimize.compare import rms
from trt_minimize.graph.onnx.assemble import switch_of, switched
from trt_minimize.graph.onnx.draft import Draft, wide
from trt_minimize.graph.onnx.evaluate import Evaluate, Values
from trt_minimize.graph.onnx.proto import quantizes
from trt_minimize.graph.onnx.units import Pair
from trt_minimize.judge.parts import by_scale
from trt_minimize.outcome import Outcome
from trt_minimize.trial import calls
from trt_minimize.trial.context import Context
from trt_minimize.trial.onnx.pairing import ours, pair_in
from trt_minimize.trial.onnx.probes import Recorded, Units
from trt_minimize.trial.shipped import ShippedFile

_OUTLIER = 10.0  # times the root mean square; the largest of a million normal values is 5 times
_LOST = 0.5  # the relative error at which a part of a tensor counts as lost


def simulate(context: Context, folder: Path, quantized: Units, indices: Sequence[int]) -> Outcome:
    """The file in fp32 with only these units quantized, in these calls or else in all those of the search."""
    pair, first = pair_in(folder), {call.values: at for at, call in reversed(list(enumerate(context.case.calls)))}
    file, switches = (
        ShippedFile(context, pair.path),
        {switch_of(at): torch.tensor(at not in quantized) for at in pair.quantized},
    )

    def run(feed: Values) -> list[Tensor]:
        with ours():
            return list(map(_switched(pair)({**feed, **switches}).__getitem__, file.file.outputs or ()))

    indices = indices or sorted(at for at in first.values() if not context.case.calls[at].held_out)
    return calls.simulate(file.context, file.model(lambda: run), indices, until_miss=False)


@lru_cache(maxsize=1)
def _switched(pair: Pair) -> Evaluate:
    return pair.evaluator.open(switched(pair, pair.quantized))


def describe_loss(context: Context, folder: Path, at: int) -> str:
    """In words, what quantization does to the unit's result."""
    pair = pair_in(folder)
    unit, values = pair.units[at], Recorded(pair, next(c for c in context.case.calls if c.values == pair.recorded[0]))
    name = unit.gives[-1]
    got, expected = results_in_fp32(pair, at, values)[name].double(), values[name].double()
    if not (signal := rms(expected)) or not (noise := rms(got - expected)):
        return ""
    text = f"Its result has a signal-to-noise ratio of {20 * math.log10(signal / noise):.0f} dB."
    if not (step := _step(pair, at)):
        quantizes_data = any(quantizes(pair.file.op(node)) for node in unit.own)
        return text if quantizes_data else f"{text} The cause is its quantized weight."

    text += f" One step of its scale is {step:.3g}."
    clipped = ((got - expected).abs() > step) & ((got == got.max()) | (got == got.min())) & (expected.abs() > got.abs())
    if rms((got - expected) * clipped) ** 2 > noise**2 / 2:
        beyond = f"{float(clipped.double().mean()):.2%} of the values are beyond its range, which ends at"
        return f"{text} The cause is clipping: {beyond} {float(got.abs().max()):.3g}."
    if noise > step:
        return f"{text} That does not explain the error, which comes from the quantized nodes before it."
    lost = (part(expected) for part in by_scale(expected) if rms(part(got - expected)) > _LOST * rms(part(expected)))
    if (part := max(lost, key=Tensor.numel, default=None)) is not None:
        small, large = (float(each.abs().max()) for each in (part, expected))
        return f"{text} Values of up to {small:.3g} share that scale with values of up to {large:.3g}, and are lost."
    if (spread := float(expected.abs().max()) / signal) > _OUTLIER:
        return f"{text} Outliers of {spread:.0f} times the typical value make the steps coarse."
    return f"{text} Few values are clipped and there are no outliers, so the model is sensitive to this tensor."


def results_in_fp32(pair: Pair, at: int, values: Recorded) -> dict[str, Tensor]:
    """What a unit's own nodes give when they are widened."""
    unit, draft = pair.units[at], Draft(pair.file)
    for name in unit.reads:
        draft.input(name, wide(pair.dtypes[name]), None)
    draft.copy(pair.file, unit.nodes, widens=True)
    for name in unit.gives:
        draft.output(name, None)
    return pair.evaluator.open(draft)(values)


def _step(pair: Pair, at: int) -> float:
    """The largest scale of the quantizer that gives the unit's result, or 0 if none does."""
    node = pair.file.nodes[pair.units[at].own[-1]]
    scale = node.inputs[1] if node.op_type == "DequantizeLinear" else None
    constant = ir.convenience.get_const_tensor(scale) if scale else None
    return 0.0 if constant is None else float(constant.numpy().max())
