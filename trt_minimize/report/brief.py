"""What a terminal shows of a long report: each cause once. The JSON report and the HTML page have the rest."""

from collections.abc import Sequence
from typing import TypeVar

from trt_minimize.outcome import signature
from trt_minimize.report.model import Culprit, Report, faults

T = TypeVar("T")
MOST_ROWS, _MOST_NOTES = 8, 4


def causes(culprits: list[Culprit]) -> list[list[Culprit]]:
    """As `faults`, but those that break the build with one message are together, whatever their ops."""
    groups: dict[object, list[Culprit]] = {}
    for group in faults(culprits):
        first = group[0]
        shows = signature(first.kind, first.message) if first.kind == "build_error" and first.message else None
        cause = (shows, first.stage) if shows and first.nodes else first.fault_in_any_graph
        groups.setdefault((cause, first.status, first.worse, first.added_copy), []).extend(group)
    return list(groups.values())


def first_of(items: Sequence[T], most: int, noun: str) -> tuple[Sequence[T], list[str]]:
    """Those to show, and a line on the others. One more is shown, since it takes no more room than that line."""
    if len(items) <= most + 1:
        return items, []
    return items[:most], [f"--json and --html have {len(items) - most} more {noun}."]


def fewer_notes(report: Report) -> tuple[list[str], list[str]]:
    """Only those on single graphs may be left out."""
    shown, rest = first_of(report.notes_on_graphs, _MOST_NOTES, "notes")
    return [note for note in report.notes if note in shown or note not in report.notes_on_graphs], rest
