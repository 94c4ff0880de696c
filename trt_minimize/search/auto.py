"""The default strategy: scan, verify, and look for interactions and drift until the model matches."""

from collections.abc import Callable, Sequence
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
from trt_minimize.search.scan import scan
from trt_minimize.search.shrink import First, drop_each, narrow, shortest_prefix, shrink

_REPEATS = 3  # builds of a result that is in doubt
_PROOF = 6  # builds that must all fail before several nodes are blamed: a flaky one alone can look like that
_FLAKY_TRIES = 8  # builds before a flaky fault is taken to be absent


class Search:
    """One search, over the nodes in `scope`. Whatever ends it, `found` holds what it had."""

    def __init__(
        self,
        topology: Topology,
        oracle: Oracle,
        scope: Sequence[int],
        progress: Progress,
        on_suspect: Callable[[Finding], None] = lambda _: None,
    ) -> None:
        self.found = Findings()
        self._topology, self._oracle, self._scope = topology, oracle, scope
        self._progress, self._on_suspect = progress, on_suspect
        self._whole = oracle.whole()

    def auto(self) -> None:
        for done, (node, outcome) in enumerate(scan(self._scope, self._topology, self._oracle), 1):
            self._progress.step("scanning nodes", done, len(self._scope))
            self.found.scanned[node] = outcome
            self.add(Finding(frozenset([node]), outcome))
        self.settle(dig=True)

    def add(self, finding: Finding) -> None:
        """File a set of nodes by the outcome that it has alone."""
        status = finding.outcome.status
        if status is Status.INVALID:
            self.found.unscanned.append(finding)
        elif status.failed:
            self._on_suspect(finding)
            (self.found.culprits if status.broke or finding.outcome.spoils else self.found.latent).append(finding)

    def settle(self, dig: bool) -> None:
        """Get the verdict and prove the list complete. With `dig`, search on for as long as it is not.

        Each turn of the loop holds more nodes in PyTorch, or drops for good a suspect that only fails when cut out.
        """
        found = self.found
        for findings in (found.culprits, found.latent, found.unscanned):
            findings.sort(key=lambda finding: min(finding.nodes))
        if not self._whole.done() and not any(each.outcome.status.broke for each in found.culprits):
            self._oracle.verify(nodes_of(found.culprits))  # the likely next question need not wait for the verdict
        self._progress.step("compiling the whole model")
        found.whole = self._whole.result()
        alarming = any(each.outcome.spoils or each.outcome.status is Status.CRASH for each in found.culprits)
        if found.whole.status is Status.MATCH and alarming:  # the match may have been luck
            tries = [self._oracle.whole(attempt) for attempt in range(_REPEATS)]
            found.whole = merge_tries([each.result() for each in tries])
        self.reconcile()
        if not found.whole.status.failed:
            found.complete = found.whole.status is Status.MATCH
            return

        if dig:
            self._scan_in_place()
        unproven = [f for f in found.culprits if f.outcome.status.broke and not f.nodes <= self._topology.replaceable]
        obstacles: NodeSet = frozenset()  # nodes that break a split model although the whole one builds
        while True:
            self._progress.step("verifying")
            held = nodes_of(found.culprits) | obstacles
            if self._matches(held) or self._promote_latent(held):
                if self._drop_invalid_cuts(unproven, obstacles):
                    continue
                found.complete = not obstacles
                return
            self._progress.step("looking for nodes that fail together")
            finding = self._dig(held | nodes_of(found.latent)) if dig else None
            if finding is None:
                return
            found.unscanned = [each for each in found.unscanned if not each.nodes <= finding.nodes]
            if finding.outcome.status.broke and not found.whole.status.broke:
                obstacles |= finding.nodes
                found.unscanned.append(finding)
                found.notes.append("The list could not be verified with every other node lowered: see `unscanned`.")
            else:
                self._on_suspect(finding)
                found.culprits.append(finding)

    def reconcile(self) -> None:
        """Bring the suspects in line with the verdict, if it is in. The whole model alone decides that."""
        found = self.found
        if found.whole is None and self._whole.done() and not self._whole.cancelled() and not self._whole.exception():
            found.whole = self._whole.result()
        if found.whole is None:
            return
        for finding in list(found.culprits):
            if finding.outcome.status.broke and not found.whole.status.broke:
                found.culprits.remove(finding)
                found.unscanned.append(finding)  # it builds inside the model
            elif not found.whole.status.failed:
                found.culprits.remove(finding)
                found.latent.append(finding)

    def _scan_in_place(self) -> None:
        """Try again, between their neighbours, the nodes that cannot be built alone."""
        found = self.found
        right = frozenset(node for node, outcome in found.scanned.items() if outcome.status.right)
        tries = []
        for finding in found.unscanned:
            support = self._topology.neighbours(finding.nodes) & right
            tries.append((finding, support, self._oracle.probe(finding.nodes | support)))
        for finding, support, answer in tries:
            outcome = answer.result()
            if outcome.status is Status.MISMATCH and self._oracle.probe(support).result().status.right:
                found.unscanned.remove(finding)
                self.add(Finding(finding.nodes, outcome, support=support))

    def _matches(self, held: NodeSet) -> bool:
        assert self.found.whole
        return (self._oracle.verify(held).result() if held else self.found.whole).status.right

    def _matching(self, held: NodeSet) -> First:
        """Finds the first set of nodes that makes the model match when it joins `held`."""
        return lambda sets: first_where(sets, lambda more: [self._oracle.verify(held | more)], lambda o: o.status.right)

    def _promote_latent(self, held: NodeSet) -> bool:
        """Faults that are harmless one by one may not be together. Blame as few of them as make the model match."""
        latent = self.found.latent
        if not latent or not self._matches(held | nodes_of(latent)):
            return False
        ranked = sorted(latent, key=lambda f: f.outcome.gap.severity if f.outcome.gap else (True, 0.0), reverse=True)
        matching = self._matching(held)

        def first(sets: Sequence[NodeSet]) -> int | None:
            return matching([nodes_of(ranked[at] for at in chosen) for chosen in sets])

        for at in shrink(range(shortest_prefix(range(len(ranked)), first)), first):
            latent.remove(ranked[at])
            self.found.culprits.append(ranked[at])
        return True

    def _drop_invalid_cuts(self, unproven: list[Finding], obstacles: NodeSet) -> bool:
        """A node that cannot be built alone is a culprit only if it also breaks the model. Returns whether one went."""
        held = nodes_of(self.found.culprits) | obstacles
        answers = [(finding, self._oracle.verify(held - finding.nodes)) for finding in unproven]
        for finding, answer in answers:
            unproven.remove(finding)
            if (status := answer.result().status).right or status is Status.MISMATCH:
                self.found.culprits.remove(finding)
                self.found.unscanned.append(finding)
                return True
        return False

    def _dig(self, held: NodeSet) -> Finding | None:
        """One more reason why the model fails with `held` in PyTorch, or None if there is none to be had in scope."""
        assert self.found.whole
        failure = self._oracle.verify(held).result() if held else self.found.whole
        nodes = [node for node in self._scope if node not in held]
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
        elif untried := witness & nodes_of(self.found.unscanned):  # the others are known to be right alone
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
        self.found.notes.append("The failure is flaky, and too rare to be traced to any node.")
        if self.found.whole and not self.found.culprits:
            self.found.whole = replace(self.found.whole, rate=self.found.whole.rate or failure.rate)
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
        if failure.status is not Status.MISMATCH or not self._matches(held.union(nodes)):
            return None
        matching = self._matching(held)
        backwards = nodes[: shortest_prefix(nodes, matching)][::-1]
        return Finding(frozenset(backwards[: shortest_prefix(backwards, matching)]), failure, drift=True)

    def _failing(self, status: Status, tries: int) -> First:
        """Finds the first set of nodes that fails in this way. A wrong value counts only if it reaches the outputs."""

        def ask(nodes: NodeSet) -> list[Future[Outcome]]:
            return [self._oracle.probe(nodes, attempt) for attempt in range(tries)]

        return lambda sets: first_where(sets, ask, lambda o: o.status is status and (status.broke or o.spoils))

    def _tried(self, nodes: NodeSet, times: int) -> Outcome:
        tries = [self._oracle.probe(nodes, attempt) for attempt in range(times)]
        return merge_tries([each.result() for each in tries])
