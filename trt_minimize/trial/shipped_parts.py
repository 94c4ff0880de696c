"""A model with shipped files in the place of some of its modules."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.backends.built import BuiltFile, Run, open_built
from trt_minimize.compare import floor_of
from trt_minimize.errors import InputError, unknown
from trt_minimize.executor.reply import counters
from trt_minimize.frontend.binding import Arguments, named_inputs
from trt_minimize.frontend.parts import Function, owner_of, wrap_part
from trt_minimize.frontend.results import outputs_among
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.layout import copied, identical
from trt_minimize.graph.onnx.file import OnnxFile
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

    onnx = {part: file.onnx for part, file in files.items() if file.onnx}
    floor = floor_of(*(file.floor for file in onnx.values()))
    finer = _finer(context, onnx, floor) if floor else {}
    floored = replace(context, case=replace(context.case, floor=floor, finer=finer))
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
    order = _order(file, [leaves[at] for at in places], got)
    for at, own in zip(places, order, strict=True):
        leaves[at] = got[own].to(leaves[at])
    return pytree.tree_unflatten(leaves, layout)


def _order(file: BuiltFile, expected: Sequence[Tensor], got: Sequence[Tensor]) -> Sequence[int]:
    if file.onnx:
        return file.onnx.order_for(expected)
    return range(len(expected)) if file.outputs is None else closest_order(expected, got)


def _finer(context: Context, files: Mapping[str, OnnxFile], floor: torch.dtype) -> dict[torch.dtype | None, list[str]]:
    """The results that stay the same when each output that has the precision `floor` is replaced by noise."""
    others = [each for file in files.values() for each in file.precisions.values() if floor not in each]
    if not others or context.settings.metrics:
        return {}
    case, model, seeded = context.case, context.case.load_reference(), torch.Generator().manual_seed(0)

    def noisy(file: OnnxFile, function: Function, *args: Any, **kwargs: Any) -> Any:
        leaves, layout = pytree.tree_flatten(function(*args, **kwargs))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for at, own in zip(places, file.order_for([leaves[at] for at in places]), strict=True):
            if floor in file.precisions[file.outputs[own]]:
                leaves[at] = torch.rand(leaves[at].shape, generator=seeded).mul(2).to(leaves[at])
        return pytree.tree_unflatten(leaves, layout)

    for part, file in files.items():
        wrap_part(model, part, partial(partial, noisy, file))
    steady = outputs_among(case.reference(case.calls[0]))
    for call in case.calls[:1] if case.is_stateful else {each.values: each for each in case.calls}.values():
        expected, got = case.reference(call), {}
        with suppress(Exception), torch.no_grad(), exactly():
            got = case.call(model, case.arguments(call), call.sample)[0]
        steady = [x for x in steady if x in got.keys() & expected.keys() and identical(got[x], expected[x])]
    rest = frozenset[torch.dtype]().union(*others)
    return {floor_of(*rest): steady}


def _named(function: Function, arguments: Arguments) -> Mapping[str, Any]:
    return named_inputs(inspect.signature(function), arguments)


def tensors_of(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
