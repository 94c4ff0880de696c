"""Trials of a whole model: the user's own build, or the model with only some nodes lowered."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from trt_minimize.backends.onnx.profiler import profiling
from trt_minimize.executor.reply import counters
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes
from trt_minimize.runtime.engine import Lowering
from trt_minimize.runtime.hybrid import Hybrid
from trt_minimize.runtime.parts import lowered
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.store.log import digest
from trt_minimize.torch_private import reset_dynamo, specializing_integers
from trt_minimize.trial.calls import USERS, Model, Recorded, run_model
from trt_minimize.trial.context import Context, Failed

MOST_KEPT = 2**30  # bytes of weights that a trial of the search keeps on the device between its calls


def whole(context: Context, variant: Variant = PLAIN, keep: bool = False) -> Outcome:
    """The user's own build, called as they call it. It gives the verdict."""
    return judged_build(context, variant, USERS if keep else None, lambda: context)


def judged_build(context: Context, variant: Variant, keep: str | None, recorded: Recorded) -> Outcome:
    outcome = run_model(context, partial(users_build, context, variant), keep, recorded)[0]
    if outcome.status is Status.MATCH and (program := recorded().searched) and not program.graph.nodes:
        outcome = replace(outcome, status=Status.NOT_LOWERED)
    return replace(outcome, basis="build")


def in_place(context: Context, nodes: frozenset[str], variant: Variant = PLAIN, keep: bool = False) -> Outcome:
    """The model with only `nodes` lowered. Its results may be kept, under `name_of(nodes)`."""
    return _run_in_place(context, context.lowering, nodes, variant, keep)


def reproduction(context: Context, nodes: frozenset[str]) -> Outcome:
    """As `in_place`, but equal cuts share one build. It can show that `nodes` give the user's error, and no match."""
    return _run_in_place(context, replace(context.lowering, shared={}), nodes, PLAIN, keep=True)


def _run_in_place(context: Context, lowering: Lowering, nodes: frozenset[str], variant: Variant, keep: bool) -> Outcome:
    fallback = context.program.nodes.keys() - nodes - context.program.helpers
    is_small = context.program.nbytes(context.program.graph.constants) < MOST_KEPT

    def build() -> Model:
        return _as_model(context, Hybrid(lowering, fallback, variant, keeps_weights=is_small))

    return run_model(context, build, name_of(context, nodes) if keep else None)[0]


def compiled_parts(context: Context, changes: Changes) -> Outcome:
    """The model with each part that is called lowered through `torch.compile`, as `apply_fix` returns it."""

    def build() -> Model:
        reset_dynamo()
        return with_parts_lowered(context, changes)

    outcome, model = run_model(context, build)
    is_plan = bool(changes.fp32_modules or changes.unquantized_modules)
    if model and outcome.status is Status.MISMATCH and context.settings.compiler.exports and not is_plan:
        outcome = replace(outcome, module_ms=_module_times(context, model))
    if not outcome.status.right:  # many plans may fail, and each has a copy of the weights
        shutil.rmtree(_exports_of(context, changes), ignore_errors=True)
    return replace(outcome, basis="build")


def with_parts_lowered(context: Context, changes: Changes) -> Model:
    own = context.backend if context.hooks.lower else None
    model, builds = lowered(
        context.case.saved.load_module(), context.settings, changes, own, _exports_of(context, changes)
    )
    return Model(
        model, lambda: (any(each.compiled for each in builds), frozenset()), casts=changes.low_precision_results
    )


def _module_times(context: Context, model: Model) -> tuple[tuple[str, float], ...]:
    """In one more call with the first sample. A profiler changes how an engine runs, so that call is not judged."""
    case, module = context.case, model.call
    assert isinstance(module, nn.Module)
    try:
        with context.lowered_side(), profiling() as times:
            case.run(module, case.arguments(case.calls[0], cast=model.casts), case.calls[0].sample)
    except Failed:
        return ()
    return tuple((path, times[each]) for path, each in module.named_modules() if each in times)


def _exports_of(context: Context, changes: Changes) -> Path:
    return context.case.folder / f"exports-{digest([context.digest, changes])}"


def uncompiled(context: Context) -> Outcome:
    """Our copy of the model in PyTorch. If that misses, no build of the copy shows anything."""
    return run_model(context, lambda: Model(context.case.load_reference()))[0]


def name_of(context: Context, nodes: frozenset[str]) -> str:
    return digest([context.digest, nodes])


def users_build(context: Context, variant: Variant = PLAIN) -> Model:
    """The user's own program, built by the backend as they would build it."""
    if context.builds_our_graph:
        return partly_lowered(context, (), variant)
    counters.builds += 1
    cuda_graphs = None if variant.uncaptured else context.settings.cuda_graphs
    built = context.backend.build(context.case, dict(variant.options), cuda_graphs)
    run = specializing_integers(built.run) if context.case.specialized else built.run
    run = partial(_with_some_on_cpu, run, context.case.cpu_inputs) if context.case.cpu_inputs else run
    return Model(run, lambda: (built.compiled, built.left), casts=True)


def _with_some_on_cpu(run: Callable[..., Any], places: Collection[int], *args: Any) -> Any:
    return run(*(x.cpu() if at in places else x for at, x in enumerate(args)))


def partly_lowered(context: Context, fallback: Collection[str], variant: Variant) -> Model:
    return _as_model(context, Hybrid(context.lowering, fallback, variant))


def _as_model(context: Context, hybrid: Hybrid) -> Model:
    origins = context.program.origins
    return Model(
        call=lambda *args, **kwargs: hybrid(context.case.named((args, kwargs))),
        coverage=lambda: (hybrid.compiled, frozenset(origins[name].name for name in hybrid.in_pytorch())),
        hybrid=hybrid,
    )
