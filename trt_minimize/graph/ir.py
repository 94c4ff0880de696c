"""A graph as plain, immutable data. Unlike `torch.fx`, it pickles, and a subset of its nodes is cheap to take."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce
from typing import Any

import torch
from torch import Tensor, fx, nn

from trt_minimize.torch_private import HigherOrderOperator, OpOverload, schema

GETITEM = "_operator:getitem"
RESHAPE = "aten.reshape.default"
LAYOUT = "aten.alias.default"  # in the original graph, it stands for an input that is not contiguous
REGIONS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")
QUANTIZE = "tensorrt.quantize_op.default"  # ModelOpt's ops; each rounds a float tensor and gives floats back
BLOCK_QUANTIZE = "tensorrt.dynamic_block_quantize_op."
_VIEWS = ("aten.view.default", "aten._unsafe_view.default")
_CONTRACTIONS = tuple(
    f"aten.{name}"
    for name in ("linear.", "matmul.", "mm.", "bmm.", "addmm.", "baddbmm.", "einsum.", "conv", "scaled_dot_")
)
TAG = "trt_minimize"  # the key in `node.meta["custom"]`, which survives export and decomposition


@dataclass(frozen=True)
class Ref:
    """An argument that is the value of another node, of an input or of a constant."""

    name: str


@dataclass(frozen=True)
class OpRef:
    """An argument that is an op, as higher-order ops take."""

    op: str


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str  # "aten.add.Tensor" under `torch.ops`, or "module:function"
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return refs((self.args, self.kwargs))

    @property
    def kind(self) -> str:
        """The op without its namespace and overload, such as "add"; "" for a Python function."""
        return "" if ":" in self.op else self.op.split(".")[1]

    @property
    def is_view(self) -> bool:
        """Whether this is a reshape that some strides forbid."""
        return self.op in _VIEWS

    @property
    def is_contraction(self) -> bool:
        """Whether this sums products, as a matrix product, a convolution and attention do."""
        return self.op.startswith(_CONTRACTIONS)

    @property
    def only_moves(self) -> bool:
        """Whether it passes its operand's values on as they are, and so cannot round."""
        return self.kind in ("dropout", "clone") or (self.is_aliasing and self.kind != "to" and self.kind[-1:] != "_")

    @property
    def is_elementwise(self) -> bool:
        return self.has_tag(torch.Tag.pointwise) or self.only_moves

    @property
    def is_quantization(self) -> bool:
        """Whether this quantizes, dequantizes or does both, as ops of ModelOpt, of torchao and of torch itself do."""
        return "quantize_" in self.kind

    @property
    def quantizes(self) -> bool:
        return self.is_quantization and "dequantize" not in self.kind

    @property
    def is_uninitialised(self) -> bool:
        """Whether this only allocates. PyTorch's side gets zeros, and no value of it is ever compared."""
        return self.op.startswith(("aten.empty", "aten.new_empty", "prims.empty"))

    @property
    def is_aliasing(self) -> bool:
        """Whether its op declares that a result may share an operand's memory."""
        op = resolve(self.op)
        return isinstance(op, OpOverload) and any(result.alias_info for result in schema(op).returns)

    def has_tag(self, tag: torch.Tag) -> bool:
        return tag in getattr(resolve(self.op), "tags", ())

    def mapped(self, change: Callable[[Any], Any]) -> "Node":
        """This node with `change` applied to every leaf of its arguments."""
        return replace(self, args=map_leaves(self.args, change), kwargs=map_leaves(self.kwargs, change))

    def substituted(self, values: Mapping[str, Any]) -> "Node":
        """This node reading `values`, which are literals or other `Ref`s, in place of the operands so named."""
        if values.keys().isdisjoint(self.operands):
            return self
        return self.mapped(lambda leaf: values.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order. A `Graph` among a node's arguments is a branch or body of a higher-order op."""

    inputs: tuple[str, ...]
    constants: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    bare: bool = False  # it returns its one output as it is, not in a tuple, as a loop's condition does

    def ops(self) -> set[str]:
        """The ops that it calls, in its subgraphs too."""
        arguments = [leaf for node in self.nodes for leaf in leaves((node.args, node.kwargs))]
        inner = (
            leaf.ops() if isinstance(leaf, Graph) else {leaf.op}
            for leaf in arguments
            if isinstance(leaf, Graph | OpRef)
        )
        return {node.op for node in self.nodes}.union(*inner)

    def custom_ops(self) -> list[str]:
        return sorted(
            op for op in self.ops() if ":" not in op and not op.startswith(("aten.", "prims.", "higher_order."))
        )

    def numbered(self) -> "Graph":
        """This graph with its inputs and nodes named by their places, so that repeats of a layer are equal."""
        names = {name: str(at) for at, name in enumerate((*self.inputs, *(node.name for node in self.nodes)))}
        readers = {name: Ref(new) for name, new in names.items()}
        return replace(
            self,
            inputs=tuple(names[name] for name in self.inputs),
            nodes=tuple(replace(node.substituted(readers), name=names[node.name]) for node in self.nodes),
            outputs=tuple(names.get(name, name) for name in self.outputs),
        )

    def with_literals(self, values: Mapping[str, Any]) -> "Graph":
        """This graph with `values` written in place of the inputs so named."""
        inputs = tuple(name for name in self.inputs if name not in values)
        return replace(self, inputs=inputs, nodes=tuple(node.substituted(values) for node in self.nodes))


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(map_leaves(item, change) for item in value)
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    if isinstance(value, Mapping):
        return {key: map_leaves(item, change) for key, item in value.items()}
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def refs(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(leaf.name for leaf in leaves(value) if isinstance(leaf, Ref)))


def op_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"{target.__module__}:{target.__name__}"


def quantization_is_simulated(op: str) -> bool:
    """Whether the op takes floats and gives floats, so that leaving it out gives the unquantized model."""
    return op.startswith((QUANTIZE, BLOCK_QUANTIZE, "aten.fake_quantize_per_")) and "cachemask" not in op


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def resolve(op: str) -> Any:
    module, colon, function = op.partition(":")
    return getattr(importlib.import_module(module), function) if colon else reduce(getattr, op.split("."), torch.ops)


def to_module(graph: Graph, constants: Mapping[str, Tensor], *, unwrap: bool = False) -> fx.GraphModule:
    """The graph as a module that takes flat tensors and returns a tuple, or with `unwrap` a lone output bare."""
    root, built = nn.Module(), fx.Graph()
    made = {name: built.placeholder(name) for name in graph.inputs}
    for index, name in enumerate(graph.constants):
        register: Any = root.register_parameter if isinstance(constants[name], nn.Parameter) else root.register_buffer
        register(f"constant_{index}", constants[name])
        made[name] = built.create_node("get_attr", f"constant_{index}", name=name)

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Graph):
            name = f"subgraph_{len(built.nodes)}"
            root.add_module(name, to_module(leaf, {}))
            return built.create_node("get_attr", name)
        return _argument(leaf, made.__getitem__)

    for node in graph.nodes:
        call = node.mapped(argument)
        made[node.name] = built.create_node("call_function", resolve(node.op), call.args, dict(call.kwargs), node.name)
        made[node.name].meta["custom"] = {TAG: node.name}
    outputs = tuple(made[name] for name in graph.outputs)
    built.output(outputs[0] if (unwrap or graph.bare) and len(outputs) == 1 else outputs)
    return fx.GraphModule(root, built).eval()


def tag_of(node: fx.Node) -> str | None:
    """The name that `node`, or the node that it was traced from, was tagged with."""
    tag: str | None = node.meta.get("custom", {}).get(TAG)
    return tag


def call(node: Node, read: Callable[[str], Any]) -> Any:
    """Run one node in PyTorch."""
    bound = node.mapped(lambda leaf: _argument(leaf, read))
    value = resolve(RESHAPE if node.is_view else node.op)(*bound.args, **bound.kwargs)
    return value.zero_() if node.is_uninitialised else value


def execute(
    nodes: Sequence[Node], read: Callable[[str], Any], run: Callable[[Node, Callable[[str], Any]], Any] = call
) -> Iterator[tuple[str, Any]]:
    """Yield each node's value in turn. `read` gives what no node here computes. Values die after their last use."""
    last_use = {operand: node for node in nodes for operand in node.operands}
    live: dict[str, Any] = {}
    for node in nodes:
        live.update({operand: read(operand) for operand in node.operands if operand not in live})
        value = run(node, live.__getitem__)
        if node.name in last_use:
            live[node.name] = value
        for operand in node.operands:
            if last_use[operand] is node:
                del live[operand]
        yield node.name, value


def preferring(preferred: Any, otherwise: Callable[[str], Any]) -> Callable[[str], Any]:
    """A reader that looks in the mapping `preferred` first."""
    return lambda name: preferred[name] if name in preferred else otherwise(name)


def ancestry(nodes: Sequence[Node], names: Iterable[str]) -> set[str]:
    """`names` and every value that they depend on through `nodes`."""
    needed = set(names)
    for node in reversed(nodes):
        if node.name in needed:
            needed.update(node.operands)
    return needed


def _argument(leaf: Any, read: Callable[[str], Any]) -> Any:
    if isinstance(leaf, Ref):
        return read(leaf.name)
    if isinstance(leaf, OpRef):
        return resolve(leaf.op)
    return to_module(leaf, {}) if isinstance(leaf, Graph) else leaf
