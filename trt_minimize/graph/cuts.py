"""Cutting a set of nodes out of a program, as a graph that can be lowered by itself."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from trt_minimize.graph.capture import ASSERTS
from trt_minimize.graph.ir import RESHAPE, Graph, Node, Ref
from trt_minimize.graph.program import Program

_COPIES = ("aten.clone.", "aten.alias.", "aten.detach.", "aten.contiguous.", "aten.dropout.")
_FIXED_LAYOUT = ("aten.linear.", "aten.mm.", "aten.bmm.", "aten.addmm.", "aten.layer_norm.", "aten.contiguous.")


@dataclass(frozen=True, eq=False)
class Cut:
    """A graph whose inputs and constants are values of the program."""

    graph: Graph
    renamed: Mapping[str, str] = field(default_factory=dict)  # a name here -> the program's, where they differ
    copies: Mapping[str, str] = field(default_factory=dict)  # a value needed outside -> the output that equals it
    whole: bool = False
    overwrites: Mapping[str, str] = field(default_factory=dict)  # an output -> the input whose new value it is

    def source(self, name: str) -> str:
        return self.renamed.get(name, name)


def whole(program: Program) -> Cut:
    """The model as the user would compile it."""
    return Cut(program.graph, whole=True)


def cut(program: Program, names: Collection[str], also: Collection[str] = (), inline: Collection[str] = ()) -> Cut:
    """The nodes `names`, giving every value that the rest of the model reads from them, and the values `also`.

    What they read from other nodes becomes an input, or a constant if it comes from the weights alone.
    The nodes `inline` are computed inside, and give no outputs.
    """
    own = frozenset(names)
    nodes = nodes_to_run(program, own.union(inline))
    inside = {node.name for node in nodes}
    read = dict.fromkeys(operand for node in nodes for operand in node.operands if operand not in inside)
    returned = set(program.graph.outputs)
    needed = [
        node.name
        for node in nodes
        if node.name in own
        and node.name in program.values
        and (node.name in returned or node.name in also or _is_read_outside(program, node.name, own))
        and (node.name in returned or node.name not in program.aliases)
    ]

    # A compiler may merge a tensor and its copy into one output. Only the model's own outputs may provoke that.
    # Of equal values the last is returned, since it has been through the others.
    last: dict[str, str] = {}
    copies = {}
    for name in reversed(needed):
        same = last.setdefault(_original(program, name, own), name)
        if same != name and name not in returned and name not in also:
            copies[name] = same

    is_constant = {name: name in program.constants and not program.values[name].number for name in read}
    graph = Graph(
        inputs=tuple(name for name in read if not is_constant[name]),
        constants=tuple(name for name in read if is_constant[name]),
        nodes=tuple(_legal_views(nodes, {name for name in read if not program.values[name].contiguous})),
        outputs=tuple(name for name in needed if name not in copies),
    )
    return _with_writes(program, graph, copies) if program.original else Cut(graph, copies=copies)


def _with_writes(program: Program, graph: Graph, copies: Mapping[str, str]) -> Cut:
    """A cut of the original graph, in which the backend meets only those writes that it meets in the whole model.

    A buffer stays a buffer if the cut holds every node that touches it. A value that is an input only because the
    cut starts there is copied before it is written, and the copy is returned.
    """
    inside = {node.name for node in graph.nodes}
    written = {base for name in inside for base in program.writes.get(name, ())}
    touched = {program.bases.get(o) for node in program.graph.nodes if node.name not in inside for o in node.operands}
    touched.update(program.graph.outputs)
    buffers = tuple(name for name in graph.inputs if name in program.state and name not in touched)
    fresh = {name: f"{name}_copy" for name in graph.inputs if name in written and name not in program.graph.inputs}
    nodes = [Node(new, "aten.clone.default", (Ref(old),)) for old, new in fresh.items()]
    nodes += (node.substituted({old: Ref(new) for old, new in fresh.items()}) for node in graph.nodes)
    inputs, outputs = tuple(name for name in graph.inputs if name not in buffers), (*graph.outputs, *fresh.values())
    tensors = [name for name in inputs if not program.values[name].number]
    if not outputs and tensors:  # no backend takes a graph that returns nothing
        nodes.append(Node("unused_result", "aten.eq.Tensor", (Ref(tensors[-1]),) * 2))
        outputs = (nodes[-1].name,)
    sources = {new: old for old, new in fresh.items()}
    return Cut(Graph(inputs, (*graph.constants, *buffers), tuple(nodes), outputs), sources, copies, overwrites=sources)


def pack(islands: Sequence[Cut], program: Program) -> Cut:
    """Several cuts as one graph, in which they share nothing. Their outputs keep their names and their order."""
    renamed: dict[str, str] = {}
    inputs: list[str] = []
    constants: list[str] = []
    nodes: list[Node] = []
    for index, island in enumerate(islands):
        graph = island.graph
        shared = (*graph.inputs, *graph.constants, *(n.name for n in graph.nodes if n.name in program.helpers))
        local = {name: f"{name}_of_{index}" for name in shared}
        renamed.update({new: old for old, new in local.items()})
        inputs += (local[name] for name in graph.inputs)
        constants += (local[name] for name in graph.constants)
        refs = {old: Ref(new) for old, new in local.items()}
        nodes += (replace(node.substituted(refs), name=local.get(node.name, node.name)) for node in graph.nodes)
    outputs = tuple(name for island in islands for name in island.graph.outputs)
    return Cut(Graph(tuple(inputs), tuple(constants), tuple(nodes), outputs), renamed)


@dataclass(frozen=True)
class Stage:
    """One step of a model that is partly lowered: an engine, then the fallback nodes that can run after it."""

    lowered: frozenset[str]
    constants: frozenset[str]  # each engine computes the constants that it needs, as the whole model would
    fallback: tuple[str, ...]

    def cut(self, program: Program) -> Cut:
        return cut(program, self.lowered, inline=self.constants)


def stages(program: Program, fallback: Collection[str]) -> list[Stage]:
    """Split the model around the nodes `fallback` in PyTorch, into as few engines as the dataflow allows."""
    level: dict[str, int] = {}
    lowered: dict[int, set[str]] = defaultdict(set)
    after: dict[int, list[str]] = defaultdict(list)
    for node in program.graph.nodes:
        name = node.name
        follows = [
            level[o] + (o in fallback and name not in fallback) for o in program.predecessors[name] if o in level
        ]
        # Level 0 has no inputs: it computes only the constants that PyTorch reads.
        level[name] = max([int(name not in program.constants and name not in fallback), *follows])
        if name in fallback:
            after[level[name]].append(name)
        elif name not in program.helpers and (name not in program.constants or _is_read_by(program, name, fallback)):
            lowered[level[name]].add(name)

    foldable = program.constants.difference(fallback)
    return [
        Stage(frozenset(lowered[at]), frozenset(_grow(program, lowered[at], foldable) - lowered[at]), tuple(after[at]))
        for at in sorted({*lowered, *after})
    ]


def nodes_to_run(program: Program, names: Collection[str]) -> list[Node]:
    """The nodes `names` and the helpers that they need, in order."""
    return [program.nodes[n] for n in sorted(_with_helpers(program, names), key=program.position.__getitem__)]


def returned_sizes(program: Program) -> list[Node]:
    """The helpers whose values the model returns. No stage gives those, so PyTorch computes them last."""
    return nodes_to_run(program, program.helpers.intersection(program.graph.outputs))


def downstream(program: Program, names: Iterable[str]) -> list[Node]:
    """Every other node that depends on `names`, in order."""
    given = set(names)
    reached, found = set(given), []
    for node in program.graph.nodes:
        if node.name not in given and not reached.isdisjoint(node.operands):
            reached.add(node.name)
            found.append(node)
    return found


def _grow(program: Program, names: Iterable[str], through: Collection[str]) -> set[str]:
    """`names` and those of their ancestors that can be reached by way of the nodes `through`."""
    found = set(names)
    pending = list(found)
    while pending:
        for operand in program.nodes[pending.pop()].operands:
            if operand in through and operand in program.nodes and operand not in found:
                found.add(operand)
                pending.append(operand)
    return found


def _with_helpers(program: Program, names: Collection[str]) -> set[str]:
    inside = _grow(program, names, program.helpers | program.aliases)
    for name in program.helpers:
        if program.nodes[name].op in ASSERTS:  # an assert comes along if it needs no new tensor
            check = _grow(program, [name], program.helpers)
            if all(o in check or o in inside for helper in check - inside for o in program.nodes[helper].operands):
                inside |= check
    return inside


def _is_read_outside(program: Program, name: str, own: Collection[str]) -> bool:
    return any(
        _is_read_outside(program, user, own) or user in program.graph.outputs
        if user in program.helpers
        else user not in own or (user in program.aliases and _is_read_outside(program, user, own))
        for user in program.users[name]
    )


def _is_read_by(program: Program, name: str, fallback: Collection[str]) -> bool:
    return name in program.graph.outputs or any(user in fallback for user in program.users[name])


def _original(program: Program, name: str, own: Collection[str]) -> str:
    node = program.nodes[name]
    while node.op.startswith(_COPIES) and node.operands[0] in own and not program.original:
        node = program.nodes[node.operands[0]]
    return node.name


def _legal_views(nodes: list[Node], restrided: set[str]) -> Iterable[Node]:
    """Inputs arrive contiguous, which changes the strides of what is computed from those that were not.

    A `view` becomes a `reshape` only if its operand may have new strides and may also not be contiguous.
    """
    changed, loose = set(restrided), set[str]()
    for node in nodes:
        source = node.operands[0] if node.is_view else None
        yield replace(node, op=RESHAPE) if source in changed and source in loose else node
        if node.op.startswith(_FIXED_LAYOUT):
            continue
        if not changed.isdisjoint(node.operands):
            changed.add(node.name)
        keeps_layout = node.is_view or node.op == RESHAPE or node.has_tag(torch.Tag.pointwise)
        if not keeps_layout or not loose.isdisjoint(node.operands):
            loose.add(node.name)
