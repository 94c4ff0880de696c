"""What a search is given, what it may ask, and what it finds. Nodes are numbered in execution order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from trt_minimize.outcome import Outcome

T = TypeVar("T")
NodeSet = frozenset[int]


@dataclass(frozen=True)
class Topology:
    producers: Sequence[NodeSet]
    costs: Sequence[float]  # estimated build time
    families: Sequence[str]  # nodes of one family tend to fail together; "" is for those that fold to constants
    replaceable: NodeSet = frozenset()  # a split model may hold a stand-in for these, so its building clears nobody

    def neighbours(self, nodes: NodeSet) -> NodeSet:
        consumers = (node for node, producers in enumerate(self.producers) if not nodes.isdisjoint(producers))
        return frozenset(consumers).union(*(self.producers[node] for node in nodes)) - nodes

    def setting(self, nodes: NodeSet) -> Hashable:
        """The families at 0, 1 and 2 steps from `nodes`. One node of a repeated layer has the same in each."""
        near = self.neighbours(nodes)
        rings = nodes, near, self.neighbours(nodes | near)
        return tuple(frozenset(self.families[node] for node in ring) for ring in rings)


class Oracle(Protocol):
    """Answers come as futures, so that many can be asked at once. A new `attempt` is a new build of the same trial."""

    def whole(self, attempt: int = 0) -> Future[Outcome]:
        """Lower the model as the user would."""

    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]:
        """Lower each node on its own recorded inputs, all in one build. One outcome means that the build failed."""

    def probe(self, nodes: NodeSet, attempt: int = 0) -> Future[Outcome]:
        """Lower the nodes as one graph, on recorded inputs."""

    def probe_carrying(self, nodes: NodeSet) -> Future[Outcome]:
        """As `probe`, but on the outputs of the earlier such probes."""

    def verify(self, held: NodeSet, attempt: int = 0) -> Future[Outcome]:
        """Run the model with `held` in PyTorch and everything else lowered."""

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        """Whether `consumer`, lowered with `producers`, does to their outputs just what PyTorch would."""


class Progress:
    """Told how a hunt is going. This one keeps it to itself."""

    def step(self, doing: str, done: int = 0, total: int | None = None) -> None:
        pass

    def suspect(self, description: str) -> None:
        pass


@dataclass(frozen=True)
class Finding:
    nodes: NodeSet
    outcome: Outcome
    drift: bool = False
    support: NodeSet = frozenset()  # innocent nodes that must be lowered beside `nodes` for the failure to show

    @property
    def witness(self) -> NodeSet:
        """The set whose trial gave `outcome`."""
        return self.nodes | self.support


@dataclass
class Findings:
    """Filled in as the search goes, so that an interrupt keeps what was found."""

    whole: Outcome | None = None
    culprits: list[Finding] = field(default_factory=list)
    latent: list[Finding] = field(default_factory=list)
    unscanned: list[Finding] = field(default_factory=list)
    scanned: dict[int, Outcome] = field(default_factory=dict)
    complete: bool = False
    notes: list[str] = field(default_factory=list)


def nodes_of(findings: Iterable[Finding]) -> NodeSet:
    return frozenset(node for finding in findings for node in finding.nodes)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """As the graph has them, and as a report lists them."""
    return sorted(findings, key=lambda finding: sorted(finding.nodes))


def first_where(
    candidates: Sequence[T], ask: Callable[[T], Sequence[Future[Outcome]]], test: Callable[[Outcome], bool]
) -> int | None:
    """The index of the first candidate with an answer that passes `test`.

    All are asked at once and read in order, so the number of workers never changes the result.
    """
    asked = [ask(candidate) for candidate in candidates]
    try:
        return next((at for at, answers in enumerate(asked) if any(test(a.result()) for a in answers)), None)
    finally:
        for answers in asked:
            for answer in answers:
                answer.cancel()


def merge_tries(tries: Sequence[Outcome]) -> Outcome:
    """One outcome for several builds of a trial: a failure if any failed, with its rate if some did not."""
    failures = [outcome for outcome in tries if outcome.status.failed]
    if not failures:
        return tries[0]
    shown = max(failures, key=lambda outcome: outcome.spoils)
    return shown if len(failures) == len(tries) else replace(shown, rate=(len(failures), len(tries)))
