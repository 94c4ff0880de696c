"""All the evidence of a hunt -> its verdict, and whether its list is complete. Nothing else decides these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trt_minimize.outcome import Basis, Outcome, Status
from trt_minimize.search.findings import Findings


@dataclass(frozen=True)
class Conclusion:
    verdict: Literal["pass", "fail", "inconclusive"]
    verified_by: Basis | None = None  # what showed that no culprit is missing, if anything did
    blames: bool = True  # what the searches found is at fault in the user's build


def classify(
    observed: Outcome | None, searches: Sequence[Findings] = (), *, cut_short: bool = False, by_step: bool = False
) -> Conclusion:
    """`observed` is what the user's own build did, and alone gives the verdict.

    Each of `searches` holds the culprits of those before it in PyTorch, so the last one speaks for all. A hunt is
    `cut_short` if it was stopped, or if a search that it needed could not run. With `by_step`, the fault is shown to
    lie in something that a script did with its build.
    """
    if observed is None or not (observed.status.failed or observed.status is Status.MATCH):
        return Conclusion("inconclusive")
    searched = searches[0].whole if searches else None
    blames = searched is None or searched.status.failed == observed.status.failed
    if observed.status is Status.MATCH or by_step:
        return Conclusion("fail" if observed.status.failed else "pass", None if cut_short else "build", blames)
    if cut_short or not (searches and blames) or searches[-1].alike is False or searches[0].obstacles:
        return Conclusion("fail", None, blames)
    return Conclusion("fail", None if any(each.undecided for each in searches) else searches[-1].verified_by)
