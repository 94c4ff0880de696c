"""The middle of a hunt, after its build has begun: explain a failure, diagnose its culprits, and fix them."""

from trt_minimize.diagnose import diagnosing
from trt_minimize.errors import Stopped
from trt_minimize.explain import explain
from trt_minimize.explain.graphs import observe_graphs
from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix import fix, offer_best_so_far
from trt_minimize.fix.candidate import Candidate


def investigate(investigation: Investigation) -> Candidate | None:
    """Add all that is found to the evidence. Returns the fix, if one is wanted and holds."""
    observe_graphs(investigation)
    try:
        explain(investigation)
    except Stopped:
        offer_best_so_far(investigation)
        raise
    with diagnosing(investigation):
        return fix(investigation)
