"""More samples for a shipped file, at other sizes of the axes that it declares dynamic."""

import inspect
from collections.abc import Callable, Iterable, Iterator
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
from trt_minimize.frontend.workload import Workload
from trt_minimize.graph.layout import copied
from trt_minimize.graph.resizing import Axis, Point, declared_axes, inputs_at, other_points, shapes_at
from trt_minimize.graph.shapes import show
from trt_minimize.settings import Settings
from trt_minimize.torch_private import pytree

_MOST_SWEPT = 4  # times the sample's size, where the file names no greatest one


def with_other_sizes(workload: Workload, settings: Settings, device: torch.device) -> Workload:
    """A second size of each axis that no sample varies or, with --sweep, many. PyTorch and the file must take them."""
    if not settings.built or settings.task or recognise_built(settings.built) not in (Built.ONNX, Built.ENGINE):
        return workload
    file = open_built(settings.built, open_backend(settings), {})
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
        self._first, self._sample = samples[0].read(), samples[0]
        self._shapes = [{name: x.shape for name, x in self._bound(each.read()).items()} for each in samples]
        self._inputs = self._bound(self._first)
        if not (file.takes(self._inputs) and self._runs(self._first)):
            raise InputError("the first sample does not fit.")

    def samples(self, sweeps: bool) -> Iterator[Sample]:
        ranges = {name: each.ranges or () for name, each in (self._file.inputs or {}).items()}
        dynamic = {name: [dim for dim, (low, high) in enumerate(each) if low < high] for name, each in ranges.items()}
        axes = declared_axes(dynamic, self._inputs)
        usual = [axis.seen[0] for axis in axes]
        for at, (axis, alternatives) in enumerate(zip(axes, other_points(axes), strict=True)):
            name, dim, *_ = axis.dims[0]
            if sweeps:
                high = ranges[name][dim][1]
                whole = replace(axis, high=_MOST_SWEPT * usual[at] if high == float("inf") else int(high))
                sizes = (size for size in whole.sizes() if size != usual[at])
                yield from self._valid(((*usual[:at], size, *usual[at + 1 :]) for size in sizes), axes)
            elif len({shapes[name][dim] for shapes in self._shapes}) == 1:
                yield from filter(None, [next(self._valid(alternatives, axes), None)])

    def _valid(self, points: Iterable[Point], axes: list[Axis]) -> Iterator[Sample]:
        for point in points:
            read: Callable[[], Any] = partial(self._resized, point, axes)
            if self._file.takes(self._bound(read())) and self._runs(read()):
                shapes = shapes_at(point, axes, self._inputs)
                yield Sample(", ".join(f"{name} {show(shape)}" for name, shape in shapes.items()), read, resized=True)

    def _resized(self, point: Point, axes: list[Axis]) -> Any:
        new: Any = {id(self._inputs[name]): x for name, x in inputs_at(point, axes, self._inputs).items()}
        return pytree.tree_map_only(Tensor, lambda x: new.get(id(x), x).clone(), self._first)

    def _bound(self, inputs: Any) -> dict[str, Tensor]:
        named = named_inputs(inspect.signature(self._model.forward), readings(inputs)[self._reading])
        return {name: x if isinstance(x, Tensor) else torch.as_tensor(x) for name, x in self._file.bound(named).items()}

    def _runs(self, inputs: Any) -> bool:
        args, kwargs = copied(readings(inputs)[self._reading], lambda tensor: tensor.to(self._device, copy=True))
        with suppress(Exception), torch.no_grad(), CheckedIndices():
            self._model(*args, **kwargs)
            return True
        return False
