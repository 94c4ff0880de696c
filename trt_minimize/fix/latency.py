"""What a fix costs: its latency beside that of the build without it."""

from dataclasses import replace

from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix.candidate import Candidate
from trt_minimize.report.model import Fix
from trt_minimize.trial.timing import Latency, time_builds


def time_fix(investigation: Investigation, fixed: Candidate) -> None:
    evidence = investigation.evidence
    if fixed.timed is None:
        return
    investigation.step("timing the fix")
    unfixed = [investigation.target.timed] if evidence.fixes[-1].error_before else []
    after, *before = time_builds([fixed.timed, *unfixed])
    evidence.fixes.append(with_latency(evidence.fixes[-1], after, *before))


def with_latency(fix: Fix, after: Latency | None, before: Latency | None = None) -> Fix:
    if after:
        fix = replace(fix, latency_ms=after.ms, latency_spread_ms=after.spread_ms)
    if before:
        fix = replace(fix, unfixed_latency_ms=before.ms, unfixed_latency_spread_ms=before.spread_ms)
    return replace(fix, latency_is_steady=bool(after and before))
