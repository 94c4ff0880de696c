"""The part of a result that is not numbers: its nesting, keys, lengths and text. It must be equal."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trt_minimize.frontend.results import STRUCTURE, outputs_among, structure_in, texts_in
from trt_minimize.outcome import Gap, Sequences

ENDED = -1  # the token with which a shorter sequence is padded
_MOST_SHOWN = 80


def compare_structure(expected: Mapping[str, Tensor], got: Mapping[str, Any]) -> Gap | None:
    """The first difference between the two, or None."""
    if STRUCTURE in expected and STRUCTURE in got:
        for detail in _differences(structure_in(expected), structure_in(got), "the result"):
            return Gap(False, "type", detail=detail)
    wanted, given = (len(outputs_among(each)) for each in (expected, got))
    if wanted != given:
        return Gap(False, "type", detail=f"expected {wanted} outputs, got {given}")
    return None


def _differences(expected: Any, got: Any, place: str) -> Iterator[str]:
    if isinstance(expected, dict) and isinstance(got, dict):
        if expected.keys() != got.keys():
            added, lost = sorted(got.keys() - expected.keys()), sorted(expected.keys() - got.keys())
            yield f"{place} has the keys {_shown(added)} in place of {_shown(lost)}"
        for key in (key for key in expected if key in got):
            yield from _differences(expected[key], got[key], f"{place}[{key!r}]")
    elif isinstance(expected, list) and isinstance(got, list):
        if len(expected) != len(got):
            yield f"{place} has {len(got)} items in place of {len(expected)}"
        for at, pair in enumerate(zip(expected, got, strict=False)):
            yield from _differences(*pair, f"{place}[{at}]")
    elif expected != got:
        yield f"{place} is {_shown(got)} in place of {_shown(expected)}"


def _shown(value: Any) -> str:
    if value == 0:
        return "numbers"
    return repr(sorted(value) if isinstance(value, list) and all(isinstance(each, str) for each in value) else value)[
        :_MOST_SHOWN
    ]


def as_tokens(expected: Tensor, got: Any) -> tuple[Tensor, Tensor] | None:
    """Two batches of token sequences, padded to one length. None if they are something else."""
    pair = expected, got
    if not all(isinstance(x, Tensor) and x.dim() in (1, 2) and x.dtype in (torch.int32, torch.int64) for x in pair):
        return None
    if expected.shape[:-1] != got.shape[:-1]:
        return None
    length = max(expected.shape[-1], got.shape[-1])
    first, second = (pad(x.to(expected.device), (0, length - x.shape[-1]), value=ENDED) for x in pair)
    return first, second


def with_sequences(before: Sequences, sample: str, expected: Mapping[str, Tensor], got: Mapping[str, Any]) -> Sequences:
    """`before`, with the texts and the rows of tokens of one more sample."""
    partings = []
    if STRUCTURE in got:
        for wanted, found in zip(texts_in(structure_in(expected)), texts_in(structure_in(got)), strict=False):
            partings.append("" if wanted == found else f"gives {_shown(found)} in place of {_shown(wanted)}")
    for label in outputs_among(expected):
        if pair := as_tokens(expected[label], got.get(label)):
            partings += _partings(*(torch.atleast_2d(each).tolist() for each in pair))
    changed = [each for each in partings if each]
    first = before.first or (f"in {sample}, and {changed[0]}" if changed else "")
    return Sequences(before.total + len(partings), before.changed + len(changed), first)


def _partings(expected: list[list[int]], got: list[list[int]]) -> Iterator[str]:
    """For each sequence, where it leaves the expected one, or "" if it does not."""
    for row, (wanted, found) in enumerate(zip(expected, got, strict=True)):
        at = next((at for at, token in enumerate(wanted) if token != found[at]), None)
        if at is None:
            yield ""
        else:
            given, due = ("the end" if each[at] == ENDED else each[at] for each in (found, wanted))
            yield f"parts at index [{row}, {at}], with {given} in place of {due}"
