"""Exporting, functionalising and decomposing, with each node keeping the tag of the one that it came from."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trt_minimize.graph.ir import REGIONS, TAG, leaves, op_name, resolve, tag_of
from trt_minimize.torch_private import (
    OpOverload,
    is_composite,
    prim_decompositions,
    schema,
    tracing_regions_by_node,
    without_effect_tokens,
    written_arguments,
)

# In-place ops whose functional op without the underscore gives the same result, if all operands have one dtype.
_SWAPPABLE = frozenset(
    "add sub mul div clamp relu relu6 leaky_relu elu silu hardtanh hardswish hardsigmoid sigmoid tanh "  # noqa: SIM905
    "detach dropout".split()
)
# Composite ops declare no aliasing, yet some return their input. These never do.
_ALLOCATING_COMPOSITES = frozenset(
    "conv1d conv2d conv3d conv_transpose2d linear matmul batch_norm layer_norm group_norm relu6".split()  # noqa: SIM905
)
_CASTS: dict[Any, int] = {torch.ops.aten.to.dtype: 2, torch.ops.aten.to.device: 3}  # their arguments up to the dtype
STATISTICS = ("aten.batch_norm.default", "aten.instance_norm.default")  # in training, they write without saying so


def calls_of(graph: fx.Graph) -> dict[str, fx.Node]:
    """The graph's calls by name, in order, with those inside a `no_grad` or `autocast` block in its place."""
    found: dict[str, fx.Node] = {}
    for node in graph.nodes:
        if node.op == "call_function" and f"higher_order.{getattr(node.target, '__name__', '')}" in REGIONS:
            body = next(operand for operand in node.all_input_nodes if operand.op == "get_attr")
            found |= calls_of(attrgetter(str(body.target))(graph.owning_module).graph)
        elif node.op.startswith("call_"):
            found.setdefault(node.name, node)
    return found


def tag(graph: fx.Graph) -> None:
    """Tag each untagged node with its own name, so that whatever is traced from it carries the name."""
    for node in calls_of(graph).values():
        if tag_of(node) is None:  # a node inside a region may share its `meta` with the one outside
            node.meta = node.meta | {"custom": {**node.meta.get("custom", {}), TAG: node.name}}


@contextmanager
def tagged(graph: fx.Graph) -> Iterator[None]:
    """`tag`, for the while."""
    before = {node: node.meta for node in calls_of(graph).values()}
    tag(graph)
    try:
        yield
    finally:
        for node, meta in before.items():
            node.meta = meta


def functionalize(program: ExportedProgram, keep_casts: bool) -> tuple[ExportedProgram, dict[fx.Node, str]]:
    """A program that mutates nothing once the nodes returned are given the ops returned.

    Most models mutate only fresh activations (`relu_`, `add_`). Swapping those ops saves seconds of tracing and keeps
    every other node as the user has it. Anything harder goes through torch's functionalisation, which drops
    a cast to the dtype that a tensor already has, unless `keep_casts`.
    """
    swaps: dict[fx.Node, str] = {}
    order = {node: index for index, node in enumerate(program.graph.nodes)}
    for node in program.graph.nodes:
        if node.op == "call_function" and _has_effects(node):
            if (functional := _functional_op(node, swaps, order)) is None:
                with _casts_copying(program) if keep_casts else nullcontext():
                    return decompose(program, {}), {}
            swaps[node] = functional
    return program, swaps


def writes_anything(program: ExportedProgram) -> bool:
    """Whether it may write to an input or a buffer."""
    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, fx.GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    writes = (node for node in calls if op_name(node.target) not in REGIONS and _has_effects(node))
    outside = any(
        op_name(n.target) in STATISTICS or any(_base(x).op != "call_function" for x in _written(n)) for n in writes
    )
    return outside or bool(program.graph_signature.buffers_to_mutate or program.graph_signature.user_inputs_to_mutate)


def decompose(program: ExportedProgram, table: dict[Any, Callable[..., Any]]) -> ExportedProgram:
    with tagged(program.graph), tracing_regions_by_node():
        result: ExportedProgram = program.run_decompositions(table)
    # Tokens order the checks that ops such as `linalg.solve` make. They are not tensors, and no backend takes them.
    return without_effect_tokens(result) if result.graph_signature.input_tokens else result


def decompositions(level: str, keep: Collection[str] = ()) -> dict[Any, Callable[..., Any]]:
    """torch's table from ATen to `level`, "core" or "prims", less the ops in `keep`."""
    table = torch.export.default_decompositions().materialize()
    if level == "prims":
        table |= {
            op: pieces
            for op, pieces in prim_decompositions().items()
            if isinstance(op, OpOverload) and op.namespace == "aten" and _is_plain(op) and op not in table
        }
    return {op: pieces for op, pieces in table.items() if op_name(op) not in keep}


def split_ops(program: ExportedProgram, ops: Collection[str]) -> ExportedProgram:
    """Replace `ops` with their pieces. An op that merely forwards to another has that one's pieces."""
    table = {op_name(op): pieces for op, pieces in decompositions("prims").items()}
    tags = {tag_of(node) for node in program.graph.nodes if node.op == "call_function" and op_name(node.target) in ops}
    while step := {resolve(op): table.pop(op) for op in ops if op in table}:
        program = decompose(program, step)
        pieces = [[node for node in program.graph.nodes if tag_of(node) == tag] for tag in tags]
        ops = {op_name(nodes[0].target) for nodes in pieces if len(nodes) == 1}
    return program


@contextmanager
def _casts_copying(program: ExportedProgram) -> Iterator[None]:
    """Make each cast a copy for the while, unless a later write would then miss a tensor that it aliased."""
    before: dict[fx.Node, tuple[Any, Any]] = {}
    for module in program.graph_module.modules():
        written: set[fx.Node] = set()
        nodes: list[fx.Node] = list(module.graph.nodes) if isinstance(module, fx.GraphModule) else []
        for node in reversed(nodes):
            if node.op == "call_function" and _has_effects(node) and node.all_input_nodes:
                written.add(_base(node.all_input_nodes[0]))
            elif node.target in _CASTS and _base(node) not in written:
                before[node] = node.args, node.kwargs
                node.args, node.kwargs = node.args[: _CASTS[node.target]], {"copy": True}
    try:
        yield
    finally:
        for node, (args, kwargs) in before.items():
            node.args, node.kwargs = args, kwargs


def _base(node: fx.Node) -> fx.Node:
    """The node whose memory `node` may share."""
    while node.all_input_nodes and not _allocates(node.target):
        node = node.all_input_nodes[0]
    return node


def _written(node: fx.Node) -> list[fx.Node]:
    written = written_arguments(resolve(op_name(node.target)), node.args, node.kwargs)
    return [leaf for leaf in leaves(written) if isinstance(leaf, fx.Node)]


def _allocates(op: Any) -> bool:
    if not isinstance(op, OpOverload) or any(result.alias_info for result in schema(op).returns):
        return False
    return not is_composite(op) or str(op).split(".")[1] in _ALLOCATING_COMPOSITES


def _is_plain(op: OpOverload) -> bool:
    """Views, mutations, allocations and random ops have no pieces worth comparing."""
    allocates = "empty" in str(op) or str(op).startswith(("aten._to_copy", "aten.copy", "aten.clone"))
    return not (op.is_view or schema(op).is_mutable or allocates or torch.Tag.nondeterministic_seeded in op.tags)


def _has_effects(node: fx.Node) -> bool:
    name = op_name(node.target)
    if name in STATISTICS:
        return bool(node.args[5]) and node.args[3] is not None
    if isinstance(node.target, OpOverload):
        return bool(schema(node.target).is_mutable)
    return name in REGIONS


def _functional_op(node: fx.Node, swaps: dict[fx.Node, str], order: dict[fx.Node, int]) -> str | None:
    """The functional op that can replace in-place `node`, if nothing else can see the tensor that it overwrites."""
    namespace, name, *overload = op_name(node.target).split(".")
    if namespace != "aten" or not name.endswith("_") or name[:-1] not in _SWAPPABLE:
        return None
    functional = ".".join((namespace, name[:-1], *overload))
    if name == "detach_" or (name == "dropout_" and not node.args[2]):
        return functional  # these write nothing

    def allocates(other: fx.Node) -> bool:
        return _allocates(resolve(swaps[other]) if other in swaps else other.target)

    target = node.args[0]
    assert isinstance(target, fx.Node)
    unseen = all(user is node or (order[user] < order[node] and allocates(user)) for user in target.users)
    dtypes = {getattr(operand.meta.get("val"), "dtype", None) for operand in node.all_input_nodes}
    return functional if allocates(target) and unseen and len(dtypes) == 1 else None
