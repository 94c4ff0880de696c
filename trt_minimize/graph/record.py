"""Run the model in PyTorch, one sample at a time, and keep every value. This run is the reference."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare, lowest
from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.graph.capture import Capture
from trt_minimize.graph.ir import GETITEM, RESHAPE, Node, Ref, call, dtype_name, execute, leaves
from trt_minimize.graph.program import Program, Value, boxed, constant_values, sample_shelf
from trt_minimize.graph.ranges import RangeCheck
from trt_minimize.graph.shapes import Symbols, show
from trt_minimize.settings import Settings
from trt_minimize.store.tensors import TensorStore

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
Inputs = Mapping[str, Tensor]


@contextmanager
def exactly() -> Iterator[None]:
    """Run PyTorch without autograd and without TF32, which cuDNN uses by default."""
    controls: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]  # type: ignore[attr-defined]
    before = [control.fp32_precision for control in controls]
    try:
        for control in controls:
            control.fp32_precision = "ieee"
        with torch.no_grad():
            yield
    finally:
        for control, precision in zip(controls, before, strict=True):
            control.fp32_precision = precision


def record(model: Capture, samples: Iterable[tuple[str, Inputs]], settings: Settings, folder: Path) -> Program:
    device = torch.device(settings.device or "cpu")
    precision = _DTYPES.get(settings.precision or "")
    recorder = _Recorder(model, precision, device, folder)
    symbols = Symbols(model, settings.profile)
    names = []
    for index, (name, inputs) in enumerate(samples):
        inputs = {**inputs, **model.state}
        symbols.admit(name, {key: tuple(tensor.shape) for key, tensor in inputs.items()})
        recorder.run(name, inputs, sample_shelf(index))
        if settings.cuda_graphs:
            recorder.run_twin(name, inputs, sample_shelf(index, twin=True))
        names.append(name)
    lost = recorder.holding.lost() if recorder.holding else set()
    values = {
        name: replace(
            value,
            holdable=name not in lost,
            dynamic=symbols.bounds(model.examples[name]),
            data_dependent=symbols.depends_on_data(model.examples[name]),
        )
        for name, value in recorder.values.items()
    }
    nodes = tuple(replace(n, op=RESHAPE) if n.name in recorder.reshapes else n for n in model.graph.nodes)
    graph = replace(model.graph, nodes=nodes)
    return Program(graph, values, model.origins, tuple(names), folder, device, precision)


def inspect_reference(program: Program) -> list[str]:
    """Notes on weak reference outputs. Raises `Inconclusive` if a match with them would show nothing."""
    notes, usable = [], False
    for name in dict.fromkeys(program.graph.outputs):
        flaws = {_flaw(program.reader(sample)(name)) for sample in range(len(program.samples))}
        usable |= bool(flaws & {None, "partly NaN"})
        if None not in flaws:
            notes.append(f"PyTorch's own output {name!r} is {' or '.join(sorted(map(str, flaws)))}.")
    if not usable:
        said = " ".join(notes) or "The model returns no tensor."
        raise Inconclusive(f"{said} There is no reference to compare with: check the weights and the inputs.")
    return notes


def _flaw(output: Tensor) -> str | None:
    if output.numel() == 0:
        return "empty"
    if not output.is_floating_point():
        return None
    if not output.float().isfinite().any():
        return "all NaN or inf"
    if not output.double().nan_to_num().any():
        return "all zeros"
    return "partly NaN" if output.isnan().any() else None


class _Recorder:
    def __init__(self, model: Capture, precision: torch.dtype | None, device: torch.device, folder: Path) -> None:
        self.holding = RangeCheck(precision) if precision else None
        self.values: dict[str, Value] = {}
        self.reshapes: set[str] = set()  # views that the strides on the device of export allowed, and ours do not
        self._model, self._device, self._folder = model, device, folder
        self._constants = constant_values(model.graph)
        self._constant_shelf = TensorStore(folder / "constants", device)
        for name, weight in model.weights.items():
            self._note(name, weight.contiguous())
            self._constant_shelf.put(name, weight, on_cpu=name in model.on_cpu)

    def run(self, sample: str, inputs: Inputs, shelf_name: str) -> None:
        shelf = TensorStore(self._folder / shelf_name, self._device)
        for name, tensor in inputs.items():
            number = not isinstance(self._model.examples[name], Tensor)
            self._note(name, tensor.item() if number else tensor.contiguous())
            shelf.put(name, tensor, on_cpu=name in self._model.on_cpu)

        def read(name: str) -> Any:
            tensor = (shelf if name in inputs else self._constant_shelf)[name]
            return tensor.item() if self.values[name].number else tensor

        with exactly():
            for name, value in execute(self._model.graph.nodes, read, lambda n, r: self._call(sample, n, r)):
                known = name in self.values
                if not isinstance(boxed(value), Tensor) or (known and name in self._constants):
                    continue
                self._note(name, value)
                (self._constant_shelf if name in self._constants else shelf)[name] = boxed(value)

    def run_twin(self, sample: str, inputs: Inputs, shelf_name: str) -> None:
        """Record other inputs of the same shapes, for a CUDA graph to be captured on. They are never judged."""
        holding, self.holding = self.holding, None
        scaled = {name: x * 0.75 if x.is_floating_point() else x for name, x in inputs.items()}
        try:
            self.run(sample, {name: x.roll(1) for name, x in scaled.items()}, shelf_name)
        except InputError:  # the order of the elements matters to this model
            self.run(sample, scaled, shelf_name)
        self.holding = holding

    def _note(self, name: str, value: Any) -> None:
        tensor = boxed(value)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise InputError(f"{name} is a sparse, nested or quantized tensor. Only dense tensors can be recorded.")
        dense = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        self.values.setdefault(
            name, Value(tensor.dtype, tuple(tensor.shape), tensor.is_contiguous(), dense, tensor is not value)
        )
        if self.holding and tensor is value:
            self.holding.see_value(name, tensor)

    def _call(self, sample: str, node: Node, read: Callable[[str], Any]) -> Any:
        origin = self._model.origins[node.name]
        where = f"{origin.name} ({node.op}{f', {origin.source}' if origin.source else ''})"
        try:
            value = call(node, read)
            again = call(node, read) if _may_be_random(node) else value
            if isinstance(value, Tensor) and value.is_cuda:
                torch.cuda.synchronize(value.device)  # so that a failing kernel is put down to its own node
        except torch.OutOfMemoryError as error:
            raise Inconclusive(f"PyTorch itself ran out of memory at {where}.") from error
        except Exception as error:
            operands = [read(leaf.name) for leaf in leaves(node.args) if isinstance(leaf, Ref)]
            given = ", ".join(f"{dtype_name(x.dtype)}{show(x.shape)}" for x in operands if isinstance(x, Tensor))
            raise InputError(
                f"{sample}: PyTorch itself cannot run the model on these inputs.\n"
                f"{where} was given {given or 'no tensor'} and raised {summarize(error)}"
            ) from error
        if again is not value and not _same(self._used(node, value), self._used(node, again)):
            raise Inconclusive(
                f"The reference is random: {where} gives PyTorch itself a different result on each run. "
                "Export or trace the model in eval mode, or pass the random values in as inputs."
            )
        if node.is_view and not _shares_memory(value, read(node.operands[0])):
            self.reshapes.add(node.name)
        if self.holding:
            self.holding.see_call(node, read, value)
        return value

    def _used(self, node: Node, value: Any) -> list[Any]:
        """The parts of a result that the graph reads. Attention kernels leave others uninitialised."""
        if not isinstance(value, tuple | list):
            return [value]
        return leaves(
            [value[n.args[1]] for n in self._model.graph.nodes if n.op == GETITEM and node.name in n.operands]
        )


def _may_be_random(node: Node) -> bool:
    if ":" in node.op:
        return False
    known = node.op.startswith(("aten.", "prims."))
    return not known or node.has_tag(torch.Tag.nondeterministic_seeded)


def _same(first: list[Any], second: list[Any]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(compare(a, b, Rule(lowest(a.dtype), one_node=True)).ok for a, b in pairs if isinstance(a, Tensor))


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
