"""How much the rounding of each unit of an ONNX file does to its outputs. It is simulated, and costs no build."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from trt_minimize.compare import Rule, compare
from trt_minimize.graph.onnx.rounding import gain_of, with_noise
from trt_minimize.graph.program import Call
from trt_minimize.search.module_tree import ModuleTree
from trt_minimize.trial.context import Context
from trt_minimize.trial.onnx.pairing import ours, pair_in
from trt_minimize.trial.onnx.probes import Recorded

_RUNS, _SPLIT = 128, 4


def shares(context: Context, folder: Path, errors: Mapping[int, float], call: Call, least: float) -> dict[int, float]:
    """The relative error at the outputs that each unit's own error causes. Empty if their sum is under `least`.

    Runs of units are measured from the longest to the shortest, and only those that matter most are split further.
    """
    pair, noisy = pair_in(folder), sorted(at for at, error in errors.items() if error)
    with ours():
        evaluate = pair.evaluator.open(with_noise(pair, noisy))
    inputs = {name: Recorded(pair, call)[name] for name in pair.file.inputs}
    silent = inputs | {gain_of(at): torch.tensor(0.0) for at in noisy}
    expected = {name: x for name, x in evaluate(silent).items() if x.is_floating_point()}

    def error_with(units: Sequence[int]) -> float:
        got = evaluate(silent | {gain_of(at): torch.tensor(errors[at]) for at in units})
        found = (compare(x, got[name], Rule()).relative_l2 for name, x in expected.items())
        return max((1.0 if each is None else each for each in found), default=0.0)

    if not noisy or error_with(noisy) < least:
        return {}
    runs, found = _runs(noisy, ""), dict[int, float]()
    for path, error in ModuleTree(runs).measure(lambda path: error_with(runs[path]), _RUNS):
        found |= dict.fromkeys(runs[path], error / math.sqrt(len(runs[path])))  # an inner run comes later
    return found


def _runs(units: Sequence[int], path: str) -> dict[str, Sequence[int]]:
    """These units, their quarters, and so on, each under a path like that of a module."""
    found, size = {path: units}, math.ceil(len(units) / _SPLIT)
    for start in range(0, len(units), size) if len(units) > 1 else ():
        found |= _runs(units[start : start + size], f"{path}.{start}".lstrip("."))
    return found
