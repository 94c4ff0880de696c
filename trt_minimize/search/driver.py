"""The order of the passes: scan, verify, and look for more until the model matches."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.copies import find_copies
from trt_minimize.search.findings import Findings, context, findings_of, is_reproduced, standing, without_search
from trt_minimize.search.interactions import find_cause, start_finding_cause
from trt_minimize.search.log import Asker, SearchLog, Suspect, nodes_of
from trt_minimize.search.necessity import (
    check_necessity,
    in_doubt,
    is_flaky,
    like_groups,
    start_in_context,
    start_necessity,
    try_in_context,
)
from trt_minimize.search.problem import NONE, NodeSet, Oracle, Progress, Topology
from trt_minimize.search.quantization import Simulator, find_lossy_layers
from trt_minimize.search.same_failure import check_same_failure, start_reproducing
from trt_minimize.search.scan import scan
from trt_minimize.search.speculation import speculating


class Search:
    """One search, over the nodes in `scope`. Whatever ends it, `findings` says what its evidence shows.

    `on_hidden` hears of culprits that are being verified, if their failure hides the model's outputs.
    """

    def __init__(
        self,
        topology: Topology,
        oracle: Oracle,
        scope: Sequence[int],
        progress: Progress,
        on_tried: Callable[[NodeSet, Outcome], None] = lambda *_: None,
        on_hidden: Callable[[Findings], None] = lambda _: None,
    ) -> None:
        self.evidence = SearchLog(topology)
        self._asker = Asker(oracle, self.evidence)
        self._scope, self._progress, self._on_tried = scope, progress, on_tried
        self._on_hidden = on_hidden
        (self._whole,) = self._asker.start("whole")

    def findings(self) -> Findings:
        if self._whole.done() and not self._whole.cancelled() and not self._whole.exception():
            self._read_verdict()
        return findings_of(self.evidence)

    def auto(self, first: Collection[int] | None = None) -> None:
        """Scan the nodes in scope, or only those in `first`, and search on until the model matches."""
        self.begin(first)
        self.finish(first, scan_rest=False)

    def begin(self, first: Collection[int] | None) -> None:
        """The part of `auto` that ends with the verdict."""
        self._scan([node for node in self._scope if first is None or node in first])

    def finish(self, first: Collection[int] | None, scan_rest: bool) -> None:
        """With `scan_rest`, the other nodes are scanned too, if those in `first` do not explain it all."""
        if rest := [node for node in self._scope if scan_rest and node not in self.evidence.scanned]:
            self._settle(search_on=False)
            if first and not self._is_settled() and (together := self._asker.ask("probe", frozenset(first))).visible:
                self._add(find_cause(sorted(first), NONE, together, self._asker))
                self._settle(search_on=False)
            if not self._is_settled():
                self.evidence.finished = False
                self._scan(rest)
        self._settle(search_on=True)

    def _is_settled(self) -> bool:
        return findings_of(self.evidence).is_settled

    def _scan(self, nodes: Sequence[int]) -> None:
        early = True
        for done, (node, outcome) in enumerate(scan(nodes, self._asker, cache(partial(self._needs_scan, nodes))), 1):
            self._progress.step("scanning nodes", done, len(nodes))
            self.evidence.scanned[node] = outcome
            if outcome.status.failed:
                self._propose(Suspect(frozenset([node]), outcome))
                continue
            self._on_tried(frozenset([node]), outcome)
            if early and (families := {self._family(each.nodes) for each in self.evidence.suspects}):
                # Like nodes share a pack, so the first suspects are often all of them.
                if early := self._family([node]) in families:
                    continue
                self._speculate()
        self._speculate()
        if len(nodes) == len(self._scope) and not (self.evidence.suspects or self.evidence.topology.leads):
            self._progress.step("compiling the whole model")
            with speculating(self._asker, self._whole) as asker:
                start_finding_cause(self._scope, asker)
        self._get_verdict()
        self._confirm()

    def _needs_scan(self, nodes: Sequence[int]) -> bool:
        """Not if the model plainly matches. The scan's builds go on until that is known."""
        with speculating(self._asker, self._whole) as asker:
            list(scan(nodes, asker))
        return without_search(self._whole.result()).status is not Status.MATCH

    def check(self, suspects: Iterable[Suspect]) -> None:
        """Verify the suspects of a classic traversal, and look for no others."""
        for suspect in suspects:
            self._propose(suspect)
        self._get_verdict()
        self._settle(search_on=False)

    def attribute_loss(self, simulator: Simulator, wants_room: bool) -> None:
        """Find the layers that must stay unquantized: those that do not build, and those that cost the metric.

        A wrong value of the backend is not looked for, since the reference has no quantizers.
        """
        self._get_verdict()
        rest, refused = self._whole.result(), NONE
        if rest.status in (Status.ERROR, Status.CRASH) and (refused := self._refused(simulator.layers)):
            rest = self._asker.ask("verify", refused)
        if rest.status is Status.MISMATCH:
            for suspect in find_lossy_layers(simulator, refused, self._asker, self._progress, wants_room):
                self._propose(suspect)
        if refused:
            self._settle(search_on=False)
        self.evidence.finished = True

    def _refused(self, layers: Sequence[NodeSet]) -> NodeSet:
        layer_of = {node: layer for layer in layers for node in layer}
        for done, (node, outcome) in enumerate(scan(sorted(layer_of), self._asker), 1):
            self._progress.step("building each quantized layer", done, len(layer_of))
            if outcome.status.broke:
                self._propose(Suspect(layer_of[node], outcome))
        return nodes_of(self.evidence.suspects)

    def _family(self, nodes: Collection[int]) -> str:
        return self.evidence.topology.families[min(nodes)]

    def _propose(self, suspect: Suspect) -> None:
        self.evidence.suspects.append(suspect)
        self.evidence.region = NONE
        self._on_tried(suspect.nodes, suspect.outcome)

    def _speculate(self) -> None:
        """Start the likely next trials, which need not wait for the verdict."""
        visible = [each for each in standing(self.evidence) if each.outcome.visible]
        if self._whole.done() and not self._whole.result().status.failed:
            return
        only_wrong = visible and not any(each.outcome.status.broke for each in visible)
        if only_wrong and not start_reproducing(visible, self._asker):
            self._asker.start("verify", nodes_of(visible))
            if not self._asker.oracle.is_users_graph:
                self._asker.start("reproduce", nodes_of(visible))
            start_necessity(visible, self._asker, nodes_of(visible))
        if only_wrong and any(each.is_non_finite for each in visible):
            self._on_hidden(Findings(culprits=visible, fallback=nodes_of(visible)))
        for each in visible:
            self._asker.start("probe", each.witness)
        start_in_context(in_doubt(visible, self._asker), self._asker)

    def _read_verdict(self) -> None:
        self.evidence.left = self._asker.oracle.left(self._asker.ask("whole"))

    def _get_verdict(self) -> None:
        """A match may be luck. It is repeated if a suspect that would spoil it does not fail on every build alone."""
        self._progress.step("compiling the whole model")
        self._read_verdict()
        if self._whole.result().status is Status.MATCH:
            self._asker.withdraw()
            alarming = [
                each
                for each in standing(self.evidence)
                if each.outcome.visible and each.outcome.status is not Status.ERROR
                if not each.nodes <= self.evidence.left
            ]
            if any(self._comes_and_goes(group) for group in like_groups(alarming, self._asker)):
                self._asker.repeat("whole")

    def _comes_and_goes(self, group: list[Suspect]) -> bool:
        return is_flaky(group, self._asker) or not self._asker.ask("probe", group[0].witness).status.failed

    def _confirm(self) -> None:
        """Try alone each node that was wrong in a pack and may be listed. If it is right, try it again."""
        found = findings_of(self.evidence)
        listed = [each.witness for each in (*found.culprits, *found.latent, *found.undecided)]
        for nodes in listed:
            self._asker.start("probe", nodes)
        for nodes in listed:
            if self._asker.ask("probe", nodes).status.right:
                self._asker.repeat("probe", nodes)

    def _settle(self, search_on: bool) -> None:
        """Each turn adds a suspect, clears one, or is the last."""
        whole = self.evidence.outcome("whole")
        assert whole
        if whole.status is Status.TIMEOUT and findings_of(self.evidence).whole is None and search_on:
            self._add(find_cause(self._scope, NONE, whole, self._asker))
        if self.evidence.explained and whole.status.failed:  # so the user's build says nothing of these suspects
            self._asker.ask("verify", NONE)
        if search_on and whole.status.failed:
            self._scan_in_context()
            self._search_ahead(whole)
        while (found := findings_of(self.evidence)).whole and found.whole.status.failed:
            self._progress.step("verifying")
            if not (self._verify(found) or (search_on and self._search_on(findings_of(self.evidence)))):
                break
        latent = findings_of(self.evidence).latent
        try_in_context([each for each in latent if each.outcome.effect.on_readers], self._asker)
        self.evidence.finished = True

    def _search_ahead(self, whole: Outcome) -> None:
        """If no node fails alone as the model does, look for the cause while the graph is built whole to check it."""
        seen = {each.outcome.status for each in self.evidence.suspects}
        is_unexplained = whole.status not in seen if whole.status is Status.CRASH else not (whole.status.broke or seen)
        if is_unexplained and not (whole.rate or self.evidence.topology.leads):
            self._progress.step("looking for nodes that fail together")
            self._asker.start("verify", NONE)
            suspect = find_cause(self._scope, NONE, whole, self._asker)
            if self._asker.ask("verify", NONE).status.failed:
                self._add(suspect)

    def _verify(self, found: Findings) -> bool:
        """Run the suspects in PyTorch, and test that each is needed. Returns whether that changed who they are."""
        asker = self._asker
        for trial in start_reproducing(found.culprits, asker):
            if asker.ask(*trial).status is Status.UNKNOWN:
                break
        if is_reproduced(self.evidence, found.fallback):
            try_in_context(in_doubt(found.culprits, asker), asker)
            return False
        asker.start("verify", found.fallback)
        if not found.unexplained and found.culprits:
            start_necessity(found.culprits, asker, found.fallback)
            if found.whole and found.whole.hides_outputs:
                self._on_hidden(found)
        start_in_context(in_doubt(found.culprits, asker), asker)
        is_unexplained = not (found.fallback or self.evidence.explained)
        if found.whole and found.whole.rate and is_unexplained and asker.ask("verify", NONE).status.right:
            asker.repeat("verify", NONE)  # not every build may have the fault
        if asker.ask("verify", found.fallback).status is Status.MISMATCH and found.latent:
            asker.ask(
                "verify", found.fallback | nodes_of(found.latent)
            )  # harmless one by one, they may not be together
        if (now := findings_of(self.evidence)).matched:
            check_necessity(now, asker)
        if (now := findings_of(self.evidence)).matched and now.culprits:
            check_same_failure(now, asker)
        return findings_of(self.evidence).fallback != found.fallback

    def _search_on(self, found: Findings) -> bool:
        """Look for the cause of a failure that no suspect explains. Returns whether there is a new suspect."""
        if found.unexplained:  # the graph that is searched may fail with another message than the user's build
            self._asker.ask("verify", NONE)
        if findings_of(self.evidence).unexplained and self._find_cause(NONE):
            return True
        return not found.matched and self._find_cause(found.fallback | nodes_of(found.latent))

    def _find_cause(self, fallback: NodeSet) -> bool:
        self._progress.step("looking for nodes that fail together")
        failure, nodes = self._asker.ask("verify", fallback), [node for node in self._scope if node not in fallback]
        return failure.status.failed and bool(nodes) and self._add(find_cause(nodes, fallback, failure, self._asker))

    def _add(self, suspect: Suspect | None) -> bool:
        known = {(each.nodes, each.support, each.source) for each in self.evidence.suspects}
        if suspect is None or (suspect.nodes, suspect.support, suspect.source) in known:
            return False
        self._propose(suspect)
        if suspect.source == "interaction":
            for copy in find_copies(suspect, frozenset(self._scope), self._asker):
                self._propose(copy)
        return True

    def _scan_in_context(self) -> None:
        """Try again, between their neighbours, the nodes that cannot be built alone."""
        right = frozenset(node for node, outcome in self.evidence.scanned.items() if outcome.status.right)
        pairs = [(each.nodes, context(each, self.evidence) & right) for each in findings_of(self.evidence).unscanned]
        for nodes, support in pairs:
            self._asker.start("probe", nodes | support)
        for nodes, support in pairs:
            outcome = self._asker.ask("probe", nodes | support)
            if outcome.status is Status.MISMATCH and self._asker.ask("probe", support).status.right:
                self._propose(Suspect(nodes, outcome, support=support))
