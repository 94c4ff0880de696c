"""A model that is lowered but for some nodes. `--fix` verifies this very object, and `apply_fix` returns it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from trt_minimize.graph import cuts
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.ir import GETITEM, Node, Ref, execute, preferring
from trt_minimize.graph.program import Program, Reader, boxed
from trt_minimize.report.model import Changes
from trt_minimize.runtime.engine import Engine, Lowering
from trt_minimize.settings import PLAIN, Variant


def variant_of(program: Program, changes: Changes) -> Variant:
    options = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in changes.options.items())
    widen = with_elements(program, changes.fp32_nodes)
    return Variant(options, tuple(changes.decompose), widen, frozenset(changes.unquantized_nodes))


def with_elements(program: Program, names: Collection[str]) -> frozenset[str]:
    """`names` and their `getitem`s, which reports leave out."""
    elements = (node.name for node in program.graph.nodes if node.op == GETITEM and node.operands[0] in names)
    return frozenset(names).union(elements)


def _read_only_among(program: Program, nodes: list[Node]) -> set[str]:
    """The values of `nodes` that need not outlast them. In the original graph, a later cut may take a view of any."""
    inside = set() if program.original else {node.name for node in nodes} - program.helpers
    return {name for name in inside.difference(program.graph.outputs) if inside.issuperset(program.users[name])}


class Hybrid:
    """It keeps the model's state, and writes to the inputs that the model writes to."""

    def __init__(
        self,
        lowering: Lowering,
        fallback: Collection[str] = (),
        variant: Variant = PLAIN,
        weights: Reader | None = None,
        keeps_weights: bool = True,
    ) -> None:
        """Unless it `keeps_weights`, those that PyTorch reads are loaded for each use, which is slow but small."""
        self._keeps_weights = keeps_weights
        self._program = program = lowering.program
        self._weights, self._fallback = weights or program.weight, frozenset(fallback)
        self.state = {name: self._weights(name).clone() for name in program.state}
        self._constants: dict[str, Tensor] = {}  # those that PyTorch reads, and those that a step has computed
        self._steps: list[tuple[Engine | None, list[Node]]] = []
        for stage in cuts.stages(program, self._fallback) if fallback or program.original else ():
            cut = stage.cut(program) if fallback else replace(stage.cut(program), whole=True)
            engine = Engine(lowering, cut, variant, self._constant) if stage.lowered and cut.graph.outputs else None
            self._steps.append((engine, cuts.nodes_to_run(program, stage.fallback)))
        if self._steps:
            self._steps.append((None, cuts.returned_sizes(program)))
        else:
            self._steps.append((Engine(lowering, cuts.whole(program), variant, self._constant), []))
        self._temporary = {name for _, nodes in self._steps for name in _read_only_among(program, nodes)}

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The model's results, flat."""
        program = self._program
        values = {name: boxed(inputs[name]) for name in program.graph.inputs if name not in self.state} | self.state
        read = preferring(values, self._kept_constant if self._keeps_weights else self._constant)
        for engine, nodes in self._steps:
            got = engine(engine.inputs(read)) if engine else {}
            for output, name in engine.cut.overwrites.items() if engine else ():
                values[name].copy_(got.pop(output))
            values |= got
            with exactly():  # as in the search: TF32 would undo what a fallback is for
                computed = (each for each in execute(nodes, program.unboxed(read)) if each[0] not in self._temporary)
                values |= {name: boxed(x) for name, x in computed if name in self._fallback or name not in values}
            self._constants |= {name: values[name] for name in program.constants & values.keys()}
        results = [program.unboxed(read)(leaf.name) if isinstance(leaf, Ref) else leaf for leaf in program.results]
        written = {target: read(output).clone() for target, output in program.mutations.items()}
        for target, value in written.items():
            if target in self.state:
                self.state[target] = value
            else:
                values[target].copy_(value)
        return results

    def bare_call(self, inputs: Mapping[str, Any]) -> Callable[[], Any] | None:
        """A call of the backend's build alone, with `inputs` cast beforehand. None if the model is more than that."""
        engine = self._steps[0][0]
        if engine is None or len(self._steps) > 1 or self._program.mutations or self.state:
            return None
        given = engine.inputs(lambda name: boxed(inputs[name]))
        return partial(engine.build(given).run, *engine.arguments(given))

    @property
    def written(self) -> list[str]:
        """The inputs that a call may write to."""
        program = self._program
        return [
            n for n in program.graph.inputs if n not in self.state and (n in program.mutations or n in program.bases)
        ]

    @property
    def compiled(self) -> bool:
        return any(engine.compiled and engine.cut.graph.nodes for engine, _ in self._steps if engine)

    def in_pytorch(self) -> set[str]:
        """The nodes that PyTorch runs, by our choice or the backend's. Known after the first call."""
        left = set(self._fallback)
        for engine, _ in self._steps:
            left |= engine.left() if engine else set()
        return set(self._program.listed(left))

    def _constant(self, name: str) -> Tensor:
        return preferring(self.state, preferring(self._constants, self._weights))(name)  # type: ignore[no-any-return]

    def _kept_constant(self, name: str) -> Tensor:
        return self._constants.setdefault(name, self._constant(name))
