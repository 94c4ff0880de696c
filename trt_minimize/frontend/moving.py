"""Copies of the user's model on the hunt's device. The model itself is never run, moved or changed."""

import copy
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.passes import move_to_device_pass

from trt_minimize.frontend import modelopt
from trt_minimize.graph.functional import tag
from trt_minimize.graph.layout import copied
from trt_minimize.graph.program import Bounds
from trt_minimize.torch_private import keeping_helper_frames, pytree, with_weights

aten = torch.ops.aten


def moved_module(module: nn.Module, device: torch.device, share_parameters: bool) -> nn.Module:
    """A copy in eval mode. It sets the flags and does not call `eval()`, which an exported program's module refuses."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    tensors = {id(each): each for each in itertools.chain(module.parameters(), module.buffers(), attributes)}
    result = copy.deepcopy(module, _moved(tensors, device, share_parameters))
    for part in result.modules():
        part.training = False
    return result


def moved_program(
    program: ExportedProgram, device: torch.device, share_parameters: bool, any_strides: bool = False
) -> ExportedProgram:
    """A copy whose nodes are tagged with their names.

    Export writes the strides and dtypes of its own device into views and asserts. `any_strides` takes them out.
    """
    weights = {**program.state_dict, **program.constants}
    result = with_weights(program, weights | _moved(weights, device, share_parameters))
    tag(result.graph)
    for module in result.graph_module.modules() if any_strides else ():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
                module.graph.erase_node(node)
            for node in module.graph.find_nodes(op="call_function", target=aten.view.default):
                node.target = aten.reshape.default
            module.recompile()
    if moves := {str(home): str(device) for home in homes(program) if home != device}:
        result = move_to_device_pass(result, moves)
        for module in result.graph_module.modules():
            if isinstance(module, fx.GraphModule):
                module.recompile()
    return result


def homes(program: ExportedProgram) -> set[torch.device]:
    return _homes(node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))


def export(module: nn.Module, arguments: Any, dynamic: Iterable[Mapping[int, Bounds]]) -> ExportedProgram:
    """`dynamic` gives the dynamic dimensions of each leaf of `arguments`, which are positional and named ones."""
    arguments = pytree.tree_map_only(Tensor, Tensor.clone, arguments)
    shapes: Any = torch.export.ShapesCollection()
    for leaf, dims in zip(pytree.tree_leaves(arguments), dynamic, strict=True):
        if dims:
            shapes[leaf] = {dim: Dim.AUTO(min=low, max=high) for dim, (low, _, high) in dims.items()}
    with modelopt.exporting(), keeping_helper_frames():
        program = torch.export.export(module, *arguments, dynamic_shapes=shapes if len(shapes) else None, strict=False)
    tag(program.graph)
    return program


def _homes(values: Iterable[Any]) -> set[torch.device]:
    """The devices to move from. A model on the CPU moves as a whole. One on a GPU keeps there what is on the CPU."""
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return {device for device in devices if device.type != "cpu"} or devices


def _moved(values: Mapping[Any, Any], device: torch.device, share_parameters: bool) -> dict[Any, Any]:
    tensors = {key: value for key, value in values.items() if type(value) in (Tensor, nn.Parameter)}
    sources = _homes(tensors.values())
    target = {home: device if home in sources else home for home in {each.device for each in tensors.values()}}
    parameters = {key: value for key, value in tensors.items() if isinstance(value, nn.Parameter)}
    shared = {key: each for key, each in parameters.items() if share_parameters and target[each.device] == each.device}
    rest = {key: value for key, value in tensors.items() if key not in shared}
    copies = copied(rest, lambda tensor: tensor.to(target[tensor.device], copy=True))
    for key in parameters.keys() - shared.keys():
        copies[key] = nn.Parameter(copies[key], parameters[key].requires_grad)
    return copies | shared
