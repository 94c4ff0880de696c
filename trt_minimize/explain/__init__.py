"""Explaining a failure with instruments. Each is trusted only once it has shown the same failure.

To add an explainer, write a function of the investigation and put it into `EXPLAINERS`.
"""

from collections.abc import Callable

from trt_minimize.explain import (
    arguments,
    failed_export,
    fresh_build,
    graphs,
    modules,
    nodes,
    onnx,
    options,
    original_graph,
    races,
    shipped_parts,
    tracing,
)
from trt_minimize.explain.investigation import Investigation, Next
from trt_minimize.search.findings import without_search
from trt_minimize.target.builds import Build, CompileBuild, ExportBuild, OnnxBuild


def explain(investigation: Investigation) -> None:
    """Give each explainer its turn. Whatever ends that, the evidence gets what they have found."""
    try:
        for kind, explainer in EXPLAINERS:
            if isinstance(investigation.build, kind) and explainer(investigation) is Next.STOP:
                break
        investigation.finish()
    finally:
        investigation.record()


def _unless_verdict_only(investigation: Investigation) -> Next:
    return Next.STOP if investigation.build.settings.verdict_only else Next.GO_ON


def _unless_no_plan_helps(investigation: Investigation) -> Next:
    """One of several precisions needs no search if it matches, or if a low one does not even build."""
    build = investigation.build
    if not build.settings.plans_only:
        return Next.GO_ON
    status = without_search(build.whole.result()).status
    is_low = build.settings.precision or build.prepared.quantization
    if status.right or (status.broke and is_low):
        return Next.STOP
    if isinstance(build, ExportBuild):
        investigation.go_on_with(build.ready_for_cuts())
    return Next.GO_ON


EXPLAINERS: tuple[tuple[type[Build], Callable[[Investigation], Next]], ...] = (
    (Build, _unless_verdict_only),
    (Build, _unless_no_plan_helps),
    (Build, lambda investigation: shipped_parts.search(investigation, explain)),
    (Build, tracing.name_the_line),  # something that an ONNX exporter froze
    (Build, onnx.search_shipped),
    (Build, fresh_build.compare),  # a stale file, or a step in the life of a script's build
    (OnnxBuild, onnx.search_model),
    (ExportBuild, onnx.search_racing_export),
    (ExportBuild, arguments.find_refused),  # errors that end a build before it comes to any node
    (ExportBuild, nodes.scan),
    (ExportBuild, options.behind_build_errors),
    (ExportBuild, races.measure),
    (ExportBuild, nodes.search),
    (ExportBuild, original_graph.search),
    (ExportBuild, options.behind_the_rest),
    (CompileBuild, failed_export.name_the_line),
    (CompileBuild, modules.plan_precision),
    (CompileBuild, lambda investigation: graphs.search(investigation, explain)),
)
