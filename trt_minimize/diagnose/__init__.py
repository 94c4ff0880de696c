"""Why a culprit fails, what fixes it, and a reproducer. Each is found by experiment, on the hunt's own pool."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from trt_minimize.diagnose.conditions import find_conditions
from trt_minimize.diagnose.departure import find_departures
from trt_minimize.diagnose.explain import explain
from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.diagnose.fix import find_fix
from trt_minimize.diagnose.onnx_nodes import find_onnx_nodes
from trt_minimize.diagnose.repro import write_bug_reports, write_reproducers
from trt_minimize.diagnose.save import save_fix
from trt_minimize.report.model import Report

T = TypeVar("T")


def diagnose(inquiry: Inquiry) -> Iterator[Report]:
    """A fuller report after each step that the settings ask for, so that an interrupt keeps the earlier steps."""
    settings, step = inquiry.settings, inquiry.progress.step
    inquiry = inquiry.adding(find_conditions(inquiry))
    inquiry = inquiry.adding(find_departures(inquiry))
    if settings.compiler.exports:
        inquiry = inquiry.adding(find_onnx_nodes(inquiry))
    yield inquiry.report
    start = _in_background if inquiry.searches[0].oracle.runner.pool.size > 1 else partial
    causes = start(explain, inquiry) if settings.explain else None
    fix = start(find_fix, inquiry) if settings.fix else None
    scripts = start(write_reproducers, inquiry) if settings.repro else None
    if causes:
        step("explaining")
        inquiry = inquiry.adding(causes())
        yield inquiry.report
    if fix:
        step("looking for a fix")
        inquiry = replace(inquiry, report=replace(inquiry.report, fix=fix()))
        yield inquiry.report
    if settings.save_fix:
        step("saving the fixed model")
        inquiry = replace(inquiry, report=save_fix(inquiry, settings.save_fix))
        yield inquiry.report
    if scripts:
        step("shrinking reproducers")
        written, notes = scripts()
        report = inquiry.adding(write_bug_reports(inquiry.report, written)).report
        yield replace(report, notes=report.notes + notes)


def _in_background(step: Callable[[Inquiry], T], inquiry: Inquiry) -> Callable[[], T]:
    """The steps spend their time waiting for builds, and none needs another's result."""
    threads = ThreadPoolExecutor(1)
    answer = threads.submit(step, inquiry)
    threads.shutdown(wait=False)
    return answer.result
