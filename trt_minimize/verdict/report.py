"""The evidence and its decision -> the report. It is built once, and nothing changes it afterwards."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trt_minimize.errors import InputError
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.merge import Merged
from trt_minimize.report.model import Culprit, Entry, Fix, Report, Top1, error_of
from trt_minimize.report.wording import plural
from trt_minimize.verdict.decide import Decision, decide
from trt_minimize.verdict.evidence import Evidence, Reason

_FIX_NEEDS_SAVE = "# Add --save DIR to `trt-minimize run` to get code that applies this fix to the saved graph."


def conclude(evidence: Evidence) -> Report:
    """The report of a single hunt. Raises `InputError` if its files or settings are wrong."""
    if error := _refusal_of(evidence):
        raise InputError(error)
    return report_of(evidence)


def entries_of(hunts: Sequence[tuple[str, Evidence]]) -> list[Entry]:
    """The entries of a suite. Those that have a route are the graphs of one program."""
    graphs = [decide(each) for _, each in hunts if "route" in each.setup.settings]
    any_lowered = any(each.verdict != "inconclusive" for each in graphs)
    entries = []
    for name, evidence in hunts:
        if error := _refusal_of(evidence):
            entries.append(Entry(name, error=error))
        else:
            entries.append(Entry(name, report_of(evidence, any_lowered and "route" in evidence.setup.settings)))
    return entries


def _refusal_of(evidence: Evidence) -> str:
    """What is wrong with the hunt's files or settings, unless it has seen a failure all the same."""
    end = evidence.end
    return end.message if end and end.reason is Reason.REFUSED and decide(evidence).verdict != "fail" else ""


def report_of(evidence: Evidence, beside_lowered: bool = False) -> Report:
    decision, setup, findings = decide(evidence, beside_lowered), evidence.setup, evidence.findings
    outcome, fix = decision.outcome or Outcome(Status.UNKNOWN), _fix(evidence)
    graphs = Merged(
        [(name, report_of(each, beside_lowered=True)) for name, each in evidence.graphs], decision.message, fix
    )
    calls, first_call = _calls(evidence, decision)
    rules = {*(rule for each in findings for rule in each.rules), *(outcome.gap.rules if outcome.gap else ())}
    notes = [*evidence.notes, *evidence.unjudged, *(note for each in findings for note in each.notes), *graphs.notes]
    notes += [*decision.notes, *_on_the_outcome(evidence, outcome), *_on_the_end(evidence, decision, fix)]
    top1 = Top1(outcome.agreement.top1, outcome.agreement.rows)
    return Report(
        verdict=decision.verdict,
        complete=decision.verified_by is not None,
        verified_by=decision.verified_by,
        finished=evidence.end is None and all(report.finished for _, report in graphs.reports),
        culprits=[_with_its_call(each, calls) for each in decision.culprits],
        latent=decision.latent,
        suspects=decision.suspects,
        unscanned=[*(entry for each in findings for entry in each.unscanned), *graphs.unscanned],
        region=next((each.region for each in reversed(findings) if each.region), []),
        ranking=next((each.ranking for each in findings if each.ranking), []),
        reference=setup.reference,
        onnx_reference=setup.onnx_reference,
        onnx_file=next((each.onnx_file for each in findings if each.onnx_file), graphs.onnx_file),
        quantization=setup.quantization,
        cosine=outcome.agreement.cosine,
        top1=top1 if top1.rows else None,
        failure=outcome.status.value if outcome.status.failed else None,  # type: ignore[arg-type]
        error=error_of(outcome.gap),
        metrics=[error for error in map(error_of, outcome.metrics) if error],
        message=decision.message,
        first_call=first_call,
        calls_compared=setup.calls_compared,
        compared_with=setup.compared_with,
        fresh_build=setup.fresh_build,
        parts=setup.parts,
        notes=list(dict.fromkeys(notes)),
        notes_on_graphs=graphs.notes_on_graphs,
        fix=fix,
        candidates=evidence.candidates,
        coverage=graphs.coverage if graphs.reports else setup.coverage,
        model=setup.script or setup.model,
        samples=setup.samples,
        calls=calls,
        sizes=setup.sizes,
        smallest_failing_shape=_smallest_failing_shape(setup.swept, calls, first_call, outcome),
        tolerance_rules=sorted(rules | graphs.tolerance_rules),
        settings=setup.settings,
        stats=setup.stats,
        environment=setup.environment,
        graph=next((each.graph for each in findings if each.graph), setup.graph or graphs.graph),
    )


def _fix(evidence: Evidence) -> Fix | None:
    fix = evidence.fixes[-1] if evidence.fixes else None
    return replace(fix, code=_FIX_NEEDS_SAVE) if fix and fix.code and evidence.setup.script else fix


def _calls(evidence: Evidence, decision: Decision) -> tuple[list[str], int | None]:
    """The sample of each call, and the number of the first that went wrong. A script's may not have been kept."""
    sample = evidence.observed.sample if evidence.observed and decision.verdict == "fail" else None
    named = [sample] if sample else []
    named += (name for each in decision.culprits if not each.nodes for name in each.samples)
    calls = [*evidence.setup.calls, *(name for name in dict.fromkeys(named) if name not in evidence.setup.calls)]
    if sample:
        return calls, calls.index(sample) + 1
    return calls, min(decision.outcome.calls) + 1 if decision.outcome and decision.outcome.calls else None


def _with_its_call(culprit: Culprit, calls: list[str]) -> Culprit:
    is_step = culprit.samples and not (culprit.nodes or culprit.first_call)
    return replace(culprit, first_call=calls.index(culprit.samples[0]) + 1) if is_step else culprit


def _smallest_failing_shape(swept: list[str], calls: list[str], first_call: int | None, outcome: Outcome) -> str | None:
    if first_call and first_call <= len(calls):
        return calls[first_call - 1] if calls[first_call - 1] in swept else None
    return swept[0] if swept and outcome.status is Status.CRASH else None


def _on_the_outcome(evidence: Evidence, outcome: Outcome) -> Iterator[str]:
    if outcome.rate:
        yield "The whole model is flaky: it failed in {} of {} tries.".format(*outcome.rate)
    if (sequences := outcome.sequences).changed:
        share = f"{sequences.changed} of {plural(sequences.total, 'sequence')} changed. " if outcome.metrics else ""
        yield f"{share}The first sequence that changed is {sequences.first}."


def _on_the_end(evidence: Evidence, decision: Decision, fix: Fix | None) -> Iterator[str]:
    """Why it did not finish, and why a file that was asked for was not written."""
    if evidence.end and decision.verdict != "inconclusive":
        yield evidence.end.message
    if any(each.nodes for each in decision.culprits):
        return
    settings, why = evidence.setup.settings, "no node is at fault" if decision.culprits else "no culprit was found"
    if (path := settings.get("save_fix")) and decision.verdict != "pass":
        unsaved = why if decision.verdict == "fail" else "there is no verdict"
        if fix and fix.verified:
            unsaved = "this fix changes how the model is built, and not its graph"
        yield f"{path} was not written, since {unsaved}."
    elif path and evidence.end:
        yield f"{path} was not written, since the hunt did not finish."
    if settings.get("repro") and decision.verdict == "fail":
        yield f"No reproducer was written, since {why}."
