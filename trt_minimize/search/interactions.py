"""The pass for what no node shows alone: nodes that fail only together, and failures that come and go."""

import bisect
from collections.abc import Sequence

from trt_minimize.outcome import TRIES, Outcome, Status
from trt_minimize.search.drift import find_drift, find_drift_by_rank
from trt_minimize.search.findings import standing
from trt_minimize.search.log import Asker, SearchLog, Suspect, nodes_of
from trt_minimize.search.problem import NONE, NodeSet, Topology
from trt_minimize.search.shrink import First, drop_each, narrow, shortest_prefix, shrink

_MOST_THAT_HANG = 8  # nodes; a larger graph that times out may only be slow
_SHORT, _MOST_LEADS = 16, 32
_NAMED_RUNS = (8, 16, 32, 64, 128)


def find_cause(nodes: Sequence[int], fallback: NodeSet, failure: Outcome, asker: Asker) -> Suspect | None:
    """One reason among `nodes` for `failure`, which is the model's outcome with `fallback` in PyTorch."""
    if (
        failure.status is Status.MISMATCH
        and not failure.rate
        and (drift := find_drift_by_rank(nodes, fallback, failure, asker))
    ):
        return drift
    first = _failing(failure, asker, tries=1)
    if failure.status is Status.TIMEOUT:
        return _hang(narrow(nodes, first), first, asker)
    region = _narrowed(_near_lead(nodes, failure, first, asker), nodes, first)
    if len(region) == len(nodes):  # nothing has shown yet that the failure repeats
        asker.start("probe", frozenset(nodes))
        if asker.ask("verify", fallback, tries=2).rate:
            return _flaky(nodes, failure, asker)
        if first([frozenset(nodes)]) is None:
            return _drift(nodes, fallback, failure, asker)

    region = region[: shortest_prefix(region, first)]
    if (witness := _shrunk(region, fallback, failure, first, asker)) is None:
        return _drift(nodes, fallback, failure, asker)
    if asker.repeat("probe", witness).rate:  # one flaky node can look like several that need each other
        return _repeating(drop_each(witness, _failing(failure, asker, TRIES)), asker)
    witness = drop_each(witness, first)  # the repeats may have shown that the error has other messages too
    return _blame(witness, asker.ask("probe", witness), asker)


def _narrowed(region: Sequence[int], nodes: Sequence[int], first: First) -> Sequence[int]:
    """A short region is left as it is once it is known to fail, since a search for a length is then as quick."""
    return narrow(region, first, _SHORT) if len(nodes) > _SHORT else narrow(region, first)


def _near_lead(nodes: Sequence[int], failure: Outcome, first: First, asker: Asker) -> Sequence[int]:
    """A few nodes that fail, where the failure's message, a fusion or a wrong node suggests. Otherwise all."""
    runs = [run for run in _leading_to_named(nodes, failure, asker.topology) if 0 < 4 * len(run) <= len(nodes)]
    if failure.status is Status.MISMATCH and len(nodes) > _SHORT:
        runs += (sorted(each) for each in asker.oracle.wrong_fusions() if each.issubset(nodes))
    if failure.status is Status.CRASH and len(nodes) > _NAMED_RUNS[-1]:  # it has no message, and is expensive to repeat
        wrong = _wrong_alone(asker.evidence)
        places = [at for at, node in enumerate(nodes) if node in wrong]
        runs += (nodes[max(0, at - _SHORT // 2) : at + _SHORT // 2] for at in places[:_MOST_LEADS])
    at = first([frozenset(run) for run in runs])
    return nodes if at is None else runs[at]


def _leading_to_named(nodes: Sequence[int], failure: Outcome, topology: Topology) -> list[Sequence[int]]:
    """What the last node that the message names depends on, and then what runs just before it."""
    if not (named := topology.named_in(failure.message)):
        return []
    before = nodes[: bisect.bisect_right(nodes, named[-1])]
    scope = set(before)
    upstream = [node for node in topology.ancestors(named[-1]) if node in scope]
    return [*(sorted(upstream[:n]) for n in _NAMED_RUNS[:2]), *(before[-n:] for n in _NAMED_RUNS[1:])]


def start_finding_cause(nodes: Sequence[int], asker: Asker) -> None:
    """Make the small builds that `find_cause` will ask for if the model turns out to give wrong values."""
    failing = _failing(failure := Outcome(Status.MISMATCH), asker, tries=1)

    def first(sets: Sequence[NodeSet]) -> int | None:
        if (at := failing(sets)) is not None:
            asker.start("verify", NONE)  # the slowest of them
        return at

    region = _narrowed(nodes, nodes, first)
    if len(region) < len(nodes):
        witness = _shrunk(region[: shortest_prefix(region, first)], NONE, failure, first, asker)
        if witness:
            asker.start("probe", witness, TRIES)


def _shrunk(region: Sequence[int], fallback: NodeSet, failure: Outcome, first: First, asker: Asker) -> NodeSet | None:
    """The nodes that the last of `region` needs in order to fail, or None if it only magnifies their rounding."""
    producers = frozenset(region[:-1])
    if failure.status is Status.MISMATCH and producers and asker.oracle.only_rounds(producers, region[-1]):
        return None
    witness = shrink(region, first, asker.topology)
    if failure.status is Status.MISMATCH:
        asker.start("verify", fallback | witness)  # the likely next question
    return witness


def _witness(region: Sequence[int], first: First, asker: Asker) -> NodeSet:
    return shrink(region[: shortest_prefix(region, first)], first, asker.topology)


def _failing(failure: Outcome, asker: Asker, tries: int) -> First:
    """Finds the first set of nodes that fails with the same signature, in a way that the model's user would see."""

    def first(sets: Sequence[NodeSet]) -> int | None:
        signatures = asker.evidence.signatures(failure)
        at = asker.first("probe", sets, lambda each: each.visible and each.signature in signatures, tries)
        if at is not None:
            asker.evidence.region = sets[at]
        return at

    return first


def _blame(witness: NodeSet, outcome: Outcome, asker: Asker) -> Suspect:
    """Every node of `witness` is needed for this outcome, but some may only set the stage for the fault."""
    evidence = asker.evidence
    nodes = witness
    if leads := witness & asker.topology.leads:
        nodes = leads
    elif outcome.status.broke and (wrong := witness & _wrong_alone(evidence)):
        nodes = frozenset([min(wrong)])  # the others reject its result
    elif outcome.status.broke:  # without such a node, the same fault may give a wrong result instead
        nodes = drop_each(witness, _failing(Outcome(Status.MISMATCH), asker, tries=1))
    elif untried := {n for n in witness if n in evidence.scanned and not evidence.scanned[n].status.right}:
        unbuildable = nodes_of(each for each in standing(evidence) if each.outcome.status.broke)
        nodes = frozenset(n for n in untried if n in unbuildable or not evidence.scanned[n].status.failed) or witness
    unproven = {
        n for n in nodes if (less := evidence.outcome("probe", witness - {n})) and less.status is Status.UNKNOWN
    }
    nodes = nodes - unproven or nodes
    return Suspect(nodes, outcome, "interaction", witness - nodes)


def _wrong_alone(evidence: SearchLog) -> NodeSet:
    return nodes_of(each for each in standing(evidence) if each.source == "scan" and not each.outcome.status.broke)


def _hang(region: Sequence[int], first: First, asker: Asker) -> Suspect | None:
    """A hang needs few nodes, and other graphs of as many nodes build in time. Otherwise the backend is only slow."""
    if len(region) > _MOST_THAT_HANG or first([frozenset(region)]) is None:
        return None
    witness = _witness(region, first, asker)
    evidence = asker.evidence
    alike = (evidence.outcome(*key) for key in evidence.answers if key[0] == "probe" and len(key[1]) >= len(witness))
    if not any(each and each.status.right for each in alike):
        return None
    return Suspect(witness, asker.ask("probe", witness), "interaction")


def _flaky(nodes: Sequence[int], failure: Outcome, asker: Asker) -> Suspect | None:
    """A match proves little now, so each question is asked many times."""
    first = _failing(failure, asker, TRIES)
    region = narrow(nodes, first)
    if first([frozenset(region)]) is None:
        return None
    return _repeating(_witness(region, first, asker), asker)


def _repeating(witness: NodeSet, asker: Asker) -> Suspect | None:
    again = asker.ask("probe", witness, 2 * TRIES)
    repeats = again.status.failed and (again.rate is None or again.rate[0] > 1)
    return Suspect(witness, again, "interaction") if repeats else None


def _drift(nodes: Sequence[int], fallback: NodeSet, failure: Outcome, asker: Asker) -> Suspect | None:
    if (again := asker.repeat("verify", fallback)).rate:
        return _flaky(nodes, failure, asker)
    return find_drift(nodes, fallback, failure, asker) if failure.status is again.status is Status.MISMATCH else None
