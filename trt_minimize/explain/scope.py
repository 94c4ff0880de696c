"""`--start`, `--end` and `--skip`: from the user's node names to the part of a program that is searched."""

from collections.abc import Sequence
from dataclasses import dataclass

from trt_minimize.graph.program import Program
from trt_minimize.search.problem import NodeSet
from trt_minimize.settings import Settings
from trt_minimize.target.checks import between


@dataclass(frozen=True)
class Scope:
    steps: list[NodeSet]  # for each of the user's nodes from start to end, the units that it became
    skipped: frozenset[NodeSet]

    @property
    def nodes(self) -> list[int]:
        return sorted(unit for step in self.steps if step not in self.skipped for unit in step)


def find_scope(program: Program, user_names: Sequence[str], settings: Settings) -> Scope:
    order = {name: at for at, name in enumerate(between(user_names, settings.start, settings.end))}
    steps: dict[int, set[int]] = {}
    skipped = set()
    at = 0
    for index, unit in enumerate(program.units):
        origins = [program.origins[name].name for name in program.listed(unit)]
        inside = [order[name] for name in origins if name in order]
        if inside or not (settings.start or settings.end):
            at = min(inside, default=at)  # a node that tracing added goes with the one before it
            steps.setdefault(at, set()).add(index)
            if not set(origins).isdisjoint(settings.skip):
                skipped.add(at)
    return Scope([frozenset(steps[at]) for at in sorted(steps)], frozenset(frozenset(steps[at]) for at in skipped))
