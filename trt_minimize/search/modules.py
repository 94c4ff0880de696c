"""Which modules to keep precise, so that a task holds. Modules are paths, and all that is known of them is measured."""

import bisect
import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

GROSS = 0.25  # a relative error that is no rounding, as that of an overflow
_NEGLIGIBLE = 0.01  # a module with this share of the squared error is not looked into
_MOST_PRUNED = 8

Plan = tuple[str, ...]


def is_inside(path: str, outer: str) -> bool:
    return path != outer and (not outer or path.startswith(f"{outer}."))


def outermost(paths: Iterable[str]) -> Plan:
    listed = dict.fromkeys(paths)
    return tuple(path for path in listed if not any(is_inside(path, other) for other in listed))


def children(path: str, modules: Collection[str]) -> Plan:
    return outermost(each for each in modules if is_inside(each, path))


def measure(modules: Collection[str], alone: Callable[[str], float], budget: int) -> Iterator[tuple[str, float]]:
    """The error of the model when only one module is narrow, from the outside in, and the largest first.

    It makes about `budget` runs, and more only to follow a gross error.
    """
    pending: list[tuple[float, str]] = []
    paths, total = outermost(modules), None
    while True:
        for path in paths:
            yield path, (error := min(alone(path), 1.0))
            heapq.heappush(pending, (-error, path))
            budget -= 1
        if not pending:
            return
        error, path = -pending[0][0], heapq.heappop(pending)[1]
        if error < GROSS:
            total = total or error**2
            if budget <= 0 or error**2 <= _NEGLIGIBLE**2 * total:
                return
        paths = children(path, modules)


def plans(errors: Mapping[str, float], costs: Mapping[str, float]) -> list[Plan]:
    """Ever larger plans, from the empty one on. Each adds the module that removes the most error for its cost.

    Squared errors add up, so what its inner modules do not explain is a module's own. The whole model is no plan.
    """
    found: list[Plan] = [()]
    inner = {path: children(path, costs) for path in errors if path}
    while open_paths := [p for p in inner if not any(p == kept or is_inside(p, kept) for kept in found[-1])]:

        def gain(path: str) -> float:
            kept = [each for each in found[-1] if is_inside(each, path)]
            left = max(errors[path] ** 2 - sum(errors[each] ** 2 for each in kept), 1e-30)
            return left / max(costs[path] - sum(costs[each] for each in kept), 1e-9)

        plan = {*found[-1], max(open_paths, key=gain)}
        while whole := {path for path, inside in inner.items() if inside and plan.issuperset(inside)} - plan:
            plan |= whole
        found.append(outermost(path for path in costs if path in plan))
    return found


def smallest(ordered: Sequence[Plan], holds: Callable[[Plan], bool]) -> int | None:
    """The index of a plan that holds, where the one before it does not. It costs a logarithmic number of tries."""
    return bisect.bisect_left(ordered, True, 0, len(ordered) - 1, key=holds) if holds(ordered[-1]) else None


def pruned(plan: Plan, errors: Mapping[str, float], holds: Callable[[Plan], bool]) -> Plan:
    """A short plan without the modules that it can do without."""
    for path in sorted(plan, key=errors.__getitem__) if 1 < len(plan) <= _MOST_PRUNED else ():
        fewer = tuple(each for each in plan if each != path)
        plan = fewer if fewer and holds(fewer) else plan
    return plan
