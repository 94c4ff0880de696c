"""Whether a graph that we built goes wrong just as the user's own build does. It compares their kept results."""

from dataclasses import replace

import torch
from torch import Tensor

from trt_minimize.compare import compare
from trt_minimize.frontend.results import Results
from trt_minimize.outcome import Outcome, Status
from trt_minimize.trial.calls import SHIPPED, USERS, judge_results
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import name_of

_HEADROOM = 3.0  # allowances: each of the two builds rounds in its own way
_SHARE = 0.1  # of the user's error, by which they may also differ where rounding is coarse


def reproduce(context: Context, nodes: frozenset[str]) -> Outcome:
    """Judges the results of the user's own build, less the error that lowering only `nodes` makes."""

    def corrected(index: int) -> Results:
        built, ours, expected = _kept(context, nodes, index)
        return {label: _corrected(built[label], ours[label], expected[label]) for label in expected}

    outcome = judge_results(context, ((index, corrected(index)) for index in range(len(context.case.calls))))
    return replace(outcome, basis="reproduction")


def resemble(context: Context, nodes: frozenset[str], calls: tuple[int, ...]) -> Outcome:
    """Compares the two builds in these calls. It is unknown if the user's does not even resemble itself."""
    first: dict[int, Results] = {}
    status = Status.MATCH
    for index in calls:
        built, ours, expected = _kept(context, nodes, index)
        before = first.setdefault(context.case.calls[index].values, built)
        if not all(_is_near(context, built[label], before[label], expected[label]) for label in built):
            return Outcome(Status.UNKNOWN)
        if not all(_is_near(context, built[label], ours[label], expected[label]) for label in built):
            status = Status.MISMATCH
    return Outcome(status, basis="reproduction")


def file_fails_alike(context: Context, calls: tuple[int, ...]) -> bool:
    """Whether the built file gave, in these calls, what a fresh build gave."""
    for index in calls:
        expected = context.case.reference(context.case.calls[index])
        file, fresh = (context.case.kept(name, index) for name in (SHIPPED, USERS))
        both = (label for label in expected if label in file and label in fresh)
        if not all(_is_near(context, file[label], fresh[label], expected[label]) for label in both):
            return False
    return True


def _kept(context: Context, nodes: frozenset[str], index: int) -> tuple[Results, Results, Results]:
    """The results of the user's build, of ours and of PyTorch. A varied call that raised has PyTorch's."""
    expected = context.case.reference(context.case.calls[index])
    stores = (context.case.kept(name, index) for name in (USERS, name_of(context, nodes)))
    built, ours = (expected | {label: store[label] for label in expected if label in store} for store in stores)
    return built, ours, expected


def _corrected(built: Tensor, reproduced: Tensor, expected: Tensor) -> Tensor:
    """`expected`, moved by as much as the other two differ. Where that has no meaning, it is `built`."""
    if not built.shape == reproduced.shape == expected.shape:
        return built
    wide, reproduced = torch.promote_types(expected.dtype, torch.float32), reproduced.to(built.device)
    return torch.where(built == reproduced, expected, (built.to(wide) - reproduced.to(wide) + expected).to(built.dtype))


def _is_near(context: Context, built: Tensor, other: Tensor, expected: Tensor) -> bool:
    rule = replace(context.rule, rtol=None, atol=None)
    gap, error = compare(built, other, rule), compare(built, expected, rule)
    if gap.ok or (gap.relative_l2 or 1) <= _HEADROOM * rule.allowance:
        return True
    is_coarse = (
        rule.rounding.itemsize < 4 or not built.is_floating_point() or (context.searched and context.searched.quantized)
    )
    return bool(is_coarse and gap.relative_l2 and gap.relative_l2 <= _SHARE * (error.relative_l2 or 0))
