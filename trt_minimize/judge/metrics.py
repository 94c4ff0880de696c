"""A model's outputs in the terms that its users think in. Each measure is an error: 0 is best."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, apart_from_fills, compare, in_chunks, where
from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend.binding import describe
from trt_minimize.frontend.imports import find_function
from trt_minimize.graph.program import Program
from trt_minimize.judge.varied import few_differ
from trt_minimize.outcome import Agreement, Gap
from trt_minimize.settings import METRICS

Pair = tuple[Tensor, Tensor]  # an output in the reference, and lowered
_SCORING = ("linear", "addmm", "mm", "matmul", "softmax", "_softmax", "log_softmax", "_log_softmax")
_KEEPING = (
    "view",
    "reshape",
    "to",
    "_to_copy",
    "clone",
    "contiguous",
    "slice",
    "select",
    "squeeze",
    "add",
    "mul",
    "div",
)
_SLACK = 1e-12
_GROSS = 0.25  # the relative error that counts on a varied call


def looks_like_scores(program: Program, name: str) -> bool:
    """Whether a value is a row of two or more floats for each item, from a last linear layer or a softmax."""
    value, node = program.values[name], program.nodes.get(name)
    while node and node.kind in _KEEPING:
        node = program.nodes.get(node.operands[0])
    from_head = node is not None and node.kind in _SCORING
    return from_head and value.dtype.is_floating_point and len(value.shape) in (2, 3) and value.shape[-1] > 1


def agreement(before: Agreement, pairs: Sequence[Pair], scores: Sequence[Pair]) -> Agreement:
    """`before`, with one more sample."""
    pairs, scores = ([(a, b.to(a.device)) for a, b in each if a.shape == b.shape] for each in (pairs, scores))
    if not any(a.is_floating_point() for a, _ in pairs):
        return before
    cosine, (wrong, rows) = 1 - cosine_error(pairs)[0], top1_error(scores)
    least = cosine if before.cosine is None else min(cosine, before.cosine)
    return Agreement(least, before.top1 + round((1 - wrong) * rows), before.rows + rows)


def cosine_error(pairs: Sequence[Pair]) -> tuple[float, int]:
    """One less the cosine similarity of the output that is furthest off, and the weight of that figure."""
    errors = [0.0]
    finite = (where(in_chunks(a, b), Tensor.isfinite) for a, b in pairs if a.is_floating_point())
    for chunks in (part for each in finite for part in apart_from_fills(each)):
        dot, first, second = torch.stack([torch.stack([a @ b, a @ a, b @ b]) for a, b in chunks()]).sum(0)
        if first != 0 or second != 0:
            errors.append(1 - float((dot / (first.sqrt() * second.sqrt())).nan_to_num(0)))
    return max(errors), 1


def top1_error(pairs: Sequence[Pair]) -> tuple[float, int]:
    """The share of rows whose largest score is elsewhere, or of labels that differ, and their number."""

    def is_wrong(a: Tensor, b: Tensor) -> Tensor:
        if not a.is_floating_point():
            return a != b
        chosen = a.gather(-1, b.argmax(-1, keepdim=True))[..., 0]  # a tie in the reference agrees
        return (chosen < a.amax(-1)) | b.isnan().any(-1)

    rows = [is_wrong(a, b) for a, b in pairs]
    count = sum(each.numel() for each in rows)
    return sum(int(each.sum()) for each in rows) / max(count, 1), count


def kl_error(pairs: Sequence[Pair]) -> tuple[float, int]:
    """The mean KL divergence of a row from the reference's, in nats. Rows are logits, unless they sum to 1.

    It is the generalised divergence, so a row that does not sum to 1 pays for that.
    """
    rows = []
    for a, b in ((a.double(), b.double()) for a, b in pairs):
        are_probabilities = bool((a >= 0).all()) and torch.allclose(a.sum(-1), a.new_ones(()), atol=1e-2)
        p, q = (x.log() if are_probabilities else x.log_softmax(-1) for x in (a, b))
        rows.append(((p.exp() * (p - q)).masked_fill(p.isneginf(), 0) - p.exp() + q.exp()).sum(-1).flatten())
    return abs(float(torch.cat(rows).mean().nan_to_num(math.inf))), sum(map(len, rows))


def by_metrics(
    limits: Mapping[Any, float], pairs: Sequence[Pair], scores: Sequence[Pair], varied: bool
) -> dict[str, Gap]:
    """A gap for each metric, in one call. `scores` are those of `pairs` that look like scores.

    Raises `InputError` for a metric that cannot judge these outputs.
    """
    plain = [(compare(a, b, Rule()), a) for a, b in pairs]
    if misshapen := [gap for gap, _ in plain if gap.misshapen]:
        return {"outputs": misshapen[0]}
    floats = [math.inf if gap.relative_l2 is None else gap.relative_l2 for gap, a in plain if a.is_floating_point()]
    garbled = [gap for gap, a in plain if gap.metric == "exact" and not few_differ(gap, a)]
    relative = max(floats or [gap.relative_l2 or 0.0 for gap, _ in plain], default=0.0)
    is_gross = bool(garbled) or _GROSS < max(floats, default=0.0) < math.inf
    pairs, scores = ([(a, b.to(a.device)) for a, b in each] for each in (pairs, scores))
    gaps = {}
    for metric, limit in limits.items():
        measure, judged = _measure(metric, pairs, scores)
        allowed, name = 1 - limit if metric in ("top1", "cosine") else limit, getattr(metric, "__name__", metric)
        error, weight = measure(judged)
        if (
            error > allowed + _SLACK
            and not varied
            and (own := measure([(a, a) for a, _ in judged])[0]) > allowed + _SLACK
        ):
            raise InputError(
                f"the metric {name} gives an error of {own:.3g} for the reference against itself, and its limit is "
                f"{allowed:.3g}.\nA metric is an error, for which 0 is best."
            )
        ok = error <= allowed + _SLACK or (varied and not is_gross)
        shown = (each if math.isfinite(each) else None for each in (error, allowed, relative))
        gaps[name] = Gap(ok, name, *shown, weight=weight)  # type: ignore[arg-type,misc]
    sees_integers = any(metric not in ("cosine", "kl") for metric in limits)
    return gaps if sees_integers or not garbled else gaps | {"integers": garbled[0]}


def _measure(
    metric: Any, pairs: Sequence[Pair], scores: Sequence[Pair]
) -> tuple[Callable[[Sequence[Pair]], tuple[float, int]], Sequence[Pair]]:
    """The function of a metric, and the outputs that it judges."""
    if metric not in METRICS:
        return (lambda judged: (_call(metric, judged), 1)), pairs
    floats = [(a, b) for a, b in pairs if a.is_floating_point() and a.numel() > 1]
    rows = list(scores) or [(a, b) for a, b in floats if a.shape[-1] > 1][:1]
    labels = [(a, b) for a, b in pairs if not (a.is_floating_point() or a.is_complex()) and a.numel()]
    measure, judged, needs = {
        "cosine": (cosine_error, floats and [pair for pair in pairs if pair[0].is_floating_point()], "several floats"),
        "top1": (
            top1_error,
            [pair for pair in rows if pair[0].numel()] + labels,
            "labels, or rows of two or more scores",
        ),
        "kl": (kl_error, [pair for pair in rows if pair[0].numel()], "rows of two or more scores"),
    }[metric]
    if not judged:
        given = ", ".join(describe(a) for a, _ in pairs)
        raise InputError(f"--metric {metric} needs an output of {needs}, and this model gives {given}.")
    return measure, judged


def _call(function: Any, pairs: Sequence[Pair]) -> float:
    expected, got = (side[0] if len(side) == 1 else side for side in zip(*pairs, strict=True))
    call = function if callable(function) else find_function(function)
    try:
        error = float(call(expected, got))
    except Exception as cause:
        raise InputError(f"the metric {function} must return a number, but ended in {summarize(cause)}") from cause
    return math.inf if math.isnan(error) else error
