"""A model's modules as a tree of paths: measuring where its error comes from, and a ladder of plans from that."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

GROSS = 0.25  # a relative error that is no rounding, as that of an overflow
_NEGLIGIBLE = 0.01  # a module with this share of the squared error is not looked into
Plan = tuple[str, ...]


def is_inside(path: str, outer: str) -> bool:
    return path != outer and (not outer or path.startswith(f"{outer}."))


def is_at_or_inside(path: str, outer: str) -> bool:
    return path == outer or is_inside(path, outer)


def enclosing(path: str) -> list[str]:
    """The paths of the modules around one, the model's first."""
    return ["", *itertools.accumulate(path.split(".")[:-1], "{}.{}".format)] if path else []


def outermost(paths: Iterable[str]) -> Plan:
    listed = dict.fromkeys(paths)
    return tuple(path for path in listed if not any(outer in listed for outer in enclosing(path)))


class ModuleTree:
    def __init__(self, paths: Iterable[str]) -> None:
        listed = dict.fromkeys(paths)
        self.ancestors = {path: [outer for outer in enclosing(path) if outer in listed] for path in listed}
        self.children: dict[str | None, list[str]] = defaultdict(list)  # under None, the outermost ones
        for path, outer in self.ancestors.items():
            self.children[outer[-1] if outer else None].append(path)
        self.sizes = Counter(each for path, outer in self.ancestors.items() for each in (path, *outer))

    def measure(self, alone: Callable[[str], float], budget: int) -> Iterator[tuple[str, float]]:
        """The model's error when only one module is in low precision, from the outside in, and the largest first.

        It makes about `budget` runs, and more only to follow a gross error.
        """
        pending: list[tuple[float, str]] = []
        paths, total = self.children[None], None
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
            paths = self.children[path]

    def ladder(self, errors: Mapping[str, float], costs: Mapping[str, float]) -> list[Plan]:
        """Ever larger plans. Each adds the module that removes the most error for its cost.

        Squared errors add up, so what its inner modules do not explain is a module's own. The whole model is no plan.
        Its time grows with the square of the number of modules that were measured.
        """
        left = {path: (error**2, costs[path]) for path, error in errors.items() if path}  # what adding one still does
        ranks = {path: at for at, path in enumerate(sorted(errors, key=lambda path: -errors[path]))}
        plan, found = set[str](), list[Plan]()
        while left:
            path = max(left, key=lambda each: max(left[each][0], 1e-30) / max(left[each][1], 1e-9))
            while path in left:
                error, cost = left.pop(path)
                for outer in (outer for outer in self.ancestors[path] if outer in left):
                    left[outer] = left[outer][0] - error, left[outer][1] - cost
                for inner in self._descendants(path):
                    left.pop(inner, None)
                    plan.discard(inner)
                plan.add(path)
                parent = self.ancestors[path][-1:]
                if parent and plan.issuperset(self.children[parent[0]]):
                    path = parent[0]
            found.append(tuple(sorted(plan, key=ranks.__getitem__)))
        return found

    def _descendants(self, path: str) -> Iterator[str]:
        for child in self.children[path]:
            yield child
            yield from self._descendants(child)
