"""All the evidence of a hunt -> its verdict, its culprits, and whether their list is complete.

Nothing else decides these. It is pure.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from trt_minimize.outcome import Basis, Outcome, Status
from trt_minimize.report.merge import in_graph, program_call
from trt_minimize.report.model import Culprit, error_of
from trt_minimize.report.wording import describe_error
from trt_minimize.search.findings import without_search
from trt_minimize.verdict.evidence import Evidence, Graphs, Reason, site_of

_NOTHING_LOWERED = "Nothing was lowered: the backend left every node to PyTorch, so nothing was tested."
_LEFT_TO_PYTORCH = "The backend leaves this whole graph to PyTorch."
_ONLY_WHOLE = "Each graph is right when it is built by itself, but the whole model fails under torch.compile."
_ONLY_INSIDE = (
    "That is the failure of one graph. The tensors that the model returns match on these inputs, but it may keep or "
    "use that graph's results in other ways. With a --metric, only what it returns is judged."
)
_ONLY_GRAPHS = "The graphs alone gave the verdict."
_EXCUSED = (
    "its outputs differ ({}), though each graph matches. That may be a fault, or only what a named rule ({}) allowed "
    "in a graph. Say how much error you can bear with --rtol or --metric."
)
_NO_PROOF = "Each graph matches without its culprits, but no build has shown that the whole model does."
_FLIPPING_RULES = {"ties", "steps"}  # what they allow in one graph can change any later result
_WEAKEST_FIRST: tuple[Basis, ...] = ("reproduction", "rebuilt_graph", "build")


@dataclass(frozen=True)
class Decision:
    verdict: Literal["pass", "fail", "inconclusive"]
    outcome: Outcome | None = None  # that the verdict rests on
    message: str = ""  # why there is no verdict, or how the build broke
    verified_by: Basis | None = None  # what showed that no culprit is missing, if anything did
    culprits: list[Culprit] = field(default_factory=list)
    latent: list[Culprit] = field(default_factory=list)
    suspects: list[Culprit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Graph:
    name: str
    evidence: Evidence
    decision: Decision


def decide(evidence: Evidence, beside_lowered: bool = False) -> Decision:
    """Only what was observed gives the verdict. The findings give the culprits, if they are of the same failure.

    A graph that the backend leaves to PyTorch is right if it stands `beside_lowered` ones in its program.
    """
    graphs = [_Graph(name, each, decide(each, beside_lowered=True)) for name, each in evidence.graphs]
    outcome, notes = _outcome(evidence, graphs)
    if outcome and outcome.status is Status.NOT_LOWERED and beside_lowered:
        return Decision("pass", outcome, verified_by="build", notes=[_LEFT_TO_PYTORCH])
    has_failed = outcome is not None and outcome.status.failed
    culprits, latent, suspects = _lists(evidence, graphs, has_failed)
    if outcome and has_failed:
        basis = _verified_by(evidence, graphs, outcome)
        if (
            evidence.proofs
            and not basis
            and _each_is_complete(graphs)
            and evidence.graphs_role is not Graphs.NEED_PROOF
        ):
            notes.append(_NO_PROOF)
        return Decision("fail", outcome, outcome.message, basis, culprits, latent, suspects, notes)
    if outcome and outcome.status is Status.MATCH and not _unjudged(evidence, graphs):
        return Decision("pass", outcome, "", "build" if evidence.is_explained else None, [], latent, suspects, notes)
    return Decision(
        "inconclusive", outcome, _why_no_verdict(evidence, graphs, outcome), None, [], latent, suspects, notes
    )


def _outcome(evidence: Evidence, graphs: Sequence[_Graph]) -> tuple[Outcome | None, list[str]]:
    """What the verdict rests on, and notes on that."""
    failure, role, observed = _first_failure(graphs), evidence.graphs_role, evidence.observed
    all_pass = bool(graphs) and all(each.decision.verdict == "pass" for each in graphs)
    if role is Graphs.JUDGE_ALONE:
        return failure or _worst_match(graphs), [_ONLY_GRAPHS]
    if observed is None:
        return failure if role is Graphs.JUDGE else None, []

    own = observed.outcome if observed.searched else without_search(observed.outcome)
    doubted = observed.outcome.gap and observed.outcome.gap.unexcused
    if doubted and observed.outcome.status is Status.MATCH and (failure or all_pass):  # only its nodes can tell
        own = replace(observed.outcome, status=Status.MISMATCH, gap=doubted) if failure else observed.outcome

    rules = sorted(_FLIPPING_RULES & _rules_of(graphs))
    if own.status is Status.MISMATCH and all_pass and rules and not evidence.setup.settings.get("metrics"):
        said = _EXCUSED.format(describe_error(error_of(own.gap)), ", ".join(rules))
        return Outcome(Status.UNKNOWN, message=said), []
    if own.status.failed:
        return own, [_ONLY_WHOLE] if all_pass and role is not Graphs.NEED_PROOF else []
    if failure and role is Graphs.JUDGE:
        no_result = f"The whole model's build gave no result: {own.message} {_ONLY_GRAPHS}"
        return failure, [no_result if own.status is Status.UNKNOWN else _ONLY_INSIDE]
    return own, []


def _first_failure(graphs: Sequence[_Graph]) -> Outcome | None:
    """That of the graph which goes wrong earliest, with the number of the program's call."""
    failures = []
    for each in graphs:
        if not (outcome := each.decision.outcome) or not outcome.status.failed:
            continue
        number = program_call(each.evidence.setup.calls, min(outcome.calls) + 1 if outcome.calls else None)
        failures.append(replace(outcome, calls=(number - 1,) if number else ()))
    return min(failures, key=lambda each: each.calls, default=None)


def _worst_match(graphs: Sequence[_Graph]) -> Outcome | None:
    outcomes = [each.decision.outcome for each in graphs if each.decision.outcome]
    matches = [each for each in outcomes if each.status is Status.MATCH and each.gap]
    return max(matches, key=lambda each: each.gap.severity if each.gap else (), default=next(iter(outcomes), None))


def _rules_of(graphs: Sequence[_Graph]) -> set[str]:
    gaps = (each.decision.outcome.gap for each in graphs if each.decision.outcome)
    return {rule for gap in gaps if gap for rule in gap.rules}


def _unjudged(evidence: Evidence, graphs: Sequence[_Graph]) -> str:
    """Why a match is no pass, if some of what must match was not judged."""
    if evidence.graphs_role not in (Graphs.JUDGE, Graphs.JUDGE_ALONE):
        return ""
    for each in (each for each in graphs if each.decision.verdict == "inconclusive"):
        return each.decision.message
    return "Every call that was judged matches, but not all of the program was judged." if evidence.unjudged else ""


def _why_no_verdict(evidence: Evidence, graphs: Sequence[_Graph], outcome: Outcome | None) -> str:
    if end := evidence.end:
        return f"{end.message} There is no verdict yet." if end.reason is Reason.STOPPED else end.message
    if outcome and outcome.status is Status.NOT_LOWERED:
        return _NOTHING_LOWERED
    if outcome and outcome.status is Status.UNKNOWN:
        return f"The whole model's build gave no verdict: {outcome.message}"
    return _unjudged(evidence, graphs) or "No graph was compiled."


def _lists(
    evidence: Evidence, graphs: Sequence[_Graph], has_failed: bool
) -> tuple[list[Culprit], list[Culprit], list[Culprit]]:
    """The culprits, those with nodes first; the latent faults; and the suspects."""
    culprits, latent, suspects = list[Culprit](), list[Culprit](), list[Culprit]()
    for finding in evidence.findings:
        suspects += finding.suspects
        latent += finding.latent
        (culprits if has_failed and finding.failed is not False else suspects).extend(finding.culprits)
    culprits.sort(key=lambda culprit: not culprit.nodes)
    for at, fields in evidence.details:
        culprits[at] = replace(culprits[at], **fields)

    needs_proof = evidence.graphs_role is Graphs.NEED_PROOF
    proof = next((each for each in reversed(evidence.proofs) if each.holds), None)
    for graph in graphs:
        is_of_a_part = evidence.setup.parts or "built_parts" in evidence.setup.settings  # it is called many times
        calls = None if is_of_a_part else graph.evidence.setup.calls
        own, hidden, doubtful = (
            [in_graph(each, graph.name, calls, evidence.setup.samples) for each in listed]
            for listed in (graph.decision.culprits, graph.decision.latent, graph.decision.suspects)
        )
        if needs_proof and proof:
            needed = [each for each in own + hidden if each.nodes and proof.sites.issuperset(map(site_of, each.nodes))]
            own, hidden = needed, [each for each in own + hidden if each not in needed]
        elif needs_proof:
            own, hidden, doubtful = [], [], own + hidden + doubtful
        culprits += own if has_failed else []
        latent += hidden if has_failed else own + hidden
        suspects += doubtful
    return culprits, latent, suspects


def _verified_by(evidence: Evidence, graphs: Sequence[_Graph], outcome: Outcome) -> Basis | None:
    findings, is_proven = evidence.findings, any(each.holds for each in evidence.proofs)
    if not evidence.is_explained or any(each.leaves_doubt or each.failed is False for each in findings):
        return None
    if not (graphs or evidence.proofs):
        return findings[-1].verified_by if findings else None
    if evidence.graphs_role is Graphs.NEED_PROOF:
        return "rebuilt_graph" if is_proven else None

    failures = [each.decision.outcome for each in graphs if each.decision.verdict == "fail"]
    is_alike = not outcome.status.broke or any(each and each.status.broke for each in failures)
    if evidence.unjudged or not (failures and _each_is_complete(graphs)):
        return None
    if not (is_proven or (is_alike and not evidence.proofs)):
        return None
    bases = {each.decision.verified_by for each in graphs}
    return next(basis for basis in _WEAKEST_FIRST if basis in bases)


def _each_is_complete(graphs: Sequence[_Graph]) -> bool:
    return bool(graphs) and all(each.decision.verified_by for each in graphs)
