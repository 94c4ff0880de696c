"""The one planner of precision: how few nodes, layers or modules must stay in fp32 or unquantized.

It knows only a ladder of ever larger plans, and what trying one shows.
"""

import bisect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from trt_minimize.outcome import Outcome

Unit = TypeVar("Unit", bound=Hashable)


def widening(rungs: int, start: int, steps: int) -> list[int]:
    """At most `steps` rungs of a ladder after `start`, evenly spaced on a log scale. The last is the top."""
    growth = rungs / (start + 1)
    return sorted({round((start + 1) * growth ** (step / steps)) - 1 for step in range(1, steps + 1)} - {start})


@dataclass
class Planner(Generic[Unit]):
    ladder: Sequence[tuple[Unit, ...]]  # in each plan, the unit that matters least comes last
    simulate: Callable[[tuple[Unit, ...]], Outcome] | None  # in PyTorch; None if only a build can try a plan
    steps: int  # the wider plans that follow the first
    most_pruned: int = 0  # the units that it may try to give back
    wants_room: bool = True  # the plan is to hold on samples that it was not tuned to
    tried: dict[tuple[Unit, ...], Outcome] = field(default_factory=dict)

    def plans(self) -> list[tuple[Unit, ...]]:
        """The plans for builds to confirm: the smallest that holds in PyTorch, and then wider ones.

        There are none if even the largest misses. It costs about log2(rungs) + `most_pruned` simulations.
        """
        if self.simulate is None:
            return self._with_wider(self.ladder[0], 0)
        for holds in (self._has_room, self._meets) if self.wants_room else (self._meets,):
            if self.ladder and holds(self.ladder[-1]):
                at = bisect.bisect_left(self.ladder, True, 0, len(self.ladder) - 1, key=holds)
                return self._with_wider(self._pruned(self.ladder[at], holds), at)
        return []

    def _with_wider(self, plan: tuple[Unit, ...], at: int) -> list[tuple[Unit, ...]]:
        return list(dict.fromkeys([plan, *(self.ladder[rung] for rung in widening(len(self.ladder), at, self.steps))]))

    def _pruned(self, plan: tuple[Unit, ...], holds: Callable[[tuple[Unit, ...]], bool]) -> tuple[Unit, ...]:
        for unit in plan[::-1] if len(plan) <= self.most_pruned else ():
            fewer = tuple(each for each in plan if each != unit)
            if fewer and holds(fewer):
                plan = fewer
        return plan

    def _outcome(self, plan: tuple[Unit, ...]) -> Outcome:
        assert self.simulate
        if plan not in self.tried:
            self.tried[plan] = self.simulate(plan)
        return self.tried[plan]

    def _meets(self, plan: tuple[Unit, ...]) -> bool:
        return self._outcome(plan).status.right

    def _has_room(self, plan: tuple[Unit, ...]) -> bool:
        return self._meets(plan) and self._outcome(plan).has_room
