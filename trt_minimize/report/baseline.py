"""Sorting a report's culprits into new, known and fixed, against an earlier report."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from trt_minimize.errors import InputError
from trt_minimize.outcome import signature
from trt_minimize.report.growth import grew, is_same_error, worse_metric
from trt_minimize.report.matching import Matcher
from trt_minimize.report.model import Culprit, Report, Suite, entries

Result = TypeVar("Result", bound=Report | Suite)
_DIAGNOSING = ("explain", "fix", "repro", "save_fix")  # they change no culprit
_NARROWING = ("start", "end", "skip", "verdict_only")
_JUDGING = ("rtol", "atol", "metrics", "reference")


def compared(old: Report | Suite, given: Result) -> Result:
    """A copy of the report `given`, which says what is new, known and fixed since the baseline `old`."""
    new = copy.deepcopy(given)
    if isinstance(old, Suite) != isinstance(new, Suite):
        raise InputError("one report is of a suite and the other of a single hunt, so they cannot be compared.")
    before = {entry.name: entry.report for entry in entries(old)}
    for entry in entries(new):
        earlier = before.get(entry.name) if isinstance(old, Suite) else old
        if entry.report:
            moved = _holding_its_lines(old, entry.report, earlier) if isinstance(new, Suite) and new.script else None
            earlier = moved or earlier
            matcher = Matcher(earlier or Report(), entry.report, same_program=moved is not None)
            _mark(earlier or Report(), entry.report, matcher)
            entry.report.changed = list(dict.fromkeys(_changes(earlier, entry.report, matcher))) if earlier else []
    return new


def _holding_its_lines(old: Report | Suite, new: Report, namesake: Report | None) -> Report | None:
    """A new graph break renumbers a script's graphs. Then a graph is known by the source lines of its culprits."""

    def shared(report: Report | None) -> int:
        return len(_lines(report) & _lines(new)) if report else 0

    best = max((entry.report for entry in entries(old)), key=shared, default=None)
    return best if shared(best) > shared(namesake) else None


def _lines(report: Report) -> set[tuple[str, str]]:
    nodes = [node for culprit in report.culprits for node in culprit.nodes]
    return {(node.op, place) for node in nodes for place in (node.source, node.caller) if place}


def _mark(old: Report, new: Report, matcher: Matcher) -> None:
    known = old.culprits if old.verdict == "fail" else []
    if new.onnx_file and any(_is_of_the_same_file(each, new) for each in known):
        for culprit in new.culprits + new.latent:
            culprit.status = "known"
        new.fixed = []
        return
    pairs = [
        (a, b) for a in range(len(known)) for b in range(len(new.culprits)) if known[a].kind == new.culprits[b].kind
    ]
    closeness = {(a, b): matcher.closeness(known[a], new.culprits[b]) for a, b in pairs}
    matched: dict[int, int] = {}  # a new culprit -> the known one that it is, or is one more copy of
    for a, b in sorted(filter(closeness.get, pairs), key=lambda pair: -closeness[pair]):
        if b not in matched and a not in matched.values():
            matched[b] = a
    copies, used = set[int](), Counter[object]()
    for a, b in pairs:
        culprit = new.culprits[b]
        if b not in matched and a in matched.values() and used[culprit.fault] < matcher.spare_copies(known[a], culprit):
            matched[b] = a
            copies.add(b)
            used[culprit.fault] += 1

    for b, culprit in enumerate(new.culprits):
        match = known[matched[b]] if b in matched else None
        culprit.status, culprit.added_copy = "known" if match else "new", b in copies
        culprit.worse = match is not None and (grew(match.error, culprit.error) or _way(match) != _way(culprit))
    for culprit in new.latent:
        seen = any(each.kind == culprit.kind and matcher.closeness(each, culprit) for each in known + old.latent)
        culprit.status = "known" if seen else "new"
    new.regression = _regression(old, new)

    # Only a complete search shows that a fault is gone, and one that is still wrong in some way is not.
    searched = new.complete and matcher.same_model and not any(new.settings.get(name) for name in _NARROWING)
    searched &= all(old.settings.get(name) == new.settings.get(name) for name in _JUDGING)
    unexplained = {_whole_way(new)} - set(map(_way, new.culprits))
    still = [node for culprit in new.culprits + new.latent + new.suspects for node in culprit.nodes]

    def is_gone(each: Culprit) -> bool:
        nodes = ((replace(each, nodes=[a]), replace(each, nodes=[b])) for a in each.nodes for b in still)
        return _way(each) not in unexplained and not any(matcher.closeness(*pair) for pair in nodes)

    gone = (each for a, each in enumerate(known) if searched and a not in matched.values() and is_gone(each))
    new.fixed = [replace(each, status="fixed") for each in gone]


def _is_of_the_same_file(old: Culprit, new: Report) -> bool:
    """A file that was blamed as a whole has only its error to be known by."""
    is_whole = old.stage == "built_file" and not old.nodes
    is_alike = _way(old) == _whole_way(new) and is_same_error(old.error, new.error)
    return is_whole and is_alike and all(each.nodes for each in new.culprits)


def _regression(old: Report, new: Report) -> str:
    """How the whole model fails worse than the baseline's did, or in another way."""
    if new.verdict != "fail":
        return ""
    if old.verdict != "fail":
        return "The whole model did not fail in the baseline."
    if _whole_way(new) not in {_whole_way(old), *map(_way, old.culprits)}:
        return "The whole model fails in a way that the baseline's did not."
    if metric := worse_metric(old, new):
        return f"The metric {metric} is worse than in the baseline, by more than the loss that it allows."
    if grew(old.error, new.error):
        return "The whole model's error is larger than the baseline's."
    if new.error and new.finished and not new.culprits:
        return "The mismatch has no culprit, so nothing shows that it is the one in the baseline."
    return ""


def _way(culprit: Culprit) -> str:
    return signature("wrong_value" if culprit.kind in ("drift", "quantization") else culprit.kind, culprit.message)


def _whole_way(report: Report) -> str | None:
    """Reports of the first release do not have `failure`. Theirs is that of the culprit with the same message."""
    if report.verdict != "fail":
        return None
    kinds = (each.kind for each in report.culprits if each.message == report.message)
    return signature(report.failure or ("wrong_value" if report.error else next(kinds, "build_error")), report.message)


def _changes(old: Report, new: Report, matcher: Matcher) -> Iterator[str]:
    if not matcher.unchanged:
        was_size, size = len(old.graph), len(new.graph)
        sizes = (
            "its graph has other nodes" if was_size == size else f"its graph had {was_size} nodes and now has {size}"
        )
        doubt = "" if matcher.same_model else ", with so little in common that it may be another"
        yield f"the model: {sizes}{doubt}"
    for before, after in ((old.environment, new.environment), (old.settings, new.settings)):
        for key in dict.fromkeys([*before, *after]):
            was, now = _without_folder(before.get(key)), _without_folder(after.get(key))
            if was != now and key not in _DIAGNOSING:
                yield f"{key}: {_show(was)} -> {_show(now)}"


def _without_folder(value: Any) -> Any:
    """A script's own backend is a file that is named for its content, in a new folder for each run."""
    return Path(value).name if isinstance(value, str) and value.endswith(".pickle") else value


def _show(value: Any) -> str:
    return "not set" if value is None else str(value)
