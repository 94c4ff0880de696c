"""The pass for rounding that adds up: no node is wrong, and some must run in PyTorch for a match."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from trt_minimize.outcome import Gap, Outcome
from trt_minimize.search.log import Asker, Suspect
from trt_minimize.search.problem import NodeSet, Ranking
from trt_minimize.search.shrink import First, shortest_prefix, smallest_of_ranked

EXPLAINED_SHARE = 0.3  # of the observed error, which the simulated one must reach
_GOALS = (2.0, 1.4, 1.0, 0.7, 0.45)  # times the limit, since the simulation is rough
_KEPT = 3  # ranges that are followed at each width: those that leave the least error


def find_drift_by_rank(nodes: Sequence[int], fallback: NodeSet, failure: Outcome, asker: Asker) -> Suspect | None:
    """If the nodes' own errors, simulated in PyTorch, explain `failure`: the few that matter most, confirmed."""
    scanned = asker.evidence.scanned
    gaps = {node: gap for node in nodes if node in scanned and (gap := scanned[node].gap)}
    # A node that was wrong beside another in its pack shows a fault, which would explain anything as rounding.
    errors = {node: (gap.relative_l2 or 0.0) if gap.ok else 0.0 for node, gap in gaps.items()}
    observed = failure.gap and failure.gap.relative_l2
    ranking = asker.oracle.rank(errors, failure) if observed else None
    if not (ranking and observed) or ranking.error < EXPLAINED_SHARE * observed:
        return None
    ranked = [node for node in ranking.order if node in errors]
    order = ranked if ranking.exhaustive else list(dict.fromkeys([*ranked, *nodes]))
    asker.evidence.ranking = order
    likely = _likely_lengths(ranking, order, failure.gap)
    fewest = smallest_of_ranked(order, _matching(fallback, asker), likely) if order else frozenset()
    if not (fewest and asker.ask("verify", fallback).status.failed):
        asker.evidence.ranking = ()
        return None
    return Suspect(fewest, replace(failure, message=ranking.near_tie), "drift")


def shares_left(powers: Sequence[float]) -> list[float]:
    """The share of an error that remains without the first 1, 2, ... of its parts, whose squares are given."""
    total = sum(powers) or 1.0
    return [math.sqrt(max(1 - removed / total, 0)) for removed in itertools.accumulate(powers)]


def _likely_lengths(ranking: Ranking, order: Sequence[int], gap: Gap | None) -> list[int]:
    """The prefixes of `order` that the simulation expects to bring the error to about its limit."""
    if gap is None or not 1 < (excess := gap.severity[1]) < math.inf:
        return []
    excess = math.sqrt(excess) if gap.metric in ("cosine", "kl") else excess  # these go with the error's square
    place = {node: at for at, node in enumerate(order, 1)}
    curve = [(place[node], left) for node, left in zip(ranking.order, ranking.left, strict=False) if node in place]
    found = (next((length for length, left in curve if left * excess <= goal), None) for goal in _GOALS)
    return sorted({length for length in found if length})


def _matching(fallback: NodeSet, asker: Asker) -> First:
    """Finds the first set of nodes that makes the model match when it joins `fallback`."""

    def first(sets: Sequence[NodeSet]) -> int | None:
        at = asker.first("verify", [fallback | more for more in sets], lambda outcome: outcome.status.right)
        asker.evidence.region = asker.evidence.region if at is None else sets[at]
        return at

    return first


def find_drift(nodes: Sequence[int], fallback: NodeSet, failure: Outcome, asker: Asker) -> Suspect | None:
    """The shortest range of `nodes` that was found to make the model match when it joins `fallback`.

    Ranges that match are halved for as long as one of the halves, or the middle, still does. Following several
    keeps a long range that matches early from hiding a short one. At most 9 builds for each halving.
    """
    first = _matching(fallback, asker)

    def error(window: Sequence[int]) -> tuple[bool, float]:
        outcome = asker.ask("verify", fallback.union(window))
        return not outcome.status.right, outcome.gap.severity[1] if outcome.gap else 0.0

    if first([frozenset(nodes)]) is None:
        return None
    matching = [tuple(nodes)]
    while len(matching[0]) > 1:
        asker.evidence.region = frozenset(matching[0])
        windows = list(dict.fromkeys(half for window in matching for half in _halves(window)))
        for window in windows:
            asker.start("verify", fallback.union(window))
        if not (narrower := [window for window in sorted(windows, key=error) if not error(window)[0]]):
            break
        matching = narrower[:_KEPT]
    backwards = matching[0][: shortest_prefix(matching[0], first)][::-1]
    return Suspect(frozenset(backwards[: shortest_prefix(backwards, first)]), failure, "drift")


def _halves(window: tuple[int, ...]) -> list[tuple[int, ...]]:
    width = math.ceil(len(window) / 2)
    spare = len(window) - width
    return [window[start : start + width] for start in (0, spare // 2, spare)]
