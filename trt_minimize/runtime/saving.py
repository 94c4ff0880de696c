"""A fixed model as one program that needs nothing of this package."""

from dataclasses import replace
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from trt_minimize.frontend.binding import Arguments
from trt_minimize.frontend.case import Case
from trt_minimize.frontend.imports import import_module
from trt_minimize.frontend.moving import export
from trt_minimize.graph import cuts
from trt_minimize.graph.functional import split_ops
from trt_minimize.graph.ir import Ref, to_module
from trt_minimize.graph.precision import Dtypes
from trt_minimize.graph.program import Program
from trt_minimize.settings import Variant
from trt_minimize.torch_private import pytree


def fixed_program(program: Program, case: Case, variant: Variant) -> tuple[ExportedProgram, Arguments]:
    """The functional graph with its casts and its dynamic dimensions, and the arguments that it was traced on.

    It is called as the user's model is, and takes and gives the reference's dtypes.
    """
    typed = Dtypes(program, variant).apply(cuts.whole(program))
    weights = {name: program.weight(name) for name in program.graph.constants}
    weights = {name: x.to(typed.edges.get(name, x.dtype)) for name, x in weights.items()}
    for module in case.output_modules:
        import_module(module)

    class Fixed(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = to_module(typed.graph, weights)

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            given = case.named((args, kwargs))
            inputs = (given[n].to(typed.edges[n]) if n in typed.edges else given[n] for n in program.graph.inputs)
            outputs = dict(zip(program.graph.outputs, self.body(*inputs), strict=True))
            outputs |= {name: x.to(program.values[name].dtype) for name, x in outputs.items() if name in typed.edges}
            flat = [outputs[leaf.name] if isinstance(leaf, Ref) else leaf for leaf in program.results]
            layout = case.output_layout
            return pytree.tree_unflatten(flat, pytree.treespec_loads(layout)) if layout else flat

    arguments = replace(case, saved=replace(case.saved, ranged=True)).example(cast=False)
    dynamic = [case.dynamic.get(name, {}) for name in case.names]
    fixed = Fixed()
    fixed.body.forward = fx.Interpreter(fixed.body).run  # type: ignore[method-assign]
    with fx.traceback.preserve_node_meta():  # so that each node keeps its tag
        exported = export(fixed, arguments, dynamic)
    return split_ops(exported, variant.decompose), arguments
