"""`--save-fix` on data: the file is kept only if a new process loads it and it holds on every sample."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from trt_minimize.backends import open_backend
from trt_minimize.errors import InputError, summarize
from trt_minimize.executor.pool import open_pool
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.binding import Binder
from trt_minimize.frontend.imports import import_module
from trt_minimize.frontend.inputs import find_samples
from trt_minimize.frontend.tracing import trace
from trt_minimize.outcome import Outcome
from trt_minimize.output import Guard
from trt_minimize.report.model import Changes
from trt_minimize.task.evaluation import Evaluator, Judge, Scores
from trt_minimize.task.lowering import as_given, narrowed
from trt_minimize.torch_private import pytree


def save_fix(
    evaluator: Evaluator, changes: Changes, holds: Callable[[Scores], bool], indices: Sequence[int], guard: Guard
) -> str:
    """Returns why the file was not written, or "" if it was."""
    judge, settings = evaluator.judge, evaluator.judge.settings
    if settings.task or changes.pytorch_sites:
        return "one exported file cannot hold the calls of a task, or this fix. Apply the fix with its code."
    assert settings.save_fix
    draft, samples = judge.data.folder / "fixed.pt2", find_samples(list(evaluator.shapes.values()), trusted=True)
    try:
        program = trace(narrowed(evaluator.model, settings, changes), samples, settings.profile, judge.data.device)
        library = open_backend(as_given(settings)).save(program, program.example_inputs, {}, (), draft)
    except Exception as error:
        return str(error) if isinstance(error, InputError) else summarize(error)
    classes = {node.type.__module__ for node in _nodes(program.call_spec.out_spec)}
    needed = [
        *settings.imports,
        *(classes - {"__main__"}),
        *([modelopt.PACKAGE] if modelopt.quantizers(evaluator.model) else []),
    ]
    with open_pool(1) as pool:
        scores = pool.submit(partial(_load, library, needed, draft, judge, indices), settings.timeout).result()
    if not holds(scores):
        return scores.message if isinstance(scores, Outcome) else "the saved model misses the limit when it is loaded."
    guard.write("--save-fix", settings.save_fix, draft)
    return ""


def _nodes(layout: pytree.TreeSpec) -> list[pytree.TreeSpec]:
    return [] if layout.is_leaf() else [layout, *(node for child in layout.children() for node in _nodes(child))]


def _load(library: str, modules: list[str], path: Path, judge: Judge, indices: Sequence[int]) -> Scores:
    for name in modules:
        import_module(name)
    program = importlib.import_module(library).load(str(path))
    module, binder = program.module(), Binder(program)

    def call(*args: object, **kwargs: object) -> object:
        args, kwargs = binder.arguments(binder.bind_call((args, kwargs), "the call"))
        return module(*args, **kwargs)

    return judge.scores(call, indices)
