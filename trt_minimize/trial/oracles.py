"""The search's questions about node ids, as trials on one of the two graphs. Node `i` is the program's unit `i`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from trt_minimize.executor.pool import Lazy
from trt_minimize.graph.ir import REGIONS
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.drift import shares_left
from trt_minimize.search.findings import Findings
from trt_minimize.search.log import SearchLog
from trt_minimize.search.problem import NONE, NodeSet, Ranking, Topology
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial import direct, probes, same_failure
from trt_minimize.trial.runner import Runner
from trt_minimize.trial.sensitivity import Sensitivity, rank

_CONTRACTION_COST = 4.0  # build time, where a pointwise op takes 1
_BYTES_PER_COST = 2**22
LARGE, _MANY_NODES = 2 * 2**30, 100  # a second build of so many bytes of weights, or of so many nodes, is expensive


def cost_of(is_contraction: bool, size: int) -> float:
    """The estimated build time of a unit that touches `size` bytes."""
    return (_CONTRACTION_COST if is_contraction else 1.0) + size / _BYTES_PER_COST


class GraphOracle(ABC):
    """Implements `search.problem.Oracle`. `verdict` runs the user's own build."""

    given: NodeSet = NONE  # culprits that another graph has shown, which always run in PyTorch

    def __init__(self, runner: Runner, verdict: Runner) -> None:
        self.runner, self.context, self.program = runner, runner.context, runner.context.program
        self.everything = frozenset(range(len(self.program.units)))
        self.verdict, self.submit = verdict, runner.submit

    @property
    def is_users_graph(self) -> bool:
        return self.verdict is self.runner and (self.context.builds_our_graph or not self.context.is_whole_model)

    @property
    def allows_reproduction(self) -> bool:
        return False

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
            costs.append(cost_of(first.is_contraction, program.nbytes((*unit, *operands))))
            families.append("" if unit[-1] in program.constants else first.op)
        views = frozenset(unit_of[node.name] for node in program.graph.nodes if node.is_view)
        quantized = frozenset(unit_of[name] for name in program.quantized)
        origins = (program.origins.get(unit[0]) for unit in program.units)
        labels = tuple((origin.module, origin.name) if origin else ("", "") for origin in origins)
        return Topology(tuple(producers), tuple(costs), tuple(families), views, quantized=quantized, labels=labels)

    def whole(self, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        return self.verdict.submit(direct.whole, variant, variant == PLAIN and not attempt, attempt=attempt)

    def left(self, whole: Outcome) -> NodeSet:
        return self.made_from(whole.left)

    @abstractmethod
    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]: ...

    @abstractmethod
    def probe(self, nodes: NodeSet, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]: ...

    @abstractmethod
    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]: ...

    def verify_on_all(self, fallback: NodeSet) -> Future[Outcome]:
        """As `verify`, but the samples that are held out count in full."""
        program = replace(self.program, spared=frozenset())
        context = replace(self.context, functional=program, searched=program)
        return self.on(Runner(context, self.runner.pool, self.runner.log)).verify(fallback)

    def on(self, runner: Runner) -> "GraphOracle":
        return type(self)(runner, self.verdict)

    def reproduce(self, nodes: NodeSet) -> Future[Outcome]:
        names, is_all = self.names(nodes | self.given), nodes | self.given == self.everything
        is_probe_too = is_all or self.program.original
        built = (
            self._in_place(nodes | self.given)
            if is_probe_too
            else self.submit(direct.reproduction, names, lowers=names)
        )

        def compared() -> Outcome:
            users = self.whole().result()
            if users.message or users.rate or not (users.gap and users.gap.relative_l2):  # all NaN looks alike
                return Outcome(Status.UNKNOWN)
            if not (ours := built.result()).gap or ours.rate:
                return Outcome(Status.UNKNOWN)
            trial = (same_failure.resemble, names, users.calls) if is_all else (same_failure.reproduce, names)
            return self.submit(*trial, lowers=()).result()  # type: ignore[no-any-return]

        return Lazy(compared)

    def probe_carrying(self, nodes: NodeSet) -> Future[Outcome]:
        return self.submit(probes.probe, names := self.names(nodes), PLAIN, (), True, lowers=names)

    def _in_place(self, nodes: NodeSet, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        names, keep = self.names(nodes), variant == PLAIN and not attempt
        return self.submit(direct.in_place, names, variant, keep, attempt=attempt, lowers=names)

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        return False

    def rank(self, errors: Mapping[int, float], failure: Outcome) -> Ranking | None:
        return None

    def wrong_fusions(self) -> Sequence[NodeSet]:
        return ()


class FunctionalOracle(GraphOracle):
    @property
    def allows_reproduction(self) -> bool:
        """A whole build is expensive, and the rule is one under which an error can be subtracted from another."""
        context, program = self.context, self.program
        is_slow = context.settings.compiler.builds_slowly and len(program.units) >= _MANY_NODES
        is_plain = not (
            context.settings.metrics or context.hooks.compare or context.hooks.reference or program.quantized
        )
        is_expensive = is_slow or program.nbytes(program.graph.constants) > LARGE
        return is_expensive and is_plain and context.is_whole_model and not context.settings.thorough

    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]:
        units = tuple(self.program.units[index] for index in pack)
        return self.submit(probes.scan, units, lowers=self.names(frozenset(pack)))

    def probe(self, nodes: NodeSet, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        if nodes == self.everything and len(nodes) > 1 and variant == PLAIN:
            return self.verify(NONE, attempt)
        return self.submit(probes.probe, names := self.names(nodes), variant, attempt=attempt, lowers=names)

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        if fallback:
            lowered = self.names(self.everything - fallback)
            return self.submit(probes.verify, self.names(fallback), attempt=attempt, lowers=lowered)
        if self.is_users_graph:
            return self.whole(attempt)
        return self._in_place(self.everything, attempt)

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        before, last = self.names(producers), self.names(frozenset([consumer]))
        return self.submit(probes.only_rounds, before, last, lowers=before | last).result() is True

    def rank(self, errors: Mapping[int, float], failure: Outcome) -> Ranking | None:
        program = self.program
        named = {name: error for unit, error in errors.items() for name in program.units[unit]}
        found = self.submit(rank, named, program.calls[min(set(failure.calls) - program.spared, default=0)]).result()
        if not isinstance(found, Sensitivity):
            return None
        # A value is rounded unless its readers keep it in fp32 too, so they follow it.
        unit_of = program.unit_of
        values = sorted(found.shares, key=lambda name: -found.shares[name])
        names = values if found.exact_tie else (each for name in values for each in (name, *program.users[name]))
        order = list(dict.fromkeys(unit_of[name] for name in names if name in unit_of))
        powers = [sum(found.shares.get(name, 0.0) ** 2 for name in program.units[unit]) for unit in order]
        return Ranking(
            order, found.error, [] if found.near_tie else shares_left(powers), found.near_tie, found.exact_tie
        )


class _StandingForItself(GraphOracle):
    """No build of the user's has come as far as this graph."""

    def whole(self, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        return self.verify(NONE, attempt)


class DecomposedOracle(_StandingForItself, FunctionalOracle):
    """A finer graph of the model or of a part of it."""

    def left(self, whole: Outcome) -> NodeSet:
        return NONE

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        return super().verify(fallback, attempt) if fallback else self.submit(probes.probe, None, attempt=attempt)


class UnquantizedOracle(_StandingForItself, FunctionalOracle):
    """The graph of a quantized model without its quantizers."""

    @property
    def is_users_graph(self) -> bool:
        return True

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        return super().verify(fallback, attempt) if fallback else self._in_place(self.everything, attempt)


class OriginalOracle(GraphOracle):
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
        return Lazy(lambda: Outcome(Status.UNKNOWN))

    def probe(self, nodes: NodeSet, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        return self._in_place(nodes - self.given, attempt, variant)

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        return self.probe(self.everything - fallback, attempt)


class RebuiltOracle(_StandingForItself, OriginalOracle):
    """Our copy of the graph of a model whose own build ends before it comes to any node."""

    @property
    def is_users_graph(self) -> bool:
        return True


@dataclass(frozen=True)
class Searched:
    """One graph's search. A later one holds an earlier one's culprits in PyTorch, and so has the last word."""

    oracle: GraphOracle
    evidence: SearchLog
    findings: Findings
