"""Writing what `classify` has decided into a report. Imports no torch."""

from collections.abc import Sequence
from dataclasses import replace

from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.merge import NOTHING_LOWERED
from trt_minimize.report.model import Entry, Report, Top1, error_of
from trt_minimize.search.classify import Conclusion, classify
from trt_minimize.search.findings import Findings


def concluded(report: Report, observed: Outcome | None, conclusion: Conclusion | None = None) -> Report:
    """`observed` is what the user's own build did."""
    conclusion = conclusion or classify(observed)
    basis = conclusion.verified_by
    report = replace(report, verdict=conclusion.verdict, complete=basis is not None, verified_by=basis)
    if not conclusion.blames:
        report = replace(report, suspects=report.suspects + report.culprits, culprits=[])
    if observed is None:
        return report
    messages = {
        Status.NOT_LOWERED: NOTHING_LOWERED,
        Status.UNKNOWN: f"The whole model's build gave no verdict: {observed.message}",
    }
    flaky = ["The whole model is flaky: it failed in {} of {} tries.".format(*observed.rate)] if observed.rate else []
    alike = observed.agreement
    return replace(
        report,
        failure=observed.status.value if observed.status.failed else None,  # type: ignore[arg-type]
        error=error_of(observed.gap),
        message=messages.get(observed.status, observed.message),
        first_call=min(observed.calls) + 1 if observed.calls else None,
        cosine=alike.cosine,
        top1=Top1(alike.top1, alike.rows) if alike.rows else None,
        tolerance_rules=sorted({*report.tolerance_rules, *(observed.gap.rules if observed.gap else ())}),
        notes=report.notes + flaky,
    )


def concluded_task(report: Report, observed: Outcome, is_mended: bool) -> Report:
    """It `is_mended` if a build with the culprits kept precise, or in PyTorch, then held on every sample."""
    found = Findings(observed, verified_by="rebuilt_graph" if is_mended else None)
    return concluded(report, observed, classify(observed, [found]))


def concluded_by_graphs(graphs: Report, observed: Outcome) -> Report:
    """`graphs` is the report of all a model's graphs. Their culprits must fail as it does, or else mend it."""
    is_alike = graphs.failure != "wrong_value" or not observed.status.broke
    explains = graphs.verdict == "fail" and (is_alike or (graphs.fix and graphs.fix.verified))
    found = Findings(observed, verified_by=graphs.verified_by if explains else None)
    return concluded(graphs, observed, classify(observed, [found]))


def without_proof(report: Report) -> Report:
    """For a list that each graph bore out, and a test of the whole model then did not."""
    note = "Each graph matches without its culprits, but no build has shown that the whole model does."
    return concluded(replace(report, notes=[*report.notes, note]), None, Conclusion("fail"))


def settle_unlowered(entries: Sequence[Entry]) -> None:
    """A graph that the backend leaves to PyTorch is right, as long as some other graph of the program was lowered."""
    graphs = [(entry, entry.report) for entry in entries if entry.report and "route" in entry.report.settings]
    if any(report.verdict != "inconclusive" for _, report in graphs):
        for entry, report in (pair for pair in graphs if pair[1].message == NOTHING_LOWERED):
            notes = [*report.notes, "The backend leaves this whole graph to PyTorch."]
            entry.report = concluded(replace(report, finished=True, notes=notes), Outcome(Status.MATCH))
