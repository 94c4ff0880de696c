"""The precisions that were timed side by side, as rows of a table and as advice."""

from collections.abc import Iterator

from rich import filesize

from trt_minimize.report.model import PrecisionCandidate, Report
from trt_minimize.report.wording import describe_error, milliseconds, timing_caveat

HEADINGS = ("Precisions", "Searched", "Held out", "Latency", "Weights", "Result")


def cells(candidate: PrecisionCandidate) -> tuple[str, ...]:
    latency, size = candidate.latency_ms, candidate.size_bytes
    result = "chosen" if candidate.chosen else "holds"
    return (
        name_of(candidate),
        describe_error(candidate.error_searched, "\n"),
        describe_error(candidate.error_held_out, "\n"),
        "" if latency is None else milliseconds(latency, candidate.latency_spread_ms),
        "" if size is None else filesize.decimal(size),
        candidate.reason or (f"{result}: {candidate.plan}" if candidate.plan else result),
    )


def name_of(candidate: PrecisionCandidate) -> str:
    return " + ".join(candidate.precisions)


def lines(report: Report) -> Iterator[str]:
    """Those that follow the table."""
    chosen = next((each for each in report.candidates if each.chosen), None)
    if chosen is None:
        yield "No precision meets the metric." if report.verdict == "fail" else "No precision was chosen."
    elif report.verdict == "pass":
        tie = "A difference within the spread and 5% is a tie, which the simpler plan wins."
        yield f"{name_of(chosen)} is the fastest that holds. {tie}{timing_caveat(report)}"
    elif chosen is not report.candidates[0]:
        yield (
            f"Recommended: plain {name_of(chosen)} without quantizers, which meets the metric too and is at least as "
            "fast as the fix below."
        )
