"""The evidence of one search -> what each suspect is. It is pure.

A suspect is a culprit if it is among the fewest that ran in PyTorch in a build that matched. Until some build
has matched, every suspect whose failure would show, and that no build has cleared, counts as one.
"""

import math
from dataclasses import dataclass, field, replace

from trt_minimize.outcome import Basis, Outcome, Status
from trt_minimize.search.log import SearchLog, Suspect, nodes_of
from trt_minimize.search.problem import NONE, NodeSet

_SAME_EFFECT = 1e-3  # two errors that differ by less than this share are one error
_MOST_DRIFT = 10.0  # times the error of the graph that is searched, which the user's build may have
_TOO_SLOW = "it timed out, but no small part of the model hangs. --timeout is too short for this model."
_ONLY_STEPS = (
    "the outputs differ by as much as quantization steps can explain, and so could a wrong layer. "
    "Only a hunt of every node, with the default strategy and level, can tell which it is."
)


@dataclass(frozen=True)
class Findings:
    whole: Outcome | None = None  # of the user's own build; unknown if it was only slow
    culprits: list[Suspect] = field(default_factory=list)
    latent: list[Suspect] = field(default_factory=list)  # wrong in place, but the outputs do not show it
    unscanned: list[Suspect] = field(default_factory=list)  # it cannot be tried alone
    obstacles: list[Suspect] = field(default_factory=list)  # it fails only beside nodes that run in PyTorch
    cleared: list[Suspect] = field(default_factory=list)  # it is wrong only when cut out
    undecided: list[Suspect] = field(default_factory=list)  # it fails alone, and no build has shown that it matters
    fallback: NodeSet = NONE  # what a verification must keep in PyTorch
    matched: bool = False  # the model matched with `fallback` in PyTorch
    unexplained: Outcome | None = None  # a failure of the whole model that no culprit has
    alike: bool | None = None  # the graph goes wrong with the outputs of the user's build; None if that is not known
    verified_by: Basis | None = None  # what showed that this graph has no other culprit
    notes: list[str] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        """Whether the graph matches, or is shown to have no other culprit."""
        if self.whole and self.whole.status is Status.MATCH:
            return True
        return self.verified_by is not None and self.alike is not False


def findings_of(evidence: SearchLog) -> Findings:
    suspects, whole = standing(evidence), evidence.outcome("whole")
    untried = [Suspect(frozenset([n]), o) for n, o in sorted(evidence.scanned.items()) if o.status is Status.UNKNOWN]
    hangs = Status.TIMEOUT.value in evidence.explained.union(each.outcome.signature for each in suspects)
    if whole and whole.status is Status.TIMEOUT and not hangs:
        whole = Outcome(Status.UNKNOWN, message=f"{_TOO_SLOW} It gave {whole.message}.") if evidence.finished else None
    if whole and whole.status is Status.MATCH and len(evidence.scanned) < len(evidence.topology.costs):
        whole = without_search(whole)
    if whole is None or not (whole.status.failed or whole.status is Status.MATCH):
        return Findings(whole, unscanned=untried, undecided=suspects)

    # A node that was lowered alone, and that the user's build leaves to PyTorch, is innocent. But a lowering pass may
    # have spoiled it there too, so it stays a suspect if it is the only kind that there is.
    left = [each for each in suspects if _was_lowered(each) and each.nodes <= evidence.left]
    if whole.status.failed and not any(each.outcome.visible for each in suspects if each not in left):
        left = []
    possible = [each for each in suspects if each not in left and not _builds_in_place(each, evidence, whole)]
    matched = _fewest_that_match(evidence, possible, nodes_of(left)) if whole.status.failed else NONE
    basis: Basis = "rebuilt_graph"
    if matched is None and is_reproduced(evidence, visible := nodes_of(s for s in possible if s.outcome.visible)):
        matched, basis = visible, "reproduction"
    needed = [each for each in possible if (each.outcome.visible if matched is None else each.nodes <= matched)]
    obstacles = [each for each in needed if _is_obstacle(each, needed, evidence, whole)]
    unproven = [each for each in needed if matched and _is_unproven(each, needed, evidence, whole)]
    culprits = [each for each in needed if each not in obstacles + unproven]
    blamed = nodes_of(needed)
    rest = [each for each in suspects if each not in needed and not each.nodes <= blamed]
    latent = [each for each in rest if each in possible and _is_latent(each, evidence, matched is not None)]
    fallback = blamed | nodes_of(left)
    unexplained = _unexplained(evidence, whole, culprits)

    notes = []
    if (last := evidence.outcome("verify", fallback)) and last.status in (Status.UNKNOWN, Status.TIMEOUT) and fallback:
        notes.append(f"The list of culprits could not be verified: {last.message}.")
    elif last and last.status.failed and matched is None and evidence.finished:
        said = f" It fails with: {last.message}" if last.status.broke else ""
        notes.append(f"With the culprits in PyTorch the model still fails, and no node was found to explain it.{said}")
    if obstacles:
        notes.append("The list could not be verified with every other node lowered: see `unscanned`.")
    if unexplained and matched is not None and culprits:
        notes.append("No culprit fails in the way that the whole model does, so there is another fault.")
    if unproven:
        notes.append("A build that was to show whether a suspect matters gave no answer, so it is not blamed.")
    proven = matched is not None and evidence.finished and not (obstacles or unexplained or unproven)
    return Findings(
        whole=whole,
        undecided=unproven,
        alike=_is_alike(evidence, whole, culprits),
        culprits=culprits,
        latent=latent,
        unscanned=[each for each in (*untried, *rest) if not each.nodes <= blamed and _has_no_result(each)],
        obstacles=obstacles,
        cleared=[each for each in rest if each.outcome.status is Status.MISMATCH and each not in latent],
        fallback=fallback,
        matched=matched is not None,
        unexplained=unexplained,
        verified_by=basis if proven and (culprits or evidence.explained) else None,
        notes=notes,
    )


def without_search(whole: Outcome) -> Outcome:
    """What the user's build shows by itself. A hang may be a slow build, and a quantization step may be a fault."""
    if whole.status is Status.TIMEOUT:
        return Outcome(Status.UNKNOWN, message=f"it gave {whole.message}. It hangs, or --timeout is too short.")
    if whole.status is Status.MATCH and whole.gap and whole.gap.unexcused:
        return Outcome(Status.UNKNOWN, message=_ONLY_STEPS)
    return whole


def is_reproduced(evidence: SearchLog, nodes: NodeSet) -> bool:
    """Whether these nodes and no fewer give the user's wrong outputs, and every segment of the rest is right."""
    own = evidence.outcome("reproduce", nodes)
    fewer = (evidence.outcome(kind, each) for kind, each in evidence.answers if kind == "reproduce" and each < nodes)
    rest = (evidence.outcome("probe", segment - nodes) for segment in evidence.topology.segments if segment - nodes)
    return (
        bool(own and own.status is Status.MATCH and not evidence.outcome("verify", nodes))
        and all(each and each.status is Status.MISMATCH for each in fewer)
        and all(each and not (each.status is Status.UNKNOWN or each.visible or each.static) for each in rest)
    )


def standing(evidence: SearchLog) -> list[Suspect]:
    """The suspects in the graph's order, each with what all its own trials showed, less those that showed no fault."""
    latest = {each.nodes: each for each in evidence.suspects}.values()
    updated = (
        each
        if each.drift or each.source == "traversal"
        else replace(each, outcome=evidence.outcome("probe", each.witness) or each.outcome)
        for each in latest
    )
    return sorted((each for each in updated if each.outcome.status.failed), key=lambda each: sorted(each.nodes))


def context(suspect: Suspect, evidence: SearchLog) -> NodeSet:
    """The neighbours that can be lowered with a suspect, so that it does not stand at an engine's edge."""
    unbuildable = nodes_of(each for each in evidence.suspects if each.outcome.status.broke)
    return (evidence.topology.neighbours(suspect.nodes) | suspect.support) - unbuildable - suspect.nodes


def is_right_in_context(suspect: Suspect, evidence: SearchLog) -> bool:
    """Whether lowering it with its neighbours is known to do nothing that they do not do without it."""
    around = context(suspect, evidence)
    together, without = evidence.outcome("probe", suspect.nodes | around), evidence.outcome("probe", around)
    if together is None or not around or suspect.drift or suspect.outcome.rate:
        return False
    if together.status is Status.MISMATCH and without and without.status is Status.MISMATCH:
        sizes = together.effect.size, without.effect.size
        return suspect.outcome.status.broke or (math.inf not in sizes and math.isclose(*sizes, rel_tol=_SAME_EFFECT))
    return together.status.right


def _builds_in_place(suspect: Suspect, evidence: SearchLog, whole: Outcome) -> bool:
    """Whether a node that cannot be built alone has been built inside the model."""
    if not suspect.outcome.status.broke or suspect.source == "interaction":
        return False
    if not whole.status.broke:
        return True
    builds = (
        evidence.outcome(kind, fallback) for kind, fallback in evidence.answers if _lowers(kind, fallback, suspect)
    )
    lucky = suspect.outcome.rate or suspect.nodes <= evidence.topology.replaceable
    return not lucky and any(each and each.status is Status.MISMATCH for each in builds)


def _was_lowered(suspect: Suspect) -> bool:
    return suspect.outcome.status is Status.MISMATCH and not suspect.outcome.left


def _lowers(kind: str, fallback: NodeSet, suspect: Suspect) -> bool:
    return kind == "verify" and fallback.isdisjoint(suspect.nodes)


def _fewest_that_match(evidence: SearchLog, suspects: list[Suspect], left: NodeSet) -> NodeSet | None:
    matches = []
    for kind, fallback in evidence.answers:
        outcome, nodes = evidence.outcome(kind, fallback), fallback - left
        is_of_suspects = nodes_of(each for each in suspects if each.nodes <= nodes) == nodes
        if kind == "verify" and is_of_suspects and outcome and outcome.status.right:
            matches.append(nodes)
    return min(matches, key=len, default=None)


def _is_obstacle(suspect: Suspect, needed: list[Suspect], evidence: SearchLog, whole: Outcome) -> bool:
    """Whether it had to run in PyTorch only because the others' fallback put it at an engine's edge."""
    if suspect.outcome.status.broke and not whole.status.broke:
        return True
    others = nodes_of(each for each in needed if each != suspect)
    return not others.isdisjoint(evidence.topology.neighbours(suspect.nodes)) and is_right_in_context(suspect, evidence)


def _is_latent(suspect: Suspect, evidence: SearchLog, matched: bool) -> bool:
    """A wrong value that would show is not in a build that matches. One that would not may be."""
    if suspect.outcome.status is not Status.MISMATCH or (suspect.outcome.visible and matched):
        return False
    return not (suspect.outcome.effect.on_readers and is_right_in_context(suspect, evidence))


def _unexplained(evidence: SearchLog, whole: Outcome, culprits: list[Suspect]) -> Outcome | None:
    signatures = evidence.explained.union(*(evidence.signatures(each.outcome) for each in culprits))
    if not whole.status.broke or whole.signature in signatures:
        return None
    rebuilt = evidence.outcome("verify", NONE)  # a backend's message may differ between the two forms of a graph
    shown = rebuilt if rebuilt and rebuilt.status.broke else whole
    return None if shown.signature in signatures else shown


def _is_unproven(suspect: Suspect, needed: list[Suspect], evidence: SearchLog, whole: Outcome) -> bool:
    """Whether the builds that were to test it in place gave no result, or broke for a reason that is not its own."""
    if needed == [suspect] and _is_same_mismatch(suspect.outcome, whole):  # then the user's build is that test
        return False
    own = {whole.status, *(each.outcome.status for each in needed)} - {Status.ERROR}
    said = evidence.signatures(whole).union(*(evidence.signatures(each.outcome) for each in needed))
    if together := evidence.outcome("probe", suspect.nodes | context(suspect, evidence)):
        said.add(together.signature)  # its wrong result may break the node that reads it

    def is_silent(each: Outcome) -> bool:
        is_related = each.status in own or each.signature in said or suspect.outcome.status is each.status
        return each.status is Status.UNKNOWN or (each.status.broke and not is_related)

    fallback = nodes_of(needed)
    tests = [evidence.outcome(*key) for key in evidence.answers if _lowers(*key, suspect) and key[1] < fallback]
    return bool(tests) and all(each and is_silent(each) for each in tests)


def _is_same_mismatch(ours: Outcome, users: Outcome) -> bool:
    if not (ours.gap and users.gap and ours.message == users.message):
        return False
    errors = ours.gap.relative_l2, users.gap.relative_l2
    return bool(errors[0] and errors[1] and math.isclose(errors[0], errors[1], rel_tol=_SAME_EFFECT))


def _is_alike(evidence: SearchLog, whole: Outcome, culprits: list[Suspect]) -> bool | None:
    """Rounding never repeats exactly, so drift is alike if it is not far too small."""
    if any(each.drift for each in culprits):
        ours, users = (each and each.gap and each.gap.relative_l2 for each in (evidence.outcome("verify"), whole))
        return False if ours and users and users > _MOST_DRIFT * ours else None
    seen = {nodes: evidence.outcome(kind, nodes) for kind, nodes in evidence.answers if kind == "reproduce"}
    if any(each and each.status is Status.MATCH for each in seen.values()):
        return True
    of_all = seen.get(frozenset(range(len(evidence.topology.costs))))
    return False if of_all and of_all.status is Status.MISMATCH else None


def _has_no_result(suspect: Suspect) -> bool:
    return suspect.outcome.status.broke or suspect.outcome.status is Status.UNKNOWN
