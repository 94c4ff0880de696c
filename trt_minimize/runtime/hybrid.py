"""A model with a fix applied, in one process. `--fix` verifies this very object, and `apply_fix` returns it."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from torch import Tensor

from trt_minimize.graph import cuts
from trt_minimize.graph.ir import Node, execute, preferring
from trt_minimize.graph.program import Program, Reader, boxed
from trt_minimize.report.model import Changes
from trt_minimize.runtime.engine import Engine
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.context import Context


def variant_of(program: Program, changes: Changes) -> Variant:
    options = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in changes.options.items())
    return Variant(options, tuple(changes.decompose), _with_elements(program, changes.fp32_nodes))


class Hybrid:
    def __init__(self, context: Context, changes: Changes) -> None:
        self._program = program = context.program
        self._constants: Reader = cache(program.reader(0))
        variant, held = variant_of(program, changes), _with_elements(program, changes.pytorch_nodes)
        self._held = held
        self._steps: list[tuple[Engine | None, list[Node]]] = []
        for stage in cuts.stages(program, held) if held else ():
            engine = context.engine(stage.cut(program), variant) if stage.lowered else None
            self._steps.append((engine, cuts.nodes_to_run(program, stage.held)))
        if held:
            self._steps.append((None, cuts.returned_sizes(program)))
        else:  # the verdict's own engine may still be there
            self._steps.append((context.engine(context.cut(None), variant, "whole" if variant == PLAIN else None), []))

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        program, values = self._program, dict(inputs)
        read = preferring(values, self._constants)
        for engine, nodes in self._steps:
            if engine:
                values |= engine(engine.inputs(read))
            values |= {name: boxed(value) for name, value in execute(nodes, program.unboxed(read))}
        return {name: read(name) for name in program.graph.outputs}

    def in_pytorch(self) -> set[str]:
        """The nodes that PyTorch runs, by our choice or the backend's. Known after the first call."""
        left = set(self._held)
        for engine, _ in self._steps:
            left |= engine.left() if engine else set()
        return set(self._program.listed(left))


def _with_elements(program: Program, names: Collection[str]) -> frozenset[str]:
    """`names` and the rest of their units. Reports leave out `getitem`, which goes with its producer."""
    return frozenset(name for unit in program.units if any(name in names for name in unit) for name in unit)
