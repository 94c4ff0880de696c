"""What one trial showed, and the one policy for results that do not repeat. Imports no torch."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

SLACK = 1e-12  # by which a metric may pass its limit, since 1 - 0.99 is not 0.01
TRIES = 5  # of anything whose steadiness is in question
Basis = Literal["build", "rebuilt_graph", "reproduction"]  # the user's own build, or one of the two that stand for it
_SIGNATURE_WORDS = 12
_VARIABLE_TEXT = re.compile(
    r"\[[^][]*\]|'[^']*'|\"[^\"]*\"|[^\s:]*([\d_/]|\.onnx)[^\s:]*"
)  # shapes, names, numbers, paths


class Status(Enum):
    """How a trial ended. A failure's value is the `kind` that it has in a report."""

    MATCH = "match"
    MISMATCH = "wrong_value"
    ERROR = "build_error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    NOT_LOWERED = "not_lowered"  # the backend left everything to PyTorch
    UNKNOWN = "unknown"  # out of memory, or an illegal cut: it is no evidence either way

    @property
    def broke(self) -> bool:
        """The backend failed before it gave any outputs."""
        return self in (Status.ERROR, Status.CRASH, Status.TIMEOUT)

    @property
    def failed(self) -> bool:
        return self.broke or self is Status.MISMATCH

    @property
    def right(self) -> bool:
        return self in (Status.MATCH, Status.NOT_LOWERED)


@dataclass(frozen=True)
class Gap:
    """How far a result is from its reference, by the measure that came closest to its allowance."""

    ok: bool
    metric: str
    value: float | None = None  # None where the measure is not a finite number
    allowed: float | None = None
    relative_l2: float | None = None
    max_abs: float | None = None
    detail: str = ""
    rules: tuple[str, ...] = ()  # the tolerance rules that changed this result
    weight: int = 0  # above 0 for a user's metric, which is judged on its weighted mean over the samples
    reference_score: float | None = None  # for a metric whose value is a drop from this
    unexcused: "Gap | None" = None  # the miss that it was, if the rule for quantization steps excused one

    @property
    def misshapen(self) -> bool:
        """The result is not even a tensor of the right shape and dtype."""
        return self.metric in ("type", "shape", "dtype")

    @property
    def severity(self) -> tuple[bool, float]:
        """A key that sorts the worst gap last."""
        if self.value is None or not self.allowed:
            return not self.ok, 0.0 if self.ok else math.inf
        return not self.ok, self.value / self.allowed


def worst(gaps: list[Gap]) -> Gap:
    """The gap that is furthest beyond its limit, with the rules of them all."""
    rules = sorted({rule for gap in gaps for rule in gap.rules})
    unexcused = max((gap.unexcused for gap in gaps if gap.unexcused), key=lambda gap: gap.severity, default=None)
    return replace(max(gaps, key=lambda gap: gap.severity), rules=tuple(rules), unexcused=unexcused)


def averaged(gaps: Sequence[Gap]) -> Gap:
    """The weighted mean of one metric's gaps. It has their total weight, so it can be averaged with more."""
    weight, first = sum(gap.weight for gap in gaps), gaps[0]
    relative_l2 = max((gap.relative_l2 for gap in gaps if gap.relative_l2 is not None), default=None)
    if any(gap.value is None for gap in gaps):
        return Gap(False, first.metric, None, first.allowed, relative_l2, weight=weight)
    value = sum((gap.value or 0) * gap.weight for gap in gaps) / weight
    mean = Gap(value <= (first.allowed or 0) + SLACK, first.metric, value, first.allowed, relative_l2, weight=weight)
    if first.reference_score is None:
        return mean
    score = sum((gap.reference_score or 0) * gap.weight for gap in gaps) / weight
    said = f"{first.metric} {score - value:.2%} against the reference's {score:.2%}"
    detail = f"{said}, and it may drop by {100 * (first.allowed or 0):g} points"
    return replace(mean, reference_score=score, detail=detail)


@dataclass(frozen=True)
class Effect:
    """What becomes of a wrong value when PyTorch runs the rest of the model on it."""

    on_readers: bool = True  # the nodes that read it are wrong too
    on_outputs: bool = True
    size: float = math.inf  # the relative errors of the model's outputs, summed


@dataclass(frozen=True)
class Agreement:
    """How alike a model's outputs are to the reference's, over the user's samples."""

    cosine: float | None = None  # the least, of any output in any sample
    top1: int = 0  # the rows of scores whose largest is the same
    rows: int = 0


@dataclass(frozen=True)
class Sequences:
    """The texts and rows of tokens that a task gives."""

    total: int = 0
    changed: int = 0
    first: str = ""  # where the first one that changed leaves the reference's


@dataclass(frozen=True)
class Line:
    """A line of the user's source."""

    place: str  # as in model.py:12
    function: str
    code: str


@dataclass(frozen=True)
class Outcome:
    status: Status
    gap: Gap | None = None
    message: str = ""
    calls: tuple[int, ...] = ()  # the indices of the calls that show the failure
    effect: Effect = Effect()
    rate: tuple[int, int] | None = None  # (failures, tries) of a result that does not repeat
    varies: bool = False  # calls with the same inputs are wrong by different amounts
    static: bool = False  # built for fixed shapes, although its inputs are dynamic
    left: frozenset[str] = frozenset()  # nodes that the backend left to PyTorch
    agreement: Agreement = Agreement()
    basis: Basis = "rebuilt_graph"
    metrics: tuple[Gap, ...] = ()  # the mean of each of the user's
    sequences: Sequences = Sequences()
    worst_calls: tuple[int, ...] = ()  # one call of each sample, the furthest off first
    searched: Gap | None = None  # over the samples that a plan of precisions may be tuned to
    held_out: Gap | None = None  # and over the others
    has_room: bool = True  # the first meet their limits so well that more samples of their kind likely will
    raised_at: Line | None = None  # the line of the model at which the ONNX exporter gave up
    module_ms: tuple[tuple[str, float], ...] = ()  # the time of each module's own nodes, where a profiler tells it

    @property
    def holds(self) -> bool:
        """Whether it is right on the samples of the search, and on those that were held out by themselves."""
        return self.status.right and all(gap.ok for gap in (self.searched, self.held_out) if gap)

    @property
    def holds_when_searched(self) -> bool:
        return self.searched.ok if self.searched else self.status.right

    @property
    def visible(self) -> bool:
        """Whether this is a failure that the model's user would see."""
        return self.status.broke or (self.status is Status.MISMATCH and self.effect.on_outputs)

    @property
    def hides_outputs(self) -> bool:
        """There are none, or they are NaN, so no other build can be seen to go wrong in the same way."""
        return self.status.failed and not (self.gap and self.gap.relative_l2)

    @property
    def signature(self) -> str:
        """Equal for two showings of one failure, whatever graph each was in."""
        return signature(self.status.value, self.message)


def signature(kind: str, message: str) -> str:
    """A failure's kind and, for an error, the words of its message that do not depend on the graph."""
    if kind != Status.ERROR.value:
        return kind
    words = re.findall(r"[^\W\d_]+", _VARIABLE_TEXT.sub(" ", message))
    return f"{kind}: {' '.join(words[:_SIGNATURE_WORDS])}"


def merge_tries(tries: Sequence[Outcome]) -> Outcome:
    """One outcome for several builds of a trial: a failure if any failed, with its rate if some matched."""
    known = [outcome for outcome in tries if outcome.status is not Status.UNKNOWN] or tries
    failures = [outcome for outcome in known if outcome.status.failed]
    if not failures:
        return known[0]
    shown = max(failures, key=lambda outcome: outcome.visible)
    return shown if len(failures) == len(known) else replace(shown, rate=(len(failures), len(known)))
