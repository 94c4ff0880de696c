"""One build's gaps over all its calls -> its outcome."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from trt_minimize.graph.program import Call
from trt_minimize.outcome import Effect, Gap, Outcome, Status, averaged, worst

_HIDDEN = Effect(on_readers=False, on_outputs=False, size=0.0)
_GROSS = 4.0  # times its limit: such an error is a fault, on whichever sample it shows
_MOST_OF_LIMIT, _STANDARD_ERRORS = 0.8, 2.0  # the room that a plan leaves for samples which it has not seen
_MOST_RANKED = 64
_SAME_ERROR = 0.05  # of an error; sums in another order change it by less


class Tally:
    def __init__(self, calls: Sequence[Call], spared: Collection[int] = ()) -> None:
        """In the calls of the indices `spared`, only a gross error counts."""
        self.effect: Effect | None = None  # of the wrong values that were followed
        self._calls, self._spared = calls, spared
        self._gaps: dict[int, list[Gap]] = defaultdict(list)
        self._message = ""

    def add(self, index: int, gaps: Iterable[Gap], message: str = "") -> None:
        """`message` says what is wrong, if one of the gaps is. A metric's gap replaces an earlier one of that call."""
        gaps = [gap for gap in gaps if index not in self._spared or _is_gross(gap)]
        metrics = {gap.metric for gap in gaps if gap.weight}
        self._gaps[index] = [gap for gap in self._gaps[index] if gap.metric not in metrics] + gaps
        if not all(gap.ok for gap in gaps):
            self._message = self._message or message

    def has_missed(self) -> bool:
        """Whether the outcome is a mismatch, whatever later calls add."""
        return any(not (gap.ok or gap.weight) for gaps in self._gaps.values() for gap in gaps)

    @property
    def is_visible(self) -> bool:
        return bool(self.effect and self.effect.on_outputs)

    def follow(self, effect: Effect) -> None:
        before = self.effect or _HIDDEN
        self.effect = Effect(
            before.on_readers or effect.on_readers, before.on_outputs or effect.on_outputs, before.size + effect.size
        )

    def outcome(self, lowered: bool) -> Outcome:
        given = [index for index in sorted(self._gaps) if not self._calls[index].varied]
        means = {name: averaged(gaps) for name, gaps in self._by_metric(given).items()}

        def is_right(index: int) -> bool:
            """A metric that holds on average holds in each of the user's calls."""
            holding = {name for name, mean in means.items() if mean.ok and not self._calls[index].varied}
            return all(gap.ok or (gap.weight and gap.metric in holding) for gap in self._gaps[index])

        right = {index: is_right(index) for index in sorted(self._gaps)}
        wrong = tuple(index for index, ok in right.items() if not ok)
        gap = self._overall(given)
        if wrong and (gap is None or gap.ok):  # only a varied call shows it
            gap = worst([each for index in wrong for each in self._gaps[index]])
        searched = [index for index in given if not self._calls[index].held_out]
        return Outcome(
            status=Status.MISMATCH if wrong else Status.MATCH if lowered else Status.NOT_LOWERED,
            gap=gap,
            message=self._message,
            calls=wrong,
            effect=(self.effect or Effect()) if wrong else _HIDDEN,
            rate=self._rate(right),
            varies=self._varies(wrong),
            metrics=tuple(means.values()),
            worst_calls=self._worst_first(given),
            searched=gap if searched == given else self._overall(searched),
            held_out=self._overall([index for index in given if self._calls[index].held_out]),
            has_room=self._has_room(searched),
        )

    def _by_metric(self, indices: Iterable[int]) -> dict[str, list[Gap]]:
        """Each metric's gaps. A sample that was called several times counts once, with its worst."""
        found: dict[str, dict[int, Gap]] = defaultdict(dict)
        for index in indices:
            values = self._calls[index].values
            for gap in (gap for gap in self._gaps[index] if gap.weight):
                found[gap.metric][values] = max(gap, found[gap.metric].get(values, gap), key=_error)
        return {name: list(gaps.values()) for name, gaps in found.items()}

    def _overall(self, indices: Sequence[int]) -> Gap | None:
        gaps = [gap for index in indices for gap in self._gaps[index] if not gap.weight]
        gaps += map(averaged, self._by_metric(indices).values())
        return worst(gaps) if gaps else None

    def _has_room(self, indices: Sequence[int]) -> bool:
        overall = self._overall(indices)
        if overall and (not overall.ok or overall.severity[1] > _MOST_OF_LIMIT):
            return False
        for gaps in (gaps for gaps in self._by_metric(indices).values() if len(gaps) > 1):
            mean, error = averaged(gaps), statistics.stdev(map(_error, gaps)) / math.sqrt(len(gaps))
            if mean.allowed and _error(mean) + _STANDARD_ERRORS * error > mean.allowed:
                return False
        return True

    def _worst_first(self, indices: Sequence[int]) -> tuple[int, ...]:
        def badness(index: int) -> tuple[tuple[bool, float], float]:
            gap = worst(self._gaps[index])
            gap = gap.unexcused if gap.ok and gap.unexcused else gap
            return gap.severity, math.inf if gap.relative_l2 is None else gap.relative_l2

        by_sample: dict[str, int] = {}
        for index in sorted((index for index in indices if self._gaps[index]), key=badness, reverse=True):
            by_sample.setdefault(self._calls[index].sample, index)
        return tuple(by_sample.values())[:_MOST_RANKED]

    def _rate(self, right: dict[int, bool]) -> tuple[int, int] | None:
        """A result is flaky if it is right again after it was wrong. One that stays wrong from some call on is not."""
        by_values = defaultdict(list)
        for index, ok in right.items():
            by_values[self._calls[index].values].append(ok)
        for tries in by_values.values():
            if False in tries and True in tries[tries.index(False) :]:
                return tries.count(False), len(tries)
        return None

    def _varies(self, wrong: Sequence[int]) -> bool:
        errors = defaultdict(list)
        for index in wrong:
            errors[self._calls[index].values].append(worst(self._gaps[index]).relative_l2 or 0.0)
        return any(not math.isclose(min(each), max(each), rel_tol=_SAME_ERROR) for each in errors.values())


def _error(gap: Gap) -> float:
    return math.inf if gap.value is None else gap.value


def _is_gross(gap: Gap) -> bool:
    is_choice = gap.metric == "exact"  # rounding may flip one
    return not (gap.ok or gap.weight or is_choice) and gap.severity[1] > _GROSS
