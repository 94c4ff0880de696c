"""Dynamo passes a graph its weights, sizes and Python numbers as inputs. A saved graph takes only the data."""

import copy
import re
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from trt_minimize import torch_private
from trt_minimize.frontend import saved_graph
from trt_minimize.graph.layout import copied, example_of, gpus_in_use, is_dense, storage_of, version_of
from trt_minimize.graph.shapes import sizes
from trt_minimize.torch_private import pytree

_LIFTED = "trt_minimize_lifted"


class Signature:
    """What each input of one graph is, by its place."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], device: str) -> None:
        self._module, self._device = module, device
        self._nodes = nodes = list(module.graph.find_nodes(op="placeholder"))
        self.calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        self._shapes = [sizes(example_of(node)) for node in nodes]
        self._symbols = [x.node.expr if isinstance(x := example_of(node), torch.SymInt) else None for node in nodes]
        # A Python float comes as a tensor, which the graph at once reads back.
        self._floats = [at for at, node in enumerate(nodes) if _is_float(node, examples[at])]
        tensors = [at for at, x in enumerate(examples) if isinstance(x, Tensor) and at not in self._floats]
        traced = (x for node in module.graph.nodes for x in pytree.tree_leaves(example_of(node)))
        changed = {storage_of(x) for x in traced if is_dense(x) and version_of(x)}
        self.written = {at for at in tensors if is_dense(x := example_of(nodes[at])) and storage_of(x) in changed}
        self.written |= _written_in(module, examples)
        self.read_only_parameters = {at for at in tensors if isinstance(examples[at], nn.Parameter)} - self.written
        buffers = {at for at in tensors if "_buffers_" in nodes[at].name or _LIFTED in nodes[at].meta} - self.written
        self.weights = sorted(self.read_only_parameters | buffers)
        self._data = [at for at in tensors if at not in self.weights]
        self._numbers = [at for at, x in enumerate(self._symbols) if x is not None and not self._size_in(at)]
        self._others = [at for at, x in enumerate(self._symbols) if x is None and at not in (*tensors, *self._floats)]

    def arguments(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """A call as the saved graph takes it."""
        return *(inputs[at] for at in self._data), *(torch_private.hint(inputs[at]) for at in self._numbers)

    def completed(self, kept: Mapping[int, Any]) -> list[Any]:
        """Every input, given those at these places. The others are sizes, or integers that nothing reads."""
        known = {
            size: x.shape[dim]
            for at, x in kept.items()
            if isinstance(x, Tensor)
            for dim, size in enumerate(self._shapes[at])
        }
        return [
            kept[at] if at in kept else known.get(self._symbols[at], torch_private.hint(example_of(node)))
            for at, node in enumerate(self._nodes)
        ]

    def constants(self, inputs: Sequence[Any]) -> Hashable:
        """Equal for calls that can share a saved graph, if their weights are the same."""
        return self._autocast(), *(inputs[at].item() for at in self._floats), *(repr(inputs[at]) for at in self._others)

    def described(self, inputs: Sequence[Any], weights: Mapping[int, Any]) -> dict[str, Any]:
        """What `saved_graph` stores. It has each of `weights` under the name of its input, and the rest as inputs."""
        graph, nodes = fx.Graph(), self._nodes
        given = [*self._data, *self._numbers, *(at for at in self.weights if at not in weights)]
        made: dict[fx.Node, Any] = {nodes[at]: graph.placeholder(nodes[at].name) for at in given}
        on_cpu = [at for at in given if isinstance(inputs[at], Tensor) and inputs[at].device.type != self._device]
        for at, (node, value) in enumerate(zip(nodes, inputs, strict=True)):
            if at in given:
                if at in on_cpu:  # samples are loaded onto the GPU
                    made[node] = graph.call_method("cpu", (made[node],))
            elif at in self._floats:
                made |= dict.fromkeys([node, *node.users], value.item())
            elif size := self._size_in(at):
                made[node] = graph.call_method("size", (made[nodes[size[0]]], size[1]))
            else:
                made[node] = graph.create_node("get_attr", node.name) if at in weights else value
        dtype = self._autocast()
        region = dtype and graph.call_function(torch_private.enter_autocast(), (self._device, dtype, True, None))
        results = graph.graph_copy(self._module.graph, made)
        if region:
            graph.call_function(torch_private.exit_autocast(), (region,))
        graph.output(results)
        for node in graph.nodes:
            stack = node.meta.get("nn_module_stack", {}).items()
            node.meta["nn_module_stack"] = {key: (_path(path), _class_name(kind)) for key, (path, kind) in stack}
        named = {nodes[at].name: weight for at, weight in weights.items()}
        dynamic = [None if at in self._numbers else self._dynamic(at) for at in given]
        inputs_are = {"dynamic": dynamic, "on_cpu": [*map(given.index, on_cpu)]}
        return saved_graph.describe_graph(graph, self._module, leaving=named) | {"weights": named, **inputs_are}

    def _dynamic(self, at: int) -> list[int]:
        return [dim for dim, size in enumerate(self._shapes[at]) if not isinstance(size, int)]

    def _autocast(self) -> torch.dtype | None:
        return torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None

    def _size_in(self, at: int) -> tuple[int, int] | None:
        """The tensor and the dimension whose size the input `at` is, if it is one."""
        shapes = ((each, dim, size) for each in self._data for dim, size in enumerate(self._shapes[each]))
        return next(((each, dim) for each, dim, size in shapes if size == self._symbols[at]), None)


def lifted(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """A copy of the graph that takes, after its other inputs, the tensors that it held. They may be written to."""
    graph, held = copy.deepcopy(module.graph), []
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := attrgetter(str(node.target))(module), Tensor):
            with graph.inserting_before(first):
                given = graph.placeholder(f"held_{node.name}")
            given.meta = node.meta | {_LIFTED: True}
            node.replace_all_uses_with(given)
            held.append(value)
    for node in (node for node in graph.find_nodes(op="get_attr") if not node.users):
        graph.erase_node(node)
    _keep_grad_mode(graph)
    return fx.GraphModule(module, graph), held


def _keep_grad_mode(graph: fx.Graph) -> None:
    """Dynamo leaves out a switch to the mode that is on already. A graph that takes a gradient needs it anywhere."""
    if any(getattr(node.target, "__name__", "").endswith("autograd_grad") for node in graph.nodes):
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            before = graph.call_function(torch.is_grad_enabled)
            graph.call_function(torch.set_grad_enabled, (True,))
        with graph.inserting_before(graph.output_node()):
            graph.call_function(torch.set_grad_enabled, (before,))


def _written_in(module: fx.GraphModule, examples: Sequence[Any]) -> set[int]:
    """The inputs that some op writes to. The graph runs once to tell, with every such op left out."""
    places = {storage_of(x): at for at, x in enumerate(examples) if is_dense(x)}
    found: set[int] = set()

    class Skipping(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            targets = torch_private.written_arguments(op, args, kwargs or {})
            storages = {storage_of(x) for x in pytree.tree_leaves(targets) if is_dense(x)}
            if not (written := {places[each] for each in storages & places.keys()}):
                return op(*args, **(kwargs or {}))
            found.update(written)
            return targets[0] if torch_private.schema(op).returns else None

    if any(_may_write(node) for node in module.graph.nodes):
        given = [x if isinstance(x, nn.Parameter) else copied(torch_private.hint(x)) for x in examples]
        places |= {storage_of(x): at for at, x in enumerate(given) if is_dense(x)}
        try:
            with torch.no_grad(), torch.random.fork_rng(gpus_in_use()), Skipping():
                module(*given)
        except Exception:
            return set(places.values())
    return found


def _may_write(node: fx.Node) -> bool:
    """Tracing counts the other writes by itself."""
    name = getattr(node.target, "__name__", str(node.target))
    is_uncounted = name.startswith(("_foreach", "_fused")) or "data_attr" in name or node.target is setattr
    return node.op.startswith("call_") and is_uncounted


def _is_float(node: fx.Node, example: Any) -> bool:
    is_scalar = isinstance(example, Tensor) and example.is_cpu and not example.dim()
    return is_scalar and example.dtype is torch.float64 and all(user.target == "item" for user in node.users)


def _path(source: str) -> str:
    """Dynamo's `L['self']._modules['layers'][0].mlp` is the module `layers.0.mlp`."""
    parts = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\['\w+'\]", "", source))
    return ".".join(part for part in parts if part != "_modules")


def _class_name(kind: Any) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
