"""A model's file on data: the one that `--built` names, and the one that `--save-fix` writes."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from trt_minimize.backends import open_backend
from trt_minimize.backends.base import Exporter
from trt_minimize.backends.built import open_built
from trt_minimize.diagnose.onnx_nodes import patterns
from trt_minimize.diagnose.save import draft_of, keep
from trt_minimize.errors import InputError, summarize
from trt_minimize.executor.pool import Pool, open_pool
from trt_minimize.executor.reply import failure, tally
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.binding import Binder, named_inputs
from trt_minimize.frontend.case import labelled
from trt_minimize.frontend.imports import import_module
from trt_minimize.frontend.inputs import find_samples
from trt_minimize.frontend.tracing import trace
from trt_minimize.outcome import Outcome
from trt_minimize.output import Guard
from trt_minimize.report.model import Changes
from trt_minimize.search.modules import is_inside
from trt_minimize.task.evaluation import Evaluator, Judge, Scores
from trt_minimize.task.lowering import as_given, narrowed
from trt_minimize.torch_private import pytree


def scores_of_file(
    path: Path, evaluator: Evaluator, indices: Sequence[int], pool: Pool, imports: Sequence[str] = ()
) -> Scores:
    """Raises `InputError` if the file's inputs or outputs are not the model's."""
    parameters = inspect.signature(evaluator.model.forward).parameters.values()
    signature = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters])  # this one pickles
    trial = partial(_run_file, path, evaluator.judge, signature, indices, [*evaluator.judge.settings.imports, *imports])
    return pool.submit(trial, evaluator.timeout).result()


def _run_file(
    path: Path, judge: Judge, signature: inspect.Signature, indices: Sequence[int], imports: list[str]
) -> Scores:
    for name in imports:
        import_module(name)
    file = open_built(path, open_backend(as_given(judge.settings)), {})
    for at in indices:
        outputs = len(labelled(judge.data.expected(at)))
        file.check(named_inputs(signature, judge.data.arguments(at)), outputs, f"sample {at + 1}")
    tally.builds += 1
    try:
        run = file.load()
    except Exception as error:
        return failure(error)
    return judge.scores(lambda *args, **kwargs: run(named_inputs(signature, (args, kwargs))), indices)


@torch.no_grad()  # as every build is made; with gradients, attention is exported in another form
def save_fix(
    evaluator: Evaluator, changes: Changes, holds: Callable[[Scores], bool], indices: Sequence[int], guard: Guard
) -> tuple[bool, list[str]]:
    """The file is kept only if a new process loads it and it holds on every sample. Returns that, and notes."""
    settings = evaluator.judge.settings
    path = settings.save_fix
    assert path

    def refused(why: str) -> tuple[bool, list[str]]:
        return False, [f"{path} was not written: {why}"]

    if settings.task or changes.pytorch_sites:
        return refused("one exported file cannot hold the calls of a task, or this fix. Apply the fix with its code.")
    draft = draft_of(path, settings, evaluator.judge.data.folder)
    try:
        program = _exported(narrowed(evaluator.model, settings, changes), evaluator)
        open_backend(as_given(settings)).save(program, program.example_inputs, Binder(program).names, {}, (), draft)
    except Exception as error:
        return refused(str(error) if isinstance(error, InputError) else summarize(error))
    classes = {node.type.__module__ for node in _nodes(program.call_spec.out_spec)} - {"__main__"}
    with open_pool(1) as pool:
        needed = [*classes, *([modelopt.PACKAGE] if modelopt.quantizers(evaluator.model) else [])]
        scores = scores_of_file(draft, evaluator, indices, pool, needed)
    if not holds(scores):
        return refused(scores.message if isinstance(scores, Outcome) else "the saved model misses the limit.")
    return True, keep(guard, path, draft)


@torch.no_grad()
def exclusions(evaluator: Evaluator, changes: Changes) -> list[str]:
    """The plan as AutoCast takes it. There is none if the fp32 model cannot be exported as one file."""
    settings, plan = evaluator.judge.settings, changes.fp32_modules
    if plan and not settings.task and isinstance(backend := open_backend(as_given(settings)), Exporter):
        with suppress(Exception):
            made = backend.onnx_nodes(_exported(evaluator.model, evaluator)).values()
            nodes = itertools.chain(*made)
            return patterns(n.name for n in nodes if any(n.module == at or is_inside(n.module, at) for at in plan))
    return []


def _exported(model: nn.Module, evaluator: Evaluator) -> ExportedProgram:
    samples, judge = find_samples(list(evaluator.shapes.values()), trusted=True), evaluator.judge
    return trace(model, samples, judge.settings.profile, judge.data.device)


def _nodes(layout: pytree.TreeSpec) -> list[pytree.TreeSpec]:
    return [] if layout.is_leaf() else [layout, *(node for child in layout.children() for node in _nodes(child))]
