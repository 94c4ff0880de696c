"""The search's questions about node ids, as trials on an ONNX file. Node `i` is its unit `i`."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from trt_minimize.executor.pool import Lazy
from trt_minimize.graph.onnx.assemble import UNEDITED, Edits
from trt_minimize.graph.onnx.graph import CONTRACTIONS
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.drift import EXPLAINED_SHARE, shares_left
from trt_minimize.search.problem import NONE, NodeSet, Ranking, Topology
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.context import Context
from trt_minimize.trial.onnx import probes, quantization, sensitivity, whole
from trt_minimize.trial.onnx.pairing import pair_in
from trt_minimize.trial.oracles import cost_of
from trt_minimize.trial.runner import Runner


class OnnxOracle:
    """Implements `search.problem.Oracle`. `observed` is a build of the file on the runner's calls."""

    is_users_graph = True
    allows_reproduction = False

    def __init__(self, runner: Runner, folder: Path, observed: Future[Outcome]) -> None:
        self.runner, self.submit, self.folder, self._observed = runner, runner.submit, folder, observed
        self.for_fixes = runner  # it judges the whole file with some edits
        self.pair = pair_in(folder)
        self.everything = frozenset(range(len(self.pair.units)))

    def topology(self) -> Topology:
        pair, file = self.pair, self.pair.file
        producers, costs, families = [], [], []
        for at, unit in enumerate(pair.units):
            producers.append(frozenset(pair.unit_of[name] for name in unit.reads if name in pair.unit_of) - {at})
            weights = (file.weights.get(name) for node in unit.nodes for name in file.operands[node])
            size = sum(each.const_value.nbytes for each in weights if each and each.const_value)
            costs.append(cost_of(any(file.op(node) in CONTRACTIONS for node in unit.own), size))
            families.append("" if pair.folded.issuperset(unit.gives) else file.op(unit.own[0]))
        labels = tuple(("", str(file.nodes[unit.own[0]].name)) for unit in pair.units)
        return Topology(tuple(producers), tuple(costs), tuple(families), quantized=pair.quantized, labels=labels)

    def whole(self, attempt: int = 0) -> Future[Outcome]:
        if not attempt:
            return self._observed
        return self.submit(whole.verify, self.folder, NONE, attempt=attempt)

    def left(self, whole: Outcome) -> NodeSet:
        return NONE

    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]:
        return self.submit(probes.side_by_side, self.folder, tuple(frozenset([at]) for at in pack))

    def probe(
        self, nodes: NodeSet, attempt: int = 0, edits: Edits = UNEDITED, variant: Variant = PLAIN
    ) -> Future[Outcome]:
        if nodes == self.everything and (edits, variant) == (UNEDITED, PLAIN):
            return self.whole(attempt)
        return self.submit(probes.probe, self.folder, nodes, edits, variant, attempt=attempt)

    def probe_carrying(self, nodes: NodeSet) -> Future[Outcome]:
        raise NotImplementedError("the classic traversals are refused for an ONNX file")

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        return self.submit(whole.verify, self.folder, fallback, attempt=attempt) if fallback else self.whole(attempt)

    def reproduce(self, nodes: NodeSet) -> Future[Outcome]:
        return Lazy(lambda: Outcome(Status.UNKNOWN))

    def rank(self, errors: Mapping[int, float], failure: Outcome) -> Ranking | None:
        wrong = (self.runner.context.case.calls[at] for at in failure.calls)
        call = next((each for each in wrong if each.values in self.pair.recorded), None)
        if not (call and failure.gap and failure.gap.relative_l2):
            return None
        least = EXPLAINED_SHARE * failure.gap.relative_l2
        shares = self.submit(sensitivity.shares, self.folder, errors, call, least).result()
        if not (isinstance(shares, dict) and shares):
            return None
        # A value is rounded unless its readers keep it in fp32 too, so they follow it.
        ranked = sorted(shares, key=lambda at: -shares[at])
        order = list(dict.fromkeys(each for at in ranked for each in (at, *self.pair.readers_of(at))))
        return Ranking(order, math.hypot(*shares.values()), shares_left([shares.get(at, 0.0) ** 2 for at in order]))

    def wrong_fusions(self) -> Sequence[NodeSet]:
        """One build asks the inspector, and one more holds all its layers side by side."""
        layers = self.submit(probes.fused_layers, self.folder, self.everything).result()
        if isinstance(layers, Outcome):
            return ()
        file = self.pair.file
        unit_named = {file.nodes[node].name: at for at, unit in enumerate(self.pair.units) for node in unit.own}
        joined = (frozenset(unit_named[name] for name in layer if name in unit_named) for layer in layers)
        fusions = tuple(dict.fromkeys(units for units in joined if len(units) > 1))
        outcomes = self.submit(probes.side_by_side, self.folder, fusions).result() if fusions else []
        if isinstance(outcomes, Outcome):
            return ()
        return [units for units, outcome in zip(fusions, outcomes, strict=True) if outcome.visible]

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        return self.submit(probes.only_rounds, self.folder, producers, consumer).result() is True


class QuantizedOnnxOracle(OnnxOracle):
    """To hold a layer is to give it back its float form. Implements `search.quantization.Simulator`."""

    @cached_property
    def layers(self) -> list[NodeSet]:
        return [frozenset([at]) for at in sorted(self.pair.quantized)]

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        return self.submit(_unquantized, self.folder, fallback, attempt=attempt) if fallback else self.whole(attempt)

    def simulate(self, quantized: NodeSet, calls: Sequence[int] = ()) -> Future[Outcome]:
        return self.submit(quantization.simulate, self.folder, quantized, tuple(calls))

    def describe_loss(self, layer: NodeSet) -> str:
        text = self.submit(quantization.describe_loss, self.folder, min(layer)).result()
        return text if isinstance(text, str) else ""


def _unquantized(context: Context, folder: Path, units: NodeSet) -> Outcome:
    """No plan is tuned to the samples that are held out."""
    outcome = whole.edited(context, folder, Edits(restored=units))
    if context.settings.fix and outcome.held_out and outcome.status in (Status.MATCH, Status.MISMATCH):
        return replace(outcome, status=Status.MATCH if outcome.holds_when_searched else Status.MISMATCH)
    return outcome
