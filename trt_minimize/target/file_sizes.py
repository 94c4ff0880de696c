"""More samples for a shipped file, at other sizes of the axes that it declares dynamic."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trt_minimize.backends import open_backend
from trt_minimize.backends.built import BuiltFile, open_built
from trt_minimize.errors import InputError
from trt_minimize.frontend.binding import named_inputs, readings
from trt_minimize.frontend.formats import Built, recognise_built
from trt_minimize.frontend.indices import CheckedIndices
from trt_minimize.frontend.inputs import Sample
from trt_minimize.frontend.moving import moved_module, moved_program
from trt_minimize.frontend.onnx_model import OnnxModel
from trt_minimize.frontend.workload import Workload
from trt_minimize.graph.layout import copied
from trt_minimize.graph.resizing import Axis, Point, declared_axes, inputs_at, points_to_try, shapes_at
from trt_minimize.graph.shapes import show
from trt_minimize.settings import Settings
from trt_minimize.torch_private import pytree


def with_other_sizes(workload: Workload, settings: Settings, device: torch.device) -> Workload:
    """A second size of each axis that no sample varies or, with --sweep, many. PyTorch and the file must take them."""
    path = settings.built or (workload.model.path if isinstance(workload.model, OnnxModel) else None)
    if not path or settings.task or recognise_built(path) not in (Built.ONNX, Built.ENGINE):
        return workload
    file = open_built(path, open_backend(settings), {}, settings.profile)
    if all(low == high for each in (file.inputs or {}).values() for low, high in each.ranges or ()):
        return workload
    model: Any
    if isinstance(workload.model, ExportedProgram):
        model = moved_program(workload.model, device, share_parameters=True).module()
    else:
        model = moved_module(workload.model, device, share_parameters=True)
    for reading in range(len(readings(workload.samples[0].read()))):
        with suppress(InputError, TypeError):  # the hunt says what is wrong with the samples
            resizer = _Resizer(file, model, workload.samples, reading, device)
            return replace(workload, samples=[*workload.samples, *resizer.samples(settings.sweep)])
    return workload


class _Resizer:
    def __init__(self, file: BuiltFile, model: Any, samples: list[Sample], reading: int, device: torch.device) -> None:
        self._file, self._model, self._reading, self._device = file, model, reading, device
        self._first = samples[0].read()
        self._shapes = [{name: x.shape for name, x in self._bound(each.read()).items()} for each in samples]
        self._inputs = self._bound(self._first)
        if not (file.takes(self._inputs) and self._runs(self._first)):
            raise InputError("the first sample does not fit.")

    def samples(self, sweeps: bool) -> Iterator[Sample]:
        axes = declared_axes(
            {name: each.ranges or () for name, each in (self._file.inputs or {}).items()}, self._inputs
        )

        def is_valid(point: Point) -> bool:
            return self._file.takes(self._bound(inputs := self._resized(point, axes))) and self._runs(inputs)

        for point in points_to_try(axes, self._shapes, is_valid, sweeps):
            name = ", ".join(f"{name} {show(shape)}" for name, shape in shapes_at(point, axes, self._inputs).items())
            yield Sample(name, partial(self._resized, point, axes), resized=True)

    def _resized(self, point: Point, axes: list[Axis]) -> Any:
        new: Any = {id(self._inputs[name]): x for name, x in inputs_at(point, axes, self._inputs).items()}
        return pytree.tree_map_only(Tensor, lambda x: new.get(id(x), x).clone(), self._first)

    def _bound(self, inputs: Any) -> dict[str, Tensor]:
        if isinstance(self._model, OnnxModel):
            named = dict(zip(self._model.file.inputs, inputs, strict=True))
        else:
            named = named_inputs(inspect.signature(self._model.forward), readings(inputs)[self._reading])
        return {name: x if isinstance(x, Tensor) else torch.as_tensor(x) for name, x in self._file.bound(named).items()}

    def _runs(self, inputs: Any) -> bool:
        args, kwargs = copied(readings(inputs)[self._reading], lambda tensor: tensor.to(self._device, copy=True))
        with suppress(Exception), torch.no_grad(), CheckedIndices():
            self._model(*args, **kwargs)
            return True
        return False
