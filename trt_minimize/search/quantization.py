"""The pass for quantization loss: the fewest layers that must stay unquantized for the model to meet its metric."""

import bisect
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Protocol

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.evidence import Asker, Suspect
from trt_minimize.search.problem import NodeSet, Progress


class Simulator(Protocol):
    """Answers in PyTorch, with no build."""

    @property
    def layers(self) -> Sequence[NodeSet]: ...

    def simulate(self, quantized: NodeSet) -> Future[Outcome]:
        """The model with only these layers quantized. It costs at most one forward pass for each sample."""

    def describe_loss(self, layer: NodeSet) -> str:
        """What quantization does to the layer's tensors."""


def find_lossy_layers(simulator: Simulator, asker: Asker, progress: Progress) -> list[Suspect]:
    """Nothing, if the quantized model meets the metric in PyTorch. The result is confirmed by a build.

    A layer's own run starts at that layer, so the ranking costs half a forward pass for each. The other half pays for
    the bisection, and for giving layers back one at a time.
    """
    layers, everything = simulator.layers, frozenset[int]().union(*simulator.layers)

    def meets(kept: Sequence[NodeSet]) -> bool:
        return simulator.simulate(everything.difference(*kept)).result().status.right

    if meets([]):
        return []
    alone = {}
    for done, (layer, answer) in enumerate([(layer, simulator.simulate(layer)) for layer in layers], 1):
        alone[layer] = answer.result()
        progress.step("ranking the quantized layers", done, len(layers))
    ranked = sorted(layers, key=lambda layer: _loss(alone[layer]), reverse=True)
    asker.evidence.ranking = [max(layer) for layer in ranked]

    progress.step("choosing the layers to leave unquantized")
    kept = ranked[: bisect.bisect_left(range(len(ranked)), True, lo=1, key=lambda count: meets(ranked[:count]))]
    for layer in kept[:-1][::-1][: len(layers) // 2]:
        if meets(fewer := [each for each in kept if each != layer]):
            kept = fewer

    progress.step("verifying")
    rest, more = [layer for layer in ranked if layer not in kept], 0
    while not asker.ask("verify", frozenset[int]().union(*kept, *rest[:more])).status.right:
        if more >= len(rest):
            return []  # it misses with every quantizer off
        more = 2 * more or 1  # an engine rounds in its own way, which may tip a close result
    return [
        Suspect(
            layer, replace(alone[layer], status=Status.MISMATCH, message=simulator.describe_loss(layer)), "quantization"
        )
        for layer in (*kept, *rest[:more])
    ]


def _loss(outcome: Outcome) -> tuple[float, float]:
    """One layer seldom changes a top-1 choice, so that metric cannot rank them."""
    if outcome.gap is None or outcome.gap.relative_l2 is None:
        return float("inf"), 0.0
    return 0.0 if outcome.gap.metric == "top1" else outcome.gap.severity[1], outcome.gap.relative_l2
