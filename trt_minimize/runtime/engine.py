"""A cut, lowered by a backend and callable on the program's own values."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.backends.base import Backend, Lowered, Source
from trt_minimize.backends.generic import Eager
from trt_minimize.errors import InvalidTrial
from trt_minimize.executor.reply import counters
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.functional import split_ops
from trt_minimize.graph.ir import to_module
from trt_minimize.graph.layout import copied, identical
from trt_minimize.graph.precision import Dtypes, clamp_extreme
from trt_minimize.graph.program import Program, Reader, boxed
from trt_minimize.graph.shapes import opt_shape, resized
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.store.log import digest

Builds = dict[Hashable, Lowered | BaseException]  # by the signature of the inputs


@dataclass(frozen=True, eq=False)
class Lowering:
    """How one hunt's cuts are lowered."""

    program: Program
    backend: Backend
    cuda_graphs: str | None = None
    shared: dict[str, Builds] | None = None  # if given, equal cuts are built once

    @cached_property
    def plan(self) -> Dtypes:
        return Dtypes(self.program)


class Engine:
    """Takes and gives tensors in the dtypes that were recorded, whatever the lowered side computes in.

    It is built on first use, and again for each set of inputs that the earlier builds do not fit.
    """

    def __init__(self, lowering: Lowering, cut: Cut, variant: Variant = PLAIN, constants: Reader | None = None) -> None:
        self._program = program = lowering.program
        numbers = {name for name in cut.graph.inputs if program.values[cut.source(name)].number}
        computed = tuple(name for name in cut.graph.outputs if name not in numbers)  # those are written into the graph
        self.cut = cut = replace(cut, graph=replace(cut.graph, outputs=computed))
        self._variant, self._constants = variant, constants or program.reader(program.calls[0])
        self._backend = Eager() if variant.eager else lowering.backend
        self._cuda_graphs = None if variant.uncaptured or variant.eager else lowering.cuda_graphs
        self._typed = (lowering.plan if variant == PLAIN else Dtypes(program, variant)).apply(cut)
        self._values = {name: program.values[cut.source(name)] for name in cut.graph.inputs}
        self._tensors = [name for name, value in self._values.items() if not value.number]
        self._built: Builds = {} if lowering.shared is None else lowering.shared.setdefault(self._digest(), {})
        self._dynamic = not variant.static and any(value.dynamic for value in self._values.values())
        # Whether a size that is dynamic in the model is fixed here.
        self.static = not cut.whole and any(value.data_dependent for value in self._values.values())

    @property
    def compiled(self) -> bool:
        """Whether the backend took any of the cut."""
        return any(isinstance(built, Lowered) and built.compiled for built in self._built.values())

    def left(self) -> set[str]:
        """The nodes that the backend has left to PyTorch, in whole or in part."""
        names = {node.name for node in self.cut.graph.nodes if node.name in self._program.nodes}
        builds = [built for built in self._built.values() if isinstance(built, Lowered)]
        return {name for name in names if any(not built.compiled or name in built.left for built in builds)}

    def inputs(self, read: Reader) -> dict[str, Tensor]:
        return {name: read(self.cut.source(name)) for name in self._values}

    def __call__(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """Every value that the cut gives.

        No real build is made for a fixed size of 0, so where the data makes one, PyTorch runs the cut.
        """
        empty = any(value.data_dependent and not inputs[name].numel() for name, value in self._values.items())
        run = self.source(inputs).module if empty else self.build(inputs).run
        results = run(*(arguments := self.arguments(inputs)))
        for name, given in zip(self._tensors, arguments, strict=True) if self._program.original else ():
            if given.dtype != inputs[name].dtype and not identical(given, self._cast(name, inputs[name])):
                inputs[name].copy_(given)  # the graph has written to the copy that the cast made
        return self.named(results)

    def arguments(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        """With the same strides in every call, except the model's own inputs in a cut of its original graph."""
        as_given = self._program.graph.inputs if self._program.original else ()
        cast = ((name, self._cast(name, inputs[name])) for name in self._tensors)
        return [
            tensor if name in as_given else tensor.flatten().contiguous().view(tensor.shape) for name, tensor in cast
        ]

    def named(self, results: Any) -> dict[str, Any]:
        results = results if isinstance(results, tuple | list) else [results]
        names = self.cut.graph.outputs
        if len(results) != len(names):
            raise RuntimeError(f"the lowered graph returned {len(results)} outputs where {len(names)} were expected")
        found = {}
        for name, result in zip(names, results, strict=True):
            if (value := self._program.values.get(self.cut.source(name))) is None:
                continue
            lowered = (
                self._typed.edges.get(name),
                self._backend.traits.rounding if value.dtype.is_floating_point else None,
            )
            if value.number or (isinstance(result, Tensor) and result.dtype in lowered):
                result = torch.as_tensor(boxed(result)).to(value.dtype)
            found[name] = result.reshape(()) if value.number else result
        return found | {copy: found[original] for copy, original in self.cut.copies.items()}

    def build(self, inputs: dict[str, Tensor]) -> Lowered:
        signature = self._signature(inputs)
        if signature not in self._built:
            try:
                counters.builds += 1
                source = self.source(inputs)
                self._built[signature] = self._backend.lower(source, dict(self._variant.options), self._cuda_graphs)
            except InvalidTrial as error:
                if self._dynamic and not self.cut.whole:
                    self._dynamic, self.static = False, True
                    return self.build(inputs)
                self._built[signature] = error
            except (Exception, SystemExit) as error:
                self._built[signature] = error
        if isinstance(built := self._built[signature], BaseException):
            raise built
        return built

    def source(self, inputs: dict[str, Tensor]) -> Source:
        """A new graph for the backend, with the numbers among `inputs` written into it."""
        numbers = {name: inputs[name].item() for name, value in self._values.items() if value.number}
        graph = self._typed.graph.with_literals(numbers)
        constants = {name: self._constant(name) for name in graph.constants}
        examples, dynamic = copied(self.arguments(inputs)), []
        if self._dynamic:
            for at, name in enumerate(self._tensors):
                if bounds := self._values[name].dynamic:
                    examples[at] = resized(examples[at], opt_shape(examples[at].shape, bounds))
                dynamic.append({dim: (low, high) for dim, (low, _, high) in bounds.items()})
        module = to_module(graph, constants, unwrap=self._backend.unwraps)
        source = Source(module, examples, dynamic, partial=not self.cut.whole, origins=self._program.origins)
        if self._dynamic and not self.cut.whole and not source.stays_dynamic():
            raise InvalidTrial("export fixed a dynamic size")
        if self._variant.decompose:
            split = split_ops(source.exported, self._variant.decompose)
            source = replace(source, module=split.module(check_guards=False))
        return source

    def _constant(self, name: str) -> Tensor:
        """Which op a backend is given can depend on whether a weight is a parameter that requires a gradient."""
        tensor = self._cast(name, self._constants(source := self.cut.source(name)))
        if source in self._program.parameters and self._backend.keeps_parameters:
            return nn.Parameter(tensor, self._program.parameters[source])
        return tensor

    def _cast(self, name: str, tensor: Tensor) -> Tensor:
        dtype = self._typed.edges.get(name, tensor.dtype)
        narrowed: Tensor = clamp_extreme(dtype, tensor)
        return narrowed.to(dtype)

    def _digest(self) -> str:
        """Equal for cuts that differ only in the names of their inputs and nodes."""
        dtypes = [self._typed.edges.get(name) for name in self._values]
        return digest([self._typed.graph.numbered(), list(self._values.values()), dtypes])

    def _signature(self, inputs: dict[str, Tensor]) -> Hashable:
        def fixed(name: str) -> Hashable:
            value, tensor = self._values[name], inputs[name]
            if value.number:
                return tensor.item()
            return tuple(None if self._dynamic and dim in value.dynamic else n for dim, n in enumerate(tensor.shape))

        return tuple(map(fixed, self._values))
