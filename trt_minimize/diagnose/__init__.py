"""Why a culprit fails, what fixes it, and a reproducer. Each is found by experiment, on the hunt's own pool."""

from collections.abc import Iterator
from dataclasses import replace

from trt_minimize.diagnose.conditions import find_conditions
from trt_minimize.diagnose.explain import explain
from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.diagnose.fix import find_fix
from trt_minimize.diagnose.repro import write_reproducers
from trt_minimize.diagnose.save import save_fix
from trt_minimize.report.model import Report


def diagnose(inquiry: Inquiry) -> Iterator[Report]:
    """A fuller report after each step that the settings ask for, so that an interrupt keeps the earlier steps."""
    settings, step = inquiry.settings, inquiry.progress.step
    inquiry = inquiry.adding(find_conditions(inquiry))
    yield inquiry.report
    if settings.explain:
        step("explaining")
        inquiry = inquiry.adding(explain(inquiry))
        yield inquiry.report
    if settings.fix:
        step("looking for a fix")
        inquiry = replace(inquiry, report=replace(inquiry.report, fix=find_fix(inquiry)))
        yield inquiry.report
    if settings.save_fix:
        step("saving the fixed model")
        inquiry = replace(inquiry, report=save_fix(inquiry, settings.save_fix))
        yield inquiry.report
    if settings.repro:
        step("shrinking reproducers")
        written, notes = write_reproducers(inquiry, settings.repro)
        report = inquiry.adding(written).report
        yield replace(report, notes=report.notes + notes)
