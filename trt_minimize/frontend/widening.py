"""`--reference float`: the model with its weights in fp32, whatever dtype it was saved or loaded in."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from trt_minimize.frontend.inputs import Sample
from trt_minimize.graph.capture import Capture
from trt_minimize.graph.ir import leaves
from trt_minimize.graph.layout import copied, storage_of
from trt_minimize.torch_private import pytree, with_weights

HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def main_dtype(values: Iterable[Any]) -> torch.dtype:
    """The dtype that most of these tensors' floating-point elements have."""
    counts: Counter[torch.dtype] = Counter()
    for value in values:
        if isinstance(value, Tensor) and value.is_floating_point():
            counts[value.dtype] += value.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


def weights_of(model: nn.Module | ExportedProgram) -> list[Any]:
    return list(model.parameters()) or [*model.buffers()]


def weight_bytes(model: nn.Module | ExportedProgram) -> int:
    """Weights that share their memory count once."""
    return sum({storage_of(each): each.nbytes for each in weights_of(model) if each.layout is torch.strided}.values())


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def widened_sample(sample: Sample) -> Sample:
    return sample.mapped(lambda inputs: copied(inputs, widened))


def widen_literals(model: nn.Module) -> frozenset[str]:
    """Write fp32 wherever a graph in `model` names a half precision. Returns the names of those nodes."""
    changed = set()
    for module in (each for each in model.modules() if isinstance(each, fx.GraphModule)):
        for node in module.graph.nodes:
            if any(leaf is not _as_fp32(leaf) for leaf in pytree.tree_leaves((node.args, node.kwargs))):
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _as_fp32)
                changed.add(node.name)
        module.recompile()
    return frozenset(changed)


def widened_program(program: ExportedProgram) -> ExportedProgram:
    """`program` is a copy, and is changed. Its nodes' `meta` is out of date afterwards, so it must be traced again."""
    widen_literals(program.graph_module)
    weights = {**program.state_dict, **program.constants}
    full = pytree.tree_map_only(Tensor, lambda tensor: widened(tensor.detach()), weights)
    parameters = {k: nn.Parameter(full[k], x.requires_grad) for k, x in weights.items() if isinstance(x, nn.Parameter)}
    return with_weights(program, full | parameters)


def following_casts(full: Capture, low: Capture) -> frozenset[str]:
    """The user's nodes whose dtype follows the model's, as `.to(x.dtype)` does, by two exports of one model."""

    def named_dtypes(model: Capture) -> dict[object, tuple[str, set[torch.dtype]]]:
        seen: Counter[object] = Counter()
        found: dict[object, tuple[str, set[torch.dtype]]] = {}
        for node in model.graph.nodes:
            origin = model.origins[node.name]
            if dtypes := {leaf for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, torch.dtype)}:
                seen[place := (origin.module, origin.source)] += 1
                found[place, seen[place]] = origin.name, dtypes
        return found

    before, after = named_dtypes(full), named_dtypes(low)
    changed = (before[key] for key in before.keys() & after.keys() if after[key][1] & HALVES.keys())
    return frozenset(name for name, dtypes in changed if torch.float32 in dtypes) | _cast_only_in(low, full)


def _cast_only_in(low: Capture, full: Capture) -> set[str]:
    """The nodes of `full` whose result is cast down only in `low`, as by `if weight.dtype == torch.float16`."""

    def places(model: Capture) -> dict[str, object]:
        origins = ((node, model.origins[node.name]) for node in model.graph.nodes)
        return {node.name: (at.module, at.source, node.op, at.occurrence) for node, at in origins}

    places_in_low, places_in_full = (
        places(low),
        {place: full.origins[name].name for name, place in places(full).items()},
    )
    lines = {(origin.module, origin.source) for origin in full.origins.values()}
    readers = Counter(operand for node in low.graph.nodes for operand in node.operands)
    found = set()
    for node in low.graph.nodes:
        origin, dtype = low.origins[node.name], getattr(low.examples.get(node.name), "dtype", None)
        is_added = node.kind in ("to", "type_as") and dtype in HALVES and (origin.module, origin.source) not in lines
        if is_added and readers[operand := node.operands[0]] == 1 and places_in_low.get(operand) in places_in_full:
            found.add(places_in_full[places_in_low[operand]])
    return found


def _as_fp32(leaf: Any) -> Any:
    return torch.float32 if isinstance(leaf, torch.dtype) and leaf in HALVES else leaf
