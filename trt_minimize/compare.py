"""Two results -> match or not, and by how much. docs/judging.md states the rule and its reasons."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trt_minimize.outcome import Gap

# Relative L2 error allowed to a graph, by the lowest precision upstream. fp32 includes TF32.
_GRAPH_ALLOWANCE = {torch.float64: 1e-6, torch.float32: 5e-3, torch.float16: 8e-3, torch.bfloat16: 4e-2}
_NARROWER_ALLOWANCE = 0.25  # 8-bit floats
_NODE_SHARE = 0.5  # one node on exact inputs gets this share of a graph's allowance
_ELEMENT_FACTOR = 10.0  # one element may be this much further off than the tensor as a whole
_BULK_FACTOR = 50.0  # and this much, what is left when outliers are set aside
_LEAST_BULK, _BULK_FLOOR = 16, 1e-3  # the elements, and the share of the scale, that make the rest worth judging
_NOISE_FACTOR = 4.0  # headroom over rounding noise that was measured
_SUMMING_FACTOR = 1.5  # and over the error of fp16 sums, which varies little
MOST_GROWTH = 5.0  # of an allowance for those sums: from that of fp16 to that of bf16
_SMALLEST_PART = 16  # elements; fewer are too few to have a scale of their own
_MASK_SIZE, _MASK_GAP = 9e3, 100.0  # what sets mask values such as -1e4 and -1e9 apart from data


@dataclass(frozen=True)
class Rule:
    """What one result is allowed."""

    rounding: torch.dtype = torch.float32  # the lowest precision that the result went through
    one_node: bool = False
    rtol: float | None = None
    atol: float | None = None
    grid: torch.dtype | None = None  # a narrower dtype that must hold the result exactly
    noise: float = 0.0  # the RMS error that honest rounding was measured to cause here
    summing: float = 0.0  # the relative L2 error that keeping sums in fp16 was measured to cause here

    @property
    def allowance(self) -> float:
        own = _GRAPH_ALLOWANCE.get(self.rounding, _NARROWER_ALLOWANCE) * (_NODE_SHARE if self.one_node else 1)
        return min(math.hypot(own, _SUMMING_FACTOR * self.summing), MOST_GROWTH * own)

    @property
    def overridden(self) -> bool:
        return self.rtol is not None or self.atol is not None


def lowest(*dtypes: torch.dtype | None) -> torch.dtype:
    """The least precise of the floating-point dtypes given; float64 if there is none."""
    floats = [d.to_real() if d.is_complex else d for d in dtypes if d and (d.is_floating_point or d.is_complex)]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def worst(gaps: list[Gap]) -> Gap:
    rules = sorted({rule for gap in gaps for rule in gap.rules})
    return replace(max(gaps, key=lambda gap: gap.severity), rules=tuple(rules))


def rms(values: Tensor) -> float:
    """The root mean square, without overflow or underflow in the squares."""
    peak = float(values.abs().max()) if values.numel() else 0.0
    return peak * float((values / peak).square().mean().sqrt()) if 0 < peak < math.inf else peak


def compare(expected: Tensor, got: Any, rule: Rule) -> Gap:
    if not isinstance(got, Tensor):
        return Gap(False, "type", detail=f"expected a tensor, got {type(got).__name__}")
    if got.shape != expected.shape:
        return Gap(False, "shape", detail=f"expected shape {list(expected.shape)}, got {list(got.shape)}")
    if got.dtype != expected.dtype:
        return Gap(False, "dtype", detail=f"expected {expected.dtype}, got {got.dtype}".replace("torch.", ""))
    got = got.detach().to(expected.device)
    if expected.is_complex():
        expected, got = torch.view_as_real(expected.resolve_conj()), torch.view_as_real(got.resolve_conj())
    if not expected.is_floating_point():
        return _compare_integers(expected, got)
    if rule.grid and (unrounded := int(((got.to(rule.grid) != got) & got.isfinite()).sum())):
        detail = f"{unrounded} of {got.numel()} elements were not rounded to {rule.grid}".replace("torch.", "")
        return Gap(False, "exact", unrounded / got.numel(), 0.0, detail=detail)
    # An error of one subnormal step is rounding at any scale; GPUs may flush wider types' subnormals to zero.
    info = torch.finfo(expected.dtype)
    floor = info.tiny * info.eps if expected.dtype is torch.float16 else info.tiny
    expected, got = expected.double().flatten(), got.double().flatten()

    finite = expected.isfinite()
    if not (finite.all() and got.isfinite().all()):
        agree = (finite & got.isfinite()) | (expected == got) | (expected.isnan() & got.isnan())
        if wrong := int((~agree).sum()):
            return Gap(False, "non_finite", detail=f"NaN or inf differs in {wrong} of {agree.numel()} elements")
        expected, got = expected[finite], got[finite]
    return worst([_compare_floats(a, b, rule, floor) for a, b in _apart_from_masks(expected, got)])


def compare_parts(expected: Tensor, got: Tensor, rule: Rule, labels: Tensor) -> Gap | None:
    """The worst miss among the parts of a concatenation, each judged on its own scale. `labels` numbers the parts."""
    masks = (labels == number for number in labels.unique())
    parts = [at for at in masks if at.sum() >= _SMALLEST_PART and expected[at].any()]
    gaps = (compare(expected[at], got.to(expected.device)[at], rule) for at in parts)
    return max((gap for gap in gaps if not gap.ok), key=lambda gap: gap.severity, default=None)


def _compare_integers(expected: Tensor, got: Tensor) -> Gap:
    wrong = int((expected != got).sum())
    if not wrong:
        return Gap(True, "exact", 0.0, 0.0, 0.0, 0.0)
    error = (expected.double() - got.double()).abs()
    detail = f"{wrong} of {expected.numel()} elements differ"
    relative = _ratio(rms(error), rms(expected.double()))
    return Gap(False, "exact", wrong / expected.numel(), 0.0, relative, float(error.max()), detail)


def _apart_from_masks(expected: Tensor, got: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Split off huge fill values, which would otherwise set the scale and hide any error in the data."""
    size = expected.abs()
    huge = size >= _MASK_SIZE
    if huge.any() and not huge.all() and size[huge].min() >= _MASK_GAP * size[~huge].max() > 0:
        return [(expected[huge], got[huge]), (expected[~huge], got[~huge])]
    return [(expected, got)]


def _compare_floats(expected: Tensor, got: Tensor, rule: Rule, floor: float) -> Gap:
    error = (expected - got).abs()
    max_abs = float(error.max()) if error.numel() else 0.0
    if max_abs == 0:
        return Gap(True, "relative_l2", 0.0, None if rule.overridden else rule.allowance, 0.0, 0.0)
    scale = rms(expected)
    relative = _ratio(rms(error), scale)

    def gap(metric: str, value: float | None, allowed: float) -> Gap:
        ok = value is not None and value <= allowed
        return Gap(ok, metric, value, allowed, relative, _ratio(max_abs, 1))

    if rule.overridden:
        rtol = rule.rtol or 0.0
        bound = (rtol * scale if rule.atol is None else rule.atol) + rtol * expected.abs()
        return gap("tolerance", _ratio(float((error / bound).nan_to_num(0, math.inf).max()), 1), 1.0)
    slack = (floor + _NOISE_FACTOR * rule.noise) / rule.allowance
    scale += slack
    whole = gap("relative_l2", _ratio(rms(error), scale), rule.allowance)
    furthest = _ratio(float((error / (expected.abs() + scale)).max()), 1)
    element = gap("element", furthest, _ELEMENT_FACTOR * rule.allowance)
    if not (whole.ok and element.ok):
        return element if whole.ok else whole
    # A few outliers may have set the scale. The rest must not be grossly wrong, if they are data and not noise.
    bulk = (expected.abs() < scale) & (expected != 0)
    if bulk.sum() >= max(_LEAST_BULK, 0.9 * bulk.numel()) and (size := rms(expected[bulk])) >= _BULK_FLOOR * scale:
        rest = gap("bulk", _ratio(rms(error[bulk]), size + slack / _BULK_FACTOR), _BULK_FACTOR * rule.allowance)
        return whole if rest.ok else rest
    return whole


def _ratio(numerator: float, denominator: float) -> float | None:
    """The quotient, or None where strict JSON could not hold it."""
    quotient = numerator / denominator if denominator else math.inf
    return quotient if math.isfinite(quotient) else None
