"""Verifying a large model without a second build of all of it, which would double the time or the memory.

Two facts stand in for that build. With only the culprits lowered, the model gives the outputs of the user's own
build, so nothing else is wrong there that shows. And each overlapping segment of the rest is right, so the culprits
hide no fault that lies within one. If either is in doubt, the model is verified as any other is.
"""

import itertools
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from trt_minimize.executor.pool import Lazy
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.problem import NodeSet
from trt_minimize.settings import PLAIN
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import Results, only_lowered, run_model
from trt_minimize.trial.oracles import FunctionalOracle
from trt_minimize.trial.specs import Names, Trial

_SEGMENTS = 16
_OVERLAP, _LEAST_OVERLAP = 0.25, 4  # the share of the next segment's nodes that a segment has too, and their number
_NOTE = (
    "The model is large, so it was not built a second time to verify the list. The culprits alone give the same wrong "
    "outputs as your build, and each segment of the rest is right."
)


@dataclass(frozen=True)
class Reproduce(Trial):
    """Judges the outputs of the user's own build, less the error that lowering only `nodes` makes."""

    nodes: Names

    def run(self, context: Context) -> Outcome:
        def without_their_error(index: int, expected: Results, got: Results) -> Results:
            built = context.case.built(index)
            return {label: _corrected(built[label], got[label], expected[label]) for label in got}

        return run_model(context, partial(only_lowered, context, self.nodes, PLAIN), without_their_error)[0]


def _corrected(built: Tensor, reproduced: Tensor, expected: Tensor) -> Tensor:
    """`expected`, moved by as much as the other two differ. Where that has no meaning, it is `built`."""
    if not built.shape == reproduced.shape == expected.shape:
        return built
    wide, reproduced = torch.promote_types(expected.dtype, torch.float32), reproduced.to(built.device)
    return torch.where(built == reproduced, expected, (built.to(wide) - reproduced.to(wide) + expected).to(built.dtype))


class LargeOracle(FunctionalOracle):
    _reproduced = False  # this graph has given the same wrong outputs as the user's build

    def verify(self, held: NodeSet, attempt: int = 0, in_parts: bool = True) -> Future[Outcome]:
        in_full = partial(super().verify, held, attempt, in_parts)
        if attempt or not in_parts:
            return in_full()
        if not held:
            return Lazy(lambda: (self.whole() if self._reproduced else in_full()).result())
        rest = [self.probe(segment - held) for segment in self._segments if segment - held]
        return Lazy(lambda: self._reproduce(held, rest) or in_full().result())

    def _reproduce(self, held: NodeSet, rest: list[Future[Outcome]]) -> Outcome | None:
        """A match, or None if there is any doubt."""
        whole = self.whole().result()
        only_values = whole.status is Status.MISMATCH and not (whole.message or whole.rate)
        if not (only_values and whole.gap and whole.gap.relative_l2):  # NaN looks alike whatever caused it
            return None
        outcome: Outcome = self.submit(Reproduce(self.names(held))).result()
        if outcome.status is not Status.MATCH or not all(_is_harmless(each.result()) for each in rest):
            return None
        self._reproduced, self.notes = True, (_NOTE,)
        return outcome

    @cached_property
    def _segments(self) -> list[NodeSet]:
        """Runs of nodes that read about equal shares of the weights."""
        program = self.program
        operands = ({operand for name in unit for operand in program.nodes[name].operands} for unit in program.units)
        before = list(itertools.accumulate((program.nbytes(each & program.constants) for each in operands), initial=0))
        by_share = itertools.groupby(
            range(len(program.units)), key=lambda at: before[at] * _SEGMENTS // (before[-1] or 1)
        )
        runs = [list(run) for _, run in by_share]
        return [
            frozenset(run + following[: max(_LEAST_OVERLAP, int(_OVERLAP * len(following)))])
            for run, following in zip(runs, [*runs[1:], []], strict=True)
        ]


def _is_harmless(outcome: Outcome) -> bool:
    return not (outcome.status is Status.UNKNOWN or outcome.visible or outcome.static)
