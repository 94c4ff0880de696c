"""A file that has the model's outputs in each other's places. A search would blame the nodes that give them."""

from dataclasses import replace
from pathlib import Path

from trt_minimize.explain.investigation import Cause
from trt_minimize.graph.onnx.units import Pair
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import culprit_at
from trt_minimize.trial.context import Context
from trt_minimize.trial.runner import Runner
from trt_minimize.trial.shipped import ShippedFile

_ONLY_FAULT = "The file matches when its outputs are taken in that order."
_MORE_FAULTS = "The file also misses in that order. Put each output in its place, and run this again to find out why."


def swapped_outputs(runner: Runner, pair: Pair, failure: Outcome) -> Cause:
    names, outputs = runner.context.case.onnx_outputs or runner.context.case.output_keys, pair.file.outputs
    if len(names) == len(pair.swapped):
        places = [f"{name} is its {outputs[at]}" for name, at in zip(names, pair.swapped, strict=True)]
    else:
        places = [f"output {own} is its output {at} ({outputs[at]})" for own, at in enumerate(pair.swapped)]
    is_only = runner.submit(_reordered, pair.path, pair.swapped).result().status is Status.MATCH
    culprit = culprit_at("output_order", _ONLY_FAULT if is_only else _MORE_FAULTS, failure)
    return Cause(replace(culprit, source=str(pair.path), code=f"the model's {', '.join(places)}"), explains_all=is_only)


def _reordered(context: Context, path: Path, order: tuple[int, ...]) -> Outcome:
    return ShippedFile(context, path, order=list(order)).judged()
