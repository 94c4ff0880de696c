"""A model with shipped files in the place of some of its modules."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.backends.built import BuiltFile, Run, open_built
from trt_minimize.compare import lowest
from trt_minimize.errors import InputError, unknown
from trt_minimize.executor.reply import counters
from trt_minimize.frontend.binding import Arguments, named_inputs
from trt_minimize.frontend.parts import Function, owner_of, wrap_part
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.layout import copied
from trt_minimize.graph.program import Call
from trt_minimize.outcome import Outcome
from trt_minimize.torch_private import pytree
from trt_minimize.trial.calls import Model, run_model
from trt_minimize.trial.context import Context
from trt_minimize.trial.shipped import closest_order

Parts = tuple[tuple[str, Path], ...]  # the path of a module or a method, and its file
OnCall = Callable[[str, Function, Arguments, Any], None]  # it is given a part, its function, a call, and the result


def files_for(parts: Iterable[str], path: Path) -> Parts:
    """Where each part is saved, as out.encoder.onnx is for out.onnx."""
    return tuple((part, path.with_stem(f"{path.stem}.{part}") if part else path) for part in parts)


def shipped_parts(context: Context, parts: Parts, options: tuple[tuple[str, Any], ...] = ()) -> Outcome:
    """Raises `InputError` if a file does not fit its module, or the module is never called."""
    files = {part: open_built(path, context.backend, dict(options), {}) for part, path in parts}
    unused = set(files)

    def check(part: str, function: Function, arguments: Arguments, result: Any) -> None:
        unused.discard(part)
        files[part].check(_named(function, arguments), len(tensors_of(result)), f"a call of {part or 'the model'}")

    watch_parts(
        context, context.case.load_reference(), files, {c.values: c for c in context.case.calls}.values(), check
    )
    for part in sorted(unused):
        raise InputError(f"{part or 'the model itself'} is never called, so its file would not be judged.")

    def build() -> Model:
        model = context.case.load_reference()
        for part, file in files.items():
            counters.builds += 1
            wrap_part(model, part, partial(partial, _in_place, file, file.start()))
        return Model(model)

    floors = [file.onnx.floor for file in files.values() if file.onnx and file.onnx.floor]
    floored = replace(context, case=replace(context.case, floor=lowest(*floors) if floors else None))
    return replace(run_model(floored, build)[0], basis="build")


def watch_parts(
    context: Context, model: nn.Module, parts: Iterable[str], calls: Iterable[Call], on_call: OnCall
) -> None:
    """Make these calls of `model` in PyTorch, and tell of each call of a part. The model stays wrapped."""

    def watched(part: str, function: Function, *args: Any, **kwargs: Any) -> Any:
        before = copied((args, kwargs))
        on_call(part, function, before, result := function(*args, **kwargs))
        return result

    for part in parts:
        try:
            owner_of(model, part)
        except AttributeError:
            raise unknown("module", part, dict(model.named_modules(remove_duplicate=False))) from None
        wrap_part(model, part, partial(partial, watched, part))
    with torch.no_grad(), exactly():
        for call in calls:
            context.case.run(model, context.case.arguments(call), call.sample)


def _in_place(file: BuiltFile, run: Run, function: Function, *args: Any, **kwargs: Any) -> Any:
    """The module itself runs too, since only its result tells how the file's outputs are put together."""
    got = tensors_of(run(file.feed(_named(function, (args, kwargs)))))
    leaves, layout = pytree.tree_flatten(function(*args, **kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    is_engine = file.outputs is not None and not file.onnx
    order = closest_order([leaves[at] for at in places], got) if is_engine else range(len(places))
    for at, own in zip(places, order, strict=True):
        leaves[at] = got[own].to(leaves[at])
    return pytree.tree_unflatten(leaves, layout)


def _named(function: Function, arguments: Arguments) -> Mapping[str, Any]:
    return named_inputs(inspect.signature(function), arguments)


def tensors_of(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
