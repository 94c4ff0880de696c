"""nvFuser as a backend: each stretch of the graph that it can take becomes one fusion, and ATen runs the rest."""

import itertools
import operator
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trt_minimize.backends.base import Backend, Lowered, Rewrite, Snippet, Source, Traits
from trt_minimize.backends.cuda_graphs import Replayed
from trt_minimize.backends.generic import CAPTURE, FP32_SUMS
from trt_minimize.backends.nvfuser.fusions import Fusion, computes, pieces, to_prims
from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.frontend.case import Case
from trt_minimize.graph.functional import decompose, functionalize
from trt_minimize.graph.ir import op_name, tag_of
from trt_minimize.settings import Settings

aten = torch.ops.aten
_INSTALL = "NVIDIA's PyTorch containers have it. Elsewhere, pip install the nvfuser wheel for your CUDA and your torch."


class NvFuser(Backend):
    def __init__(self, settings: Settings) -> None:
        for name in settings.options:
            raise InputError(f"unknown option {name!r}: the nvfuser backend takes none.")
        if not (settings.device or "").startswith("cuda"):
            raise Inconclusive(
                "nvFuser needs a CUDA GPU and a CUDA build of torch, and this hunt would run on the CPU."
            )
        try:
            import nvfuser_direct
        except Exception as error:
            raise Inconclusive(f"nvfuser_direct cannot be imported ({summarize(error)}). {_INSTALL}") from error
        self.traits = Traits({"backend": "nvfuser", "nvfuser": str(nvfuser_direct.version())}, rules=FP32_SUMS)

    def build(self, case: Case, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        return _lowered(case.load_program(), cuda_graphs)

    def lower(self, source: Source, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        return _lowered(source.exported, cuda_graphs)

    def rewrites(self, source: Source) -> Iterator[Rewrite]:
        def decomposed() -> fx.GraphModule:
            return fuse(source.exported, _InAten)

        yield Rewrite("decomposition", None, decomposed)

    def snippet(self, cuda_graphs: str | None, dynamic: bool) -> Snippet:
        body = ("lowered = fuse(program)", *(CAPTURE if cuda_graphs else ()))
        return Snippet((f"from {__name__} import fuse",), body)


class _InAten(torch.nn.Module):
    """A stretch as the prims that nvFuser would be given, which ATen runs."""

    def __init__(self, stretch: fx.GraphModule) -> None:
        super().__init__()
        self._stretch = stretch

    def forward(self, *inputs: Any) -> Any:
        return to_prims(self._stretch, inputs)(*inputs)


def _lowered(program: ExportedProgram, cuda_graphs: str | None) -> Lowered:
    def fall_back(stretch: fx.GraphModule) -> None:
        lowered.left |= _tags(stretch.graph)

    module = fuse(program, partial(Fusion, on_fallback=fall_back))
    run = Replayed(module, list(module.buffers())) if cuda_graphs else module
    lowered = Lowered(run, any(isinstance(part, Fusion) for part in module.children()), _tags(module.graph))
    return lowered


def _tags(graph: fx.Graph) -> frozenset[str]:
    calls = (node for node in graph.nodes if node.op == "call_function" and ":" not in op_name(node.target))
    return frozenset(tag for node in calls if (tag := tag_of(node)) and "_assert" not in op_name(node.target))


def fuse(program: ExportedProgram, make: Any = Fusion) -> fx.GraphModule:
    """The program as a module in which `make(stretch)` takes the place of each stretch."""
    program, in_place = functionalize(program, keep_casts=False)  # a fusion may copy a view, so none may be written to
    module = (decompose(program, {}) if in_place else program).module(check_guards=False)
    graph = module.graph
    for number, nodes in enumerate(list(_stretches(graph))):
        inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in nodes))
        outputs = [node for node in nodes if any(user not in nodes for user in node.users)]
        module.add_module(name := f"fusion_{number}", make(_as_module(nodes, inputs, outputs)))
        with graph.inserting_before(nodes[-1]):
            results = graph.call_module(name, tuple(inputs))
            for at, node in enumerate(outputs):
                element = graph.call_function(operator.getitem, (results, at))
                node.replace_all_uses_with(element, lambda user, nodes=nodes: user not in nodes)  # type: ignore[misc]
        for node in reversed(nodes):
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default  # nvFuser chooses the strides of its results
    module.recompile()
    return module


def _stretches(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """The connected parts of each run of nodes that nvFuser can take. A part that only makes views is left to ATen."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    taken = {node: found for node in graph.nodes if (found := pieces(node)) is not None}
    calls = (node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    for is_taken, run in itertools.groupby(calls, key=taken.__contains__):
        parts: list[list[fx.Node]] = []
        for node in run if is_taken else ():
            feeding = [part for part in parts if any(each in part for each in node.all_input_nodes)]
            parts = [part for part in parts if part not in feeding]
            parts.append([*sorted(itertools.chain(*feeding)), node])
        yield from (part for part in parts if any(computes(taken[node]) for node in part))


def _as_module(nodes: Collection[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> fx.GraphModule:
    """Its nodes are named by their place, so that like stretches have the same code."""
    graph = fx.Graph()
    made = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
    for node in nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), made.__getitem__)
        made[node] = graph.create_node("call_function", node.target, args, kwargs, f"node_{len(made)}")
        made[node].meta["custom"] = node.meta.get("custom", {})
    graph.output(tuple(made[node] for node in outputs))
    return fx.GraphModule(torch.nn.Module(), graph)
