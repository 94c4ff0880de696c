"""Writing each part that a task calls as a file of its own."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.errors import InputError
from trt_minimize.executor.reply import counters
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.binding import Arguments, named_inputs
from trt_minimize.frontend.parts import Function, owner_of
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes
from trt_minimize.runtime.parts import in_low_precision, is_plain
from trt_minimize.torch_private import pytree
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.shipped_parts import Parts, shipped_parts, tensors_of, watch_parts

_NOT_PLAIN = (
    "{} is called with an object such as a cache, or with other arguments each time, which no one file can take"
)


@dataclass
class _Seen:
    """How one part is called."""

    example: Arguments  # the call with the largest tensors, since export fixes any size of 0 or 1
    names: list[str]
    shapes: list[list[torch.Size]]  # of the tensors of each call
    forms: set[str]  # all else about each call


def save_parts(context: Context, changes: Changes, files: Parts) -> Outcome:
    """The outcome is that of the task with the files in place."""
    seen = _calls_of(context, [part for part, _ in files])
    for part in (part for part, each in seen.items() if len(each.forms) > 1 or not is_plain(each.example)):
        return Outcome(Status.UNKNOWN, message=_NOT_PLAIN.format(part or "the model"))
    model = in_low_precision(context.case.saved.load_module(), context.settings, changes)
    try:
        with context.lowered_side():
            for part, path in files:
                counters.builds += 1
                _save(context, _Part(model, part, seen[part].example), seen[part], changes, path)
    except Failed as failed:
        return failed.outcome
    with suppress(InputError):
        return shipped_parts(context, files, tuple(changes.options.items()))
    return Outcome(Status.UNKNOWN, message="the files that were exported do not take the task's calls")


def _calls_of(context: Context, parts: Sequence[str]) -> dict[str, _Seen]:
    seen: dict[str, _Seen] = {}

    def note(part: str, function: Function, arguments: Arguments, _result: Any) -> None:
        named = named_inputs(inspect.signature(function), arguments)
        names = {id(x): name for name, x in named.items()}
        tensors = tensors_of(arguments)
        own = seen.setdefault(part, _Seen(arguments, [names[id(x)] for x in tensors], [], set()))
        own.shapes.append([x.shape for x in tensors])
        own.forms.add(str(pytree.tree_map_only(Tensor, lambda x: (x.dtype, x.dim()), arguments)))
        if sum(map(Tensor.numel, tensors)) > sum(map(Tensor.numel, tensors_of(own.example))):
            own.example = arguments

    calls = {call.values: call for call in context.case.calls}.values()
    watch_parts(context, context.case.load_reference(), parts, calls, note)
    return seen


def _save(context: Context, part: "_Part", seen: _Seen, changes: Changes, path: Path) -> None:
    tensors, dynamic = tuple(tensors_of(seen.example)), defaultdict[int, dict[int, Any]](dict)
    for at, shapes in enumerate(zip(*seen.shapes, strict=True)):
        for dim, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) > 1:
                dynamic[at][dim] = torch.export.Dim.DYNAMIC
    with modelopt.exporting():
        program = torch.export.export(part, tensors, dynamic_shapes=(tuple(dynamic[at] for at in range(len(tensors))),))
    context.backend.save(program, (tensors, {}), seen.names, changes.options, (), path)


class _Part(nn.Module):
    """It takes and gives only tensors, by position."""

    def __init__(self, model: nn.Module, part: str, example: Arguments) -> None:
        super().__init__()
        self.owner, self._method = owner_of(model, part)
        self._leaves, self._layout = pytree.tree_flatten(example)
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if x is Tensor else x for x in self._leaves], self._layout)
        function = self.owner if self._method == "forward" else getattr(self.owner, self._method)
        return tuple(tensors_of(function(*args, **kwargs)))
