"""One build's results over all its calls -> an outcome."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from trt_minimize.compare import worst
from trt_minimize.executor.reply import tally
from trt_minimize.graph.program import Call
from trt_minimize.outcome import Effect, Gap, Outcome, Status
from trt_minimize.trial.context import Failed

_HIDDEN = Effect(on_readers=False, on_outputs=False, size=0.0)


class Score:
    def __init__(self, calls: Sequence[Call]) -> None:
        self.effect: Effect | None = None  # of the wrong values that were followed
        self._calls = calls
        self._gaps: dict[int, list[Gap]] = defaultdict(list)
        self._message = ""

    def add(self, index: int, gaps: Iterable[Gap], message: str = "") -> None:
        """`message` says what is wrong, if one of the gaps is."""
        self._gaps[index] += (gaps := list(gaps))
        if not all(gap.ok for gap in gaps):
            self._message = self._message or message

    @property
    def is_visible(self) -> bool:
        return bool(self.effect and self.effect.on_outputs)

    def follow(self, effect: Effect) -> None:
        before = self.effect or _HIDDEN
        self.effect = Effect(
            before.on_readers or effect.on_readers, before.on_outputs or effect.on_outputs, before.size + effect.size
        )

    def outcome(self, lowered: bool) -> Outcome:
        self._average_metrics()
        right = {index: all(gap.ok for gap in gaps) for index, gaps in sorted(self._gaps.items())}
        wrong = tuple(index for index, ok in right.items() if not ok)
        own = [index for index in wrong or right if not self._calls[index].varied] or wrong
        gaps = [gap for index in own for gap in self._gaps[index]]
        status = Status.MISMATCH if wrong else Status.MATCH if lowered else Status.NOT_LOWERED
        effect = (self.effect or Effect()) if wrong else _HIDDEN
        return Outcome(status, worst(gaps) if gaps else None, self._message, wrong, effect, self._rate(right))

    def _average_metrics(self) -> None:
        """A metric that holds on average holds in every call. One that does not keeps its misses, with the mean."""
        own = {index: gaps for index, gaps in self._gaps.items() if not self._calls[index].varied}
        for metric in {gap.metric for gaps in own.values() for gap in gaps if gap.weight}:
            last = [next((gap for gap in reversed(gaps) if gap.metric == metric), None) for gaps in own.values()]
            measured = [gap for gap in last if gap]
            if all(gap.value is not None for gap in measured):
                mean = sum((gap.value or 0) * gap.weight for gap in measured) / sum(gap.weight for gap in measured)
                holds = mean <= (measured[0].allowed or 0) + 1e-12
                for gaps in own.values():
                    gaps[:] = (replace(g, ok=g.ok or holds, value=mean) if g.metric == metric else g for g in gaps)

    def _rate(self, right: dict[int, bool]) -> tuple[int, int] | None:
        """A result is flaky if it is right again after it was wrong. One that stays wrong from some call on is not."""
        for values in {call.values for call in self._calls}:
            tries = [ok for index, ok in right.items() if self._calls[index].values == values]
            if False in tries and True in tries[tries.index(False) :]:
                return tries.count(False), len(tries)
        return None


def make_calls(calls: Sequence[Call], make_call: Callable[[int, Call], None]) -> Outcome | None:
    """Make each call. Returns the failure if one raised; its sample is not called again."""
    broken: dict[int, Outcome] = {}
    for index, call in enumerate(calls):
        if all(calls[earlier].sample != call.sample for earlier in broken) and not tally.corrupted:
            try:
                make_call(index, call)
            except Failed as failed:
                if not call.varied:  # the user never gave those inputs
                    broken[index] = failed.outcome
    return replace(next(iter(broken.values())), calls=tuple(broken)) if broken else None
