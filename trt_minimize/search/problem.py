"""What a search is given, and what it may ask. Nodes are numbered in execution order."""

import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from trt_minimize.outcome import Outcome

NodeSet = frozenset[int]
NONE: NodeSet = frozenset()
_SEGMENTS, _SEGMENT_COST = (7, 16), 200.0  # the least and the most of them


@dataclass(frozen=True)
class Topology:
    producers: Sequence[NodeSet]
    costs: Sequence[float]  # estimated build time
    families: Sequence[str]  # nodes of one family tend to fail together; "" is for those that fold to constants
    replaceable: NodeSet = NONE  # a cut may hold a stand-in for these, so its building clears nobody
    leads: NodeSet = NONE  # if there are any, the other nodes have been cleared in another form of the graph
    quantized: NodeSet = NONE  # each is a layer with its quantizers
    labels: Sequence[tuple[str, str]] = ()  # the module and the name of each node

    def named_in(self, message: str) -> list[int]:
        """The nodes that a backend's message may speak of. It knows their modules, but may have renumbered them."""
        modules, names = set(re.findall(r"([\w.]+)/\w", message)), set(re.findall(r"[/%](\w+)", message))
        inside = [at for at, (module, _) in enumerate(self.labels) if module in modules]
        return inside or [at for at, (_, name) in enumerate(self.labels) if name in names]

    def ancestors(self, node: int) -> list[int]:
        """The node, and then those that its value depends on, the nearest first."""
        found, ring = {node: None}, {node}
        while ring := {producer for each in ring for producer in self.producers[each]} - found.keys():
            found |= dict.fromkeys(sorted(ring, reverse=True))
        return list(found)

    def neighbours(self, nodes: NodeSet) -> NodeSet:
        consumers = (node for node, producers in enumerate(self.producers) if not nodes.isdisjoint(producers))
        return frozenset(consumers).union(*(self.producers[node] for node in nodes)) - nodes

    @cached_property
    def segments(self) -> list[NodeSet]:
        """Overlapping runs of nodes of about equal cost, which cover the graph."""
        before = list(itertools.accumulate(self.costs, initial=0.0))
        count = min(max(_SEGMENTS[0], before[-1] // _SEGMENT_COST), _SEGMENTS[1])
        by_share = itertools.groupby(range(len(self.costs)), key=lambda at: before[at] * count // before[-1])
        runs = [list(run) for _, run in by_share]
        return [frozenset(a + b[: max(4, len(b) // 4)]) for a, b in zip(runs, [*runs[1:], []], strict=True)]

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

    @property
    def is_users_graph(self) -> bool:
        """Whether the user's own build is a build of the very graph that is searched."""

    @property
    def allows_reproduction(self) -> bool:
        """Whether that may take the place of a second build of the whole model."""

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

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        """Run the model with `fallback` in PyTorch and everything else lowered."""

    def reproduce(self, nodes: NodeSet) -> Future[Outcome]:
        """It matches if the model with only `nodes` lowered gives the wrong outputs of the user's own build."""

    def rank(self, errors: Mapping[int, float], failure: Outcome) -> Ranking | None:
        """What it does to the outputs that the lowered nodes have these errors by themselves. It costs no build."""

    def wrong_fusions(self) -> Sequence[NodeSet]:
        """Nodes that the backend says it joins into one layer, and that seem wrong together. They only steer."""

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        """Whether `consumer`, lowered with `producers`, does to their outputs just what PyTorch would."""


class Progress:
    """Told how a hunt is going. This one keeps it to itself."""

    def step(self, doing: str, done: int = 0, total: int | None = None) -> None:
        pass

    def suspect(self, description: str) -> None:
        pass

    def verdict(self, line: str) -> None:
        """It may come from any thread."""
