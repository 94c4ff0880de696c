"""What the passes have asked and proposed. They only add to it, and `findings_of` says what it means."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from trt_minimize.outcome import TRIES, Effect, Outcome, Status, merge_tries
from trt_minimize.search.problem import NONE, NodeSet, Oracle, Topology

T = TypeVar("T")
Kind = Literal["whole", "probe", "verify", "reproduce"]  # the oracle's methods


@dataclass(frozen=True)
class Suspect:
    """Nodes that a pass has seen fail."""

    nodes: NodeSet
    outcome: Outcome
    source: Literal["scan", "traversal", "interaction", "drift", "quantization"] = "scan"
    support: NodeSet = NONE  # innocent nodes that must be lowered beside `nodes` for the failure to show

    @property
    def witness(self) -> NodeSet:
        """The set whose trial gave `outcome`."""
        return self.nodes | self.support

    @property
    def is_non_finite(self) -> bool:
        return self.outcome.gap is not None and self.outcome.gap.metric == "non_finite"

    @property
    def drift(self) -> bool:
        """No node is wrong, so the failure shows only at the model's outputs."""
        return self.source in ("drift", "quantization")


@dataclass
class SearchLog:
    topology: Topology
    answers: dict[tuple[Kind, NodeSet], dict[int, Outcome]] = field(default_factory=lambda: defaultdict(dict))
    scanned: dict[int, Outcome] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)  # a later one replaces an earlier one of the same nodes
    left: NodeSet = NONE  # the nodes that the user's build leaves to PyTorch
    region: NodeSet = NONE  # the least set of nodes that an unfinished pass has seen fail
    ranking: Sequence[int] = ()  # the nodes whose rounding matters, the most first
    explained: frozenset[str] = frozenset()  # the signatures of culprits that another search has found
    finished: bool = False

    def outcome(self, kind: Kind, nodes: NodeSet = NONE) -> Outcome | None:
        """What all the tries of a trial showed, if there were any.

        Values on a quantization boundary excuse an error only if every node that was lowered is right.
        """
        seen = self._as_seen(kind, nodes)
        if seen is None or seen.status is not Status.MATCH or not (seen.gap and seen.gap.unexcused):
            return seen
        lowered = nodes if kind == "probe" else self.scanned.keys() - nodes - self.left
        if not any(self._is_wrong(node, seen.gap.unexcused.allowed or 0) for node in lowered):
            return seen
        return replace(seen, status=Status.MISMATCH, gap=seen.gap.unexcused, effect=Effect())

    def signatures(self, failure: Outcome) -> set[str]:
        """Its own, and those of other builds of a graph that gave it. A compiler's error may differ each time."""
        found = {failure.signature}
        for tries in (each for each in self.answers.values() if len(each) > 1):
            errors = {each.signature for each in tries.values() if each.status is Status.ERROR}
            if failure.signature in errors:
                found |= errors
        return found

    def _as_seen(self, kind: Kind, nodes: NodeSet) -> Outcome | None:
        tries = self.answers.get((kind, nodes))
        return merge_tries([tries[attempt] for attempt in sorted(tries)]) if tries else None

    def _is_wrong(self, node: int, limit: float) -> bool:
        """Whether it is wrong alone, and has never been right among its neighbours without that excuse."""
        alone = self._as_seen("probe", frozenset([node])) or self.scanned.get(node)
        if alone is None or alone.status is not Status.MISMATCH:
            return False
        if node not in self.topology.quantized and alone.effect.size <= limit:  # it hardly moves the outputs
            return False
        among = (self._as_seen(kind, nodes) for kind, nodes in self.answers if kind == "probe" and node in nodes)
        return not any(each and each.status.right and not (each.gap and each.gap.unexcused) for each in among)


class Asker:
    """Puts questions to the oracle, and adds each answer to the evidence when it is read.

    Questions are asked in batches and read in order, so the number of workers never changes the evidence.
    """

    def __init__(self, oracle: Oracle, evidence: SearchLog) -> None:
        self.oracle, self.evidence, self.topology = oracle, evidence, evidence.topology
        self.started: list[Future[Any]] = []

    def start(self, kind: Kind, nodes: NodeSet = NONE, tries: int = 1) -> list[Future[Outcome]]:
        """Have the trial built, ahead of the time when its answer is needed."""
        if kind == "whole":
            return [self.oracle.whole(attempt) for attempt in range(tries)]
        trial = self.oracle.probe if kind == "probe" else self.oracle.verify
        answers = [self.oracle.reproduce(nodes)] if kind == "reproduce" else [trial(nodes, at) for at in range(tries)]
        self.started += answers
        return answers

    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]:
        self.started.append(answer := self.oracle.scan(pack))
        return answer

    def withdraw(self) -> None:
        """Drop the trials that no worker has begun. One that is asked for again is started again."""
        while self.started:
            self.started.pop().cancel()

    def wait(self, answer: Future[T]) -> T:
        return answer.result()

    def ask(self, kind: Kind, nodes: NodeSet = NONE, tries: int = 1) -> Outcome:
        for attempt, answer in enumerate(self.start(kind, nodes, tries)):
            self.evidence.answers[kind, nodes][attempt] = self.wait(answer)
        outcome = self.evidence.outcome(kind, nodes)
        assert outcome
        return outcome

    def repeat(self, kind: Kind, nodes: NodeSet = NONE) -> Outcome:
        return self.ask(kind, nodes, TRIES)

    def first(self, kind: Kind, sets: Sequence[NodeSet], test: Callable[[Outcome], bool], tries: int = 1) -> int | None:
        """The index of the first set whose outcome passes `test`."""
        started = [answer for nodes in sets for answer in self.start(kind, nodes, tries)]
        try:
            return next((at for at, nodes in enumerate(sets) if test(self.ask(kind, nodes, tries))), None)
        finally:
            for answer in started:
                answer.cancel()


def nodes_of(suspects: Iterable[Suspect]) -> NodeSet:
    return frozenset(node for suspect in suspects for node in suspect.nodes)
