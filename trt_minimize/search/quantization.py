"""The pass for quantization loss: the fewest layers that must stay unquantized for the model to meet its metric."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Protocol

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.log import Asker, Suspect
from trt_minimize.search.planner import Planner
from trt_minimize.search.problem import NodeSet, Progress

_RANKING_CALLS, _WIDER_PLANS = 4, 6


class Simulator(Protocol):
    """Answers in PyTorch, with no build."""

    @property
    def layers(self) -> Sequence[NodeSet]: ...

    def simulate(self, quantized: NodeSet, calls: Sequence[int] = ()) -> Future[Outcome]:
        """The model with only these layers quantized, in these calls or else in all those of the search."""

    def describe_loss(self, layer: NodeSet) -> str:
        """What quantization does to the layer's tensors."""


def find_lossy_layers(
    simulator: Simulator, unquantized: NodeSet, asker: Asker, progress: Progress, wants_room: bool
) -> list[Suspect]:
    """Those beside the `unquantized`, or nothing if the model meets the metric in PyTorch. A build confirms them.

    A layer's own run starts at that layer, so the ranking costs half a forward pass for each, on a few samples.
    """
    layers = [layer for layer in simulator.layers if layer.isdisjoint(unquantized)]
    everything = frozenset[int]().union(*layers)
    if (quantized := simulator.simulate(everything).result()).status.right:
        return []
    worst, alone = quantized.worst_calls[:_RANKING_CALLS], {}
    for done, (layer, answer) in enumerate([(layer, simulator.simulate(layer, worst)) for layer in layers], 1):
        alone[layer] = answer.result()
        progress.step("ranking the quantized layers", done, len(layers))
    ranked = sorted(layers, key=lambda layer: _loss(alone[layer]), reverse=True)
    asker.evidence.ranking = [max(layer) for layer in ranked]

    progress.step("choosing the layers to leave unquantized")
    planner = Planner(
        ladder=[tuple(ranked[:count]) for count in range(1, len(ranked) + 1)],
        simulate=lambda plan: simulator.simulate(everything.difference(*plan)).result(),
        steps=_WIDER_PLANS,
        most_pruned=len(layers),
        wants_room=wants_room,
    )
    plans = planner.plans()
    progress.step("verifying")
    for plan in plans:  # an engine rounds in its own way, which may tip a close result
        built = asker.ask("verify", unquantized.union(*plan))
        if built.status.broke or (built.gap and built.gap.value is None and built.hides_outputs):
            break  # PyTorch is right with that plan, so a wider one would blame layers that lose nothing
        if built.status.right:
            outcomes = (
                replace(alone[each], status=Status.MISMATCH, message=simulator.describe_loss(each)) for each in plan
            )
            return [Suspect(layer, outcome, "quantization") for layer, outcome in zip(plan, outcomes, strict=True)]
    return []


def _loss(outcome: Outcome) -> tuple[float, float]:
    """One layer seldom changes a top-1 choice, so that metric cannot rank them."""
    if outcome.gap is None or outcome.gap.relative_l2 is None:
        return float("inf"), 0.0
    return 0.0 if outcome.gap.metric == "top1" else outcome.gap.severity[1], outcome.gap.relative_l2
