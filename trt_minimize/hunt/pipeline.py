"""One hunt from start to finish: load, observe, explain, fix, decide, report. Every way in comes through here."""

import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trt_minimize.backends import versions
from trt_minimize.backends.built import external_weights
from trt_minimize.errors import Inconclusive, Stopped
from trt_minimize.explain.investigation import Investigation, observe
from trt_minimize.explain.nodes import functional_oracle
from trt_minimize.explain.scope import find_scope
from trt_minimize.fix.candidate import Candidate
from trt_minimize.fix.latency import time_fix
from trt_minimize.fix.save import save_as_asked
from trt_minimize.frontend.formats import is_onnx
from trt_minimize.frontend.onnx_case import check_settings
from trt_minimize.frontend.onnx_model import OnnxModel
from trt_minimize.frontend.sources import files_named
from trt_minimize.frontend.workload import Workload, input_paths, load_workload
from trt_minimize.hunt.investigate import investigate
from trt_minimize.hunt.precisions import Start, compare_with_half, fastest, has_half_to_beat
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Report
from trt_minimize.settings import FASTEST, PLAIN, Settings
from trt_minimize.target.builds import ExportBuild
from trt_minimize.target.choose import Workspace, choose_target
from trt_minimize.target.resources import Resources
from trt_minimize.trial import probes
from trt_minimize.verdict.evidence import Evidence
from trt_minimize.verdict.report import conclude


def hunt(model: Any, inputs: Any, settings: Settings, resources: Resources) -> Report:
    """Raises `InputError`. Every other end gives a report, with what was found by then."""
    return conclude(gather(model, inputs, settings, Evidence.of(model, settings), resources))


def gather(model: Any, inputs: Any, settings: Settings, evidence: Evidence, resources: Resources) -> Evidence:
    """Add to `evidence` all that can be found out. It may already hold what a script's own calls have shown."""
    pool, builds = resources.pool, resources.pool.builds
    with suppress(Stopped), evidence.keeping_errors(), ExitStack() as stack:
        workspace = _open(model, inputs, settings, resources, stack)
        evidence.setup.environment = versions(workspace.device) | evidence.setup.environment
        start = partial(_start_with, resources, stack)
        if settings.precision == FASTEST:
            workload = _load(model, inputs, workspace)
            _ = workspace.smoke_build.traits  # a backend that cannot run ends the hunt once, and not for each precision
            hunted = fastest(workload, workspace.settings, evidence, start)
        else:
            target = choose_target(_load(model, inputs, workspace), workspace)
            investigation = observe(target, evidence, resources, stack)
            hunted = investigation, investigate(investigation)
        if hunted and settings.save_fix:
            save_as_asked(*hunted, evidence, settings.save_fix)
        if hunted and not evidence.candidates:  # last, so that a time limit costs no file
            _time(*hunted, start)

    stats = evidence.setup.stats
    stats.builds, stats.jobs = pool.builds - builds, pool.size
    stats.seconds = round(time.monotonic() - evidence.started, 2)
    evidence.notes, pool.notes = evidence.notes + pool.notes, []
    return evidence


def _start_with(
    resources: Resources, stack: ExitStack, workload: Workload, settings: Settings, evidence: Evidence
) -> Investigation:
    """Begin to build the same model in another precision."""
    workspace = Workspace.open(settings, resources, stack, isinstance(workload.model, OnnxModel))
    return observe(choose_target(workload, workspace), evidence, resources, stack)


def _time(investigation: Investigation, fixed: Candidate | None, start: Start) -> None:
    if fixed and has_half_to_beat(investigation):
        compare_with_half(investigation, fixed, start)
    elif fixed:
        time_fix(investigation, fixed)


def run_range(model: Any, inputs: Any, settings: Settings, resources: Resources, every_value: bool) -> Outcome:
    """Only lower the nodes in scope as one graph and compare its outputs or, with `every_value`, all its nodes'."""
    with ExitStack() as stack:
        workspace = _open(model, inputs, settings, resources, stack)
        build = choose_target(_load(model, inputs, workspace), workspace, builds_now=False).build
        if not isinstance(build, ExportBuild) or (oracle := functional_oracle(build)) is None:
            raise Inconclusive(f"The nodes cannot be cut out: {build.prepared.problem or 'a task has no one graph'}.")
        names = oracle.names(frozenset(find_scope(oracle.program, build.prepared.user_nodes, settings).nodes))
        outcome: Outcome = oracle.submit(probes.probe, names, PLAIN, names if every_value else ()).result()
        return outcome


def _open(model: Any, inputs: Any, settings: Settings, resources: Resources, stack: ExitStack) -> Workspace:
    resources.guard.protect(files_named(model, input_paths(inputs), settings))
    for path in filter(is_onnx, [model, *settings.built_files]):
        resources.guard.protect(external_weights(Path(path)), f"the weights of {path}")
    if settings.save_fix:
        resources.guard.check("--save-fix", settings.save_fix)
    return Workspace.open(settings, resources, stack, is_onnx(model))


def _load(model: Any, inputs: Any, workspace: Workspace) -> Workload:
    workspace.resources.progress.step("loading the model")
    with workspace.resources.guard.protecting_reads():
        workload = load_workload(model, inputs, workspace.settings, workspace.device, workspace.folder)
    if isinstance(workload.model, OnnxModel):
        check_settings(workspace.settings, workload.model)
    return workload
