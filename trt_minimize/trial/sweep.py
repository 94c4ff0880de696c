"""Calling one build at many sizes of its dynamic range. It only finds sizes to doubt, which a hunt then judges."""

import bisect
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import compare
from trt_minimize.executor.reply import OutOfMemory, counters
from trt_minimize.frontend.indices import CheckedIndices
from trt_minimize.frontend.prepare import labelled_outputs
from trt_minimize.frontend.results import labelled
from trt_minimize.graph import cuts
from trt_minimize.graph.ir import Node, ancestry, call, preferring
from trt_minimize.graph.layout import copied
from trt_minimize.graph.resizing import Axis, Point, inputs_at, shapes_at
from trt_minimize.judge.recorded import run_cut
from trt_minimize.judge.rounding import in_double
from trt_minimize.judge.varied import on_varied_call
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.torch_private import pytree
from trt_minimize.trial.calls import Model
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.direct import partly_lowered, users_build

_MOST_ELEMENTS, _MOST_GROWTH = 2**26, 64  # an input may pass one of these
_MOST_OF_OWN = 4.0  # times the error on the first sample, which a metric or a named rule may allow
_CHOOSING = ("argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue", "median")
_WRITES_BY_INDEX = re.compile(r"aten\.(index_put|index_copy|scatter|put)\.")


def sweep(context: Context, axes: Sequence[Axis], log: Path) -> None:
    """It writes to `log` as it goes, since a size may end the process."""
    start, found = tuple(axis.seen[0] for axis in axes), dict[Point, bool | None]()
    try:
        with context.lowered_side():
            build = _Build(context, axes, start)
    except Failed:
        return

    def write(point: Point, is_right: bool | None) -> None:
        found[point] = is_right
        with log.open("a") as file:
            print(json.dumps([point, is_right]), file=file)

    def is_wrong(point: Point) -> bool:
        if point not in found and not counters.corrupted and (expected := build.expected(point)):
            write(point, False)
            write(point, build.is_right(point, expected))
        return found.get(point) is False

    for at, axis in enumerate(axes):

        def along(size: int, at: int = at) -> Point:
            return (*start[:at], size, *start[at + 1 :])

        if wrong := [size for size in axis.sizes() if is_wrong(along(size))]:
            below = max((size for size in axis.sizes() if size < wrong[0]), default=wrong[0])
            bisect.bisect(range(below + 1, wrong[0]), False, key=lambda size: is_wrong(along(size)))
    for corner in ([axis.low for axis in axes], [axis.high for axis in axes]):
        is_wrong(tuple(corner))


def read_sweep(log: Path) -> dict[Point, bool]:
    """Whether the build was right, at each point that showed anything."""
    found = {tuple(point): is_right for point, is_right in map(json.loads, log.read_text().splitlines())}
    return {point: is_right for point, is_right in found.items() if is_right is not None}


class _Build:
    def __init__(self, context: Context, axes: Sequence[Axis], start: Point) -> None:
        assert context.functional
        self._context, self._program, self._axes = context, context.functional, axes
        self._model, case = users_build(context, PLAIN), context.case
        self._given = case.named(case.arguments(case.calls[0]))
        writes = (node for node in self._program.graph.nodes if _WRITES_BY_INDEX.match(node.op))
        read = ancestry(self._program.graph.nodes, (name for node in writes for name in node.operands[1:]))
        self._indices = [
            n for n in read & self._given.keys() if not torch.as_tensor(self._given[n]).is_floating_point()
        ]
        self._in_pytorch = partly_lowered(context, (), Variant(eager=True))  # in the build's precision
        given, got = case.reference(case.calls[0]), self._call(self._model, start)
        got = self._widened(got, given)
        self._own = {label: compare(given[label], got[label], context.rule) for label in got}

    def is_right(self, point: Point, expected: dict[str, Tensor]) -> bool | None:
        """None if these inputs can show nothing."""
        try:
            if self._agrees(expected, self._call(self._model, point)):
                return True
        except Failed:
            return False
        except OutOfMemory:
            return None
        with suppress(Failed, OutOfMemory):
            if self._program.precision and not self._agrees(expected, self._call(self._in_pytorch, point)):
                return None
        return False

    def _call(self, model: Model, point: Point) -> dict[str, Tensor]:
        args, kwargs = self._context.case.resized(point, self._axes, cast=model.casts)
        with self._context.lowered_side():
            return labelled(model.call(*args, **kwargs))

    def _widened(self, got: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._context.widened(got, {label: x for label, x in expected.items() if label in got})

    def expected(self, point: Point) -> dict[str, Tensor] | None:
        """None if PyTorch refuses the inputs, or if its own result is left to chance or to rounding."""
        program = self._program
        for name, shape in shapes_at(point, self._axes, self._given).items():
            if math.prod(shape) > max(_MOST_ELEMENTS, _MOST_GROWTH * self._given[name].numel()):
                return None
        inputs = inputs_at(point, self._axes, self._given)
        if any(_repeats(inputs[name]) > _repeats(self._given[name]) for name in self._indices):
            return None
        tensors = {name: torch.as_tensor(x) for name, x in inputs.items() if name in program.graph.inputs}
        read = preferring(copied(tensors), program.reader(program.calls[0]))
        labels = {label: name for label, name in labelled_outputs(program).items() if label.startswith("output")}
        try:
            with CheckedIndices() if program.device.type == "cuda" else nullcontext():
                values = run_cut(program, cuts.whole(program), read)
        except Exception:
            return None
        expected = {label: values[name] for label, name in labels.items() if program.is_tensor(name)}
        if any(x.isnan().any() for x in expected.values()):
            return None
        with suppress(RuntimeError, AssertionError):  # an op may refuse float64
            exact = run_cut(program, cuts.whole(program), read, in_double)
            if not self._agrees(expected, {label: exact[labels[label]].to(x.dtype) for label, x in expected.items()}):
                return None
        if any(node.kind in _CHOOSING for node in program.graph.nodes):
            first, last = (
                run_cut(program, cuts.whole(program), read, partial(_breaking_ties, sign)) for sign in (1, -1)
            )
            if not self._agrees(
                {label: first[labels[label]] for label in expected}, {label: last[labels[label]] for label in expected}
            ):
                return None
        return expected

    def _agrees(self, expected: dict[str, Tensor], got: dict[str, Any]) -> bool:
        """Only a gross error counts, and only if the user's own sample is far from having it."""
        got, rule = self._widened(got, expected), self._context.rule

        def is_slight(label: str, x: Tensor) -> bool:
            gap, own = compare(x, got.get(label), rule), self._own.get(label)
            if gap.value is None:
                return gap.ok
            is_as_given = own and (gap.relative_l2 or math.inf) <= _MOST_OF_OWN * (own.relative_l2 or 0)
            return bool(is_as_given) or on_varied_call(gap, x, got[label], rule).ok

        return all(is_slight(label, x) for label, x in expected.items())


def _breaking_ties(sign: int, node: Node, read: Callable[[str], Any]) -> Any:
    """Run a node, with every exact tie among the values that it chooses from broken in one of two opposite ways."""
    if node.kind not in _CHOOSING or not (keys := read(node.operands[0])).is_floating_point():
        return call(node, read)
    seeded = torch.Generator(keys.device).manual_seed(0)
    moved = keys.double() * (
        1 + sign * 1e-12 * torch.rand(keys.shape, generator=seeded, device=keys.device, dtype=torch.float64)
    )
    result = call(node, preferring({node.operands[0]: moved}, read))
    return pytree.tree_map_only(Tensor, lambda x: x.to(keys.dtype) if x.is_floating_point() else x, result)


def _repeats(value: Any) -> int:
    tensor = torch.as_tensor(value)
    return 0 if tensor.dtype is torch.bool else tensor.numel() - tensor.unique().numel()
