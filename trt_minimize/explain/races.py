"""A build that gives wrong and right results for the same inputs. It is called until its rate is known."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from trt_minimize.backends.base import SYNCHRONIZED
from trt_minimize.explain import nodes
from trt_minimize.explain.investigation import Cause, Investigation, Next, Workaround
from trt_minimize.explain.options import with_options
from trt_minimize.graph.program import Call
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import culprit_at
from trt_minimize.search.findings import standing
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.target.builds import ExportBuild
from trt_minimize.trial import direct

RATE_CALLS = (96, 512)  # with which a rate is measured; the second if the first shows too few failures
_ENOUGH_FAILURES = 7  # failures, beside which a run without any is luck in under one case of a hundred
_RAN = Status.MATCH, Status.MISMATCH
_CALMER = 4  # times, by which a race may be rarer in a trial than it was when it was measured
_MISSED = 0.01  # the chance that a trial of the search may have of missing the fault


def measure(investigation: Investigation) -> Next:
    """Blame the way in which engines are run, if that removes the race. Otherwise search with many more calls."""
    if not (investigation.may_blame_more_than_nodes and investigation.searches):
        return Next.GO_ON
    build, scanned = investigation.exported, investigation.searches[-1].search.evidence
    failure = build.whole.result()
    if any(each.outcome.visible for each in standing(scanned)) or not comes_and_goes(failure, build.case.calls):
        return Next.GO_ON

    investigation.step("measuring how often it fails")
    race = _Race(build, failure)
    if race.plain.status not in _RAN:
        said = f"Its rate could not be measured, since a new build gave no result: {race.plain.message}"
        investigation.evidence.notes.append(said)
        return Next.GO_ON
    said, workaround = race.compare_runtimes()
    if workaround:
        culprit = replace(culprit_at("runtime", said, failure), flaky=True, failure_rate=race.wrong / race.count)
        investigation.causes.append(Cause(culprit, explains_all=True, workaround=workaround))
        return Next.STOP
    investigation.evidence.notes.append(said)
    if race.wrong:
        investigation.go_on_with(race.with_enough_calls())
        nodes.scan(investigation)
    return Next.GO_ON


def comes_and_goes(outcome: Outcome, calls: Sequence[Call]) -> bool:
    wrong = {calls[at].values for at in outcome.calls}
    is_mixed = any(call.values in wrong and at not in outcome.calls for at, call in enumerate(calls))
    return outcome.status is Status.MISMATCH and bool(wrong) and (is_mixed or outcome.rate is not None)


def may_race(outcome: Outcome, calls: Sequence[Call]) -> bool:
    """For an engine, which has no state. A race can be wrong in each of a few calls, but hardly alike."""
    return outcome.varies or comes_and_goes(outcome, calls)


def count_wrong(repeat: Callable[[int], Outcome], counts: Sequence[int] = RATE_CALLS) -> tuple[int, int]:
    """How many calls go wrong, and among how many. `repeat` makes one call so often, until enough have gone wrong."""
    for count in counts:
        outcome = repeat(count)
        wrong = len(outcome.calls) if outcome.status is Status.MISMATCH else 0
        if wrong >= _ENOUGH_FAILURES or outcome.status not in _RAN:
            break
    return wrong, count


def enough_calls(wrong: int, count: int) -> int:
    """With how many calls in a trial a fault that showed in `wrong` of `count` is all but sure to show."""
    share = min(wrong / count, 0.5) / _CALMER
    return min(math.ceil(math.log(_MISSED) / math.log(1 - share)), max(count, RATE_CALLS[0]))


class _Race:
    def __init__(self, build: ExportBuild, failure: Outcome) -> None:
        self._build, self._call = build, replace(build.case.calls[failure.calls[0]], fresh=False)
        self.wrong, self.count = count_wrong(self._start_all)
        self.plain = self._repeated(PLAIN, self.count).result()

    def compare_runtimes(self) -> tuple[str, Workaround | None]:
        """What was measured, and the first option with which no call of any sample is wrong."""
        said, found = [f"A new build was wrong in {self.wrong} of {self.count} calls with the same inputs."], None
        for name, value in self._build.traits.for_races if self.wrong >= _ENOUGH_FAILURES else ():
            answer = self._repeated(Variant(((name, value),)), self.count)
            words = "the streams synchronized" if name == SYNCHRONIZED else f"{name}={value!r}"
            if (outcome := answer.result()).status in _RAN:
                said.append(f"With {words}, it was wrong in {len(outcome.calls) or 'none'}.")
            if outcome.status is Status.MATCH and found is None:  # on that one sample
                workaround = with_options(self._build, f"run with {words}", ((name, value),))
                found = workaround if workaround.outcome.result().status is Status.MATCH else None
        return " ".join(said), found

    def with_enough_calls(self) -> ExportBuild:
        more = enough_calls(self.wrong, self.count)
        return self._build.with_case(calls=(*self._build.case.calls, *(self._call,) * more))

    def _start_all(self, count: int) -> Outcome:
        """Gives the outcome of the plain build. Those with each option run beside it."""
        plain = self._repeated(PLAIN, count)
        for option in self._build.traits.for_races:
            self._repeated(Variant((option,)), count)
        return plain.result()

    def _repeated(self, variant: Variant, count: int) -> Future[Outcome]:
        return self._build.with_case(calls=(self._call,) * count).runner.submit(direct.whole, variant)
