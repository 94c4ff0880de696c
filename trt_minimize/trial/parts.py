"""Verifying a large model in parts that build side by side, for a backend that makes an engine of each part anyway.

One part is lowered in each trial, and PyTorch runs the rest. Their errors at the outputs are independent, so they
add in quadrature. If the sum leaves any doubt, the model is verified in one build after all.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

from trt_minimize.graph import cuts
from trt_minimize.graph.program import Program
from trt_minimize.outcome import Outcome

_PARTS = 4
_LEAST_NODES = 100  # a smaller model builds quickly enough as a whole
_MOST_OF_ALLOWANCE = 0.8


def split(program: Program, held: Collection[str]) -> list[frozenset[str]]:
    """The lowered nodes, in runs of about equal size that end where a held node ends an engine."""
    stages = [stage.lowered | stage.constants for stage in cuts.stages(program, held) if stage.lowered]
    if (total := sum(map(len, stages))) < _LEAST_NODES:
        return []
    middles = (end - len(stage) / 2 for end, stage in zip(itertools.accumulate(map(len, stages)), stages, strict=True))
    runs = itertools.groupby(zip(middles, stages, strict=True), key=lambda pair: pair[0] * _PARTS // total)
    return [frozenset().union(*(stage for _, stage in run)) for _, run in runs]


class Combined(Future[Outcome]):
    def __init__(self, parts: Sequence[Future[Outcome]], in_one_build: Callable[[], Future[Outcome]]) -> None:
        super().__init__()
        self._parts, self._in_one_build = parts, in_one_build

    def result(self, timeout: float | None = None) -> Outcome:
        outcomes = []
        for part in self._parts:
            outcomes.append(outcome := part.result())
            if not outcome.status.right:
                return outcome
        shares = [outcome.gap.severity[1] if outcome.gap else 0.0 for outcome in outcomes]
        if math.hypot(*shares) > _MOST_OF_ALLOWANCE:
            return self._in_one_build().result()
        return outcomes[shares.index(max(shares))]

    def cancel(self) -> bool:
        return all([part.cancel() for part in self._parts])  # noqa: C419
