"""How far a model's outputs are from the reference's, in the terms that its users think in. 0 is best."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from trt_minimize.compare import apart_from_fills, in_chunks, where
from trt_minimize.errors import InputError
from trt_minimize.frontend.binding import describe
from trt_minimize.outcome import Agreement
from trt_minimize.torch_private import pytree

Pair = tuple[Tensor, Tensor]  # an output in the reference, and lowered


def agreement(before: Agreement, pairs: Sequence[Pair], scores: Sequence[Pair]) -> Agreement:
    """`before`, with one more sample."""
    pairs, scores = ([(a, b.to(a.device)) for a, b in each if a.shape == b.shape] for each in (pairs, scores))
    if not any(a.is_floating_point() for a, _ in pairs):
        return before
    cosine, (wrong, rows) = max(1 - cosine_error(pairs)[0], -1.0), top1_error(scores)
    least = cosine if before.cosine is None else min(cosine, before.cosine)
    return Agreement(least, before.top1 + round((1 - wrong) * rows), before.rows + rows)


def cosine_error(pairs: Sequence[Pair]) -> tuple[float, int]:
    """One less the cosine similarity of the output that is furthest off, and the weight of that figure."""
    errors = [0.0]
    finite = (where(in_chunks(a, b), Tensor.isfinite) for a, b in pairs if a.is_floating_point())
    for chunks in (part for each in finite for part in apart_from_fills(each)):
        dot, first, second = torch.stack([torch.stack([a @ b, a @ a, b @ b]) for a, b in chunks()]).sum(0)
        if first != 0 or second != 0:
            cosine = float((dot / (first.sqrt() * second.sqrt())).nan_to_num(0))
            errors.append(1 - cosine if second.isfinite() else math.inf)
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


def right_labels(outputs: Sequence[Tensor], returned: Any, truth: Any) -> tuple[int, int]:
    """How many labels the first output that fits them gets right, and their number. A negative label is padding.

    Labels that are text are compared with the text among what was `returned`.
    """
    if texts := _texts(truth):
        if len(given := _texts(returned)) != len(texts):
            raise InputError(
                f"--metric accuracy has {len(texts)} labels that are text, and a result with {len(given)} texts."
            )
        return sum(a == b for a, b in zip(given, texts, strict=True)), len(texts)
    labels = torch.as_tensor(truth)
    for output in outputs if labels.numel() and not labels.is_floating_point() else ():
        are_scores = output.is_floating_point() and output.dim() > 0 and output.shape[-1] > 1
        chosen = output.argmax(-1).masked_fill(output.isnan().any(-1), -1) if are_scores else output
        if not chosen.is_floating_point() and chosen.squeeze().shape == labels.squeeze().shape:
            counted = (flat := labels.flatten().to(chosen.device)) >= 0
            return int((chosen.flatten() == flat)[counted].sum()), int(counted.sum())
    raise InputError(
        "--metric accuracy needs integer labels, and a result that has a label or a row of scores for each.\n"
        f"The labels are {describe(labels)}, and the results are {', '.join(map(describe, outputs[:6]))}."
    )


def _texts(value: Any) -> list[str]:
    leaves = pytree.tree_map_only(numpy.ndarray, numpy.ndarray.tolist, value)
    return [leaf for leaf in pytree.tree_leaves(leaves) if isinstance(leaf, str)]
