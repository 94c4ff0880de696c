"""Failures of the user's build for which no node is to blame, such as an option, or how engines are run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trt_minimize.backends.base import SYNCHRONIZED
from trt_minimize.graph.program import Call
from trt_minimize.hunt.loading import Loaded
from trt_minimize.hunt.steps import culprit_at
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes, Culprit, Fix, error_of
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial import direct
from trt_minimize.trial.options import needed_options

MANY_OPS = 3  # if so many kinds of node break the build, the user's options are in doubt
_CALLS = (96, 512)  # with which a rate is measured; the second if the first shows too few failures
_ENOUGH = 7  # failures, beside which a run without any is luck in under one case of a hundred
_RAN = Status.MATCH, Status.MISMATCH
_CALMER = 4  # times, by which a race may be rarer in a trial than it was when it was measured
_MISSED = 0.01  # the chance that a trial of the search may have of missing the fault


@dataclass(frozen=True)
class Cause:
    culprit: Culprit
    fix: Fix | None  # a build of the user's own has matched with it
    setting: str = ""  # a line of code that removes it


def option_at_fault(ready: Loaded, failure: Outcome, ops: Sequence[str]) -> Cause | None:
    """`ops` are those whose nodes break the build by themselves."""

    def build(variant: Variant) -> Any:
        return ready.runner.submit(direct.whole, variant)

    if not (needed := needed_options(ready.traits.defaults, build, failure)):
        return None
    if ready.runner.submit(direct.whole, PLAIN, attempt=1).result().signature != failure.signature:
        return None
    given = ready.prepared.settings.options | ready.traits.environment.get("compile_options", {})
    names = " and ".join(f"{name}={given[name]!r}" for name, _ in needed)
    said = f"It fails with {names}, and matches with the default options."
    said += f" Nodes of {len(ops)} ops then fail by themselves, such as {' and '.join(ops[:2])}." if ops else ""
    culprit = replace(culprit_at("option", said, failure), needs_options=[name for name, _ in needed])
    resets = needed if build(Variant(needed)).result().status is Status.MATCH else ready.traits.defaults
    words = "compile with " + " and ".join(f"{name}={value!r}" for name, value in resets)
    return Cause(culprit, fix_by_options(ready, words, dict(resets), failure, build(Variant(resets)).result()))


def functionalization_at_fault(ready: Loaded) -> Cause | None:
    """A backend that takes an export begins with torch's functionalization, which has then failed here too."""
    if not (error := ready.prepared.functionalization_error):
        return None
    if error.partition("\n")[0].removesuffix("...") not in (failure := ready.whole.result()).message:
        return None
    said = "ExportedProgram.run_decompositions raises the same error with no backend. It can when the model writes to "
    return Cause(culprit_at("functionalization", f"{said}a tensor that it holds under two names.", failure), None)


class Intermittent:
    """A build that gives wrong and right results for the same inputs. It is called until its rate is known."""

    def __init__(self, ready: Loaded, failure: Outcome) -> None:
        self._ready, self._failure, self._call = ready, failure, ready.prepared.case.calls[failure.calls[0]]
        for self._count in _CALLS:
            plain = self._repeated(PLAIN)
            self._answers = {each: self._repeated(Variant((each,))) for each in ready.traits.for_races}
            self._plain = plain.result()
            self._wrong = len(self._plain.calls) if self._plain.status is Status.MISMATCH else 0
            if self._wrong >= _ENOUGH or self._plain.status not in _RAN:
                break

    @staticmethod
    def shows_in(outcome: Outcome, calls: Sequence[Call]) -> bool:
        wrong = {calls[at].values for at in outcome.calls}
        is_mixed = any(call.values in wrong and at not in outcome.calls for at, call in enumerate(calls))
        return outcome.status is Status.MISMATCH and bool(wrong) and (is_mixed or outcome.rate is not None)

    def cause(self) -> Cause | str:
        """One in the way that engines are run, or else a note on what was measured."""
        if self._plain.status not in _RAN:
            return f"Its rate could not be measured, since a new build gave no result: {self._plain.message}"
        answers = self._answers if self._wrong >= _ENOUGH else {}
        said, fix = [f"A new build was wrong in {self._wrong} of {self._count} calls with the same inputs."], None
        is_cured = False
        for (name, value), answer in answers.items():
            words = "the streams synchronized" if name == SYNCHRONIZED else f"{name}={value!r}"
            if (outcome := answer.result()).status in _RAN:
                said.append(f"With {words}, it was wrong in {len(outcome.calls) or 'none'}.")
            if outcome.status is Status.MATCH:  # on that one sample
                outcome = self._ready.runner.submit(direct.whole, Variant(((name, value),))).result()
            if outcome.status is Status.MATCH and not is_cured:
                fix = fix_by_options(self._ready, f"run with {words}", {name: value}, self._failure, outcome)
                is_cured = True
        if not is_cured:
            return " ".join(said)
        culprit = culprit_at("runtime", " ".join(said), self._failure)
        return Cause(replace(culprit, flaky=True, failure_rate=self._wrong / self._count), fix)

    def for_search(self) -> Loaded | None:
        """The hunt with so many more calls in every trial that the fault is all but sure to show."""
        if not self._wrong:
            return None
        share = min(self._wrong / self._count, 0.5) / _CALMER
        calls = self._more(min(math.ceil(math.log(_MISSED) / math.log(1 - share)), self._count))
        return self._ready.with_case(calls=(*self._ready.prepared.case.calls, *calls))

    def _more(self, count: int) -> tuple[Call, ...]:
        return (replace(self._call, fresh=False),) * count

    def _repeated(self, variant: Variant) -> Any:
        return self._ready.with_case(calls=self._more(self._count)).runner.submit(direct.whole, variant)


def fix_by_options(ready: Loaded, words: str, options: dict[str, Any], before: Outcome, after: Outcome) -> Fix | None:
    traits = ready.traits
    if not ready.prepared.settings.fix:
        return None
    recipe = traits.call(traits.environment["compile_options"] | options) if traits.call else ""
    errors = error_of(before.gap), error_of(after.gap)
    return Fix(True, words, Changes(options=options), "", *errors, recipe=recipe)
