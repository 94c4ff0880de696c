"""A file that the user ships, called and judged as their model is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from trt_minimize.backends.base import Exporter
from trt_minimize.backends.built import Run, open_built
from trt_minimize.compare import Rule, compare, floor_of
from trt_minimize.executor.reply import counters
from trt_minimize.frontend.results import labelled, outputs_among
from trt_minimize.graph.program import Call
from trt_minimize.outcome import Outcome
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.calls import SHIPPED, Model, judge_results, run_model
from trt_minimize.trial.context import Context, Failed


def shipped(context: Context, path: Path, variant: Variant = PLAIN, keep: str | None = SHIPPED) -> Outcome:
    """Raises `InputError` if the file's inputs or outputs are not the model's."""
    return replace(ShippedFile(context, path, dict(variant.options)).judged(keep=keep), basis="build")


def shipped_model(context: Context, path: Path) -> Model:
    return ShippedFile(context, path).model()


def write_export(context: Context, path: Path) -> Outcome | None:
    """Write the ONNX file of the user's own build. Returns the failure, if there is one."""
    assert isinstance(context.backend, Exporter)
    try:
        with context.lowered_side():
            context.backend.export(context.case, path)
    except Failed as failed:
        return failed.outcome
    return None


class ShippedFile:
    def __init__(
        self, context: Context, path: Path, options: Mapping[str, Any] | None = None, order: list[int] | None = None
    ) -> None:
        """`order` says where the file has each of the model's outputs, if that is not to be read from the file."""
        self.file = open_built(path, context.backend, options or {}, context.settings.profile)
        case, onnx = context.case, self.file.onnx
        floor = floor_of(onnx.half if case.is_quantized_onnx else onnx.floor, case.floor) if onnx else case.floor
        self._first = case.reference(case.calls[0])
        self._order = order or self._by_name(case.onnx_outputs or case.output_keys)
        finer = onnx.finer([onnx.outputs[at] for at in self.places()], not case.is_quantized_onnx) if onnx else {}
        self.context = replace(context, case=replace(case, floor=floor, finer=finer))

    def feed(self, call: Call) -> dict[str, Tensor]:
        case = self.context.case
        return self.file.feed(case.named(case.arguments(call)))

    def judged(self, start: Callable[[], Run] | None = None, keep: str | None = None) -> Outcome:
        """The outcome of the file's calls. `start` gives something else that is called as the file is."""
        case = self.context.case
        for call in {call.values: call for call in case.calls}.values():
            self.file.check(case.named(case.arguments(call)), len(outputs_among(case.labels[call.values])), call.sample)
        return run_model(self.context, lambda: self.model(start), keep)[0]

    def model(self, start: Callable[[], Run] | None = None) -> Model:
        counters.builds += start is None
        case, run = self.context.case, (start or self.file.start)()
        return Model(lambda *args, **kwargs: self.results(run(self.file.feed(case.named((args, kwargs))))))

    def judge(self, index: int, outputs: Sequence[Tensor]) -> Outcome:
        """What the outcome would be if the file gave these outputs in the call at `index`."""
        case = self.context.case
        return judge_results(
            self.context, [(index, case.reference(case.calls[index]) | labelled(self.results(outputs)))]
        )

    def results(self, outputs: Any) -> Any:
        """The file's outputs in the order of the model's, and its floats in the width of those."""
        if self.file.outputs is None:
            return outputs
        expected = [self._first[label] for label in outputs_among(self._first)]
        if self._order is None:
            self._order = closest_order(expected, outputs)
        ordered = (outputs[at].to(self.context.case.device) for at in self._order)
        return [_in_width_of(wanted, x) for wanted, x in zip(expected, ordered, strict=True)]

    def places(self) -> list[int]:
        """For an ONNX file: where it has each of the model's outputs."""
        assert self._order is not None
        return self._order

    def _by_name(self, wanted: Sequence[str]) -> list[int] | None:
        """An ONNX file has its outputs in an order. An engine promises none, so only names or values can tell."""
        names = list(self.file.outputs or ())
        if wanted and sorted(names) == sorted(wanted):
            return [names.index(name) for name in wanted]
        expected = [self._first[label] for label in outputs_among(self._first)]
        return self.file.onnx.order_for(expected) if self.file.onnx else None


def closest_order(expected: Sequence[Tensor], got: Sequence[Tensor]) -> list[int]:
    """For each expected output, the place of its own among `got`. The closest pairs are taken first."""

    def distance(pair: tuple[int, int]) -> tuple[float, bool]:
        wanted, x = expected[pair[0]], got[pair[1]]
        gap = compare(wanted, x.to(wanted.dtype), Rule())
        return math.inf if gap.relative_l2 is None else gap.relative_l2, gap.misshapen

    places: dict[int, int] = {}
    for own, other in sorted(((a, b) for a in range(len(expected)) for b in range(len(got))), key=distance):
        if own not in places and other not in places.values():
            places[own] = other
    return [places[at] for at in range(len(expected))]


def _in_width_of(expected: Tensor, got: Tensor) -> Tensor:
    return got.to(expected.dtype) if got.is_floating_point() and expected.is_floating_point() else got
