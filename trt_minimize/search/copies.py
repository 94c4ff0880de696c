"""The pass that learns a fault once: nodes that fail together are looked for again in each repeat of their layer."""

import itertools
from collections.abc import Iterator

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.log import Asker, Suspect, nodes_of
from trt_minimize.search.problem import NONE, NodeSet, Topology

_FIRST, _MOST = 3, 128  # places that are tried: the others only if one of the first fails
Place = dict[int, int]  # each node of a fault -> the node that has its part elsewhere


def find_copies(suspect: Suspect, scope: NodeSet, asker: Asker) -> list[Suspect]:
    """Each is seen to fail as `suspect` does. That it needs all its nodes is tested for all of them at once."""
    if suspect.outcome.rate or suspect.outcome.status is Status.TIMEOUT or len(suspect.witness) < 2:
        return []

    def is_alike(outcome: Outcome) -> bool:
        """One fault of a compiler may end in several messages."""
        return outcome.visible and outcome.status is suspect.outcome.status

    def failing(places: list[Place]) -> list[Place]:
        for place in places:
            asker.start("probe", frozenset(place.values()))
        return [place for place in places if is_alike(asker.ask("probe", frozenset(place.values())))]

    def copy(place: Place) -> Suspect:
        witness, nodes = frozenset(place.values()), frozenset(place[node] for node in suspect.nodes)
        return Suspect(nodes, asker.ask("probe", witness), "interaction", witness - nodes)

    free = scope - nodes_of(asker.evidence.suspects) - suspect.witness
    places = _other_places(suspect, free, NONE, asker.topology)
    if not places:  # the first layer of a stack has another kind of node before it than its repeats have
        first = frozenset(
            node for node in suspect.witness if asker.topology.producers[node].isdisjoint(suspect.witness)
        )
        places = _other_places(suspect, free, first, asker.topology) if 2 * len(first) < len(suspect.witness) else []
    if not (found := failing(places[:_FIRST]) and failing(places)):
        return []
    lacking = [frozenset(p[node] for p in found for node in p if node != gone) for gone in sorted(suspect.witness)]
    copies = list(map(copy, found))
    ends = {Status.UNKNOWN.value, *(each.outcome.signature for each in (suspect, *copies))}
    return copies if asker.first("probe", lacking, lambda each: each.signature in ends) is None else []


def _other_places(suspect: Suspect, free: NodeSet, of_any_op: NodeSet, topology: Topology) -> list[Place]:
    places = itertools.islice(_places(suspect.witness, free, of_any_op, topology), _MOST)
    return [place for place in places if any(place[node] != node for node in suspect.nodes)]


def _places(nodes: NodeSet, free: NodeSet, of_any_op: NodeSet, topology: Topology) -> Iterator[Place]:
    """Other nodes with the same ops and edges. A node that the layers share, such as a mask, stands for itself."""
    producers, families, last = topology.producers, topology.families, max(nodes)
    for anchor in sorted(free):
        place: Place = {}
        for node in sorted(nodes, reverse=True):
            readers = [place[each] for each in place if node in producers[each]]
            is_shared = bool(readers) and all(node in producers[each] for each in readers)
            place[node] = image = node if is_shared else node + anchor - last
            is_like = image in free and (node in of_any_op or families[image] == families[node])
            if not (is_shared or (is_like and all(image in producers[each] for each in readers))):
                break
        else:
            free -= set(place.values())
            yield place
