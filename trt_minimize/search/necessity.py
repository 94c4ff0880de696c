"""The one test of necessity: a suspect is lowered again, in place, with the other suspects still in PyTorch."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from trt_minimize.outcome import TRIES, Status
from trt_minimize.search.findings import Findings, context, is_right_in_context
from trt_minimize.search.log import Asker, Suspect, nodes_of
from trt_minimize.search.problem import NodeSet


def like_groups(suspects: Sequence[Suspect], asker: Asker) -> list[list[Suspect]]:
    """Like suspects in like places, such as a layer's repeats, that also behave alike among their neighbours."""
    groups: dict[Hashable, list[Suspect]] = defaultdict(list)
    for each in suspects:
        behaviour = each.outcome.signature, each.outcome.visible, is_right_in_context(each, asker.evidence)
        groups[asker.topology.setting(each.nodes), behaviour].append(each)
    return list(groups.values())


def start_in_context(suspects: Sequence[Suspect], asker: Asker) -> list[NodeSet]:
    """Lower each suspect with its neighbours and, if those fail by themselves, lower them without it. Small builds."""
    suspected, sets = nodes_of(asker.evidence.suspects), []
    for each in suspects:
        if not each.drift and (around := context(each, asker.evidence)):
            sets += [each.nodes | around, *([around] if around & suspected else [])]
    for nodes in sets:
        asker.start("probe", nodes)
    return sets


def try_in_context(suspects: Sequence[Suspect], asker: Asker) -> None:
    for nodes in start_in_context(suspects, asker):
        asker.ask("probe", nodes)


def in_doubt(suspects: Sequence[Suspect], asker: Asker) -> list[Suspect]:
    """Those for which no model-sized build speaks: it has like suspects or a fallback neighbour, or steps hide it."""
    topology, fallback = asker.topology, nodes_of(suspects)
    settings = Counter(topology.setting(each.nodes) for each in suspects)
    return [
        each
        for each in suspects
        if settings[topology.setting(each.nodes)] > 1
        or topology.neighbours(each.nodes) & fallback
        or topology.quantized
    ]


def start_necessity(suspects: Sequence[Suspect], asker: Asker, fallback: NodeSet) -> list[list[Suspect]]:
    """Start a model-sized build for each group that needs one, and return those groups."""
    groups = []
    for group in like_groups(suspects, asker):
        rest, broke = fallback - nodes_of(group), group[0].outcome.status.broke
        if rest and not (broke and nodes_of(group) <= asker.topology.replaceable):
            asker.start("verify", rest)
            groups.append(group)
    return groups


def check_necessity(found: Findings, asker: Asker) -> None:
    """Test every group of the suspects that run in PyTorch, and then all that were not needed at once.

    A build that matches may be luck. It is repeated if a suspect that it lowered does not fail on every build alone.
    """
    suspects = [*found.culprits, *found.obstacles, *found.undecided]
    suspects.sort(key=lambda each: each.outcome.gap.severity if each.outcome.gap else (True, 0.0))
    try_in_context(in_doubt(suspects, asker), asker)
    needless: list[Suspect] = []
    for group in start_necessity(suspects, asker, found.fallback):
        rest = found.fallback - nodes_of(group)
        if (outcome := asker.ask("verify", rest)).status.broke:  # small builds show whether that error is theirs
            try_in_context(group, asker)
        elif outcome.status.right:
            tries = TRIES if is_flaky(group, asker) else 1
            needless += group if asker.ask("verify", rest, tries).status.right else []
    if needless:
        asker.ask("verify", found.fallback - nodes_of(needless))


def is_flaky(group: Sequence[Suspect], asker: Asker) -> bool:
    """Whether the first of a group fails in only some builds. A hang is too costly to repeat."""
    first = group[0]
    if first.drift or first.outcome.status is Status.TIMEOUT:
        return False
    return any(each.outcome.rate for each in group) or asker.repeat("probe", first.witness).rate is not None
