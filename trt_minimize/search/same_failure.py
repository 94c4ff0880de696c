"""The graph that is searched is trusted only once it has gone wrong as the user's own build did.

If a whole build is costly, that also verifies the list. With only the culprits lowered, the model gives the outputs
of the user's build, so nothing else is wrong there that shows. And each segment of the rest is right, so the culprits
hide no fault that lies within one. If either is in doubt, the list is verified by a whole build after all.
"""

from collections.abc import Sequence

from trt_minimize.outcome import Status
from trt_minimize.search.findings import Findings
from trt_minimize.search.log import Asker, Kind, Suspect, nodes_of
from trt_minimize.search.necessity import like_groups
from trt_minimize.search.problem import NONE, NodeSet


def check_same_failure(found: Findings, asker: Asker) -> None:
    """First by a small build of the culprits; then, if they do not show it all, by one of the whole graph."""
    whole, everything = found.whole, frozenset(range(len(asker.topology.costs)))
    assert whole
    if asker.oracle.is_users_graph or whole.status.broke:  # an error is known by its message
        return
    is_noise = any(each.drift for each in found.culprits)
    if not is_noise and asker.ask("reproduce", nodes_of(found.culprits)).status is Status.MATCH:
        return
    if asker.ask("verify", NONE).status.failed and not is_noise:
        asker.ask("reproduce", everything)


def start_reproducing(suspects: Sequence[Suspect], asker: Asker) -> list[tuple[Kind, NodeSet]]:
    """Start the trials that can verify these suspects with no whole build, if there are such, and return them."""
    fallback = nodes_of(suspects)
    if not (fallback and asker.oracle.allows_reproduction) or any(map(_does_not_repeat, suspects)):
        return []
    if any(each.is_non_finite for each in suspects):  # all NaN looks alike
        asker.start("verify", fallback)
        asker.start("verify", NONE)
        return []
    without_one = (fallback - nodes_of(group) for group in like_groups(suspects, asker))
    trials: list[tuple[Kind, NodeSet]] = [("reproduce", nodes) for nodes in (fallback, *without_one) if nodes]
    trials += [("probe", segment - fallback) for segment in asker.topology.segments if segment - fallback]
    for trial in trials:
        asker.start(*trial)
    return trials


def _does_not_repeat(suspect: Suspect) -> bool:
    """Whether it gives no wrong outputs that another build would give too."""
    return suspect.drift or suspect.outcome.status.broke or suspect.outcome.rate is not None
