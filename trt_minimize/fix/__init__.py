"""The smallest change that makes the whole model match. Only one that has been built and judged is offered."""

from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.explain import onnx
from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix import causes, nodes, parts
from trt_minimize.fix.candidate import Candidate, Candidates, assemble, first_that_holds
from trt_minimize.report.model import Changes, Fix
from trt_minimize.target.builds import CompileBuild, ExportBuild
from trt_minimize.verdict.decide import decide
from trt_minimize.verdict.evidence import Graphs


def fix(investigation: Investigation) -> Candidate | None:
    """Add to the evidence the fix that --fix asks for, or why there is none. Returns the change, if one holds."""
    evidence, settings = investigation.evidence, investigation.build.settings
    is_proof_wanted = settings.thorough and bool(investigation.graphs)
    if not (settings.fix or is_proof_wanted) or settings.verdict_only or decide(evidence).verdict != "fail":
        return None
    of_graphs: dict[str, Candidate | None] = dict.fromkeys(investigation.graphs)
    for name, graph in investigation.graphs.items() if evidence.graphs_role is not Graphs.NEED_PROOF else ():
        with graph.evidence.keeping_errors():
            of_graphs[name] = fix(graph)

    if (candidates := _candidates(investigation, of_graphs)) is None:
        return None
    investigation.step("looking for a fix")
    found = first_that_holds(candidates)
    if not settings.fix:
        return None
    if isinstance(found, str):
        evidence.fixes.append(Fix(False, found, Changes()))
        return None
    evidence.fixes.append(assemble(found, investigation, verified=True))
    return found


def offer_best_so_far(investigation: Investigation) -> None:
    """For a search of modules that was stopped."""
    if best := parts.best_in_pytorch(investigation):
        investigation.evidence.fixes.append(assemble(best, investigation, verified=False))


def _candidates(investigation: Investigation, of_graphs: dict[str, Candidate | None]) -> Candidates | None:
    """There are none if the hunt has not found what to change."""
    if workaround := next((cause.workaround for cause in investigation.causes if cause.explains_all), None):
        return causes.candidates(workaround)
    if investigation.onnx:
        from trt_minimize.fix import onnx_file

        return onnx_file.candidates(investigation.onnx) if investigation.onnx.culprits else None
    if investigation.target.shipped_parts:
        if not of_graphs:
            return None
        from trt_minimize.fix import shipped_parts

        return shipped_parts.candidates(investigation, of_graphs)
    if isinstance(investigation.build, CompileBuild):
        has_found = investigation.graphs or investigation.modules
        return parts.candidates(investigation) if has_found else None
    inquiry, is_complete = Inquiry.of(investigation), decide(investigation.evidence).verified_by is not None
    is_in_the_export = any(cause.culprit.stage == "functionalization" for cause in investigation.causes)
    if inquiry.culprits or (is_in_the_export and is_complete):
        return _in_the_graph_or_its_export(inquiry, investigation)
    return None


def _in_the_graph_or_its_export(inquiry: Inquiry, investigation: Investigation) -> Candidates:
    """An op that an ONNX backend cannot take may have another form in ONNX, though it has none in PyTorch."""
    why = yield from nodes.candidates(inquiry, investigation)
    build = investigation.build
    search = isinstance(build, ExportBuild) and build.settings.compiler.exports and onnx.search_export(investigation)
    if search and search.run() and search.culprits:
        from trt_minimize.fix import onnx_file

        yield from onnx_file.candidates(search)
    return why
