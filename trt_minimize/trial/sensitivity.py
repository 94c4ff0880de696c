"""How much each node's rounding moves the model's outputs. It runs in PyTorch alone, and costs no build."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import compare, lowest, rms
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.ir import Node, call, execute, preferring
from trt_minimize.graph.program import Call
from trt_minimize.judge import ties
from trt_minimize.report.wording import EXACT_TIE
from trt_minimize.trial.context import Context

_SIMULATIONS, _MOST_SOURCES = 3, 6
_ORDERING = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min")
_THRESHOLDS = ("gt", "ge", "lt", "le")


@dataclass(frozen=True)
class Sensitivity:
    error: float  # the relative L2 error at the outputs that the nodes' rounding causes when it is simulated
    shares: dict[str, float]  # of that error, for each value
    near_tie: str = ""  # in words, the first choice that the rounding flips
    exact_tie: bool = False  # no rounding is needed to flip it; `shares` then has only that choice and its sources


def rank(context: Context, measured: Mapping[str, float], each: Call) -> Sensitivity | None:
    """`measured` is the error of each lowered node by itself. None if PyTorch cannot tell."""
    run = _Simulation(context, measured, each)
    try:
        with exactly():
            error, flipped = max((run.simulate(seed) for seed in range(_SIMULATIONS)), key=lambda pair: pair[0])
            if flipped is None:
                broken, tied = run.simulate(0, break_ties=True)
                if tied and broken > error:
                    return Sensitivity(broken, run.sources(tied), run.describe_tie(tied), exact_tie=True)
            with torch.enable_grad():
                shares = run.shares([flipped.operands[0]] if flipped else context.judged)
    except RuntimeError:  # an op has no gradient, or they do not fit in memory
        return None
    return Sensitivity(error, shares, run.describe_tie(flipped) if flipped else "")


class _Simulation:
    def __init__(self, context: Context, measured: Mapping[str, float], each: Call) -> None:
        self._context, self._program = context, context.program
        self._read = self._program.unboxed(self._program.reader(each))
        self._rules = context.lowering.plan.rules(context.cut(None), context.settings, context.backend.traits.rounding)
        self._errors = {}
        for name, error in measured.items():
            recorded = self._program.values[name].dtype if self._program.is_tensor(name) else torch.bool
            if recorded.is_floating_point:
                low = lowest(context.lowering.plan.dtype(name), context.backend.traits.rounding)
                # A node's trial does not count the rounding of its inputs and weights.
                rounds = low is not recorded and not self._program.nodes[name].is_aliasing
                cast = torch.finfo(low).eps / 4 if rounds else 0.0
                self._errors[name] = math.hypot(error, cast)

    def simulate(self, seed: int, break_ties: bool = False) -> tuple[float, Node | None]:
        """The error at the outputs when each value gets its noise, and the first node whose choice that changes."""
        generator, flipped = torch.Generator(self._program.device).manual_seed(seed), list[Node]()

        def noisy(node: Node, read: Callable[[str], Any]) -> Any:
            if break_ties and ties.may_reorder(node) and (keys := read(node.operands[0])).is_floating_point():
                ulps = torch.randint(-1, 2, keys.shape, generator=generator, device=generator.device).to(keys)
                read = preferring({node.operands[0]: keys * (1 + ulps * torch.finfo(keys.dtype).eps)}, read)
            value = call(node, read)
            if not flipped and self._is_choice(node) and not _same_choice(value, call(node, self._read)):
                flipped.append(node)
            if not self._errors.get(node.name) or value.device != generator.device:
                return value
            noise = torch.randn(value.shape, generator=generator, device=value.device) * self._errors[node.name]
            return (value + noise * self._scale(node, value)).to(value.dtype)

        outputs = {name: x for name, x in execute(self._program.graph.nodes, self._read, noisy) if name in self._rules}
        tensors = (name for name in self._context.judged if isinstance(outputs.get(name), Tensor))
        gaps = [compare(self._read(name), outputs[name], self._rules[name]) for name in tensors]
        error = max((math.inf if gap.relative_l2 is None else gap.relative_l2 for gap in gaps), default=0.0)
        return error, flipped[0] if flipped else None

    def shares(self, roots: list[str]) -> dict[str, float]:
        """One backward pass gives, for every value, how far its noise moves a random projection of `roots`."""
        values: dict[str, Tensor] = {}

        def tracked(node: Node, read: Callable[[str], Any]) -> Any:
            value = call(node, read)
            if isinstance(value, Tensor) and value.is_floating_point():
                values[node.name] = value = value if value.requires_grad else value.detach().requires_grad_()
            return value

        for _ in execute(self._program.graph.nodes, self._read, tracked):
            pass
        ends = [values[name] for name in dict.fromkeys(roots) if name in values]
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(x.shape, generator=generator).to(x) / _size(x) for x in ends]
        names = [name for name in values if self._errors.get(name)]
        if not (ends and names):  # the outputs are integers, or no node rounds
            return {}
        gradients = torch.autograd.grad(ends, [values[name] for name in names], weights, allow_unused=True)
        return {
            name: self._errors[name] * _size(gradient * self._scale(self._program.nodes[name], values[name].detach()))
            for name, gradient in zip(names, gradients, strict=True)
            if gradient is not None
        }

    def sources(self, choice: Node) -> dict[str, float]:
        """The choice and the few nodes before it, the nearest first."""
        found = [choice.name]
        for name in found:
            found += (
                each for each in self._program.nodes[name].operands if each in self._program.nodes and each not in found
            )
        return {name: 1 / place for place, name in enumerate(found[:_MOST_SOURCES], 1)}

    def describe_tie(self, node: Node) -> str:
        keys, kind = self._read(node.operands[0]).double(), node.kind
        if kind in _THRESHOLDS:
            other = self._read(node.operands[1]) if len(node.operands) > 1 else node.args[1]
            margin = (keys - other).abs().min()
        else:
            dims = [argument for argument in node.args[1 + (kind == "topk") :] if type(argument) is int]
            ordered = keys.flatten() if not dims and kind.startswith("argm") else keys.movedim((dims or [-1])[0], -1)
            smallest = "min" in kind or (kind == "topk" and node.args[3:4] == (False,))
            kept = None if "sort" in kind else node.args[1] + 1 if kind == "topk" else 2
            margin = ordered.sort(descending=not smallest).values[..., :kept].diff().abs().min()
        name, size = self._program.origins[node.name].name, rms(keys.nan_to_num(0, 0, 0))
        if not margin:
            return f"{name} {EXACT_TIE}, and this build takes other ones than PyTorch."
        return f"Rounding flips a near tie in {name}: its margin is {margin:.2g}, among values of about {size:.2g}."

    def _is_choice(self, node: Node) -> bool:
        keys = self._program.values.get(node.operands[0]) if node.operands else None
        return node.kind in (*_ORDERING, *_THRESHOLDS) and keys is not None and keys.dtype.is_floating_point

    @staticmethod
    def _scale(node: Node, value: Tensor) -> Tensor | float:
        """A sum's error is spread evenly. Any other follows each element's own size."""
        finite = value.nan_to_num(0, 0, 0)
        return rms(finite.float()) if node.is_contraction else finite


def _size(tensor: Tensor) -> float:
    return float(tensor.detach().double().nan_to_num(0, 0, 0).norm()) or 1e-300


def _same_choice(first: Any, second: Any) -> bool:
    first, second = (each[-1] if isinstance(each, tuple | list) else each for each in (first, second))
    return bool(first.is_floating_point() or torch.equal(first, second))
