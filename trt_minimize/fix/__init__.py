"""The smallest change that makes the whole model match. Only one that has been built and judged is offered."""

from contextlib import closing

from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix import causes, nodes, parts
from trt_minimize.fix.candidate import Candidates, assemble, first_that_holds
from trt_minimize.fix.save import save_fix, save_unchanged
from trt_minimize.target.builds import CompileBuild
from trt_minimize.verdict.decide import decide
from trt_minimize.verdict.evidence import Graphs


def fix(investigation: Investigation) -> None:
    """Add to the evidence the fix that --fix asks for, or why there is none."""
    evidence, settings = investigation.evidence, investigation.build.settings
    if settings.save_fix and decide(evidence).verdict == "pass":
        investigation.step("saving the model")
        save_unchanged(investigation, settings.save_fix)
    is_proof_wanted = settings.thorough and bool(investigation.graphs)
    if not (settings.fix or is_proof_wanted) or settings.verdict_only or decide(evidence).verdict != "fail":
        return
    for graph in investigation.graphs.values() if evidence.graphs_role is not Graphs.NEED_PROOF else ():
        with graph.evidence.keeping_errors():
            fix(graph)

    if (candidates := _candidates(investigation)) is None:
        return
    investigation.step("looking for a fix")
    with closing(candidates):
        found = first_that_holds(candidates, investigation)
    if settings.fix:
        evidence.fixes.append(found)
    if settings.save_fix and any(culprit.nodes for culprit in decide(evidence).culprits):
        investigation.step("saving the fixed model")
        save_fix(investigation, found, settings.save_fix)


def offer_best_so_far(investigation: Investigation) -> None:
    """For a search of modules that was stopped."""
    if best := parts.best_in_pytorch(investigation):
        investigation.evidence.fixes.append(assemble(best, investigation, verified=False))


def _candidates(investigation: Investigation) -> Candidates | None:
    """There are none if the hunt has not found what to change."""
    if workaround := next((cause.workaround for cause in investigation.causes if cause.explains_all), None):
        return causes.candidates(workaround)
    if isinstance(investigation.build, CompileBuild):
        has_found = investigation.graphs or investigation.modules
        return parts.candidates(investigation) if has_found else None
    inquiry, is_complete = Inquiry.of(investigation), decide(investigation.evidence).verified_by is not None
    is_in_the_export = any(cause.culprit.stage == "functionalization" for cause in investigation.causes)
    if inquiry.culprits or (is_in_the_export and is_complete):
        return nodes.candidates(inquiry, investigation)
    return None
