"""Why a culprit fails, and a reproducer of it. Each is found by experiment, on the hunt's own pool."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from trt_minimize.diagnose.conditions import find_conditions
from trt_minimize.diagnose.departure import find_departures
from trt_minimize.diagnose.faults import Facts, Inquiry
from trt_minimize.diagnose.onnx_nodes import find_onnx_nodes
from trt_minimize.diagnose.repro import write_bug_reports, write_reproducers
from trt_minimize.diagnose.stage import find_stages
from trt_minimize.explain.investigation import Investigation
from trt_minimize.verdict.decide import decide

T = TypeVar("T")


@contextmanager
def diagnosing(investigation: Investigation) -> Iterator[None]:
    """Add to the evidence what the settings ask to know of each culprit. The slow steps run beside the block."""
    for graph in investigation.graphs.values():
        with graph.evidence.keeping_errors(), diagnosing(graph):
            pass
    if (search := investigation.onnx) and (folder := investigation.build.settings.repro):
        from trt_minimize.diagnose import onnx_repro

        investigation.step("writing reproducers")
        found = onnx_repro.write_reproducers(search, decide(investigation.evidence).culprits, folder)
        investigation.evidence.details.extend(found.items())
    if not Inquiry.of(investigation).culprits:
        yield
        return

    evidence, settings = investigation.evidence, investigation.build.settings

    def add(step: Callable[[Inquiry], Facts]) -> None:
        evidence.details.extend(step(Inquiry.of(investigation)).items())

    add(find_conditions)
    add(find_departures)
    if settings.compiler.exports:
        add(find_onnx_nodes)

    start = _in_background if investigation.resources.pool.size > 1 else _now
    if settings.explain:
        investigation.step("explaining")
    stages = start(partial(add, find_stages)) if settings.explain else None
    scripts = start(partial(write_reproducers, Inquiry.of(investigation))) if settings.repro else None
    yield

    if stages:
        stages()
    if scripts:
        investigation.step("shrinking reproducers")
        written, notes = scripts()
        evidence.details.extend(write_bug_reports(Inquiry.of(investigation).culprits, evidence.setup, written).items())
        evidence.notes += notes


def _now(step: Callable[[], T]) -> Callable[[], T]:
    result = step()
    return lambda: result


def _in_background(step: Callable[[], T]) -> Callable[[], T]:
    """The steps spend their time waiting for builds, and none needs another's result."""
    threads = ThreadPoolExecutor(1)
    answer = threads.submit(step)
    threads.shutdown(wait=False)
    return answer.result
