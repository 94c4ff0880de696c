"""The reference of a cut, or of the whole functional graph, from the values that were recorded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, lowest
from trt_minimize.errors import InvalidTrial, summarize
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.ir import call, execute
from trt_minimize.graph.precision import Dtypes
from trt_minimize.graph.program import Call, Program, Reader, boxed
from trt_minimize.judge.caller import run_reference
from trt_minimize.judge.parts import labelling, part_labels
from trt_minimize.judge.reference import Reference, RunNode, Trace, Values
from trt_minimize.settings import Settings


@dataclass(frozen=True)
class Recording:
    """A program's recorded values, with what decides how they are compared."""

    program: Program
    dtypes: Dtypes
    settings: Settings
    floor: torch.dtype | None = None  # a precision to which the backend lowers floats
    run_a: Callable[..., Any] | None = None  # the caller's own reference

    def reference(self, cut: Cut, each: Call, wanted: Iterable[str]) -> "CutReference":
        """For those of the cut's outputs that are `wanted`, labelled by their names."""
        names, chosen = dict.fromkeys(cut.graph.outputs), set(wanted)
        return CutReference(self, cut, each, {name: name for name in names if name in chosen})

    def reader(self, cut: Cut, each: Call) -> Reader:
        """The reference's inputs.

        A part of the model gets them rounded as the lowered side does, so that it is not blamed for the cast before
        it. A value that the cast destroys comes whole.
        """
        recorded = self.program.reader(each)
        if cut.whole or not self.program.precision:
            return recorded

        def rounded(name: str) -> Tensor:
            tensor, dtype = recorded(name), self.dtypes.dtype(name)
            assert dtype is not None
            return tensor.to(dtype).to(tensor.dtype) if self.program.values[name].representable else tensor

        return rounded


def run_cut(program: Program, cut: Cut, read: Reader, run_node: RunNode = call) -> dict[str, Tensor]:
    """The cut's outputs in PyTorch."""
    wanted = set(cut.graph.outputs)
    with exactly():
        values = execute(cut.graph.nodes, program.unboxed(read), run_node)
        found = {name: boxed(value) for name, value in values if name in wanted}
    return found | {name: read(name) for name in wanted - found.keys()}


class CutReference(Reference):
    def __init__(
        self, recording: Recording, cut: Cut, each: Call, names: Mapping[str, str], given: Values | None = None
    ) -> None:
        """`names` has the output of the cut for each label. `given` has results that the user's own model gave."""
        self._recording, self._program, self._cut, self._call, self._names = (
            recording,
            recording.program,
            cut,
            each,
            names,
        )
        self._read = recording.reader(cut, each)
        self._rules = recording.dtypes.rules(cut, recording.settings, recording.floor)
        self.is_whole = cut.whole
        self.is_one_product = not cut.whole and [node.is_contraction for node in cut.graph.nodes] == [True]
        self.results = self._expected(given or {})

    def rule(self, label: str) -> Rule:
        return self._rules[self._names[label]]

    def inputs(self) -> Iterable[Tensor]:
        return map(self._read, self._cut.graph.inputs)

    def lowered_dtype(self, name: str, value: Tensor) -> torch.dtype:
        return lowest(self._recording.floor, self._recording.dtypes.dtype(name), value.dtype)

    @property
    def trace(self) -> Trace:
        return self._trace

    @cached_property
    def _trace(self) -> Trace:
        nodes, values = self._cut.graph.nodes, self._program.values
        return Trace(nodes, self._names, lowest(*(values[node.name].dtype for node in nodes if node.name in values)))

    def name(self, label: str) -> str:
        name = self._names[label]
        return self._program.origins[name].name if name in self._program.origins else name

    def part_labels(self, label: str) -> Tensor | None:
        program = self._program
        if not (nodes := labelling(self._cut.graph, self._names[label], program.is_tensor)):
            return None
        varies = program.is_dynamic or any(value.data_dependent for value in program.values.values())
        return part_labels(nodes, program.unboxed(program.reader(self._call if varies else program.calls[0])))

    def _run(self, run_node: RunNode) -> Values:
        return self._labelled(run_cut(self._program, self._cut, self._read, run_node))

    def _labelled(self, values: Values) -> dict[str, Tensor]:
        return {label: values[name] for label, name in self._names.items()}

    def _expected(self, given: Values) -> Values:
        if run_a := self._recording.run_a:
            return self._labelled(run_reference(run_a, self._program, self._cut.graph, self._read))
        if self._cut.whole or not self._program.precision:
            return {label: given[label] if label in given else self._read(name) for label, name in self._names.items()}
        try:
            return self._run(call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InvalidTrial(f"PyTorch cannot run it on rounded inputs: {summarize(error)}") from error
