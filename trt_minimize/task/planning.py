"""The fewest modules that must stay precise for the task to hold. It runs only PyTorch, on the search's samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Changes
from trt_minimize.search import modules
from trt_minimize.search.modules import Plan, is_inside
from trt_minimize.search.problem import Progress
from trt_minimize.task.evaluation import Evaluator, outcome_of
from trt_minimize.task.narrowing import Narrowing
from trt_minimize.task.scoring import has_room

_RANKING_EVALUATIONS, _PROBES = 16, (48, 400)  # what the ranking may cost, and its least and most runs
_WIDER = (2, 4)  # a plan that does not hold is followed by those that are so many times as far down the ranking


@dataclass
class Planner:
    """Its fields say what is known, whenever the search is stopped."""

    evaluator: Evaluator
    narrowing: Narrowing
    base: Changes
    samples: Sequence[int]  # the worst first
    errors: dict[str, float] = field(default_factory=dict)  # with only that module narrow
    tried: dict[Plan, Outcome] = field(default_factory=dict)
    _changes: dict[Plan, Changes] = field(default_factory=dict)

    def plans(self, progress: Progress) -> list[Plan]:
        """The smallest plan that was found, and wider ones to fall back on. There are none if no plan holds."""
        worst = self.samples[: 1 + (len(self.samples) >= 32)]
        budget = min(max(_PROBES[0], _RANKING_EVALUATIONS * len(self.samples) // len(worst)), _PROBES[1])

        def alone(path: str) -> float:
            """An overflow may show only in another sample than the worst."""
            groups = filter(None, (worst, [at for at in self.narrowing.overflowing(path) if at not in worst]))
            return max(self.evaluator.alone(self.narrowing, path, each) for each in groups)

        for path, error in modules.measure(self.narrowing.modules, alone, budget):
            self.errors[path] = error
            progress.step("ranking modules", len(self.errors), max(budget, len(self.errors)))
        progress.step("trying plans in PyTorch")
        ordered = modules.plans(self.errors, self._costs())[1:]
        for holds in (self._has_room, self._meets) if ordered else ():
            if (at := modules.smallest(ordered, holds)) is not None:
                wider = (ordered[min(factor * (at + 2), len(ordered) - 1)] for factor in _WIDER)
                return list(dict.fromkeys([modules.pruned(ordered[at], self.errors, holds), *wider]))
        return []

    def changes(self, plan: Plan) -> Changes:
        if plan not in self._changes:
            *ways, last = self.narrowing.undone(self.base, plan, [p for p in plan if self.errors[p] >= modules.GROSS])
            running = (each for each in ways if isinstance(self.evaluator.in_pytorch(each, self.samples[:1]), dict))
            self._changes[plan] = next(running, last)
        return self._changes[plan]

    def ranking(self) -> list[str]:
        """The innermost modules that were measured, the largest error first."""
        inner = (path for path in self.errors if not any(is_inside(other, path) for other in self.errors))
        return sorted((path for path in inner if self.errors[path]), key=lambda path: -self.errors[path])

    def best(self) -> Plan | None:
        """The smallest plan that has held, or else the one that came closest."""

        def standing(plan: Plan) -> tuple[bool, float]:
            gap = self.tried[plan].gap
            return (True, float("inf")) if gap is None else (False, self.share(plan)) if gap.ok else gap.severity

        return min(self.tried, key=standing, default=None)

    def share(self, plan: Plan) -> float:
        """Of the weights."""
        called = self.evaluator.called
        total = sum(called[path].weights for path in modules.outermost(called))
        return min(1.0, sum(called[path].weights for path in plan) / max(total, 1))

    def _costs(self) -> dict[str, float]:
        """Weights count, and so do modules, since those without weights also take time."""
        paths = self.narrowing.modules
        return {p: self.share((p,)) + (1 + sum(is_inside(each, p) for each in paths)) / len(paths) for p in paths}

    def _meets(self, plan: Plan) -> bool:
        scores = self.evaluator.in_pytorch(self.changes(plan), self.samples, until_miss=True)
        self.tried[plan] = outcome_of(scores, self.samples)
        return self.tried[plan].status.right

    def _has_room(self, plan: Plan) -> bool:
        scores = self.evaluator.in_pytorch(self.changes(plan), self.samples) if self._meets(plan) else None
        return isinstance(scores, dict) and has_room(list(scores.values()))
