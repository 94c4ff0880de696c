"""The user's graph as they have it: with its in-place writes, its regions, and its inputs' strides and sharing.

It is searched when the functional form does not fail as the real build does. Nothing of it is recorded: one run in
PyTorch shows which values share memory and which nodes write to it, and trials run the rest of the model live.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from trt_minimize.graph.capture import Capture, Origin
from trt_minimize.graph.functional import STATISTICS
from trt_minimize.graph.ir import GETITEM, LAYOUT, Graph, Node, Ref, call, execute, refs
from trt_minimize.graph.layout import storage_of
from trt_minimize.graph.program import Call, Program, Reader, Value, boxed
from trt_minimize.graph.record import assemble, exactly
from trt_minimize.graph.shapes import Symbols
from trt_minimize.settings import Settings
from trt_minimize.torch_private import version


def original_program(
    model: Capture,
    inputs: Mapping[str, Any],
    weights: Reader,
    symbols: Symbols,
    calls: Sequence[Call],
    settings: Settings,
    folder: Path,
) -> Program:
    """`inputs` are those of the first call, and `weights` reads a copy of each weight by its path."""
    effects = _Effects()

    def read(name: str) -> Any:
        return effects.note(name, inputs[name] if name in inputs else weights(model.weights[name]))

    for name in (*model.graph.inputs, *(name for name in model.graph.outputs if name in model.weights)):
        read(name)
    with exactly():
        for _ in execute(model.graph.nodes, read, effects.run):
            pass

    written = {base for bases in effects.writes.values() for base in bases}
    bases = {name: base for name, base in effects.bases.items() if base in written}
    strided = [name for name in model.graph.inputs if not effects.values[name].contiguous and name not in bases]
    layouts = [Node(f"{name}_as_given", LAYOUT, (Ref(name),)) for name in strided]
    renamed = {name: Ref(target) for name, target in effects.in_place.items()}
    readers = renamed | {node.operands[0]: Ref(node.name) for node in layouts}
    nodes = [*layouts, *(node.substituted(readers) for node in model.graph.nodes)]
    results = tuple(renamed.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf for leaf in model.results)
    # A view that is only returned shows every write to its base, so it is taken last.
    last = {*refs(results)}.intersection(n for n in bases if bases[n] != n).difference(*(n.operands for n in nodes))
    nodes.sort(key=lambda node: node.name in last)

    state = tuple(name for name in model.weights if name in bases)
    constants = tuple(name for name in model.weights if name in effects.values and name not in bases)
    own = {node.name: node.operands[0] for node in layouts}
    model = replace(
        model,
        graph=Graph((*model.graph.inputs, *state), constants, tuple(nodes), refs(results)),
        results=results,
        state=state,
        origins=model.origins | {name: Origin(source, "", None) for name, source in own.items()},
        examples=model.examples | {name: model.examples[source] for name, source in own.items()},
    )
    values = effects.values | {name: effects.values[source] for name, source in own.items()}
    program = assemble(model, values, symbols, calls, settings, folder)
    return replace(program, original=True, bases=bases, writes=effects.writes)


class _Effects:
    """Watches a run of the graph."""

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.bases: dict[str, str] = {}  # a value -> the first value that had its memory
        self.writes: dict[str, tuple[str, ...]] = {}  # a node -> the bases that it overwrites
        self.in_place: dict[str, str] = {}  # a node -> the operand that it overwrites and returns
        self._owners: dict[Hashable, str] = {}

    def note(self, name: str, value: Any) -> Any:
        if isinstance(boxed(value), Tensor):
            self.values[name] = Value.of(value)
        if isinstance(value, Tensor):
            self.bases[name] = self._owners.setdefault(storage_of(value), name)
        return value

    def run(self, node: Node, read: Callable[[str], Any]) -> Any:
        tensors = {name: tensor for name in node.operands if isinstance(tensor := read(name), Tensor)}
        before = {name: version(tensor) for name, tensor in tensors.items()}
        value = self.note(node.name, call(node, read))
        changed = [name for name, tensor in tensors.items() if version(tensor) != before[name]]
        if node.op in STATISTICS and node.args[5]:
            changed = list(refs(node.args[3:5]))
        if changed:
            self.writes[node.name] = tuple(dict.fromkeys(self.bases[name] for name in changed))
            for name in (name for name in changed if tensors[name] is value):
                self.in_place[node.name] = self.in_place.get(name, name)
        if node.op == GETITEM and node.operands[0] in self.writes:  # taking it again would repeat the write
            self.bases[node.name] = node.name
        elif isinstance(value, tuple | list) and not changed and node.is_aliasing:
            self.bases[node.name] = self.bases[node.operands[0]]
        return value
