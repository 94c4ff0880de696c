"""Whether an error is worse than the one that a baseline has."""

import math

from trt_minimize.report.model import Error, Report

NOISE = 1.5  # two runs of one fault differ by less than this factor; docs/benchmarks.md has the measurement
_SAME = 0.02  # the relative difference between two runs of one built file
_STRUCTURAL = ("type", "shape", "dtype", "non_finite")
_RELATIVE = ("relative_l2", "element", "bulk", "bias", "tolerance", "exact", "compare_fn")
_SLACK = 1e-12


def grew(old: Error | None, new: Error | None) -> bool:
    """Whether `new` is worse than `old`: a metric by more than the loss that it allows, any other beyond noise."""
    if old is None or new is None or old.metric in _STRUCTURAL:
        return False
    if new.metric in _STRUCTURAL:
        return True
    if old.metric != new.metric:
        return _beyond_noise(old.relative_l2, new.relative_l2)
    if old.value is None or new.value is None:
        return old.value is not None
    if _is_users_metric(new):
        return new.value > old.value + (new.allowed or 0) + _SLACK
    return _beyond_noise(old.value, new.value) or _beyond_noise(old.relative_l2, new.relative_l2)


def worse_metric(old: Report, new: Report) -> str:
    """The name of a metric that misses its limit and has grown, or "". A baseline that lacks a metric had met it."""
    before = {each.metric: each for each in (old.error, *old.metrics) if each}
    for error in filter(None, (new.error, *new.metrics)):
        misses = error.value is None or error.value > (error.allowed or 0) + _SLACK
        if _is_users_metric(error) and misses and grew(before.get(error.metric, Error(error.metric, 0.0)), error):
            return error.metric
    return ""


def is_same_error(old: Error | None, new: Error | None) -> bool:
    """Whether both measure one mismatch. Nothing else identifies a fault that has no place in the model."""
    if old is None or new is None:
        return old is new
    if old.metric != new.metric:
        return False
    if old.value is None or new.value is None:
        return old.detail == new.detail
    if _is_users_metric(new):
        return abs(new.value - old.value) <= (new.allowed or 0) + _SLACK
    pairs = (old.value, new.value), (old.max_abs, new.max_abs)
    return all(math.isclose(before or 0, after or 0, rel_tol=_SAME) for before, after in pairs)


def _is_users_metric(error: Error) -> bool:
    return error.metric not in (*_STRUCTURAL, *_RELATIVE)


def _beyond_noise(before: float | None, after: float | None) -> bool:
    return bool(before and after and after > NOISE * before)
