"""A workload -> its target, chosen from facts about the model. The number of samples and --fix are none of them."""

import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.executor.pool import InlinePool
from trt_minimize.frontend.case import Case
from trt_minimize.frontend.device import choose_device
from trt_minimize.frontend.onnx_case import file_to_build, prepare_onnx
from trt_minimize.frontend.onnx_model import OnnxModel
from trt_minimize.frontend.prepare import Prepared, prepare
from trt_minimize.frontend.subject import Subject, export_workload
from trt_minimize.frontend.tracing import NotExportable
from trt_minimize.frontend.uncaptured import prepare_uncaptured
from trt_minimize.frontend.widening import weight_bytes
from trt_minimize.frontend.workload import Workload
from trt_minimize.graph.functional import calls_of
from trt_minimize.registry import Form
from trt_minimize.settings import PLAIN, Settings
from trt_minimize.target.builds import CompileBuild, ExportBuild, OnnxBuild, Target
from trt_minimize.target.checks import between, check_metrics
from trt_minimize.target.file_sizes import with_other_sizes
from trt_minimize.target.resources import Resources
from trt_minimize.target.sweep import Swept, sweep_sizes
from trt_minimize.trial import budget, direct
from trt_minimize.trial.ahead import Ahead
from trt_minimize.trial.context import Context
from trt_minimize.trial.runner import Runner
from trt_minimize.trial.smoke_build import SmokeBuild

_LABELS_HINT = "If a part of each sample is its labels, name that part with --labels."


@dataclass(frozen=True)
class Workspace:
    """Where one model is built: its device, its folder and its workers, which start while the model loads."""

    settings: Settings
    resources: Resources
    folder: Path
    smoke_build: SmokeBuild

    @classmethod
    def open(
        cls, settings: Settings, resources: Resources, stack: ExitStack, for_onnx_file: bool = False
    ) -> "Workspace":
        """It lasts as long as `stack`."""
        pool, device = resources.pool, choose_device(settings)
        settings = replace(settings, device=str(device))
        if settings.cuda_graphs and device.type != "cuda":
            raise Inconclusive("CUDA graphs need a CUDA GPU, and this hunt would run on the CPU.")
        stack.callback(shutil.rmtree, folder := Path(tempfile.mkdtemp(dir=pool.folder)), ignore_errors=True)
        stack.callback(pool.abandon, pool.submitted)
        if device.type == "cuda":  # as it is in a worker, since trials may run here
            stack.enter_context(torch.cuda.device(device))
        smoke_build = SmokeBuild(settings, resources.hooks, pool, for_onnx_file)
        budget.limit_workers(pool, device)
        return cls(settings, resources, folder, smoke_build)

    @property
    def device(self) -> torch.device:
        return torch.device(self.settings.device or "cpu")

    @property
    def form(self) -> Form | None:
        """In which the backend takes the user's model."""
        return None if self.resources.hooks.lower else self.settings.compiler.form_on(self.settings.route)


def choose_target(workload: Workload, workspace: Workspace, builds_now: bool = True) -> Target:
    """A module is exported. For a task, for files in its modules' place, or if that fails, it is lowered as called.

    When this returns, nothing in the result holds the weights of a model that came from a file.
    """
    settings = workspace.settings
    model = workload.model
    workload = with_other_sizes(workload, settings, workspace.device)
    build = (
        _onnx_build(workload, model, workspace)
        if isinstance(model, OnnxModel)
        else _torch_build(workload, workspace, builds_now)
    )
    check_metrics(build.case, build.settings)
    return Target(build, workload.files, settings.built)


def _onnx_build(workload: Workload, model: OnnxModel, workspace: Workspace) -> OnnxBuild:
    resources = workspace.resources
    resources.progress.step("running the reference")
    prepared = prepare_onnx(workload, model, workspace.settings, workspace.folder)
    runner = Runner(
        Context(prepared.case, prepared.settings, resources.hooks, None, None), resources.pool, resources.log
    )
    path = file_to_build(model, workspace.settings, workspace.folder)
    name = " in ".join(filter(None, [str(model.path), workspace.settings.precision]))
    return OnnxBuild(prepared, runner, workspace.smoke_build, path, name, model.has_stored_outputs)


def _torch_build(workload: Workload, workspace: Workspace, builds_now: bool) -> ExportBuild | CompileBuild:
    settings = workspace.settings
    try:
        with workspace.resources.guard.protecting_reads():
            exported = (
                None if settings.task or settings.built_parts else export_workload(workload, settings, workspace.device)
            )
        if isinstance(exported, Subject):
            return _export_build(exported, workspace, builds_now and not settings.built)
        return _compile_build(workload, exported, workspace)
    except InputError as error:
        if workload.may_hold_labels:
            raise InputError(f"{error}\n{_LABELS_HINT}") from error
        raise


def _export_build(subject: Subject, workspace: Workspace, builds_now: bool) -> ExportBuild:
    settings, swept = workspace.settings, Swept()
    between(list(calls_of(subject.graph)), settings.start, settings.end, settings.skip)
    if settings.sweep and not settings.built:
        swept = sweep_sizes(_prepared_build(subject, workspace, settings, False), workspace.resources.progress)
    build = _prepared_build(subject, workspace, replace(settings, sizes=swept.doubted), builds_now)
    prepared = replace(build.prepared, notes=[*build.prepared.notes, *swept.notes], right_sizes=swept.right)
    return replace(build, prepared=prepared)


def _prepared_build(subject: Subject, workspace: Workspace, settings: Settings, builds_now: bool) -> ExportBuild:
    """The user's own build begins while the model is still being recorded, if there is the memory for both."""
    pool, hooks, ahead = workspace.resources.pool, workspace.resources.hooks, list[Ahead]()
    need = budget.check_weights(pool, weight_bytes(subject.exported), settings)

    def begin(case: Case, implied: Settings) -> None:
        early = Context(case, implied, hooks, None, None)
        if builds_now and not early.builds_our_graph and budget.fits_beside_recording(pool, need, case.device):
            ahead.append(Ahead(early, pool, need))

    workspace.resources.progress.step("running the model in PyTorch")
    folder = Path(tempfile.mkdtemp(dir=workspace.folder))
    prepared = prepare(subject, settings, workspace.form, not hooks.builds_on_each_run, folder, begin)
    agreeing = None if prepared.problem else prepared.functional
    context = Context(prepared.case, prepared.settings, hooks, agreeing, prepared.functional)
    if context.builds_our_graph and workspace.form and prepared.has_effects:
        context = replace(context, searched=prepared.original())
    if context.builds_our_graph and context.searched is None:
        raise Inconclusive(f"A plug-in takes functional graphs, and {prepared.problem}")
    runner = Runner(context, pool, workspace.resources.log)
    if ahead:
        runner.submit(direct.whole, PLAIN, True, begun=ahead[0].judged_by(context))
    return ExportBuild(prepared, runner, workspace.smoke_build, takes_any_graph=workspace.form is not None)


def _compile_build(workload: Workload, refusal: NotExportable | None, workspace: Workspace) -> CompileBuild:
    settings, resources = workspace.settings, workspace.resources
    if settings.route and workspace.form != "module":  # it is one graph already
        raise Inconclusive(f"This backend takes only exported graphs, and {refusal}")
    if settings.task and resources.hooks.reference:
        raise InputError("run_a takes one graph at a time, so it cannot be the reference of a task.")
    budget.check_weights(resources.pool, weight_bytes(workload.model), settings)
    resources.progress.step("running the task in PyTorch" if settings.task else "running the model in PyTorch")
    with resources.guard.protecting_reads():
        prepared = prepare_uncaptured(
            workload, refusal, settings, not resources.hooks.builds_on_each_run, workspace.folder
        )
    own = prepared.settings if settings.route else prepared.settings.under_compile()
    pool = resources.pool if prepared.case.saved.module else InlinePool(resources.pool.folder)
    build = CompileBuild(
        _with_notes(prepared),
        Runner(Context(prepared.case, own, resources.hooks, None, None), pool, resources.log),
        workspace.smoke_build,
    )
    if not build.unchanged.parts:
        raise InputError("the task never calls the model that it is given, or any module of it.")
    return build


def _with_notes(prepared: Prepared) -> Prepared:
    settings, notes = prepared.settings, list(prepared.notes)
    if prepared.problem and not (settings.route or settings.built or settings.compiler.exports):
        notes.insert(0, f"It was built by torch.compile, graph by graph, because {prepared.problem}")
    if settings.sweep and not settings.built:
        notes.append("--sweep tried no other size, since the model has no declared range.")
    return replace(prepared, notes=notes)
