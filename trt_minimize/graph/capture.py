"""An exported program -> our graph, its weights, and a map from each node back to the user's."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from trt_minimize.errors import InputError
from trt_minimize.graph.functional import calls_of, functionalize
from trt_minimize.graph.ir import REGIONS, Graph, Node, OpRef, Ref, ancestry, leaves, map_leaves, op_name, tag_of
from trt_minimize.graph.source import Line, lines_of
from trt_minimize.settings import Settings
from trt_minimize.torch_private import OperatorBase

ASSERTS = ("aten._assert_scalar.default", "aten.sym_constrain_range_for_size.default")  # they bound symbolic sizes
_METADATA = "aten._assert_tensor_metadata.default"  # it names a dtype and a device, which a hunt may change
_MOVES = ("aten.to.dtype_layout", "aten._to_copy.default")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Origin:
    """The user's node that one of ours came from."""

    name: str
    module: str
    source: str | None
    occurrence: int = 0  # how many earlier nodes of ours in `module` have the same op
    stack: tuple[tuple[str, Any], ...] = ()  # its `nn_module_stack`, by which some compile options select nodes
    code: str = ""  # the line at `source`
    caller: str | None = None  # the place in `forward` that led to `source`, if that is in a helper
    caller_code: str = ""


@dataclass(frozen=True)
class Capture:
    graph: Graph
    weights: dict[str, str]  # the name of each weight and buffer -> its path in the model
    tensors: dict[str, Tensor]  # by path
    parameters: dict[str, bool]  # the weights that are parameters -> whether they require a gradient
    state: tuple[str, ...]  # buffers that the model updates, which are inputs of the graph
    origins: dict[str, Origin]
    examples: dict[str, Any]  # what export saw for each value: a fake tensor, a symbolic number or a literal
    results: tuple[Any, ...]  # what the model returns, flat: a `Ref` or a literal each
    mutations: dict[str, str]  # an input or a buffer -> the output that overwrites it
    ranges: Mapping[Any, Any]  # a symbol -> the sizes that it may take
    on_cpu: frozenset[str]  # inputs and weights that the model keeps on the CPU beside a GPU
    rewritten: bool  # torch's functionalisation made this graph from the user's
    swapped: bool  # or else, in-place ops on values that nothing else sees were given their functional form


def capture(exported: ExportedProgram, user_graph: fx.Graph, settings: Settings, *, functional: bool = True) -> Capture:
    """`user_graph` is the graph whose names the tags in `exported` give, or `exported`'s own.

    Unless it is to be `functional`, the graph keeps its in-place ops, its regions and its dead nodes.
    """
    program, swaps = functionalize(exported, keep_casts=bool(settings.precision)) if functional else (exported, {})
    device = torch.device(settings.device or "cpu")
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs, weights, parameters, literals = [], {}, {}, {}
    for spec in signature.input_specs:
        name = spec.arg.name
        if spec.kind is InputKind.USER_INPUT:
            if isinstance(examples[name], Tensor | torch.SymInt):
                inputs.append(name)
            else:
                literals[name] = getattr(spec.arg, "value", None)
        elif isinstance(weight := stored.get(spec.target or ""), Tensor) and weight.layout is torch.strided:
            if weight.is_meta:
                raise InputError(f"{spec.target} is on the meta device and has no values.\nLoad the weights first.")
            weights[name] = str(spec.target)
            if spec.kind is InputKind.PARAMETER:
                parameters[name] = weight.requires_grad
        else:
            raise InputError(f"the model holds {spec.target or name}, which is not a dense tensor and cannot be cut.")

    # A model saved on the CPU moves as a whole. One saved on a GPU keeps what it put on the CPU there.
    homes = {name: examples[name].device.type for name in (*inputs, *weights) if isinstance(examples[name], Tensor)}
    keeps_cpu = any(home != "cpu" for home in homes.values())

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, Graph):
            return replace(leaf, nodes=tuple(node.mapped(moved) for node in leaf.nodes))
        return device if isinstance(leaf, torch.device) and not (keeps_cpu and leaf.type == "cpu") else leaf

    nodes, returned = _convert(program.graph_module, swaps)
    nodes = [node.substituted(literals).mapped(moved) for node in nodes]
    if settings.precision:
        nodes = [_without_implied_dtype(node, examples) for node in nodes]
    tensors = {path: stored[path].detach() for path in weights.values()}
    returned = [literals.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf for leaf in returned]
    placeholders = {spec.target: spec.arg.name for spec in signature.input_specs if spec.target}
    results, mutations = [], {}
    for output, leaf in zip(signature.output_specs, returned, strict=True):
        if output.kind is OutputKind.USER_OUTPUT:
            results.append(leaf)
        elif output.target is not None:
            mutations[placeholders.get(output.target, output.target)] = leaf.name

    origins = _origins(nodes, program.graph, user_graph)
    if not functional:  # a program that was saved in functional form writes its results back as it ends
        for target, value in mutations.items():
            nodes.append(Node(f"{target}_write", "aten.copy_.default", (Ref(target), Ref(value))))
            origins[nodes[-1].name] = origins.get(value, Origin(target, "", None))
        mutations = {}
    outputs = (*(leaf.name for leaf in results if isinstance(leaf, Ref)), *mutations.values())
    live = ancestry(nodes, (*outputs, *(node.name for node in nodes if node.op in ASSERTS or not functional)))
    nodes = [node for node in nodes if node.name in live]
    state = tuple(name for name in weights if name in mutations)
    weights = {name: path for name, path in weights.items() if name in live or name in state}
    return Capture(
        graph=Graph((*inputs, *state), tuple(name for name in weights if name not in state), tuple(nodes), outputs),
        weights=weights,
        tensors={path: tensors[path] for path in weights.values()},
        parameters=parameters,
        state=state,
        origins=_numbered(nodes, origins),
        examples=examples,
        results=tuple(results),
        mutations=mutations,
        ranges=program.range_constraints,
        on_cpu=frozenset(name for name, home in homes.items() if keeps_cpu and home == "cpu"),
        rewritten=program is not exported,
        swapped=bool(swaps),
    )


def _convert(module: fx.GraphModule, swaps: Mapping[fx.Node, str]) -> tuple[list[Node], list[Any]]:
    """The module's calls, and the flat leaves of its result."""

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, OperatorBase):
            return OpRef(op_name(leaf))
        if not isinstance(leaf, fx.Node):
            return leaf
        if leaf.op != "get_attr":
            return Ref(leaf.name)
        body = module.get_submodule(str(leaf.target))
        assert isinstance(body, fx.GraphModule)
        calls, returned = _convert(body, {})
        names = tuple(node.name for node in body.graph.find_nodes(op="placeholder"))
        bare = isinstance(body.graph.output_node().args[0], fx.Node)
        return Graph(names, (), tuple(calls), tuple(result.name for result in returned), bare)

    calls = [
        (node, swaps.get(node) or op_name(node.target)) for node in module.graph.nodes if node.op == "call_function"
    ]
    nodes = [
        Node(node.name, op, node.args, dict(node.kwargs)).mapped(argument) for node, op in calls if op != _METADATA
    ]
    return nodes, leaves(map_leaves(module.graph.output_node().args[0], argument))


def _without_implied_dtype(node: Node, examples: Mapping[str, Any]) -> Node:
    """Export writes the operand's dtype into `x.to(device)`, which would make a cast of it in another precision."""
    if node.op in _MOVES and "layout" in node.kwargs and node.kwargs.get("dtype") == examples[node.operands[0]].dtype:
        return replace(node, kwargs={key: value for key, value in node.kwargs.items() if key != "dtype"})
    return node


def _origins(nodes: list[Node], graph: fx.Graph, user_graph: fx.Graph) -> dict[str, Origin]:
    ours, theirs = {node.name: node for node in graph.nodes}, calls_of(user_graph)
    origins = {}
    for node in nodes:
        # Sizes that tracing adds have no tag, and no node of the user's stands for them.
        traced = ours[node.name]
        user = theirs.get(traced.name if graph is user_graph else tag_of(traced) or "", traced)
        module = _module_path(user) if user.op != "call_module" else _module_path(traced) or str(user.target)
        stack = tuple(traced.meta.get("nn_module_stack", {}).items())
        places = [user, traced]
        if node.op in REGIONS:  # it has no line of its own
            body = next(leaf for leaf in node.args if isinstance(leaf, Graph))
            places += (theirs[each.name] for each in body.nodes if each.name in theirs)
        origins[node.name] = _placed(
            Origin(user.name, module, None, stack=stack), next(filter(None, map(lines_of, places)), [])
        )
    return origins


def _numbered(nodes: list[Node], origins: Mapping[str, Origin]) -> dict[str, Origin]:
    seen: Counter[tuple[str, str]] = Counter()
    numbered = {}
    for node in nodes:
        origin = origins[node.name]
        numbered[node.name] = replace(origin, occurrence=seen[origin.module, node.op])
        seen[origin.module, node.op] += 1
    return numbered


def _module_path(node: fx.Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]) if stack else ""


def _placed(origin: Origin, frames: list[Line]) -> Origin:
    if not frames:
        return origin
    own = frames[-1]
    origin = replace(origin, source=own.place, code=own.code)
    caller = next((frame for frame in reversed(frames) if frame.function == "forward"), own)
    return origin if caller.place == own.place else replace(origin, caller=caller.place, caller_code=caller.code)
