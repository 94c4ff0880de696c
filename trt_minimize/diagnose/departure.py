"""For nodes that break a build only together: which one departs from PyTorch, and which one then fails."""

from dataclasses import replace

from trt_minimize.diagnose.faults import Facts, Inquiry
from trt_minimize.graph.program import Call
from trt_minimize.outcome import Status
from trt_minimize.report.model import Departure
from trt_minimize.trial.context import Context


def find_departures(inquiry: Inquiry) -> Facts:
    """For the first repeat of each fault. Each costs one small build."""
    asked = {
        fault.indices[0]: fault.oracle.submit(_departure, names, fault.call, lowers=names)
        for fault in inquiry.faults()
        if fault.first.outcome.status is Status.ERROR and len(fault.first.witness) > 1
        if (names := fault.oracle.names(fault.first.witness))
    }
    return {at: {"departure": found} for at, each in asked.items() if isinstance(found := each.result(), Departure)}


def _departure(context: Context, nodes: frozenset[str], call: Call) -> Departure | None:
    engine, origins = context.engine(context.cut(nodes)), context.program.origins
    found = context.backend.departure(lambda: engine(engine.inputs(context.program.reader(call))))
    if found is None or not {found.node, found.rejected_by} <= origins.keys():
        return None
    return replace(found, node=origins[found.node].name, rejected_by=origins[found.rejected_by].name)
