"""Calling `torch.onnx.export` as its users do, and learning how the file that it writes is called."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from trt_minimize import torch_private
from trt_minimize.backends.onnx import quantizers
from trt_minimize.backends.onnx.options import for_exporter
from trt_minimize.errors import ExportError, summarize
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.binding import Arguments
from trt_minimize.graph.ir import tag_of
from trt_minimize.graph.program import Bounds, boxed
from trt_minimize.graph.source import line_behind
from trt_minimize.report.model import OnnxNode
from trt_minimize.torch_private import pytree

Dynamic = Sequence[Mapping[int, Bounds]]  # for each leaf of a call's arguments


@dataclass(frozen=True)
class Exported:
    path: Path
    inputs: Mapping[str, int]  # each input of the file -> its place among the leaves of a call's arguments
    outputs: Sequence[Any]  # each leaf of the model's result: a dtype if the file gives it, and else its value
    layout: pytree.TreeSpec
    made: Mapping[str, list[OnnxNode]] = field(default_factory=dict)  # by the node of the model that they come from

    def feed(self, arguments: Arguments) -> dict[str, Tensor]:
        leaves = pytree.tree_leaves(arguments)
        given = {name: boxed(leaves[at]) for name, at in self.inputs.items()}
        return {name: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for name, x in given.items()}

    def result(self, outputs: Sequence[Tensor]) -> Any:
        places = [at for at, each in enumerate(self.outputs) if isinstance(each, torch.dtype)]
        if len(places) != len(outputs):
            raise RuntimeError(f"the ONNX file has {len(outputs)} outputs where the model has {len(places)}")
        leaves = list(self.outputs)
        for at, x in zip(places, outputs, strict=True):
            leaves[at] = torch.view_as_complex(x) if leaves[at].is_complex else x
        return pytree.tree_unflatten(leaves, self.layout)


def export(
    model: nn.Module | ExportedProgram,
    arguments: Arguments,
    dynamic: Dynamic,
    options: Mapping[str, Any],
    path: Path,
    names: Sequence[str] = (),
    notes_lines: bool = False,
) -> Exported:
    """`names` are for the leaves of `arguments`. A program brings its own dynamic dimensions.

    The new exporter notes the source line of each node. The old one does so only if it `notes_lines`.
    """
    arguments = pytree.tree_map_only(Tensor, Tensor.clone, arguments)
    exporter = _by_dynamo if options.get("dynamo", True) else _by_tracing
    chosen = for_exporter(options) | {"verbose": notes_lines and exporter is _by_tracing}
    try:
        return exporter(model, arguments, dynamic, chosen, path, names)
    except torch.onnx.OnnxExporterError as error:
        raise root_cause(error) from error


def root_cause(error: BaseException) -> ExportError:
    while error.__cause__:
        error = error.__cause__
    return ExportError(re.sub(r" at 0x\w+", "", summarize(error, 400)), line_behind(error))


def _by_dynamo(
    model: Any, arguments: Arguments, dynamic: Dynamic, options: dict[str, Any], path: Path, names: Sequence[str]
) -> Exported:
    (args, kwargs), leaves, shapes = arguments, pytree.tree_leaves(arguments), torch.export.ShapesCollection()
    for leaf, dims in zip(leaves, dynamic, strict=False):
        if dims and isinstance(model, nn.Module):
            shapes[leaf] = {dim: Dim.AUTO(min=low, max=high) for dim, (low, _, high) in dims.items()}
    with modelopt.exporting(), torch_private.reusing_onnx_registry(), torch_private.keeping_helper_frames():
        done = torch.onnx.export(
            model,
            (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args,  # a last dict is keywords
            kwargs=kwargs,
            dynamic_shapes=shapes.dynamic_shapes(model, *arguments) if len(shapes) else None,  # type: ignore[arg-type]
            input_names=[name for name, x in zip(names, leaves, strict=False) if isinstance(x, Tensor)] or None,
            custom_translation_table=quantizers.translations(),
            **options,
        )
    assert done and done.exported_program
    program = done.exported_program
    done.save(path, external_data=False)  # a large model gets a file of weights all the same
    signature, nodes = program.graph_signature, {node.name: node for node in program.graph.nodes}
    given = (spec.arg for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT)
    places = (at for at, each in enumerate(given) if not isinstance(each, ConstantArgument))
    outputs = [
        each.value if isinstance(each, ConstantArgument) else getattr(nodes[each.name].meta["val"], "dtype", torch.long)
        for each in (spec.arg for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT)
    ]
    inputs = dict(zip((str(value.name) for value in done.model.graph.inputs), places, strict=False))
    return Exported(path, inputs, outputs, program.call_spec.out_spec, _made(done.model.graph, nodes))


def _made(graph: Any, nodes: Mapping[str, fx.Node]) -> dict[str, list[OnnxNode]]:
    """The exporter notes on an ONNX node the node that it translated. One without the note goes with its reader."""
    owners: dict[Any, fx.Node] = {}
    for each in reversed(graph):
        noted = re.findall(r"'([^']*)'", each.metadata_props.get("pkg.torch.onnx.name_scopes", ""))[-1:]
        known = (nodes.get(name) for name in (*noted, each.outputs[0].name))
        if owner := next(filter(None, (*known, *map(owners.get, each.successors()))), None):
            owners[each] = owner
    made = defaultdict(list)
    for each, node in reversed(owners.items()):
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        made[tag_of(node) or _first_name(node)].append(OnnxNode(each.op_type, each.name, paths[-1] if paths else ""))
    return dict(made)


def _first_name(node: fx.Node) -> str:
    """That of the node which was decomposed into this one."""
    name, sources = node.name, node.meta.get("from_node")
    while sources:
        name, sources = sources[-1].name, sources[-1].from_node
    return name


def as_module(model: nn.Module | ExportedProgram) -> nn.Module:
    """One that the tracer can run. An exported module has checks, an op and a `train` that it cannot."""
    module: Any = model.module(check_guards=False) if isinstance(model, ExportedProgram) else model
    if hasattr(module, "validate_inputs"):
        module.validate_inputs = False
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
            node.target = torch.ops.aten.clone.default
        module.recompile()
    for part in module.modules():
        vars(part).pop("train", None)
    return module  # type: ignore[no-any-return]


def _by_tracing(
    model: Any, arguments: Arguments, dynamic: Dynamic, options: dict[str, Any], path: Path, names: Sequence[str]
) -> Exported:
    import onnx

    leaves, layout = pytree.tree_flatten(arguments)
    places = {names[at] if names else f"input_{at}": at for at, x in enumerate(leaves) if isinstance(x, Tensor)}
    seen: list[Any] = []

    class Flat(nn.Module):
        """The tracer takes and gives only tensors, by position."""

        def __init__(self) -> None:
            super().__init__()
            self.model = as_module(model)

        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            given = dict(enumerate(leaves)) | dict(zip(places.values(), tensors, strict=True))
            args, kwargs = pytree.tree_unflatten(given.values(), layout)
            results, shape = pytree.tree_flatten(self.model(*args, **kwargs))
            seen[:] = [x.dtype if isinstance(x, Tensor) else x for x in results], shape
            return tuple(x for x in results if isinstance(x, Tensor))

    axes = {name: {dim: f"{name}_{dim}" for dim in dynamic[at]} for name, at in places.items() if dynamic}
    quantizers.translations()
    examples = tuple(leaves[at] for at in places.values())
    torch.onnx.export(Flat().eval(), examples, str(path), input_names=list(places), dynamic_axes=axes, **options)
    inputs = {}
    for each in onnx.load(path, load_external_data=False).graph.input:  # it drops those that nothing reads
        with suppress(KeyError):
            inputs[each.name] = places[each.name if each.name in places else each.name.rpartition(".")[0]]
    return Exported(path, inputs, *seen)
