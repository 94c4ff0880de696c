"""One graph of `torch.compile`: its reference, and a record for each set of weights with which it is kept."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from trt_minimize.frontend import saved_graph
from trt_minimize.frontend.dynamo_inputs import Signature, lifted
from trt_minimize.graph.layout import copied, identical, is_plain, storage_of, version_of
from trt_minimize.observe.frames import step_here
from trt_minimize.observe.journal import BuildRequest, Journal, Record, Step
from trt_minimize.observe.judging import LiveCriteria, narrowest_in
from trt_minimize.observe.keeping import Inputs, LiveCall, Results
from trt_minimize.observe.values import as_reference, op_imports, reference_inputs
from trt_minimize.observe.watch import Watch

_MOST_SETS = 4  # of weights that are stored for calls that went wrong

WeightFiles = dict[Hashable, str]  # by `_identity`; the graphs of a process share them


@dataclass
class _Case:
    record: Record
    place: Hashable  # the storages of its weights, and the Python values that are written into it
    versions: list[int | None]
    files: dict[int, str]
    checksums: list[float]


class GraphWatch(Watch):
    def __init__(
        self, journal: Journal, build: BuildRequest, module: fx.GraphModule, examples: Inputs, weight_files: WeightFiles
    ) -> None:
        """It takes its own copy of `module`, which the backend may change."""
        super().__init__(journal, build)
        self.module, self.attributes = lifted(module)
        self.signature = Signature(self.module, [*examples, *self.attributes], build.device)
        self.criteria = LiveCriteria(journal, build, narrowest_in(self.module), None)
        self.first = Record(build, imports=op_imports(self.module), nodes=len(self.signature.calls))
        self.step: Step | None = None  # how the build came about, if not afresh
        self._reference = as_reference(self.module, journal.settings)
        self._cases: list[_Case] = []
        self._weight_files = weight_files

    def lowers_to(self, rounding: torch.dtype | None) -> None:
        if rounding and rounding is not self.criteria.floor:
            self.criteria = LiveCriteria(self.journal, self.build, self.criteria.narrowest, rounding)

    def copies(self, inputs: Inputs) -> Inputs:
        """Parameters are too large to copy, unless the graph writes to them."""
        shared = self.signature.read_only_parameters
        copies = copied({at: x for at, x in enumerate(inputs) if isinstance(x, Tensor) and at not in shared})
        return [copies.get(at, x) for at, x in enumerate(inputs)]

    def reference(self, inputs: Inputs) -> Any:
        """Under freezing a graph calls the user's modules, which have buffers of their own."""
        buffers = {name: buffer.clone() for name, buffer in self._reference.named_buffers()}
        with reference_inputs(inputs, self.journal.settings) as given:
            if buffers:
                return torch.func.functional_call(self._reference, buffers, tuple(given))
            return self._reference(*given)

    def in_pytorch(self, inputs: Inputs) -> Any:
        return self.module(*inputs)

    def place(self, inputs: Inputs, before: Inputs, failed: bool) -> tuple[Record, Any]:
        """A call that matches is kept only with the weights that it had. Training would store a set for each step."""
        signature, arguments = self.signature, self.signature.arguments(before)
        place = signature.constants(inputs), *(_memory(inputs[at]) for at in signature.weights)
        versions = [version_of(inputs[at]) for at in signature.weights]
        cases = [case for case in self._cases if case.place == place]
        for case in cases:
            if self._holds(case, before) if failed else case.versions == versions:
                return case.record, arguments
        if failed:
            has_room = sum(bool(case.record.misses) for case in self._cases) < _MOST_SETS
        else:
            has_room = not cases and len(self._cases) < (self.journal.max_calls if self.journal.keeps_all else 1)
        if not has_room:
            return (cases or self._cases)[-1 if failed else 0].record, None
        record = self.first if not self._cases else self.first.sibling()
        self._cases.append(case := _Case(record, place, versions, {}, self._checksums()))
        with self.journal.guarding(self.build.label, needed=self.journal.keeps_all):
            case.files = {at: self._weight_file(inputs[at], before[at], failed) for at in signature.weights}
            with self.journal.storing(self.journal.new_file("graph", ".pt")) as path:
                saved_graph.save(signature.described(before, case.files), path)
            record.model = path.name
        return record, arguments

    def suspect(self, call: LiveCall, expected: Results) -> tuple[Step | None, bool]:
        first = self._cases[0]
        if call.record is first.record:
            return self.step, False
        if self.signature.constants(call.inputs) != first.place[0]:  # type: ignore[index]
            return step_here("guard", "The graph was reused for a Python number that it was not built for."), False
        return step_here("weights"), False

    def _holds(self, case: _Case, before: Inputs) -> bool:
        """A write through `.data` or under `inference_mode` leaves no trace but the values."""
        same_modules = case.checksums == self._checksums()
        return same_modules and all(self._is_stored(before[at], file) for at, file in case.files.items())

    def _checksums(self) -> list[float]:
        """Of the weights that are saved inside the graph."""
        return [float(weight.double().nan_to_num().sum()) for weight in self.module.state_dict().values()]

    def _is_stored(self, value: Tensor, file: str) -> bool:
        return identical(torch.load(self.journal.folder / file, weights_only=False), value)

    def _weight_file(self, live: Tensor, value: Tensor, exact: bool) -> str:
        files, key = self._weight_files, (_memory(live), version_of(live))
        if key not in files or (exact and not self._is_stored(value, files[key])):
            is_part = is_plain(value) and value.untyped_storage().nbytes() > value.nbytes
            with torch.inference_mode(False):
                alone = value.detach().clone() if is_part or value.is_inference() else value.detach()
            with self.journal.storing(self.journal.new_file("weight", ".pt")) as path:
                torch.save(nn.Parameter(alone, live.requires_grad) if isinstance(live, nn.Parameter) else alone, path)
            files[key] = path.name
        return files[key]


def _memory(tensor: Tensor) -> Hashable:
    if not is_plain(tensor):
        return id(tensor)
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
