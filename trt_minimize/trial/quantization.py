"""What quantization costs against the model in float. The recorded values are those with every quantizer off."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from trt_minimize.compare import in_chunks, sizes
from trt_minimize.graph import cuts
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.ir import QUANTIZE, Graph, Node, call
from trt_minimize.judge.recorded import run_cut
from trt_minimize.judge.tally import Tally
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.problem import NodeSet
from trt_minimize.settings import Variant
from trt_minimize.trial.calls import run_model
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import partly_lowered
from trt_minimize.trial.oracles import FunctionalOracle, UnquantizedOracle
from trt_minimize.trial.runner import Runner

_MOST_LOST = 0.25  # of normal values, 2% round to zero in 8 bits
_OUTLIER = 10.0  # times the root mean square; the largest of a million normal values is 5 times


class QuantizationOracle(FunctionalOracle):
    """To hold a layer is to leave it unquantized. Implements `search.quantization.Simulator`."""

    in_pytorch: frozenset[str] = frozenset()  # the nodes that fail in half precision, with or without quantizers

    @cached_property
    def layers(self) -> list[NodeSet]:
        """A quantizer that is called in several places is switched off in all of them at once."""
        program, found = self.program, dict[object, NodeSet]()
        for node in (node for node in program.graph.nodes if node.quantizes):
            module, unit = program.origins[node.name].module or node.name, program.unit_of[node.name]
            joined = found.get(module, frozenset()) | found.get(unit, frozenset([unit]))
            found = {key: joined if layer <= joined else layer for key, layer in found.items()}
            found[module] = found[unit] = joined
        return sorted(set(found.values()), key=min)

    def quantizers(self, nodes: NodeSet) -> frozenset[str]:
        return frozenset(name for name in self.names(nodes) if self.program.nodes[name].quantizes)

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        return self.submit(_unquantized, self.quantizers(fallback), self.in_pytorch, attempt=attempt)

    def simulate(self, quantized: NodeSet, calls: Sequence[int] = ()) -> Future[Outcome]:
        return self.submit(_simulate, self.quantizers(quantized), tuple(calls))

    def on(self, runner: Runner) -> "QuantizationOracle":
        oracle = QuantizationOracle(runner, self.verdict)
        oracle.in_pytorch = self.in_pytorch
        return oracle

    def without_quantizers(self) -> "UnquantizedOracle":
        """Of the same nodes, with a copy in the place of each quantizer."""
        program = self.program
        nodes = tuple(Node(n.name, "aten.clone.default", n.args[:1]) if n.quantizes else n for n in program.graph.nodes)
        plain = replace(program, graph=replace(program.graph, nodes=nodes))
        runner = Runner(replace(self.context, functional=plain, searched=plain), self.runner.pool, self.runner.log)
        return UnquantizedOracle(runner, self.verdict)

    def describe_loss(self, layer: NodeSet) -> str:
        text = self.submit(_describe_loss, self.quantizers(layer)).result()
        return text if isinstance(text, str) else ""


def _unquantized(context: Context, quantizers: frozenset[str], fallback: frozenset[str]) -> Outcome:
    """The whole model, built without these quantizers."""
    outcome = run_model(context, partial(partly_lowered, context, fallback, Variant(unquantized=quantizers)))[0]
    if context.program.spared and outcome.searched:
        return replace(outcome, status=Status.MATCH if outcome.searched.ok else Status.MISMATCH)
    return outcome


def _simulate(context: Context, quantizers: frozenset[str], indices: tuple[int, ...]) -> Outcome:
    """The model in PyTorch with only these quantizers on, in these calls or else in all those of the search.

    Only what depends on the quantizers is computed.
    """
    program = context.program
    nodes = cuts.nodes_to_run(program, {*quantizers, *(n.name for n in cuts.downstream(program, quantizers))})
    changed, totals = Cut(Graph((), (), tuple(nodes), tuple(context.judged))), Tally(program.calls)

    def run_node(node: Node, read: Callable[[str], Any]) -> Any:
        return read(node.operands[0]) if node.quantizes and node.name not in quantizers else call(node, read)

    for index in indices or (at for at in map(program.calls.index, program.distinct_calls) if at not in program.spared):
        each = program.calls[index]
        cut = changed if each.values in program.stored else context.cut(None)
        got = run_cut(program, cut, program.reader(each), run_node)
        totals.add(index, context.gaps(context.cut(None), each, got).values())
    return totals.outcome(lowered=True)


def _describe_loss(context: Context, quantizers: frozenset[str]) -> str:
    """In words, what the noisiest of these quantizers does to its tensor."""
    with exactly():
        return min(_measure(context, context.program.nodes[name]) for name in sorted(quantizers))[1]


def _measure(context: Context, node: Node) -> tuple[float, str]:
    """The signal-to-noise ratio in dB over the stored samples, and a sentence on its cause."""
    program = context.program
    is_weight = node.name in program.constants
    signal = noise = clipping = peak = 0.0
    count = clipped = nonzero = lost = 0
    stored = [each for each in program.distinct_calls if each.values in program.stored]
    for each in stored[:1] if is_weight else stored:
        read = program.unboxed(program.reader(each))
        value: Tensor = read(node.operands[0])
        size, error = sizes(in_chunks(value, quantized := call(node, read)))
        signal, noise = math.hypot(signal, size.norm), math.hypot(noise, error.norm)
        count, peak = count + size.count, max(peak, size.peak)
        nonzero, lost = nonzero + int(value.count_nonzero()), lost + int(((value != 0) & (quantized == 0)).sum())
        if node.op == QUANTIZE:
            beyond = value.abs() > read(node.operands[1])
            clipping = math.hypot(clipping, float((value - quantized)[beyond].double().norm()))
            clipped += int(beyond.sum())
    if not (signal and noise):
        return math.inf, ""
    ratio, spread = 20 * math.log10(signal / noise), peak * math.sqrt(count) / signal
    text = f"Its quantized {'weight' if is_weight else 'input'} has a signal-to-noise ratio of {ratio:.0f} dB."
    if clipping**2 > noise**2 / 2:
        return (
            ratio,
            f"{text} The cause is clipping: {clipped / count:.2%} of the values are beyond its range.",
        )
    if spread > _OUTLIER:
        return ratio, f"{text} Outliers of {spread:.0f} times the typical value make the steps coarse."
    if lost > _MOST_LOST * nonzero:  # outliers may be so many that they make up the root mean square
        return ratio, f"{text} Outliers of up to {peak:.3g} make {lost / nonzero:.0%} of the values round to zero."
    return ratio, f"{text} Few values are clipped and there are no outliers, so the model is sensitive to this layer."
