"""`--save-fix`: write the fixed model, and keep the file only if a new process loads it and it matches."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from trt_minimize.errors import InputError
from trt_minimize.executor.reply import counters
from trt_minimize.explain.investigation import Investigation
from trt_minimize.explain.nodes import functional_oracle
from trt_minimize.fix.candidate import Candidate
from trt_minimize.fix.save_parts import save_parts
from trt_minimize.frontend.formats import is_onnx
from trt_minimize.frontend.parts import WHOLE_MODEL
from trt_minimize.frontend.results import labelled
from trt_minimize.graph.ir import QUANTIZE
from trt_minimize.outcome import Outcome, Status
from trt_minimize.output import Guard
from trt_minimize.report.model import Changes
from trt_minimize.report.wording import folded
from trt_minimize.runtime.hybrid import variant_of, with_elements
from trt_minimize.runtime.saving import fixed_program
from trt_minimize.settings import Settings
from trt_minimize.target.builds import CompileBuild, ExportBuild, OnnxBuild
from trt_minimize.torch_private import pytree
from trt_minimize.trial.calls import judge_results
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.oracles import GraphOracle
from trt_minimize.trial.shipped import shipped, write_export
from trt_minimize.trial.shipped_parts import files_for
from trt_minimize.verdict.decide import decide
from trt_minimize.verdict.evidence import Evidence


class NotSaved(Exception):
    """Its text says why."""


_ENGINE = "an engine cannot be saved as ONNX"
_WRITES = "the model writes to its buffers or inputs, which only apply_fix can do for it"
_LOADER = f"""
import importlib, sys, torch
from {pytree.__name__} import tree_leaves
library, modules, path, results, *calls = sys.argv[1:]
for name in modules.split():
    importlib.import_module(name)
model = importlib.import_module(library).load(path).module()
torch.backends.cudnn.allow_tf32 = False
with torch.no_grad():
    given = (torch.load(call, weights_only=False) for call in calls)
    torch.save([tree_leaves(model(*args, **kwargs)) for args, kwargs in given], results)
"""


def save_as_asked(investigation: Investigation, fixed: Candidate | None, evidence: Evidence, path: Path) -> None:
    """Raises `InputError` if what passes cannot be saved, so that no older file is taken for it."""
    decision = decide(evidence)
    if decision.verdict != "pass" and not any(culprit.nodes for culprit in decision.culprits):
        return
    parts = _parts_of(investigation, fixed)
    try:
        if not (fixed or decision.verdict == "pass"):
            raise NotSaved("there is no verified fix")
        investigation.step("saving the model")
        evidence.notes += _save_parts(investigation, fixed, parts, path) if parts else _save(investigation, fixed, path)
    except NotSaved as why:
        if decision.verdict == "pass":
            raise InputError(f"the build passes, but {path} was not written: {why}.") from None
        evidence.notes.append(f"{path} was not written: {why}.")
        return
    files = {part: str(file) for part, file in files_for(parts or [WHOLE_MODEL], path)}
    if evidence.fixes:
        evidence.fixes.append(replace(evidence.fixes[-1], saved=files.pop(WHOLE_MODEL, None), saved_parts=files))
    else:
        listed = ", ".join(files.values())
        evidence.notes.append(f"The build that passed is saved as {listed}, and matched when it was loaded.")


def _parts_of(investigation: Investigation, fixed: Candidate | None) -> list[str]:
    """Those that each get a file. There are none if the model is one graph or one file."""
    build, target = investigation.build, investigation.target
    if target.shipped_parts:
        return [part for part, _ in target.shipped_parts]
    is_one_file = fixed.write if fixed else target.shipped and is_onnx(target.shipped)
    return build.unchanged.parts if isinstance(build, CompileBuild) and not is_one_file else []


def _save(investigation: Investigation, fixed: Candidate | None, path: Path) -> list[str]:
    """Write the model with that fix, or else as it passes. Returns notes for its user.

    Raises `NotSaved` if no file holds.
    """
    build, changes = investigation.build, fixed.changes if fixed else Changes()
    draft = _draft_of(path, build.settings, build.case.folder)
    given = investigation.target.shipped or (build.path if isinstance(build, OnnxBuild) else None)
    notes: list[str] = []
    if fixed and fixed.write:
        answer = fixed.write(draft)
    elif given and is_onnx(given) and changes == Changes():
        answer = build.runner.submit(_save_copy, given, draft)
    elif (
        build.settings.compiler.exports
        and changes == Changes()
        and not (given or build.runner.context.builds_our_graph)
    ):
        answer = build.runner.submit(_save_export, draft)
    else:
        oracle = _oracle_for(investigation, changes)
        answer = oracle.submit(_save_fix, changes, draft)
        notes += _how_to_use(oracle.context, changes)
    _check(answer.result())
    return _keep(investigation.resources.guard, path, draft) + notes


def _oracle_for(investigation: Investigation, changes: Changes) -> GraphOracle:
    build = investigation.build
    if not isinstance(build, ExportBuild):
        raise NotSaved(_ENGINE)
    oracle = investigation.searches[0].oracle if investigation.searches else functional_oracle(build)
    if oracle is None:
        raise NotSaved(build.prepared.problem)
    if oracle.program.original or oracle.program.mutations or changes.original_nodes:
        raise NotSaved(_WRITES)
    return oracle


def _check(outcome: Outcome) -> None:
    if outcome.status is not Status.MATCH:
        raise NotSaved(outcome.message or "the saved model does not match when it is loaded")


def _save_parts(investigation: Investigation, fixed: Candidate | None, parts: list[str], path: Path) -> list[str]:
    """As `_save`, with one file for each part that a task calls."""
    build = investigation.compiled
    draft = _draft_of(path, build.settings, build.case.folder).with_name(path.name)
    if fixed and fixed.write:
        answer = fixed.write(draft)
    elif given := investigation.target.shipped_parts:
        if not all(is_onnx(file) for _, file in given):
            raise NotSaved(_ENGINE)
        from trt_minimize.fix.shipped_parts import write_files

        answer = write_files(investigation, {}, Changes(), draft)
    else:
        changes = fixed.changes if fixed else build.unchanged
        if not build.case.task or changes.pytorch_sites or changes.functional:
            raise NotSaved("one exported file cannot hold this model's calls")
        answer = build.runner.submit(save_parts, changes, files_for(parts, draft))
    _check(answer.result())
    for file in sorted(draft.parent.iterdir()):
        investigation.resources.guard.write("--save-fix", path.with_name(file.name), file)
    flags = (f"--built {part}{'=' if part else ''}{file}" for part, file in files_for(parts, path))
    return [f"Each part that the task calls has a file of its own. To judge them again, add: {' '.join(flags)}"]


def _save_export(context: Context, path: Path) -> Outcome:
    """The very file that was built."""
    if failure := write_export(context, path):
        return failure
    return shipped(context, path, keep=None)


def _save_copy(context: Context, given: Path, path: Path) -> Outcome:
    from trt_minimize.graph.onnx.assemble import copy_file

    copy_file(given, path)
    return shipped(context, path, keep=None)


def _draft_of(path: Path, settings: Settings, folder: Path) -> Path:
    """Where the file is written and tested before it is kept."""
    return Path(tempfile.mkdtemp(dir=folder), path.name if settings.compiler.exports else "fixed.pt2")


def _keep(guard: Guard, path: Path, draft: Path) -> list[str]:
    """Write the draft, after the files of weights that lie beside it. Returns a note on those."""
    weights = sorted(set(draft.parent.iterdir()) - {draft})
    for file in weights:
        guard.write("--save-fix", path.with_name(file.name), file)
    guard.write("--save-fix", path, draft)
    return [f"Keep {path.name} together with its weights: {folded([each.name for each in weights])}"] if weights else []


def _how_to_use(context: Context, changes: Changes) -> Iterator[str]:
    case, settings, nodes = context.case, context.settings, context.program.graph.nodes
    if not case.dynamic:
        yield "The saved model takes only the shapes of the samples. --profile makes them dynamic."
    # An exported program takes each argument either by position or by name, where a module takes both.
    if len(case.names) > 1 and not settings.compiler.exports:
        args, kwargs = pytree.tree_unflatten(case.names, pytree.tree_structure(case.arguments(case.calls[0])))
        listed = ", ".join([*(str(each).replace("'", "") for each in args), *(f"{key}=..." for key in kwargs)])
        yield f"Pass the saved model its arguments in exactly this form: model({listed})."
    if settings.backend == "eager" and any(n.op == QUANTIZE and n.name not in changes.unquantized_nodes for n in nodes):
        yield "Import modelopt.torch.quantization before you load the saved model."


def _save_fix(context: Context, changes: Changes, path: Path) -> Outcome:
    program, case = context.program, context.case
    variant, results = variant_of(program, changes), path.parent.with_suffix(".results")
    counters.builds += 1
    try:
        with context.lowered_side():
            fallback = with_elements(program, changes.pytorch_nodes)
            context.backend.save(
                *fixed_program(program, case, variant), case.names, dict(variant.options), fallback, path
            )
    except Failed as failed:
        return failed.outcome
    if context.settings.compiler.exports:
        return shipped(context, path, variant)
    library = context.settings.compiler.library or "torch.export"
    modules = " ".join([*case.output_modules, *(spec for spec in context.settings.imports if "/" not in spec)])
    calls = [case.arguments_file(call) for call in case.calls]
    command = [sys.executable, "-c", _LOADER, library, modules, path, results, *calls]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")  # type: ignore[arg-type]
    if done.returncode:
        return Outcome(Status.ERROR, message="loading it fails with " + done.stderr.strip().rpartition("\n")[2])
    return judge_results(context, enumerate(map(labelled, torch.load(results, weights_only=False))))
