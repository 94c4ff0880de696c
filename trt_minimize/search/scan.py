"""Trying every node by itself, for the price of a few builds."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.problem import Oracle, Topology, merge_tries

_PACKS = 7  # with the whole model's build, one for each default worker; fixed, so that --jobs changes no answer
_MIN_PACK_COST, _MAX_PACK_COST = 24.0, 160.0
_SPLIT = 4
_RETRIES = 4  # for a node that fails in a pack and passes alone


def scan(nodes: Sequence[int], topology: Topology, oracle: Oracle) -> Iterator[tuple[int, Outcome]]:
    """Yield each node's outcome. A failure has always been seen with the node alone.

    One build for each pack and each suspect, and about 4 * log4(pack size) more for each node that breaks its pack.
    """
    packs = deque((pack, oracle.scan(pack)) for pack in _pack(nodes, topology))
    suspects: deque[tuple[int, bool]] = deque()  # a node, and whether it was seen to fail

    def confirm(node: int, seen: bool) -> None:
        oracle.probe(frozenset([node]))
        suspects.append((node, seen))

    while packs or suspects:
        if packs and not (suspects and oracle.probe(frozenset([suspects[0][0]])).done()):
            pack, answer = packs.popleft()
            outcomes = answer.result()
            if isinstance(outcomes, Outcome) or (len(pack) > _SPLIT and all(o.status.failed for o in outcomes)):
                for part in _divide(pack, _SPLIT):
                    if len(part) == 1:
                        confirm(part[0], seen=False)
                    else:
                        packs.append((part, oracle.scan(part)))
                continue
            for node, outcome in zip(pack, outcomes, strict=True):
                if outcome.status is Status.MISMATCH:
                    confirm(node, seen=True)
            yield from ((n, o) for n, o in zip(pack, outcomes, strict=True) if o.status is not Status.MISMATCH)
        else:
            node, seen = suspects.popleft()
            tries = [oracle.probe(frozenset([node]))]
            if seen and tries[0].result().status.right:
                tries += [oracle.probe(frozenset([node]), attempt + 1) for attempt in range(_RETRIES)]
            yield node, merge_tries([each.result() for each in tries])


def _pack(nodes: Sequence[int], topology: Topology) -> list[list[int]]:
    """Packs of about equal cost. Like nodes go together, so that one bad op breaks few packs."""
    limit = min(max(sum(topology.costs[node] for node in nodes) / _PACKS, _MIN_PACK_COST), _MAX_PACK_COST)
    ordered = sorted(nodes, key=lambda node: (topology.families[node], node))
    packs = []
    for _, group in itertools.groupby(ordered, key=lambda node: bool(topology.families[node])):
        members = list(group)
        spent = itertools.accumulate((topology.costs[node] for node in members), initial=0.0)
        numbered = itertools.groupby(zip(members, spent, strict=False), key=lambda pair: pair[1] // limit)
        packs += [[node for node, _ in pack] for _, pack in numbered]
    return sorted(packs, key=lambda pack: not topology.families[pack[0]])


def _divide(pack: Sequence[int], parts: int) -> list[list[int]]:
    edges = [len(pack) * at // parts for at in range(parts + 1)]
    return [list(pack[start:end]) for start, end in itertools.pairwise(edges) if start < end]
