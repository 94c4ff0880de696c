"""Two results -> match or not, and by how much. docs/judging.md states the rule and its reasons."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_minimize.outcome import Gap, worst

QUANTIZED = torch.float8_e4m3fnuz  # no backend computes in it, so it stands for a quantized file beside a float model
QUANTIZED_AGREEMENT = 0.99  # the cosine similarity that quantization must keep, unless the user gives a metric

# Relative L2 error allowed to a graph, by the lowest precision upstream. fp32 includes TF32.
_GRAPH_ALLOWANCE = {
    torch.float64: 1e-6,
    torch.float32: 5e-3,
    torch.float16: 8e-3,
    torch.bfloat16: 4e-2,
    QUANTIZED: round(math.sqrt(1 - QUANTIZED_AGREEMENT**2), 2),  # the largest that is sure to keep that similarity
}
_NARROWER_ALLOWANCE = 0.25  # 8-bit floats
_NODE_SHARE = 0.5  # one node on exact inputs gets this share of a graph's allowance
_POINTWISE_ALLOWANCE = 4e-4  # for a part of an fp32 model that has no product, and so no TF32
_BIAS_SHARE, _LEAST_FOR_BIAS = 0.4, 256  # of its allowance, one node may be off in one direction, over so many elements
_ELEMENT_FACTOR = 10.0  # one element may be this much further off than the tensor as a whole
_BULK_FACTOR = 50.0  # and this much, what is left when outliers are set aside
_LEAST_BULK, _BULK_FLOOR = 16, 1e-3  # the elements, and the share of the scale, that make the rest worth judging
_NOISE_FACTOR = 4.0  # headroom over rounding noise that was measured
_SIMULATED_FACTOR = 1.5  # and over a simulated error, which varies little
MOST_GROWTH = 5.0  # of an allowance for fp16 sums: from that of fp16 to that of bf16
_CHUNK = 2**21  # elements that are compared at a time, which bounds the memory that a comparison takes
_LEAST_FILL, _FILL_SHARE = 2**9, 1 / 16  # a mask's value is at least so large, and fills so much of a tensor
_HUGE_FILL = 2**13  # or it is this large, and far from all other values
_MOST_BULK = 0.5

Chunks = Callable[[], Iterator[tuple[Tensor, Tensor]]]  # each call goes through two tensors' elements, as doubles


@dataclass(frozen=True)
class Rule:
    """What one result is allowed."""

    rounding: torch.dtype = torch.float32  # the lowest precision that the result went through
    one_node: bool = False
    rtol: float | None = None
    atol: float | None = None
    grid: torch.dtype | None = None  # a narrower dtype that must hold the result exactly
    noise: float = 0.0  # the RMS error that honest rounding was measured to cause here
    narrowest: torch.dtype | None = None  # a lower precision, in which only some ops on its way compute
    rounded: float = 0.0  # the relative L2 error that their rounding was measured to cause here
    summing: float = 0.0  # the relative L2 error that keeping sums in fp16 was measured to cause here
    stepping: float = 0.0  # and that of values on a boundary, which may take either quantization step
    peak: float = 0.0  # how many times such an error the worst element had
    pointwise: bool = False  # it went through nothing but elementwise ops

    @property
    def allowance(self) -> float:
        own = _GRAPH_ALLOWANCE.get(self.rounding, _NARROWER_ALLOWANCE)
        own = _POINTWISE_ALLOWANCE if self.pointwise and self.rounding is torch.float32 else own
        own *= _NODE_SHARE if self.one_node else 1
        if self.narrowest:
            most = _GRAPH_ALLOWANCE.get(self.narrowest, _NARROWER_ALLOWANCE)
            own = min(math.hypot(own, _SIMULATED_FACTOR * self.rounded), most)
        own = min(math.hypot(own, _SIMULATED_FACTOR * self.summing), MOST_GROWTH * own)
        return math.hypot(own, min(_SIMULATED_FACTOR * self.stepping, _NARROWER_ALLOWANCE))

    @property
    def overridden(self) -> bool:
        return self.rtol is not None or self.atol is not None


def lowest(*dtypes: torch.dtype | None) -> torch.dtype:
    """The least precise of the floating-point dtypes given; float64 if there is none."""
    floats = [d.to_real() if d.is_complex else d for d in dtypes if d and (d.is_floating_point or d.is_complex)]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def floor_of(*dtypes: torch.dtype | None) -> torch.dtype | None:
    """The least precise of the dtypes given, if any is."""
    return lowest(*dtypes) if any(dtypes) else None


class Size:
    """The root mean square and the peak of values that come in chunks. No square overflows or underflows."""

    def __init__(self) -> None:
        self.count, self.norm, self.peak = 0, 0.0, 0.0

    def add(self, values: Tensor) -> "Size":
        peak = float(values.abs().max()) if values.numel() else 0.0
        norm = peak * float((values / peak).norm()) if 0 < peak < math.inf else peak
        self.count, self.peak = self.count + values.numel(), max(self.peak, peak)
        self.norm = math.hypot(self.norm, norm)
        return self

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.count or 1)


def rms(values: Tensor) -> float:
    return Size().add(values).rms


def in_chunks(expected: Tensor, got: Tensor) -> Chunks:
    got = got.flatten()
    if got.nbytes > got.untyped_storage().nbytes() - got.storage_offset() * got.itemsize:
        got = got.clone()  # a wrong view may reach past its storage, and cannot be split
    pairs = list(zip(expected.flatten().split(_CHUNK), got.split(_CHUNK), strict=True))
    return lambda: ((a.double(), b.double()) for a, b in pairs)


def where(chunks: Chunks, keep: Callable[[Tensor], Tensor]) -> Chunks:
    """The elements whose expected value passes `keep`."""
    return lambda: ((a[at], b[at]) for a, b in chunks() for at in [keep(a)])


def sizes(chunks: Chunks) -> tuple[Size, Size]:
    """Those of the expected values and of the errors."""
    expected, error = Size(), Size()
    for a, b in chunks():
        expected.add(a)
        error.add(a - b)
    return expected, error


def furthest(chunks: Chunks, scale: float) -> float:
    """The largest error of one element, relative to its own size plus `scale`."""
    return max((float(((a - b).abs() / (a.abs() + scale)).max()) for a, b in chunks() if a.numel()), default=0.0)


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
    chunks = in_chunks(expected, got)
    if not all(bool((a.isfinite() & b.isfinite()).all()) for a, b in chunks()):
        agreeing = ((a.isfinite() & b.isfinite()) | (a == b) | (a.isnan() & b.isnan()) for a, b in chunks())
        if wrong := sum(int((~agree).sum()) for agree in agreeing):
            return Gap(False, "non_finite", detail=f"NaN or inf differs in {wrong} of {got.numel()} elements")
        chunks = where(chunks, Tensor.isfinite)
    return worst([_compare_floats(part, rule, floor) for part in apart_from_fills(chunks)])


def compare_parts(expected: Tensor, got: Tensor, rule: Rule, labels: Tensor) -> Gap | None:
    """The worst miss among the parts of a concatenation, each judged on its own scale. `labels` numbers the parts."""
    masks = (labels == number for number in labels.unique())
    parts = [at for at in masks if expected[at].any()]
    gaps = (compare(expected[at], got.to(expected.device)[at], rule) for at in parts)
    return max((gap for gap in gaps if not gap.ok), key=lambda gap: gap.severity, default=None)


def _compare_integers(expected: Tensor, got: Tensor) -> Gap:
    wrong = int((expected != got).sum())
    if not wrong:
        return Gap(True, "exact", 0.0, 0.0, 0.0, 0.0)
    size, error = sizes(in_chunks(expected, got))
    detail = f"{wrong} of {expected.numel()} elements differ"
    return Gap(False, "exact", wrong / expected.numel(), 0.0, _ratio(error.rms, size.rms), error.peak, detail)


def apart_from_fills(chunks: Chunks) -> list[Chunks]:
    """Split off the fill values of masks, which would set the scale and hide any error in the data. The data is last.

    Values are counted by their power of two. A fill is the topmost run of those, if a gap lies below it.
    """
    if sizes(chunks)[0].peak < _LEAST_FILL:
        return [chunks]
    counts: Counter[int] = Counter()
    for a, _ in chunks():
        powers, found = torch.frexp(a[a != 0]).exponent.unique(return_counts=True)
        counts.update(dict(zip(powers.tolist(), found.tolist(), strict=True)))
    order, total = sorted(counts, reverse=True), sum(a.numel() for a, _ in chunks())
    for at, (power, below) in enumerate(itertools.pairwise(order), 1):
        least, gap = 2.0 ** (power - 1), power - below
        is_even = at <= 2 and least >= _LEAST_FILL and sum(counts[each] for each in order[:at]) >= _FILL_SHARE * total
        if (is_even and gap >= 3) or (least >= _HUGE_FILL and gap >= 7):
            fills, rest = where(chunks, lambda a: a.abs() >= least), where(chunks, lambda a: a.abs() < least)  # noqa: B023
            return [fills, *apart_from_fills(rest)]
    return [chunks]


def _compare_floats(chunks: Chunks, rule: Rule, floor: float) -> Gap:
    size, error = sizes(chunks)
    if error.peak == 0:
        return Gap(True, "relative_l2", 0.0, None if rule.overridden else rule.allowance, 0.0, 0.0)

    def gap(metric: str, value: float | None, allowed: float) -> Gap:
        ok = value is not None and value <= allowed
        return Gap(ok, metric, value, allowed, _ratio(error.rms, size.rms), _ratio(error.peak, 1))

    if rule.overridden:
        rtol = rule.rtol or 0.0
        atol = rtol * size.rms if rule.atol is None else rule.atol
        excess = (((a - b).abs() / (atol + rtol * a.abs())).nan_to_num(0, math.inf) for a, b in chunks())
        return gap("tolerance", _ratio(max(float(each.max()) for each in excess if each.numel()), 1), 1.0)

    slack = (floor + _NOISE_FACTOR * rule.noise) / rule.allowance
    scale = size.rms + slack
    whole = gap("relative_l2", _ratio(error.rms, scale), rule.allowance)
    factor = max(_ELEMENT_FACTOR, _SIMULATED_FACTOR * rule.peak)
    element = gap("element", _ratio(furthest(chunks, scale), 1), factor * rule.allowance)
    if not (whole.ok and element.ok):
        return element if whole.ok else whole

    is_tight = rule.pointwise and rule.rounding.itemsize > 2
    if rule.one_node and size.count >= _LEAST_FOR_BIAS and not is_tight:
        bias = gap("bias", _ratio(_bias(chunks, size), scale), _BIAS_SHARE * rule.allowance)
        if not bias.ok:
            return bias
    # A few outliers may have set the scale. The rest must not be grossly wrong, if they are data and not noise.
    bulk, bulk_error = sizes(where(chunks, lambda a: (a.abs() < scale) & (a != 0)))
    if bulk.count >= max(_LEAST_BULK, 0.9 * size.count) and bulk.rms >= _BULK_FLOOR * scale:
        limit = min(_BULK_FACTOR * rule.allowance, max(_MOST_BULK, 4 * rule.allowance))
        rest = gap("bulk", _ratio(bulk_error.rms, bulk.rms + slack / _BULK_FACTOR), limit)
        return whole if rest.ok else rest
    return whole


def _bias(chunks: Chunks, size: Size) -> float:
    """The part of the error that is an offset or a gain. Rounding has next to none."""
    sums = torch.stack([torch.stack([(b - a).sum(), (b - a) @ (a / (size.rms or 1))]) for a, b in chunks()])
    return float(sums.sum(0).abs().max()) / size.count


def _ratio(numerator: float, denominator: float) -> float | None:
    """The quotient, or None where strict JSON could not hold it."""
    quotient = numerator / denominator if denominator else math.inf
    return quotient if math.isfinite(quotient) else None
