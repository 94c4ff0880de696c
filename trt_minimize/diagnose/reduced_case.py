"""A fault cut out of the model: its nodes, and a value for each tensor that they read."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trt_minimize.backends.base import Traits
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.ir import Graph, Node, call, execute, preferring, resolve
from trt_minimize.graph.layout import flat_storage, storage_of
from trt_minimize.graph.precision import Dtypes
from trt_minimize.graph.program import Bounds, Call, boxed
from trt_minimize.graph.shapes import resized
from trt_minimize.torch_private import OpOverload, schema
from trt_minimize.trial.context import Context

View = tuple[str, list[int], list[int], int]  # the tensor that holds its memory; its shape, strides and offset


@dataclass(frozen=True, eq=False)
class ReducedCase:
    graph: Graph
    lowered: Graph  # `graph` with the casts of --precision
    dtypes: Mapping[str, torch.dtype]  # what the lowered side's tensors are cast to
    low_dtypes: list[torch.dtype]  # in which the lowered side may give a wider result
    tensors: Mapping[str, Tensor]  # on the CPU: each input and constant that is not among `views`, and their memory
    views: Mapping[str, View]  # the inputs that are not contiguous or that share their memory
    parameters: Mapping[str, bool]  # the constants that are parameters -> whether they require a gradient
    numbers: frozenset[str]  # the nodes that give no tensor
    dynamic: Mapping[str, Mapping[int, Bounds]]  # empty, unless the fault needs a dynamic build
    random: frozenset[str] = frozenset()  # tensors that the script draws for itself
    seed: int = 0

    @property
    def names(self) -> dict[str, str]:
        """What the script calls each tensor. The model's own names may be private."""
        memory = dict.fromkeys(base for base, *_ in self.views.values())
        kinds = {"input": self.graph.inputs, "weight": self.graph.constants, "memory": memory}
        return {name: f"{kind}_{at}" for kind, names in kinds.items() for at, name in enumerate(names)}

    @property
    def real(self) -> dict[str, Tensor]:
        return {self.names[name]: tensor.clone() for name, tensor in self.tensors.items() if name not in self.random}

    def is_tensor(self, name: str) -> bool:
        return name not in self.numbers

    def shape(self, name: str) -> list[int]:
        return self.views[name][1] if name in self.views else list(self.tensors[name].shape)

    def resized(self, old: int, new: int) -> "ReducedCase":
        def in_shape(argument: Any) -> Any:
            return [new if type(n) is int and n == old else n for n in argument] if type(argument) is list else argument

        def graph(given: Graph) -> Graph:
            return replace(given, nodes=tuple(replace(n, args=tuple(map(in_shape, n.args))) for n in given.nodes))

        tensors = {name: resized(tensor, in_shape(list(tensor.shape))) for name, tensor in self.tensors.items()}
        return replace(self, graph=graph(self.graph), lowered=graph(self.lowered), tensors=tensors)

    def with_defaults(self) -> dict[str, "ReducedCase"]:
        """For each optional argument that a node sets, in words: this reduced with that argument at its default."""
        found = {}
        for node in self.graph.nodes:
            op = resolve(node.op)
            for at, parameter in enumerate(schema(op).arguments if isinstance(op, OpOverload) else ()):
                default = parameter.default_value
                given = node.args[at] if at < len(node.args) else node.kwargs.get(parameter.name, default)
                if parameter.has_default_value() and given != default:
                    graphs = (_setting(each, node.name, at, parameter) for each in (self.graph, self.lowered))
                    words = f"`{parameter.name}` of `{node.kind}` is left at its default, `{default}`"
                    found[words] = replace(self, graph=next(graphs), lowered=next(graphs))
        return found

    def runs(self) -> bool:
        """Whether PyTorch takes it. Tried on the CPU, where an index out of range is only an exception."""
        cpu = torch.device("cpu")
        nodes = [n.mapped(lambda leaf: cpu if isinstance(leaf, torch.device) else leaf) for n in self.graph.nodes]
        try:
            list(execute(nodes, lambda name: self.tensors[name].clone()))
        except Exception:
            return False
        return True


def _setting(graph: Graph, name: str, at: int, parameter: Any) -> Graph:
    def changed(node: Node) -> Node:
        args = tuple(parameter.default_value if place == at else each for place, each in enumerate(node.args))
        return replace(node, args=args, kwargs={key: x for key, x in node.kwargs.items() if key != parameter.name})

    return replace(graph, nodes=tuple(changed(node) if node.name == name else node for node in graph.nodes))


def take_case(
    context: Context, names: Collection[str] | None, each: Call, dynamic: bool, traits: Traits
) -> ReducedCase:
    program = context.program
    cut = context.cut(program.nodes.keys() - program.helpers if names is None and program.original else names)
    typed = Dtypes(program).apply(cut)
    read = _as_first_read(context, cut) if program.original else program.reader(each)
    literals = {name: read(name).item() for name in cut.graph.inputs if program.values[name].number}
    graph, lowered = (whole.with_literals(literals) for whole in (cut.graph, typed.graph))
    values = {name: read(name) for name in (*graph.inputs, *graph.constants)}

    tensors, views, dtypes = {}, {}, dict(typed.edges)
    for name, value in values.items():
        sharing = [other for other in graph.inputs if storage_of(values[other]) == storage_of(value)]
        if value.is_contiguous() and len(sharing) < 2:
            tensors[name] = value.cpu()
        else:
            tensors[base := f"memory of {sharing[0]}"] = flat_storage(value).cpu()
            views[name] = base, list(value.shape), list(value.stride()), int(value.storage_offset())
            dtypes[base] = dtypes.pop(name, value.dtype)
    return ReducedCase(
        graph=graph,
        lowered=lowered,
        dtypes=dtypes,
        low_dtypes=[dtype for dtype in (program.precision, traits.rounding) if dtype],
        tensors=tensors,
        views=views,
        parameters={name: program.parameters[name] for name in graph.constants if name in program.parameters},
        numbers=frozenset(name for name, value in program.values.items() if value.number),
        dynamic={name: program.values[name].dynamic for name in graph.inputs if dynamic},
    )


def _as_first_read(context: Context, cut: Cut) -> Callable[[str], Tensor]:
    """The original graph's values in the first call, each as it was when a node of `cut` first read it."""
    program, case = context.program, context.case
    given, running = (case.named(case.arguments(case.calls[0])) for _ in range(2))
    inside, found = {node.name for node in cut.graph.nodes}, dict[str, Tensor]()

    def run(node: Node, read: Callable[[str], Any]) -> Any:
        for name in node.operands if node.name in inside else ():
            if name not in found and name not in given and name in program.values:
                found[name] = boxed(read(name)).clone(memory_format=torch.contiguous_format)
        return call(node, read)

    with exactly():
        for _ in execute(program.graph.nodes, preferring(running, program.weight), run):
            pass
    return lambda name: found[name] if name in found else boxed(given[name])
