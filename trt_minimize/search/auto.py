"""The default strategy: scan, verify, and dig for more until the model matches."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.dig import Digger, matching
from trt_minimize.search.problem import (
    Finding,
    Findings,
    NodeSet,
    Oracle,
    Progress,
    Topology,
    in_order,
    merge_tries,
    nodes_of,
)
from trt_minimize.search.scan import scan
from trt_minimize.search.shrink import shortest_prefix, shrink

_REPEATS = 3  # builds of a result that is in doubt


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
        self._digger = Digger(topology, oracle, progress, self.found)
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
        if status is Status.UNKNOWN:
            self.found.unscanned.append(finding)
        elif status.failed:
            self._on_suspect(finding)
            (self.found.culprits if status.broke or finding.outcome.spoils else self.found.latent).append(finding)

    def settle(self, dig: bool) -> None:
        """Get the verdict and prove the list complete. With `dig`, search on for as long as it is not.

        Each turn of the loop holds more nodes in PyTorch, or drops for good suspects that only fail when cut out.
        """
        found = self.found
        for findings in (found.culprits, found.latent, found.unscanned):
            findings[:] = in_order(findings)
        if not self._whole.done() and not any(each.outcome.status.broke for each in found.culprits):
            held = nodes_of(found.culprits)  # the likely next questions need not wait for the verdict
            for lowered in ([], *self._wrong_in_groups()):
                self._oracle.verify(held - nodes_of(lowered))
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
        groups = self._wrong_in_groups()
        obstacles: NodeSet = frozenset()  # nodes that break a split model although the whole one builds
        while True:
            self._progress.step("verifying")
            held = nodes_of(found.culprits) | obstacles
            if self._outcome(held).status.right or self._promote_latent(held):
                if self._drop_invalid_cuts(unproven, obstacles) or self._drop_harmless(groups, obstacles):
                    continue
                found.complete = not obstacles
                return
            self._progress.step("looking for nodes that fail together")
            held |= nodes_of(found.latent)
            finding = self._digger.dig(self._scope, held, self._outcome(held)) if dig else None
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

    def _outcome(self, held: NodeSet) -> Outcome:
        """How the model does with `held` in PyTorch."""
        assert self.found.whole
        return self._oracle.verify(held).result() if held else self.found.whole

    def _promote_latent(self, held: NodeSet) -> bool:
        """Faults that are harmless one by one may not be together. Blame as few of them as make the model match."""
        latent = self.found.latent
        if not latent or not self._outcome(held | nodes_of(latent)).status.right:
            return False
        ranked = sorted(latent, key=lambda f: f.outcome.gap.severity if f.outcome.gap else (True, 0.0), reverse=True)

        def first(sets: Sequence[NodeSet]) -> int | None:
            return matching(self._oracle, held)([nodes_of(ranked[at] for at in chosen) for chosen in sets])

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

    def _wrong_in_groups(self) -> list[list[Finding]]:
        """The culprits that give a wrong value on every run, with like ones in like places together."""
        groups = defaultdict(list)
        for finding in self.found.culprits:
            if finding.outcome.status is Status.MISMATCH and not finding.outcome.rate:
                groups[self._topology.setting(finding.nodes)].append(finding)
        return list(groups.values())

    def _drop_harmless(self, groups: list[list[Finding]], obstacles: NodeSet) -> bool:
        """Nodes that are wrong when cut out may be right in place. Returns whether a group of them went.

        One verification for each group, and none if there is only one: the verdict is its proof.
        """
        held = nodes_of(self.found.culprits) | obstacles
        answers = [(group, self._oracle.verify(held - nodes_of(group))) for group in groups]
        for group, answer in answers:
            groups.remove(group)
            if (rest := held - nodes_of(group)) and answer.result().status.right:
                tries = [self._oracle.verify(rest, attempt) for attempt in range(1, _REPEATS)]
                if all(each.result().status.right for each in tries):
                    self.found.culprits = [each for each in self.found.culprits if each not in group]
                    self.found.latent += group
                    return True
        return False
