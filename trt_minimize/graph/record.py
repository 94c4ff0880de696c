"""Run the functional graph in PyTorch, one call at a time, and keep every value for the trials to start from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare, lowest
from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.graph.capture import DTYPES, Capture
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.ir import GETITEM, RESHAPE, Node, call, execute, leaves, quantization_is_simulated
from trt_minimize.graph.layout import storage_of
from trt_minimize.graph.program import Call, Program, Reader, Value, boxed, constant_values
from trt_minimize.graph.ranges import RangeCheck
from trt_minimize.graph.shapes import Symbols
from trt_minimize.settings import Settings
from trt_minimize.store.tensors import TensorStore

Inputs = Mapping[str, Any]
_MOST_BYTES, _FEWEST_CALLS, _MOST_CALLS = 4 * 2**30, 2, 16  # of the calls whose values are all stored


def store_weights(model: Capture, folder: Path, device: torch.device) -> Capture:
    """Put the weights where a `Program` in `folder` reads them. The result no longer holds them in memory."""
    store = TensorStore(folder / "weights", device)
    for name, path in model.weights.items():
        if path not in store:
            store.put(path, model.tensors[path], on_cpu=name in model.on_cpu)
    return replace(model, tensors={})


def record(
    model: Capture,
    inputs_of: Callable[[Call], Inputs],
    weights: Reader,
    symbols: Symbols,
    calls: Sequence[Call],
    settings: Settings,
    folder: Path | None,
    for_cuts: bool = True,
) -> Program:
    """`weights` reads each weight by its path. With no `folder`, the values are looked at and not kept.

    Of a call for which there is no room, only the inputs and outputs are stored. Unless it is `for_cuts`, that goes
    for every call, and no value is checked against the range of the precision.
    """
    recorder = _Recorder(model, weights, settings, folder, for_cuts)
    done, stored, state = set(), set[int](), dict[str, Tensor]()
    for each in calls:
        if each.fresh:
            state = {name: weights(model.weights[name]) for name in model.state}
        if each.values not in done:
            done.add(each.values)
            if for_cuts and len(stored) < recorder.room():
                stored.add(each.values)
            state = recorder.run(each, {**inputs_of(each), **state}, stores_all=each.values in stored)
    lost = recorder.ranges.lost() if recorder.ranges else set()
    values = {name: replace(value, representable=name not in lost) for name, value in recorder.values.items()}
    nodes = tuple(replace(n, op=RESHAPE) if n.name in recorder.reshapes else n for n in model.graph.nodes)
    model = replace(model, graph=replace(model.graph, nodes=nodes))
    program = assemble(model, values, symbols, calls, settings, folder or Path())
    return replace(program, stored=frozenset(stored), room=recorder.room())


def assemble(
    model: Capture,
    values: Mapping[str, Value],
    symbols: Symbols,
    calls: Sequence[Call],
    settings: Settings,
    folder: Path,
) -> Program:
    return Program(
        graph=model.graph,
        values={
            name: replace(
                value,
                dynamic=symbols.bounds(model.examples.get(name)),
                data_dependent=symbols.depends_on_data(model.examples.get(name)),
            )
            for name, value in values.items()
        },
        origins=model.origins,
        weights=model.weights,
        parameters=model.parameters,
        state=model.state,
        results=model.results,
        mutations=model.mutations,
        calls=tuple(calls),
        folder=folder,
        device=torch.device(settings.device or "cpu"),
        precision=DTYPES.get(settings.precision or ""),
        unquantized=settings.reference == "float",
    )


class _Recorder:
    def __init__(
        self, model: Capture, weights: Reader, settings: Settings, folder: Path | None, for_cuts: bool
    ) -> None:
        self.ranges = RangeCheck(DTYPES[settings.precision]) if settings.precision and for_cuts else None
        self.values: dict[str, Value] = {}
        self.reshapes: set[str] = set()  # views that the strides on the device of export allowed, and ours do not
        self._model, self._weights, self._folder = model, weights, folder
        self._device = torch.device(settings.device or "cpu")
        self._constants = constant_values(model.graph)
        self._ends = {*model.graph.inputs, *model.graph.outputs}
        self._checked: RangeCheck | None = None
        self._stores_all = False
        self._in_float = settings.reference == "float"

    def room(self) -> int:
        """For how many calls all values may be stored, to judge by the first."""
        size = sum(value.nbytes for name, value in self.values.items() if name not in self._constants)
        return min(max(_MOST_BYTES // max(size, 1), _FEWEST_CALLS), _MOST_CALLS)

    def run(self, each: Call, inputs: Inputs, stores_all: bool) -> dict[str, Tensor]:
        """Returns the state after the call."""
        model, self._stores_all = self._model, stores_all
        self._checked = None if each.varied else self.ranges
        inputs = {name: x.contiguous() if isinstance(x, Tensor) else x for name, x in inputs.items()}
        for name, value in inputs.items():
            self._keep(each, name, value)

        def read(name: str) -> Any:
            if name in inputs:
                return inputs[name]
            self._keep(each, name, weight := self._weights(model.weights[name]).contiguous())
            return weight

        state = {name: inputs[name] for name in model.state}
        unread = {name: read(name) for name in model.graph.outputs if name in inputs or name in model.weights}
        with exactly():
            for values in (unread.items(), execute(model.graph.nodes, read, self._call)):
                for name, value in values:
                    self._keep(each, name, value)
                    state |= {target: value for target in state if model.mutations.get(target) == name}
        return state

    def _keep(self, each: Call, name: str, value: Any) -> None:
        tensor = boxed(value)
        if not isinstance(tensor, Tensor) or (name in self.values and name in self._constants):
            return
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise InputError(f"{name} is a sparse, nested or quantized tensor. Only dense tensors can be recorded.")
        self.values.setdefault(name, Value.of(value))
        if self._checked and tensor is value:
            self._checked.see_value(name, tensor)
        is_wanted = self._stores_all or name in self._ends or name in self._constants
        if self._folder and is_wanted and name not in self._model.graph.constants:
            place = "constants" if name in self._constants else f"values-{each.values}"
            TensorStore(self._folder / place, self._device)[name] = tensor

    def _call(self, node: Node, read: Callable[[str], Any]) -> Any:
        if self._in_float and quantization_is_simulated(node.op):
            return read(node.operands[0])
        origin = self._model.origins[node.name]
        where = f"{origin.name} ({node.op}{f', {origin.source}' if origin.source else ''})"
        try:
            value = call(node, read)
            again = call(node, read) if _may_be_random(node) else value
        except torch.OutOfMemoryError as error:
            raise Inconclusive(f"PyTorch itself ran out of memory at {where}.") from error
        except Exception as error:
            raise RuntimeError(f"{where} raised {summarize(error)}") from error
        if again is not value and not _same(self._used(node, value), self._used(node, again)):
            raise random_reference(where)
        if node.is_view and storage_of(value) != storage_of(read(node.operands[0])):
            self.reshapes.add(node.name)
        if self._checked:
            self._checked.see_call(node, read, value)
        return value

    def _used(self, node: Node, value: Any) -> list[Any]:
        """The parts of a result that the graph reads. Attention kernels leave others uninitialised."""
        if not isinstance(value, tuple | list):
            return [value]
        return leaves(
            [value[n.args[1]] for n in self._model.graph.nodes if n.op == GETITEM and node.name in n.operands]
        )


def random_reference(what: str) -> Inconclusive:
    return Inconclusive(
        f"The reference is random: {what} gives PyTorch itself a different result on each run. "
        "Export or trace the model in eval mode, or pass the random values in as inputs."
    )


def _may_be_random(node: Node) -> bool:
    if ":" in node.op:
        return False
    known = node.op.startswith(("aten.", "prims.")) or node.is_quantization
    return not known or node.has_tag(torch.Tag.nondeterministic_seeded)


def _same(first: list[Any], second: list[Any]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(compare(a, b, Rule(lowest(a.dtype), one_node=True)).ok for a, b in pairs if isinstance(a, Tensor))
