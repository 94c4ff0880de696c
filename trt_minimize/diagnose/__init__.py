"""Why a culprit fails, what fixes it, and a reproducer. Each is found by experiment, on the hunt's own pool."""

from trt_minimize.diagnose.explain import explain, find_conditions
from trt_minimize.diagnose.faults import Case
from trt_minimize.diagnose.fix import find_fix
from trt_minimize.diagnose.repro import write_reproducers


def diagnose(case: Case) -> None:
    """Add to the report whatever its settings ask for."""
    find_conditions(case)
    if case.settings.explain:
        case.progress.step("explaining")
        explain(case)
    if case.settings.fix:
        case.progress.step("looking for a fix")
        case.report.fix = find_fix(case)
    if case.settings.repro:
        case.progress.step("shrinking reproducers")
        write_reproducers(case, case.settings.repro)
