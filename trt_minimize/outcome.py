"""What one trial showed, and the one policy for results that do not repeat. Imports no torch."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Literal

TRIES = 5  # of anything whose steadiness is in question
Basis = Literal["build", "rebuilt_graph", "reproduction"]  # the user's own build, or one of the two that stand for it
_SIGNATURE_WORDS = 12
_VARIABLE_TEXT = re.compile(r"\[[^][]*\]|'[^']*'|\"[^\"]*\"|[^\s:]*[\d_/][^\s:]*")  # shapes, names, numbers and paths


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
class Outcome:
    status: Status
    gap: Gap | None = None
    message: str = ""
    calls: tuple[int, ...] = ()  # the indices of the calls that show the failure
    effect: Effect = Effect()
    rate: tuple[int, int] | None = None  # (failures, tries) of a result that does not repeat
    static: bool = False  # built for fixed shapes, although its inputs are dynamic
    left: frozenset[str] = frozenset()  # nodes that the backend left to PyTorch
    agreement: Agreement = Agreement()
    basis: Basis = "rebuilt_graph"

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


@dataclass(frozen=True)
class Observed:
    """What a script's own build did. It gives the verdict, and a build of ours only explains it."""

    outcome: Outcome
    results: Mapping[str, Path] = field(default_factory=dict)  # for each sample that missed, if all are kept
    has_step: bool = False  # something that the script did with the build sets it apart from a fresh one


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
