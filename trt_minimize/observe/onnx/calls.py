"""The calls of one ONNX file in one runtime, each compared with the model that it was exported from."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.compare import QUANTIZED, floor_of
from trt_minimize.errors import Inconclusive
from trt_minimize.frontend.results import labelled
from trt_minimize.graph.layout import gpus_in_use
from trt_minimize.graph.onnx.file import changed_weight
from trt_minimize.graph.shapes import show
from trt_minimize.observe import keeping
from trt_minimize.observe.frames import step_here
from trt_minimize.observe.journal import BuildRequest, Journal, Miss, Record, Step, new_id
from trt_minimize.observe.judging import Again, LiveCriteria
from trt_minimize.observe.keeping import Inputs, LiveCall, Results
from trt_minimize.observe.onnx.model import Feed
from trt_minimize.observe.onnx.versions import Version
from trt_minimize.observe.values import environment
from trt_minimize.observe.watch import Watch
from trt_minimize.outcome import Gap, Outcome, Status
from trt_minimize.registry import describe

_QUANTIZED = "It is quantized, and differs by more than quantization steps explain."
_INPUT_NAMES = (
    "input_names are not in the order of forward's parameters",
    "Give the example and input_names in the order of forward.",
)
_OUTPUT_NAMES = "output_names are not in the order of the model's results", "Give output_names in that order."


@dataclass
class Request:
    """One call, as the script means it."""

    feed: Feed
    run: Callable[[], Any]  # makes the call
    outputs: Callable[[Any], Mapping[str, Tensor]] = lambda result: result  # reads them by name, given what it returned
    misuse: Callable[[], Step | None] = lambda: None  # how the runtime was given something else than `feed`
    is_invented: bool = False
    returned: Any = None
    got: dict[str, Tensor] = field(default_factory=dict)  # the outputs that the model has too


class FileWatch(Watch):
    """The inputs of each of its calls are one `Request`."""

    guards_outputs = True

    def __init__(self, journal: Journal, version: Version, backend: str, floor: torch.dtype | None = None) -> None:
        """`floor` is a precision that the runtime was told to use, whatever the file has."""
        first = version.export.record
        device = "cuda" if describe(backend).needs_gpu else "cpu"
        build: BuildRequest = replace(first.build, backend=backend, device=device, id=new_id())
        super().__init__(journal, build)
        self.version, self._model, self._numbers = version, version.export.model, itertools.count(1)
        self.record = Record(build, first.model, first.example, environment=environment(build))
        self.record.step = version.export.step
        self.record.built = str(version.to_search.relative_to(journal.folder)) if version.parent else None
        self._floor, self._criteria_at = floor, cache(self._new_criteria)
        self.criteria = self._criteria_at(version.file.floor)
        self.shapes: set[tuple[tuple[str, torch.Size], ...]] = set()  # of the calls so far
        self._module: nn.Module | None = None

    def judged(self, request: Request) -> Any:
        """Make the call. What it raises is a finding, unless PyTorch refuses the inputs too, and is raised again."""
        raised: list[Exception] = []

        def real() -> list[Tensor]:
            try:
                request.returned = request.run()
            except Exception as error:
                raised.append(error)
                raise
            return []

        request.feed = {name: x.clone() for name, x in self.version.as_exported(request.feed).items()}
        self.shapes.add(tuple((name, x.shape) for name, x in request.feed.items()))
        self.call(real, [request], next(self._numbers))
        if raised:
            raise raised[0]
        return request.returned

    def misused(self, step: Step) -> None:
        """The call is wrong whatever it gives."""
        outcome = Outcome(Status.MISMATCH, Gap(False, "shape", detail="the engine ran with another shape"))
        keeping.add_proven(self.journal, self.record, Miss(next(self._numbers), outcome, step=step, proven=True))

    def finish(self, inputs: Inputs) -> None:
        outputs = self.version.as_exported((request := inputs[0]).outputs(request.returned))
        request.got = {name: x.cpu() for name, x in outputs.items() if name in self._model.outputs}
        if not request.got:
            raise Inconclusive("the script asked for none of the model's own outputs.")

    def copies(self, inputs: Inputs) -> Inputs:
        return inputs

    def reference(self, inputs: Inputs) -> Any:
        self._module = self._module or self._model.new_module()
        return self._expected_of(self._module, inputs)

    def reference_from_here(self) -> Callable[[], Callable[[Inputs], Any]]:
        if not self._model.is_stateful:
            return lambda: self.reference
        state = self._model.new_module(self._module)
        return lambda: partial(self._expected_of, self._model.new_module(state))

    def results(self, leaves: list[Any], inputs: Inputs, before: Inputs, expected: Results) -> Results:
        return _as_expected(list(inputs[0].got.values()), expected)

    def gaps(self, call: LiveCall, expected: Results, got: Results, again: Again) -> dict[str, Gap]:
        return self._gaps(self.version, call.inputs[0], expected, got, again)

    def place(self, inputs: Inputs, before: Inputs, failed: bool) -> tuple[Record, Any]:
        follows = len(self.record.samples) >= self.record.judged or not self._model.is_stateful
        return self.record, self._model.arguments(inputs[0].feed) if follows else None

    def suspect(self, call: LiveCall, expected: Results) -> tuple[Step | None, bool]:
        request: Request = call.inputs[0]
        step = request.misuse() or self._misnamed(request) or self._fixed_size(request)
        step = step or self._conversion(request, expected)
        return step or self.record.step, step is not None

    def _expected_of(self, module: nn.Module, inputs: Inputs, by_name: bool = True) -> list[Tensor]:
        outputs = self._model.run(module, inputs[0].feed, by_name)
        return [outputs[name] for name in inputs[0].got or outputs]

    def _new_criteria(self, in_file: torch.dtype | None) -> LiveCriteria:
        return LiveCriteria(self.journal, self.build, self._model.narrowest, floor_of(self._floor, in_file))

    def _gaps(
        self, version: Version, request: Request, expected: Results, got: Results, again: Again | None = None
    ) -> dict[str, Gap]:
        """Each output is held to the precisions that go into it in that version of the file."""
        gaps = self._criteria_at(version.file.floor).gaps(expected, got, (), again, request.is_invented)
        names = [version.own_name(name) for name in request.got or self._model.outputs]
        for floor, labels in version.file.finer(names).items() if not self.journal.settings.metrics else ():
            wanted, given = ({label: each[label] for label in labels if label in each} for each in (expected, got))
            gaps |= self._criteria_at(floor).gaps(wanted, given, (), again, request.is_invented)
        return gaps

    def _matches(self, version: Version, request: Request, expected: Results, got: Sequence[Tensor]) -> bool:
        return all(gap.ok for gap in self._gaps(version, request, expected, _as_expected(got, expected)).values())

    def _misnamed(self, request: Request) -> Step | None:
        """The file is right if its inputs and outputs are taken in their order, and not by their names."""
        model = self._model
        with suppress(Exception), torch.random.fork_rng(gpus_in_use()):
            if not (misnamed := model.misnamed or model.misnamed_outputs):
                return None
            in_order = labelled(self._expected_of(model.new_module(), [request], by_name=False))
            if self._matches(self.version, request, in_order, list(request.got.values())):
                said = " and ".join(f"the file's {name} is the model's {other}" for name, other in misnamed.items())
                cause, advice = _INPUT_NAMES if model.misnamed else _OUTPUT_NAMES
                return replace(self.version.export.step, stage="input", detail=f"{cause}, so {said}.", advice=advice)
        return None

    def _fixed_size(self, request: Request) -> Step | None:
        for name, x in request.feed.items() if not request.got else ():
            shape = self.version.file.inputs[self.version.own_name(name)].shape or ()
            if any(size not in (None, given) for size, given in zip(shape, x.shape, strict=False)):
                if self._model.declares_dynamic:
                    return None
                said = f"The file takes {name} only as {show(shape)}, and it is given {show(x.shape)}."
                return replace(step_here("input", said), advice="Declare that axis dynamic in the export.")
        return None

    def _conversion(self, request: Request, expected: Results) -> Step | None:
        """The step that made the first wrong file out of a right one."""
        version = self.version
        while parent := version.parent:
            with suppress(Exception):
                outputs = parent.run(RuntimeSession(str(parent.copy)), request.feed)
                if self._matches(parent, request, expected, [outputs[x] for x in request.got or self._model.outputs]):
                    return self._step_to(version, parent)
            version = parent
        return None

    def _step_to(self, version: Version, parent: Version) -> Step:
        step, module = version.step, self._model.module
        if version.file.floor is QUANTIZED and parent.file.floor is not QUANTIZED:
            return replace(step, detail=f"{step.detail} {_QUANTIZED}")
        if (name := changed_weight(version.copy, module)) and not changed_weight(parent.copy, module):
            detail = f"{step.detail} After that step, the weight {name} is not the model's."
            return replace(step, detail=detail, advice="Check what that step writes.")
        return step


def _as_expected(got: Sequence[Tensor], expected: Results) -> Results:
    """A file may give its floats, or its integers, in another width than the model does."""
    results = labelled(list(got))
    for label in results.keys() & expected.keys():
        if results[label].is_floating_point() == expected[label].is_floating_point():
            results[label] = results[label].to(expected[label].dtype)
    return results
