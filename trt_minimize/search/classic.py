"""The six traversals of `torch.fx.passes.net_min_base`, on our trials.

They move over steps: each is the set of nodes that one node of the user's graph became.
"""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence

from trt_minimize.search.log import Suspect
from trt_minimize.search.problem import NodeSet, Oracle
from trt_minimize.settings import Settings

_LOOKAHEAD = 16


def traverse(
    settings: Settings, steps: Sequence[NodeSet], skipped: Collection[NodeSet], oracle: Oracle
) -> Iterator[Suspect]:
    """What the traversal named in `settings` finds. No step in `skipped` is ever lowered."""
    kept = [step for step in steps if step not in skipped]
    if not kept:
        return iter(())
    match settings.strategy:
        case "sequential":
            found = sequential(kept, oracle, settings.accumulate_error)
        case "binary":
            found = binary(kept, oracle)
        case "accumulate":
            found = accumulate(kept, oracle)
        case "block":
            return block(kept, oracle, settings.find_last_node)
        case "skip":
            runs = itertools.groupby(steps, key=lambda step: step in skipped)
            return _failing([_union(list(run)) for is_skipped, run in runs if not is_skipped], oracle)
        case _:
            return _failing([_union(kept)], oracle)
    return found if settings.find_all else itertools.islice(found, 1)


def sequential(steps: Sequence[NodeSet], oracle: Oracle, accumulate_error: bool) -> Iterator[Suspect]:
    """Each step alone. With `accumulate_error`, its lowered side runs on the lowered outputs of the earlier ones."""
    if not accumulate_error:
        return _failing(steps, oracle)
    tried = (Suspect(step, oracle.probe_carrying(step).result(), "traversal") for step in steps)
    return (suspect for suspect in tried if suspect.outcome.status.failed)


def binary(steps: Sequence[NodeSet], oracle: Oracle) -> Iterator[Suspect]:
    """Halve each failing range down to single steps. A range whose halves both pass gives nothing."""
    for suspect in _failing([_union(steps)], oracle):
        if len(steps) == 1:
            yield suspect
        else:
            halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
            oracle.probe(_union(halves[1]))  # built beside the first half
            for half in halves:
                yield from binary(half, oracle)


def accumulate(steps: Sequence[NodeSet], oracle: Oracle) -> Iterator[Suspect]:
    """Lower ever longer prefixes, and blame the step with which one first fails. Then go on without that step."""
    prefix: NodeSet = frozenset()
    for step in steps:
        if (outcome := oracle.probe(prefix | step).result()).status.failed:
            yield Suspect(step, outcome, "traversal")
        else:
            prefix |= step


def block(steps: Sequence[NodeSet], oracle: Oracle, find_last_node: bool | None) -> Iterator[Suspect]:
    """The shortest failing range: bisect for its end if `find_last_node`, for its start if not, for both if None."""

    def fails(some: Sequence[NodeSet]) -> bool:
        return oracle.probe(_union(some)).result().status.failed

    def shortest(ordered: Sequence[NodeSet]) -> Sequence[NodeSet]:
        lengths = range(1, len(ordered) + 1)
        return ordered[: 1 + bisect.bisect_left(lengths, True, key=lambda length: fails(ordered[:length]))]

    if find_last_node is not False:
        steps = shortest(steps)
    if find_last_node is not True:
        steps = shortest(steps[::-1])
    return _failing([_union(steps)], oracle)


def _failing(sets: Sequence[NodeSet], oracle: Oracle) -> Iterator[Suspect]:
    for at, nodes in enumerate(sets):
        for ahead in sets[at : at + _LOOKAHEAD]:
            oracle.probe(ahead)
        if (outcome := oracle.probe(nodes).result()).status.failed:
            yield Suspect(nodes, outcome, "traversal")


def _union(steps: Sequence[NodeSet]) -> NodeSet:
    return frozenset().union(*steps)
