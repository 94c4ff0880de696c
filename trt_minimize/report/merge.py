"""The hunts of one program's graphs, taken together."""

import re
from collections.abc import Sequence
from dataclasses import replace

from trt_minimize.report.model import Coverage, Culprit, Fix, Report, Stats, Suite
from trt_minimize.report.wording import in_one_line

NOTHING_LOWERED = "Nothing was lowered: the backend left every node to PyTorch, so nothing was tested."
NO_VERDICT = "There is no verdict yet."
_CALL = re.compile(r"call-(\d+)(?:\.\d+)?\.pt")


def as_one(suite: Suite, samples: Sequence[str] = (), fix: Fix | None = None) -> Report:
    """One report for all the graphs. Its calls are those of the program: `samples`, or else numbers.

    `fix` is one of them all. If it is verified, it takes the place of the verified fix of each.
    """
    named = [(entry.name, entry.report or Report(message=entry.error or "")) for entry in suite.hunts]
    reports = [report for _, report in named]

    def number(report: Report, index: int | None) -> int | None:
        return _script_call(report.calls[index - 1]) if index and report.calls else None

    def name(sample: str) -> str:
        at = _script_call(sample)
        return sample if at is None else samples[at - 1] if at <= len(samples) else f"call {at}"

    def listed(section: str) -> list[Culprit]:
        found: list[tuple[str, Report, Culprit]] = [(n, r, c) for n, r in named for c in getattr(r, section) or ()]
        return [
            replace(each, graph=graph, samples=[*map(name, each.samples)], first_call=number(report, each.first_call))
            for graph, report, each in found
        ]

    def earliest(report: Report) -> tuple[int, int]:
        return ("fail", "inconclusive", "pass").index(report.verdict), number(report, report.first_call) or 0

    leading = min(reports, key=earliest, default=Report(message="No graph was compiled."))
    if leading.verdict == "pass":
        leading = max(
            reports, key=lambda each: (each.error.value or 0, each.error.allowed or 0) if each.error else (0, 0)
        )
    last = max((_script_call(sample) or 0 for report in reports for sample in report.calls), default=0)
    if suite.script:
        fix = _one_fix(reports)
    said: dict[str, list[str]] = {}
    for graph, each in named:
        is_unjudged = each.verdict == "inconclusive" and each is not leading
        unjudged = each.message.removesuffix(f" {NO_VERDICT}") if is_unjudged else ""
        mended = ""
        if each.fix and not (fix and fix.verified and each.fix.verified):
            mended = f"{'a verified fix is to' if each.fix.verified else 'no fix:'} {each.fix.description}"
        for note in filter(None, (unjudged, *each.notes, each.regression, mended)):
            said.setdefault(note, []).append(graph)
    common = [note for note, graphs in said.items() if len(set(graphs)) == len(named)]
    notes = [note if note in common else f"{in_one_line(graphs)}: {note}" for note, graphs in said.items()]
    references = {each.compared_with for each in reports}
    complete = all(each.complete for each in reports) and bool(reports) and not suite.partial
    bases = {each.verified_by for each in reports if complete}
    if suite.partial and leading.verdict == "pass":
        message = "Every call that was judged matches, but not all of the program was judged."
        leading = replace(leading, verdict="inconclusive", message=message)
    return replace(
        leading,
        complete=complete,
        verified_by=next((each for each in ("reproduction", "rebuilt_graph", "build") if each in bases), None),  # type: ignore[arg-type]
        finished=all(each.finished for each in reports),
        culprits=listed("culprits"),
        latent=listed("latent"),
        suspects=listed("suspects"),
        fixed=None if leading.fixed is None else listed("fixed"),
        unscanned=[entry for each in reports for entry in each.unscanned],
        tolerance_rules=sorted({rule for each in reports for rule in each.tolerance_rules}),
        regression="",
        calls_compared=sum(each.calls_compared or 0 for each in reports) or None,
        compared_with=next((each for each in ("graph", "program", "function") if each in references), None),  # type: ignore[arg-type]
        cosine=leading.cosine if len(reports) == 1 else None,
        first_call=number(leading, leading.first_call),
        notes=suite.notes + notes,
        notes_on_graphs=[note for note in notes if note not in common],
        fix=fix,
        coverage=Coverage(
            sum(each.coverage.nodes for each in reports),
            sum(each.coverage.lowered for each in reports),
            [node for each in reports for node in each.coverage.in_pytorch],
        ),
        sizes=[],
        samples=list(samples),
        calls=list(samples) or [f"call {at}" for at in range(1, last + 1)],
        stats=Stats(
            sum(r.stats.builds for r in reports), round(sum(r.stats.seconds for r in reports), 2), leading.stats.jobs
        ),
        graph=[node for each in reports for node in each.graph] if samples else [],
    )


def _script_call(sample: str) -> int | None:
    """Which call of the compiled function a captured sample was part of."""
    return int(match[1]) if (match := _CALL.match(sample)) else None


def _one_fix(reports: Sequence[Report]) -> Fix | None:
    """If every failing graph has a verified fix. It has code only where one piece of code is the fix of them all."""
    failing = [each.fix for each in reports if each.verdict == "fail"]
    if not failing or len(fixes := [fix for fix in failing if fix and fix.verified]) < len(failing):
        return None
    worst = max(fixes, key=lambda fix: (fix.error_after and fix.error_after.value) or 0)
    words, recipes = (list(dict.fromkeys(getattr(fix, key) for fix in fixes)) for key in ("description", "recipe"))
    return replace(
        worst,
        description=", and ".join(words),
        code="",
        recipe=recipes[0] if len(recipes) == 1 else "",
        latency_is_steady=worst.latency_is_steady and len(reports) == 1,
    )
