"""The scan: trying every node by itself, for the price of a few builds."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.log import Asker
from trt_minimize.search.problem import Topology

_PACKS = 7  # with the whole model's build, one for each default worker; fixed, so that --jobs changes no answer
_MIN_PACK_COST, _MAX_PACK_COST = 24.0, 160.0
_SPLIT = 4
_FREE_SPLITS = 3
_NOT_SPLIT = Outcome(Status.UNKNOWN, message="its pack did not build, and was not split since the model matches")


def scan(
    nodes: Sequence[int], asker: Asker, is_needed: Callable[[], bool] = lambda: True
) -> Iterator[tuple[int, Outcome]]:
    """Yield each node's outcome. A node that breaks a build has been tried alone; a wrong value may be its pack's.

    One build for each pack, and about 4 * log4(pack size) more for each node that breaks its pack. After the first
    few, packs are split only if that `is_needed`.
    """
    splits = itertools.count(1)
    packs = deque((pack, asker.scan(pack)) for pack in _pack(nodes, asker.topology))
    singles: list[int] = []
    while packs:
        pack, answer = packs.popleft()
        if not isinstance(outcomes := asker.wait(answer), Outcome):
            yield from zip(pack, outcomes, strict=True)
        elif next(splits) > _FREE_SPLITS and not is_needed():
            yield from ((node, _NOT_SPLIT) for node in pack)
        else:
            for part in _divide(pack, _SPLIT):
                if len(part) == 1:
                    asker.start("probe", frozenset(part))
                    singles += part
                else:
                    packs.append((part, asker.scan(part)))
    yield from ((node, asker.ask("probe", frozenset([node]))) for node in singles)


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
