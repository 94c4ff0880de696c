"""What no node shows alone: nodes that fail only together, failures that come and go, and drift."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.problem import (
    Finding,
    Findings,
    NodeSet,
    Oracle,
    Progress,
    Topology,
    first_where,
    merge_tries,
    nodes_of,
)
from trt_minimize.search.shrink import First, drop_each, narrow, shortest_prefix, shrink

_PROOF = 6  # builds that must all fail before several nodes are blamed: a flaky one alone can look like that
_FLAKY_TRIES = 8  # builds before a flaky fault is taken to be absent


def matching(oracle: Oracle, held: NodeSet) -> First:
    """Finds the first set of nodes that makes the model match when it joins `held`."""
    return lambda sets: first_where(sets, lambda more: [oracle.verify(held | more)], lambda o: o.status.right)


class Digger:
    def __init__(self, topology: Topology, oracle: Oracle, progress: Progress, found: Findings) -> None:
        self._topology, self._oracle, self._progress, self._found = topology, oracle, progress, found

    def dig(self, scope: Sequence[int], held: NodeSet, failure: Outcome) -> Finding | None:
        """One more reason for `failure`, the model's outcome with `held` in PyTorch, or None if none is in scope."""
        nodes = [node for node in scope if node not in held]
        if not nodes or not failure.status.failed:
            return None
        first = self._failing(failure.status, tries=1)
        region = narrow(nodes, first)
        if len(region) == len(nodes):  # nothing has shown yet that the failure repeats
            self._oracle.probe(frozenset(nodes))  # asked for below, and as large a build as the repeat
            if (repeated := merge_tries([failure, self._oracle.verify(held, attempt=1).result()])).rate:
                return self._dig_flaky(nodes, repeated)
            if first([frozenset(nodes)]) is None:
                return self._drift(nodes, held, failure)

        region = region[: shortest_prefix(region, first)]
        producers = frozenset(region[:-1])
        if failure.status is Status.MISMATCH and producers and self._oracle.only_rounds(producers, region[-1]):
            return self._drift(nodes, held, failure)
        culprit = shrink(region, first, self._topology)
        outcome = self._tried(culprit, _PROOF)
        return self._dig_flaky(region, outcome) if outcome.rate else self._blame(culprit, outcome)

    def _blame(self, witness: NodeSet, outcome: Outcome) -> Finding:
        """Every node of `witness` is needed for this outcome, but some may only set the stage for the fault."""
        nodes = witness
        if outcome.status.broke:  # without such a node, the same fault may give a wrong result instead
            first = self._failing(Status.MISMATCH, tries=1)
            nodes = drop_each(witness, first)
        elif untried := witness & nodes_of(self._found.unscanned):  # the others are known to be right alone
            nodes = untried
        return Finding(nodes, outcome, support=witness - nodes)

    def _dig_flaky(self, nodes: Sequence[int], failure: Outcome) -> Finding | None:
        """A pass proves little now, so each question is asked many times."""
        first = self._failing(failure.status, _FLAKY_TRIES)
        region = narrow(nodes, first)
        if len(region) < len(nodes) or self._fails_again(frozenset(nodes), failure.status):
            culprit = shrink(region[: shortest_prefix(region, first)], first, self._topology)
            if self._fails_again(culprit, failure.status):
                return Finding(culprit, self._tried(culprit, _FLAKY_TRIES))
        self._found.notes.append("The failure is flaky, and too rare to be traced to any node.")
        if self._found.whole and not self._found.culprits:
            self._found.whole = replace(self._found.whole, rate=self._found.whole.rate or failure.rate)
        return None

    def _fails_again(self, nodes: NodeSet, status: Status) -> bool:
        attempts = range(1, _FLAKY_TRIES)
        return (
            first_where(attempts, lambda at: [self._oracle.probe(nodes, at)], lambda o: o.status is status) is not None
        )

    def _drift(self, nodes: Sequence[int], held: NodeSet, failure: Outcome) -> Finding | None:
        """Rounding adds up. Name the shortest run of nodes, from either end, that PyTorch must take for a match."""
        self._progress.step("finding where the error grows")
        tries = [self._oracle.verify(held, attempt) for attempt in range(1, _PROOF)]
        if (repeated := merge_tries([failure, *(each.result() for each in tries)])).rate:
            return self._dig_flaky(nodes, repeated)
        if failure.status is not Status.MISMATCH or not self._oracle.verify(held.union(nodes)).result().status.right:
            return None
        first = matching(self._oracle, held)
        backwards = nodes[: shortest_prefix(nodes, first)][::-1]
        return Finding(frozenset(backwards[: shortest_prefix(backwards, first)]), failure, drift=True)

    def _failing(self, status: Status, tries: int) -> First:
        """Finds the first set of nodes that fails in this way. A wrong value counts only if it reaches the outputs."""

        def ask(nodes: NodeSet) -> list[Future[Outcome]]:
            return [self._oracle.probe(nodes, attempt) for attempt in range(tries)]

        return lambda sets: first_where(sets, ask, lambda o: o.status is status and (status.broke or o.spoils))

    def _tried(self, nodes: NodeSet, times: int) -> Outcome:
        tries = [self._oracle.probe(nodes, attempt) for attempt in range(times)]
        return merge_tries([each.result() for each in tries])
