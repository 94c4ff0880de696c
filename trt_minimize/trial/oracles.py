"""The search's questions about node ids, as trials on one of the two graphs. Node `i` is the program's unit `i`."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trt_minimize.graph.ir import REGIONS
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.classify import Findings
from trt_minimize.search.evidence import Evidence
from trt_minimize.search.problem import NONE, NodeSet, Ranking, Topology
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.parts import Combined, split
from trt_minimize.trial.runner import Runner
from trt_minimize.trial.sensitivity import Sensitivity
from trt_minimize.trial.specs import InPlace, OnlyRounds, Probe, Rank, Scan, Trial, Verify, Whole

_CONTRACTION_COST = 4.0  # build time, where a pointwise op takes 1
_BYTES_PER_COST = 2**22


class GraphOracle(ABC):
    """Implements `search.problem.Oracle`. `verdict` runs the user's own build."""

    faithful = False
    notes: tuple[str, ...] = ()  # for the report, on how it came by its answers

    def __init__(self, runner: Runner, verdict: Runner) -> None:
        self.runner, self.context, self.program = runner, runner.context, runner.context.program
        self.everything = frozenset(range(len(self.program.units)))
        self.verdict = verdict

    def submit(self, trial: Trial) -> Future[Any]:
        return self.runner.submit(trial)

    def names(self, nodes: NodeSet) -> frozenset[str]:
        return frozenset(name for index in nodes for name in self.program.units[index])

    def made_from(self, user_nodes: Collection[str]) -> NodeSet:
        """The units that hold a node which came from one of the user's `user_nodes`."""
        origins, units = self.program.origins, enumerate(self.program.units)
        return frozenset(
            at for at, unit in units if any(origins[n].name in user_nodes for n in self.program.listed(unit))
        )

    def topology(self) -> Topology:
        program = self.program
        unit_of = program.unit_of
        producers, costs, families = [], [], []
        for index, unit in enumerate(program.units):
            operands = {operand for name in unit for operand in program.predecessors[name]}
            members = [program.nodes[name] for name in unit]
            first = next((node for node in members if node.name not in program.quantized), members[0])
            producers.append(frozenset(unit_of[name] for name in operands if name in unit_of) - {index})
            size = program.nbytes((*unit, *operands)) / _BYTES_PER_COST
            costs.append((_CONTRACTION_COST if first.is_contraction else 1.0) + size)
            families.append("" if unit[-1] in program.constants else first.op)
        views = frozenset(unit_of[node.name] for node in program.graph.nodes if node.is_view)
        quantized = frozenset(unit_of[name] for name in program.quantized)
        return Topology(tuple(producers), tuple(costs), tuple(families), replaceable=views, quantized=quantized)

    def whole(self, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        return self.verdict.submit(Whole(variant, attempt=attempt))

    def left(self, whole: Outcome) -> NodeSet:
        return self.made_from(whole.left)

    @abstractmethod
    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]: ...

    @abstractmethod
    def probe(self, nodes: NodeSet, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]: ...

    @abstractmethod
    def verify(self, held: NodeSet, attempt: int = 0, in_parts: bool = True) -> Future[Outcome]: ...

    def probe_carrying(self, nodes: NodeSet) -> Future[Outcome]:
        return self.submit(Probe(self.names(nodes), carry=True))

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        return False

    def rank(self, errors: Mapping[int, float], failure: Outcome) -> Ranking | None:
        return None


class FunctionalOracle(GraphOracle):
    def __init__(self, runner: Runner, verdict: Runner | None, faithful: bool, partitions: bool = False) -> None:
        """With no `verdict`, the functional graph stands for the user's build. `partitions` is the backend's trait."""
        super().__init__(runner, verdict or runner)
        self._stands_alone, self._partitions = verdict is None, partitions
        self._is_verdict = verdict is runner and runner.context.builds_our_graph
        self.faithful = faithful or self._is_verdict or self._stands_alone

    def whole(self, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        return self.verify(NONE, attempt) if self._stands_alone else super().whole(attempt, variant)

    def left(self, whole: Outcome) -> NodeSet:
        return NONE if self._stands_alone else super().left(whole)

    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]:
        return self.submit(Scan(tuple(self.program.units[index] for index in pack)))

    def probe(self, nodes: NodeSet, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        if nodes == self.everything and len(nodes) > 1 and variant == PLAIN:
            return self.verify(NONE, attempt)
        return self.submit(Probe(self.names(nodes), variant, attempt=attempt))

    def verify(self, held: NodeSet, attempt: int = 0, in_parts: bool = True) -> Future[Outcome]:
        if self._is_verdict and not held:
            return self.whole(attempt)
        names = self.names(held)
        in_one_build = partial(self.submit, Verify(names, attempt=attempt))
        parts = split(self.program, names) if in_parts and self._partitions and held else []
        if len(parts) < 2:
            return in_one_build()
        everything = self.names(self.everything)
        return Combined([self.submit(Verify(everything - part, attempt=attempt)) for part in parts], in_one_build)

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        return self.submit(OnlyRounds(self.names(producers), self.names(frozenset([consumer])))).result() is True

    def rank(self, errors: Mapping[int, float], failure: Outcome) -> Ranking | None:
        program = self.program
        named = tuple((name, error) for unit, error in errors.items() for name in program.units[unit])
        found = self.submit(Rank(named, program.calls[min(failure.calls, default=0)])).result()
        if not isinstance(found, Sensitivity):
            return None
        # A value is rounded unless its readers keep it wide too, so they follow it.
        unit_of = program.unit_of
        values = sorted(found.shares, key=lambda name: -found.shares[name])
        names = values if found.exact_tie else (each for name in values for each in (name, *program.users[name]))
        order = list(dict.fromkeys(unit_of[name] for name in names if name in unit_of))
        powers = [sum(found.shares.get(name, 0.0) ** 2 for name in program.units[unit]) for unit in order]
        total = sum(powers) or 1.0
        left = [math.sqrt(max(1 - removed / total, 0)) for removed in itertools.accumulate(powers)]
        return Ranking(order, found.error, [] if found.near_tie else left, found.near_tie, found.exact_tie)


class OriginalOracle(GraphOracle):
    """The units `given` are culprits that the functional graph has shown, and are always held."""

    given: NodeSet = NONE

    def differences(self) -> tuple[NodeSet, NodeSet]:
        """The units that the functional graph has in another form, and those of them that the caller can see."""
        program, inner, outer = self.program, set(), set()
        for at, (name, *_) in enumerate(program.units):
            if program.is_layout(name) or program.outside_writes(name):
                outer.add(at)
            elif name in program.writes or program.nodes[name].op in REGIONS:
                inner.add(at)
        return frozenset(inner | outer) - self.given, frozenset(outer) - self.given

    def topology(self) -> Topology:
        return replace(super().topology(), replaceable=NONE)

    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]:
        """Nodes cannot share a graph here, so each is tried by itself."""
        refusal: Future[list[Outcome] | Outcome] = Future()
        refusal.set_result(Outcome(Status.UNKNOWN))
        return refusal

    def probe(self, nodes: NodeSet, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        return self.submit(InPlace(self.names(nodes - self.given), variant, attempt=attempt))

    def verify(self, held: NodeSet, attempt: int = 0, in_parts: bool = True) -> Future[Outcome]:
        return self.probe(self.everything - held, attempt)


@dataclass(frozen=True)
class Searched:
    """One graph's search. A later one holds an earlier one's culprits in PyTorch, and so has the last word."""

    oracle: GraphOracle
    evidence: Evidence
    findings: Findings
