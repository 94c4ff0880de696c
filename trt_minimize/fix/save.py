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
from trt_minimize.frontend.results import labelled
from trt_minimize.graph.ir import QUANTIZE
from trt_minimize.outcome import Outcome, Status
from trt_minimize.output import Guard
from trt_minimize.report.model import Changes, Fix
from trt_minimize.report.wording import folded
from trt_minimize.runtime.hybrid import variant_of, with_elements
from trt_minimize.runtime.saving import fixed_program
from trt_minimize.settings import Settings
from trt_minimize.target.builds import ExportBuild
from trt_minimize.torch_private import pytree
from trt_minimize.trial.calls import judge_results
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.direct import shipped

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


def save_fix(investigation: Investigation, fix: Fix, path: Path) -> None:
    why = _write(investigation, fix.changes, path) if fix.verified else "there is no verified fix"
    if why:
        investigation.evidence.notes.append(f"{path} was not written: {why}.")
    else:
        investigation.evidence.fixes.append(replace(fix, saved=str(path)))


def save_unchanged(investigation: Investigation, path: Path) -> None:
    """For a build that passes. Raises `InputError` if it cannot be saved, so that no older file is taken for it."""
    if why := _write(investigation, Changes(), path):
        raise InputError(f"the build passes, but {path} was not written: {why}.")
    investigation.evidence.notes.append(f"The build that passed is saved as {path}, and matched when it was loaded.")


def _write(investigation: Investigation, changes: Changes, path: Path) -> str:
    """Returns why the file was not written, if it was not."""
    build = investigation.build
    if not isinstance(build, ExportBuild):
        return "one exported file cannot hold this model's calls"
    oracle = investigation.searches[0].oracle if investigation.searches else functional_oracle(build)
    if oracle is None:
        return build.prepared.problem
    if oracle.program.original or oracle.program.mutations or changes.original_nodes:
        return _WRITES

    draft = _draft_of(path, oracle.context.settings, oracle.program.folder)
    outcome: Outcome = oracle.submit(_save_fix, changes, draft).result()
    if outcome.status is not Status.MATCH:
        return outcome.message or "the saved model does not match when it is loaded"
    investigation.evidence.notes += _keep(investigation.resources.guard, path, draft)
    investigation.evidence.notes += _how_to_use(oracle.context, changes)
    return ""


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
        yield "The saved model takes only the shapes of the samples."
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
