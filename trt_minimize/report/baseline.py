"""Sorting a report's culprits into new, known and fixed, against an earlier report."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trt_minimize.errors import InputError
from trt_minimize.report.model import Culprit, Report, Suite, entries

_GROWTH = 10.0
_STRUCTURAL = ("type", "shape", "dtype", "non_finite")
_NARROWING = ("start", "end", "skip", "verdict_only")


def compare(old: Report | Suite, new: Report | Suite) -> None:
    """Mark `new` in place."""
    if isinstance(old, Suite) != isinstance(new, Suite):
        raise InputError("one report is of a suite and the other of a single hunt, so they cannot be compared.")
    before = {entry.name: entry.report for entry in entries(old)}
    for entry in entries(new):
        earlier = before.get(entry.name) if isinstance(old, Suite) else old
        if entry.report:
            _mark(earlier or Report(), entry.report)
            entry.report.changed = list(dict.fromkeys(_changes(earlier, entry.report))) if earlier else []


def _mark(old: Report, new: Report) -> None:
    unmatched = list(old.culprits) if old.verdict == "fail" else []
    for culprit in new.culprits:
        match = next((each for each in unmatched if _same(each, culprit)), None)
        culprit.status, culprit.worse = ("known", _grew(match, culprit)) if match else ("new", False)
        if match:
            unmatched.remove(match)
    for culprit in new.latent:
        culprit.status = "known" if any(_same(each, culprit) for each in old.culprits + old.latent) else "new"

    # Only a complete search shows that a fault is gone, and one that is still wrong in some way is not.
    searched = new.complete and not any(new.settings.get(name) for name in _NARROWING)
    searched &= all(old.settings.get(name) == new.settings.get(name) for name in ("rtol", "atol"))
    still = {place for culprit in new.culprits + new.latent for place in _places(culprit)}
    new.fixed = [replace(each, status="fixed") for each in unmatched if searched and still.isdisjoint(_places(each))]


def _places(culprit: Culprit) -> set[tuple[str, str, int]]:
    """What identifies its nodes when they are renumbered or get new weights."""
    return {(node.op, node.module, node.occurrence) for node in culprit.nodes}


def _same(old: Culprit, new: Culprit) -> bool:
    if old.kind == new.kind == "drift":  # the ends of the range move with the weights
        return not _places(old).isdisjoint(_places(new))
    return old.kind == new.kind and _places(old) == _places(new)


def _grew(old: Culprit, new: Culprit) -> bool:
    if old.error is None or new.error is None or old.error.metric in _STRUCTURAL:
        return False
    if new.error.metric in _STRUCTURAL:
        return True
    before, after = old.error.value, new.error.value
    if old.error.metric != new.error.metric:
        before, after = old.error.relative_l2, new.error.relative_l2
    return bool(before and after and after >= _GROWTH * before)


def _changes(old: Report, new: Report) -> Iterator[str]:
    for before, after in ((old.environment, new.environment), (old.settings, new.settings)):
        for key in dict.fromkeys([*before, *after]):
            if before.get(key) != after.get(key):
                yield f"{key}: {_show(before.get(key))} -> {_show(after.get(key))}"


def _show(value: Any) -> str:
    return "not set" if value is None else str(value)
