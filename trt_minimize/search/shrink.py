"""Making a set of nodes as small as it can be while something stays true of it."""

import math
from collections.abc import Callable, Sequence

from trt_minimize.search.problem import NodeSet, Topology

First = Callable[[Sequence[NodeSet]], int | None]  # the index of the first set that has the property

_WINDOWS = 4  # a window is this fraction of the range, and overlaps the next by half
_PROBES = 7  # asked at once in a search for a length
_STEPS = 6  # in each batch of a search through a ranking
_NEAR = (0, 1, 2, 4, 8, 16)
_FEW_LEFT = 16


def narrow(nodes: Sequence[int], first: First, until: int = _WINDOWS) -> Sequence[int]:
    """Close in on a short run of `nodes` that has the property, or return them all if no quarter has it.

    Small graphs build fastest, and nodes that fail together are usually close. 7 trials for each factor of 4.
    """
    while len(nodes) > until:
        width = max(math.ceil(len(nodes) / _WINDOWS), _WINDOWS)
        starts = [*range(0, len(nodes) - width, math.ceil(width / 2)), len(nodes) - width]
        if (at := first([frozenset(nodes[start : start + width]) for start in starts])) is None:
            break
        nodes = nodes[starts[at] : starts[at] + width]
    return nodes


def shortest_prefix(nodes: Sequence[int], first: First, given: NodeSet = frozenset(), near: bool = False) -> int:
    """The least n for which `given` and `nodes[:n]` have the property, which `given` and all of `nodes` have.

    With `near`, n is likely small and may be 0; otherwise it is at least 1. 7 trials for each factor of 8.
    """
    lacks, has = (-1 if near else 0), len(nodes)
    lengths = [n for n in _NEAR if n < has] if near else []
    while has - lacks > 1:
        lengths = lengths or sorted(
            {lacks + (has - lacks) * (at + 1) // (_PROBES + 1) for at in range(_PROBES)} - {lacks}
        )
        at = first([given.union(nodes[:length]) for length in lengths])
        if at is not None:
            has = lengths[at]
        lacks = max([lacks, *lengths[:at]])
        lengths = []
    return has


def smallest_of_ranked(ranked: Sequence[int], first: First, likely: Sequence[int] = ()) -> NodeSet:
    """A short prefix of `ranked` that has the property, or nothing if not even all of it has.

    Each trial may be a whole build, so they go in batches, of which the first has the `likely` lengths. It ends when
    a long prefix is within twice one that lacks the property. Only a very short one is made minimal.
    """
    spread = sorted({math.ceil(len(ranked) ** (step / _STEPS)) for step in range(_STEPS + 1)})
    lacks, has = 0, 0
    for lengths in (likely, spread):
        if not has and (lengths := [length for length in lengths if length > lacks]):
            at = first([frozenset(ranked[:length]) for length in lengths])
            lacks, has = max([lacks, *lengths[:at]]), 0 if at is None else lengths[at]
    if has <= _STEPS or has > 2 * lacks:
        between = sorted({lacks + (has - lacks) * step // _STEPS for step in range(1, _STEPS)} - {lacks}) if has else []
        if (at := first([frozenset(ranked[:length]) for length in between])) is not None:
            has = between[at]
    return drop_each(frozenset(ranked[:has]), first) if has <= _STEPS else frozenset(ranked[:has])


def shrink(nodes: Sequence[int], first: First, topology: Topology | None = None) -> NodeSet:
    """Drop nodes until none can go without losing the property. The last of `nodes` is known to be needed.

    Each round finds one more needed node, by a search for a length, among the nodes nearest to those it has.
    Once few are left, one batch tries leaving out each, which mostly shows all that are needed.
    Invariant: `needed` and `rest` together have the property, and `rest` gets shorter.
    """
    needed, rest = frozenset(nodes[-1:]), list(nodes[:-1])
    while rest:
        if topology and len(rest) <= (_FEW_LEFT if len(needed) > 1 else _PROBES):
            needed |= _indispensable(rest, needed, first)
            if not (rest := [node for node in rest if node not in needed]) or first([needed]) is not None:
                break
        rest = _nearest_first(rest, needed, topology) if topology else rest[::-1]
        rest = rest[: shortest_prefix(rest, first, needed, near=True)]
        needed |= frozenset(rest[-1:])
        rest = sorted(rest[:-1])
    return drop_each(needed, first)  # a compiler is not monotone: what a larger graph needed, this one may not


def _indispensable(nodes: Sequence[int], given: NodeSet, first: First) -> NodeSet:
    """Those of `nodes` without which `given` and the others lose the property."""
    everything, spare, start = given.union(nodes), set(), 0
    while (at := first([everything - {node} for node in nodes[start:]])) is not None:
        spare.add(nodes[start + at])
        start += at + 1
    return frozenset(nodes) - spare


def drop_each(nodes: NodeSet, first: First) -> NodeSet:
    """Drop single nodes for as long as what is left has the property. At most len(nodes) ** 2 trials."""
    while len(nodes) > 1 and (at := first([nodes - {node} for node in sorted(nodes)])) is not None:
        nodes -= {sorted(nodes)[at]}
    return nodes


def _nearest_first(nodes: Sequence[int], to: NodeSet, topology: Topology) -> list[int]:
    neighbours: dict[int, set[int]] = {node: set() for node in (*nodes, *to)}
    for node in neighbours:
        for producer in topology.producers[node] & neighbours.keys():
            neighbours[node].add(producer)
            neighbours[producer].add(node)
    ordered: list[int] = []
    seen, ring = set(to), set(to)
    while ring := {other for node in ring for other in neighbours[node]} - seen:
        ordered += sorted(ring, reverse=True)
        seen |= ring
    return ordered + sorted(set(nodes) - seen, reverse=True)
