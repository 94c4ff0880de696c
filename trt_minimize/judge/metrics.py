"""A model's outputs in the terms that its users think in. Each measure is an error: 0 is best."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare, in_chunks, where
from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend.imports import find_function
from trt_minimize.graph.program import Program
from trt_minimize.outcome import Gap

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
_GROSS = 0.25  # the relative error that counts on a varied call


def looks_like_scores(program: Program, name: str) -> bool:
    """Whether a value is a row of two or more floats for each item, from a last linear layer or a softmax."""
    value, node = program.values[name], program.nodes.get(name)
    while node and node.kind in _KEEPING:
        node = program.nodes.get(node.operands[0])
    from_head = node is not None and node.kind in _SCORING
    return from_head and value.dtype.is_floating_point and len(value.shape) in (2, 3) and value.shape[-1] > 1


def cosine_error(pairs: Sequence[Pair]) -> tuple[float, int]:
    """One less the cosine similarity of the output that is furthest off, and the weight of that figure."""
    errors = [0.0]
    for chunks in (where(in_chunks(a, b), Tensor.isfinite) for a, b in pairs if a.is_floating_point()):
        sums = [torch.stack([a @ b, a @ a, b @ b]) for a, b in chunks()]
        dot, first, second = torch.stack(sums).sum(0)
        if first != 0 or second != 0:
            errors.append(1 - float((dot / (first.sqrt() * second.sqrt())).nan_to_num(0)))
    return max(errors), 1


def top1_error(pairs: Sequence[Pair]) -> tuple[float, int]:
    """The share of rows whose largest score is elsewhere, and the number of rows. A tie in the reference agrees."""
    rows = [(a.gather(-1, b.argmax(-1, keepdim=True))[..., 0] < a.amax(-1)) | b.isnan().any(-1) for a, b in pairs]
    count = sum(each.numel() for each in rows)
    return sum(int(each.sum()) for each in rows) / max(count, 1), count


def kl_error(pairs: Sequence[Pair]) -> tuple[float, int]:
    """The mean KL divergence of a row from the reference's, in nats. Rows are logits, unless they sum to 1."""
    rows = []
    for a, b in ((a.double(), b.double()) for a, b in pairs):
        are_probabilities = bool((a >= 0).all()) and torch.allclose(a.sum(-1), a.new_ones(()), atol=1e-3)
        p, q = (x.log() if are_probabilities else x.log_softmax(-1) for x in (a, b))
        rows.append((p.exp() * (p - q)).masked_fill(p.isneginf(), 0).sum(-1).flatten())
    return max(float(torch.cat(rows).mean().nan_to_num(math.inf)), 0.0), sum(map(len, rows))


def by_metrics(
    limits: Mapping[Any, float], pairs: Sequence[Pair], scores: Sequence[Pair], varied: bool
) -> dict[str, Gap]:
    """A gap for each metric, in one call. `scores` are those of `pairs` that look like scores."""
    plain = [compare(a, b, Rule()) for a, b in pairs]
    if misshapen := [gap for gap in plain if gap.misshapen]:
        return {"outputs": misshapen[0]}
    relative = max((math.inf if gap.relative_l2 is None else gap.relative_l2 for gap in plain), default=0.0)
    pairs, scores = ([(a, b.to(a.device)) for a, b in each] for each in (pairs, scores))
    scores = scores or [pair for pair in pairs if pair[0].is_floating_point() and pair[0].dim()][:1]
    gaps = {}
    for metric, limit in limits.items():
        if metric in ("top1", "kl") and not scores:
            raise InputError(f"--metric {metric} needs an output of floats, and this model has none.")
        measures: dict[str, Callable[[], tuple[float, int]]] = {
            "top1": lambda: top1_error(scores),
            "cosine": lambda: cosine_error(pairs),
            "kl": lambda: kl_error(scores),
        }
        error, weight = measures[metric]() if metric in measures else (_call(metric, pairs), 1)
        allowed, name = 1 - limit if metric in ("top1", "cosine") else limit, getattr(metric, "__name__", metric)
        ok = error <= allowed + 1e-12 or (varied and not _GROSS < relative < math.inf)
        shown = (each if math.isfinite(each) else None for each in (error, allowed, relative))
        gaps[name] = Gap(ok, name, *shown, weight=weight)  # type: ignore[arg-type,misc]
    return gaps


def _call(function: Any, pairs: Sequence[Pair]) -> float:
    expected, got = (side[0] if len(side) == 1 else side for side in zip(*pairs, strict=True))
    call = function if callable(function) else find_function(function)
    try:
        error = float(call(expected, got))
    except Exception as cause:
        raise InputError(f"the metric {function} must return a number, but ended in {summarize(cause)}") from cause
    return math.inf if math.isnan(error) else error
