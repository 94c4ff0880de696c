"""What an ONNX file says of itself. Its external weights are not read."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trt_minimize.compare import Rule, compare, lowest

QUANTIZED = torch.float8_e4m3fn  # the precision by which a quantized file is judged, whatever its own steps are
DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    16: torch.bfloat16,
}
_QUANTIZED_OPS = ("Quantize", "Dequantize", "DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits")


@dataclass(frozen=True)
class FileInput:
    shape: tuple[int | None, ...] | None  # with None for a dynamic size
    dtype: torch.dtype | None

    @property
    def dynamic(self) -> list[int]:
        return [dim for dim, size in enumerate(self.shape or ()) if size is None]


@dataclass(frozen=True)
class OnnxFile:
    inputs: dict[str, FileInput]
    outputs: list[str]
    floor: torch.dtype | None  # the lowest precision in which it computes, if that is below fp32
    weights: frozenset[str]  # the names of its initializers
    external: frozenset[str]  # the files beside it that hold them

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        import onnx

        graph = onnx.load(path, "protobuf", load_external_data=False).graph
        nodes = [node for each in _graphs(graph) for node in each.node]
        attributes = [attribute for node in nodes for attribute in node.attribute]
        tensors = [*(x for each in _graphs(graph) for x in each.initializer), *(each.t for each in attributes)]
        weights = frozenset(each.name for each in graph.initializer)

        types = [*(x.data_type for x in tensors), *(each.i for each in attributes if each.name == "to")]
        types += (each.type.tensor_type.elem_type for each in graph.input)
        floor: torch.dtype | None = lowest(*map(DTYPES.get, types))
        if any(node.op_type.startswith(_QUANTIZED_OPS) for node in nodes):
            floor = QUANTIZED
        return cls(
            inputs={each.name: _input(each.type.tensor_type) for each in graph.input if each.name not in weights},
            outputs=[each.name for each in graph.output],
            floor=floor if floor and floor.itemsize < 4 else None,
            weights=weights,
            external=frozenset(each.value for x in tensors for each in x.external_data if each.key == "location"),
        )


def changed_weight(path: Path, model: nn.Module) -> str | None:
    """The name of a parameter that the file holds with other values. A norm may be folded into its layer."""
    import onnx

    modules = list(model.named_modules())
    folded = {name for (name, _), (_, after) in itertools.pairwise(modules) if hasattr(after, "running_mean")}
    is_folding = any("batch_norm" in getattr(each, "code", "") for _, each in modules)
    weights = {name: x for name, x in model.named_parameters() if name.rpartition(".")[0] not in folded}
    for each in onnx.load(path, "protobuf", load_external_data=False).graph.initializer:
        own = weights.get(each.name.removeprefix("model."), weights.get(each.name))
        if own is None or list(own.shape) != list(each.dims) or (is_folding and own.dim() != 2):
            continue
        stored = torch.from_numpy(onnx.numpy_helper.to_array(each, str(path.parent)).astype("float32"))
        if not compare(own.detach().float().cpu(), stored, Rule(lowest(torch.float16, DTYPES.get(each.data_type)))).ok:
            return str(each.name)
    return None


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)


def _input(tensor: Any) -> FileInput:
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return FileInput(shape if tensor.HasField("shape") else None, DTYPES.get(tensor.elem_type))
