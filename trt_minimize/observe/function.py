"""Judging a compiled function whole. Each of its graphs may be built right, and still not be what the code computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trt_minimize.compare import Rule, lowest
from trt_minimize.frontend.results import Results
from trt_minimize.judge.judge import Criteria, judge
from trt_minimize.judge.reference import CallReference
from trt_minimize.observe.frames import graphs_in_pytorch, unobserved
from trt_minimize.observe.rehearsal import Rehearsal, rehearse
from trt_minimize.outcome import Gap, worst
from trt_minimize.settings import Settings
from trt_minimize.torch_private import saving_nothing_for_backward


@dataclass(frozen=True)
class FunctionCall:
    """One call that is about to be made, and what the code as it was written does in it."""

    written: Callable[[], Any]
    compiled: Callable[[], Any]
    rehearsals: Sequence[Rehearsal]

    @classmethod
    def rehearsed(
        cls, written: Callable[..., Any], compiled: Callable[..., Any], args: Any, kwargs: Any
    ) -> "FunctionCall | None":
        """None if its effects cannot be undone.

        Code that asks whether it is being compiled is told so, but not where dynamo leaves it to Python. So both
        answers are tried, and the compiled function may agree with either.
        """
        rehearsals = [first := rehearse(written, args, kwargs, is_compiling=True)]
        if first and first.asked_if_compiling:
            rehearsals.append(rehearse(written, args, kwargs, is_compiling=False))
        if not all(rehearsals):
            return None
        return cls(partial(written, *args, **kwargs), partial(compiled, *args, **kwargs), [*filter(None, rehearsals)])

    def wrong_capture(self, value: Any, settings: Settings, narrowest: torch.dtype) -> Gap | None:
        """How far the call, which has returned `value`, is off because of what dynamo traced.

        A difference counts only if it is still there when PyTorch runs the traced graphs. Otherwise it comes from the
        rounding of their builds, which was judged graph by graph.
        """
        rule = Rule(lowest(torch.float32, narrowest), rtol=settings.rtol, atol=settings.atol)
        criteria = Criteria(settings.metrics, excuses=None)
        misses = []
        for rehearsal in self.rehearsals:
            if not (
                miss := _miss(CallReference(rehearsal.results, rule, list, None), rehearsal.observed(value), criteria)
            ):
                return None
            misses.append(miss)

        for rehearsal in self.rehearsals:
            with graphs_in_pytorch(), torch.compiler.set_stance("eager_on_recompile"):
                traced = _repeated(rehearsal, self.compiled)
            reference = CallReference(rehearsal.results, rule, list, partial(self._written_again, rehearsal))
            if not _miss(reference, traced, Criteria()):
                return None
        return misses[0]

    def _written_again(self, rehearsal: Rehearsal) -> Callable[[], Results]:
        return unobserved(uncompiled=True)(partial(_repeated, rehearsal, self.written))


def _repeated(rehearsal: Rehearsal, call: Callable[[], Any]) -> Results:
    """The call from the state before it. The rehearsal has shown that it can be undone."""
    with rehearsal.snapshot.rewound(), saving_nothing_for_backward():
        return rehearsal.observed(call())


def _miss(reference: CallReference, got: Results, criteria: Criteria) -> Gap | None:
    with torch.no_grad(), unobserved():
        wrong = [gap for gap in judge(reference, got, criteria).values() if not gap.ok]
    return worst(wrong) if wrong else None
