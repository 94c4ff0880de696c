"""What one trial showed. Imports no torch, so the search and the reports can share it."""

import math
from dataclasses import dataclass
from enum import Enum


class Status(Enum):
    """How a trial ended. A failure's value is the `kind` that it has in a report."""

    MATCH = "match"
    MISMATCH = "wrong_value"
    ERROR = "build_error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    NOT_LOWERED = "not_lowered"  # the backend left everything to PyTorch
    UNKNOWN = "unknown"  # the trial could not be made, which says nothing about the nodes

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

    @property
    def severity(self) -> tuple[bool, float]:
        """A key that sorts the worst gap last."""
        if self.value is None or not self.allowed:
            return not self.ok, 0.0 if self.ok else math.inf
        return not self.ok, self.value / self.allowed


@dataclass(frozen=True)
class Outcome:
    status: Status
    gap: Gap | None = None
    message: str = ""
    samples: tuple[str, ...] = ()  # the samples that show the failure
    spoils: bool = False  # PyTorch, carrying on from this result, ends with wrong model outputs
    rate: tuple[int, int] | None = None  # (failures, tries) of a result that does not repeat
    static: bool = False  # built for fixed shapes, although its inputs are dynamic
    left: frozenset[str] = frozenset()  # nodes that the backend left to PyTorch
