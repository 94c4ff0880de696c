"""What a search is given, and what it may ask. Nodes are numbered in execution order."""

from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from trt_minimize.outcome import Outcome

NodeSet = frozenset[int]
NONE: NodeSet = frozenset()


@dataclass(frozen=True)
class Topology:
    producers: Sequence[NodeSet]
    costs: Sequence[float]  # estimated build time
    families: Sequence[str]  # nodes of one family tend to fail together; "" is for those that fold to constants
    replaceable: NodeSet = NONE  # a cut may hold a stand-in for these, so its building clears nobody
    leads: NodeSet = NONE  # if there are any, the other nodes have been cleared in another form of the graph
    quantized: NodeSet = NONE  # each is a layer with its quantizers

    def neighbours(self, nodes: NodeSet) -> NodeSet:
        consumers = (node for node, producers in enumerate(self.producers) if not nodes.isdisjoint(producers))
        return frozenset(consumers).union(*(self.producers[node] for node in nodes)) - nodes

    def setting(self, nodes: NodeSet) -> Hashable:
        """The families at 0, 1 and 2 steps from `nodes`. One node of a repeated layer has the same in each."""
        near = self.neighbours(nodes)
        rings = nodes, near, self.neighbours(nodes | near)
        return tuple(frozenset(self.families[node] for node in ring) for ring in rings)


@dataclass(frozen=True)
class Ranking:
    order: Sequence[int]  # the nodes whose rounding matters, the most first
    error: float  # at the outputs, when that rounding is simulated
    left: Sequence[float] = ()  # the share of that error which remains without the first 1, 2, ... of `order`
    near_tie: str = ""
    exhaustive: bool = False  # no other node's rounding can matter


class Oracle(Protocol):
    """Answers come as futures, so that many can be asked at once. A new `attempt` is a new build of the same trial."""

    faithful: bool  # the graph that is searched is known to behave as the user's own build does

    def whole(self, attempt: int = 0) -> Future[Outcome]:
        """Build the model as the user would. This alone gives the verdict."""

    def left(self, whole: Outcome) -> NodeSet:
        """The nodes that the user's build leaves to PyTorch."""

    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]:
        """Lower each node on its own recorded inputs, all in one build. One outcome means that the build failed."""

    def probe(self, nodes: NodeSet, attempt: int = 0) -> Future[Outcome]:
        """Lower the nodes as one graph, on recorded inputs."""

    def probe_carrying(self, nodes: NodeSet) -> Future[Outcome]:
        """As `probe`, but on the outputs of the earlier such probes."""

    def verify(self, held: NodeSet, attempt: int = 0, in_parts: bool = True) -> Future[Outcome]:
        """Run the model with `held` in PyTorch and everything else lowered. With `in_parts`, in smaller builds."""

    def rank(self, errors: Mapping[int, float], failure: Outcome) -> Ranking | None:
        """What it does to the outputs that the lowered nodes have these errors by themselves. It costs no build."""

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        """Whether `consumer`, lowered with `producers`, does to their outputs just what PyTorch would."""


class Progress:
    """Told how a hunt is going. This one keeps it to itself."""

    stopped = False  # a signal or the time limit has ended a hunt

    def step(self, doing: str, done: int = 0, total: int | None = None) -> None:
        pass

    def suspect(self, description: str) -> None:
        pass
