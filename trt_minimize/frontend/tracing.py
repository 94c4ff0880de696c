"""An `nn.Module` and its samples -> an exported program. The module is left as it was."""

import copy
import itertools
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from trt_minimize.errors import InputError, summarize, unknown
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.binding import Arguments, Binder, describe, fitted, readings
from trt_minimize.frontend.inputs import Sample
from trt_minimize.frontend.saved_graph import DYNAMIC
from trt_minimize.graph.functional import tagged
from trt_minimize.graph.shapes import resized, sizes
from trt_minimize.settings import Profile
from trt_minimize.torch_private import is_traced, keeping_helper_frames, pytree


class NotExportable(InputError):
    """The model runs in PyTorch, and torch.export refuses it. The inputs fit, so no other reading of them can help."""

    reading = 0  # which of `readings` they fit by


def trace(
    module: nn.Module, samples: Sequence[Sample], profile: Profile, device: torch.device | None
) -> ExportedProgram:
    """Export in eval mode. Sizes that differ between the samples, or across `profile`, become dynamic.

    The inputs go where the weights are or, if there are none, to `device`.
    """
    first, home = samples[0], _home(module) or device
    if isinstance(module, fx.GraphModule) and any(dims != [] for dims in module.meta.get(DYNAMIC, ())):
        return _as_dynamo_traced(module, first, home)
    errors = []
    for at, reading in enumerate(readings(first.read())):
        try:
            call = fitted(module, reading, first.name)
            # Copies, since export takes one tensor in two places for one input.
            call = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(home or tensor.device, copy=True), call)
            static = _export(module, call, first.name)
            break
        except NotExportable as refusal:
            refusal.reading = at
            raise
        except InputError as error:
            errors.append(error)
    else:
        raise errors[0]
    if len(samples) == 1 and not profile:
        return static

    binder = Binder(static)
    examples = {name: x for name, x in binder.bind_call(call, first.name).items() if isinstance(x, Tensor)}
    seen = {name: {tuple(example.shape)} for name, example in examples.items()}
    for sample in samples[1:]:
        try:
            bound = binder.bind(sample.read(), sample.name)
        except InputError as error:
            raise _does_not_fit(module, sample, at, home, error) from None
        for name, tensor in bound.items():
            seen[name].add(tuple(tensor.shape))
    for name, corners in profile.items():
        if name not in seen:
            raise unknown("input in --profile", name, seen)
        seen[name].update(corners)
    if all(len(shapes) == 1 for shapes in seen.values()):
        return static

    dynamic, names = torch.export.ShapesCollection(), iter(examples)

    def largest(tensor: Tensor) -> Tensor:
        """A stand-in at the largest sizes seen: export takes a size of 1 for a fixed one."""
        by_dim = list(zip(*(shape for shape in seen[next(names)] if len(shape) == tensor.dim()), strict=True))
        example = resized(tensor, [max(size) for size in by_dim])
        dynamic[example] = {dim: Dim.AUTO for dim, size in enumerate(by_dim) if len(set(size)) > 1}
        return example

    try:
        program = _export(module, pytree.tree_map_only(Tensor, largest, call), first.name, dynamic)
        for name, example in zip(binder.names, Binder(program).examples, strict=True):
            if name not in profile and not all(_fits(shape, example) for shape in seen.get(name, ())):
                raise NotExportable(f"the samples differ in a size of {name} that an export of the model fixes.")
    except NotExportable as refusal:
        refusal.reading = at
        raise
    return program


def _fits(shape: Sequence[int], example: Tensor) -> bool:
    pairs = zip(shape, sizes(example), strict=False)
    return len(shape) == example.dim() and all(given == own for given, own in pairs if isinstance(own, int))


def _does_not_fit(
    module: nn.Module, sample: Sample, reading: int, home: torch.device | None, error: InputError
) -> InputError:
    """A sample that the export of the first one cannot take is wrong only if the model itself refuses it too."""
    try:
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: x.to(home or x.device, copy=True), readings(sample.read())[reading]
        )
        with torch.no_grad(), _evaluating(own := copy.deepcopy(module)):
            own(*args, **kwargs)
    except Exception:
        return error
    refusal = NotExportable(f"no one export takes every sample. {' '.join(str(error).split())}")
    refusal.reading = reading
    return refusal


def _as_dynamo_traced(module: fx.GraphModule, sample: Sample, home: torch.device | None) -> ExportedProgram:
    """A captured graph says which of its inputs' sizes were dynamic, and which inputs were integers that vary."""
    args = tuple(x.to(home or x.device, copy=True) if isinstance(x, Tensor) else x for x in sample.read())
    dynamic = [Dim.AUTO if dims is None else dict.fromkeys(dims, Dim.AUTO) for dims in module.meta[DYNAMIC]]
    return _export(module, (args, {}), sample.name, tuple(dynamic))


def _home(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), None)


def _export(module: nn.Module, call: Arguments, sample: str, dynamic: Any = None) -> ExportedProgram:
    with _evaluating(module), tagged(module.graph) if isinstance(module, fx.GraphModule) else nullcontext():
        attributes = [(vars(part), dict(vars(part))) for part in module.modules()]
        try:
            with modelopt.exporting(), keeping_helper_frames():
                program = torch.export.export(module, *call, dynamic_shapes=dynamic, strict=False)
            for name in (name for name, value in program.constants.items() if is_traced(value)):
                raise RuntimeError(f"export keeps {name}, a value that exists only while it traces, as a constant")
            return program
        except Exception as error:
            for now, before in attributes:  # a failed export leaves its fake tensors where the model has put them
                now.clear()
                now.update(before)
            raise _explain(module, call, sample, error) from error


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Sets the flags and not `eval()`, which an exported program's module refuses."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


def _explain(module: nn.Module, call: Arguments, sample: str, error: Exception) -> InputError:
    """Tell inputs that do not fit from a model that cannot be exported."""
    try:
        own = copy.deepcopy(module)
    except Exception as refusal:
        return InputError(
            f"the model can be neither exported ({summarize(error, 200)}) nor copied ({summarize(refusal, 200)})."
        )
    try:
        with torch.no_grad():
            own(*call[0], **call[1])
    except Exception as eager_error:
        given = ", ".join(map(describe, pytree.tree_leaves(call)))
        return InputError(
            f"{sample}: PyTorch itself cannot run the model on these inputs: {summarize(eager_error)}\n"
            f"given {given}{failing_line(eager_error)}"
        )
    return NotExportable(f"the model cannot be exported: {summarize(error, 300)}{failing_line(error)}")


def failing_line(error: Exception) -> str:
    """The innermost line of the user's own code that led to `error`."""
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f
        for f in frames
        if not f.filename.startswith(libraries) and not re.search(r"contextlib|^<|^eval_with", f.filename)
    ]
    return f"\nat {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
