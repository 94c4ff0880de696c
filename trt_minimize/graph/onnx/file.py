"""What an ONNX file says of itself. Its external weights are not read."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.compare import QUANTIZED, Rule, compare, floor_of, lowest
from trt_minimize.errors import InputError, summarize
from trt_minimize.graph.onnx.proto import End, ends_of, precisions_of, tensors_in

BARRIER = "This output only keeps two nodes from being fused."
DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    12: torch.uint32,
    13: torch.uint64,
    16: torch.bfloat16,
}


@dataclass(frozen=True)
class FileInput:
    shape: tuple[int | None, ...] | None  # with None for a dynamic size
    dtype: torch.dtype | None

    @property
    def dynamic(self) -> list[int]:
        return [dim for dim, size in enumerate(self.shape or ()) if size is None]

    @property
    def ranges(self) -> list[tuple[float, float]]:
        """The least and greatest size of each dimension."""
        return [(0, math.inf) if size is None else (size, size) for size in self.shape or ()]

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(own in (None, n) for own, n in zip(self.shape, shape, strict=True))


@dataclass(frozen=True)
class OnnxFile:
    inputs: dict[str, FileInput]
    outputs: list[str]
    results: list[FileInput]  # what it declares of each output
    precisions: Mapping[str, frozenset[torch.dtype]]  # those below fp32 that go into each output
    ends: Mapping[str, Sequence[End]]  # the nodes that read each input, and the one that gives each output
    weights: frozenset[str]  # the names of its initializers
    external: Mapping[str, int]  # the files beside it that hold them, and the bytes that each must have
    barriers: int  # the last of its `outputs` that a fix has added only to break a fusion

    @property
    def half(self) -> torch.dtype | None:
        """The lowest precision of its floats, if that is below fp32."""
        return floor_of(*self._all_precisions - {QUANTIZED})

    @property
    def is_quantized(self) -> bool:
        return QUANTIZED in self._all_precisions

    @property
    def floor(self) -> torch.dtype | None:
        """The precision by which it is judged against a model in float."""
        return floor_of(*self._all_precisions)

    def order_for(self, expected: Sequence[Tensor]) -> list[int]:
        """Where it has each of a model's results: at the same place, unless only another order fits their shapes."""
        own, order = range(len(self.outputs) - self.barriers), list[int]()
        for x in expected:
            order += [at for at in own if at not in order and self.results[at].takes(x.shape)][:1]
        return order if len(order) == len(own) else list(own)

    def finer(self, outputs: Sequence[str], counts_steps: bool = True) -> dict[torch.dtype | None, list[str]]:
        """The labels of those of `outputs` that the file's lowest precision does not reach, by their own floors."""
        left_out = set() if counts_steps else {QUANTIZED}
        floor, found = floor_of(*self._all_precisions - left_out), defaultdict(list)
        for at, name in enumerate(outputs):
            if (own := floor_of(*self.precisions[name] - left_out)) is not floor:
                found[own].append(f"output {at}")
        return found

    @property
    def _all_precisions(self) -> frozenset[torch.dtype]:
        return frozenset().union(*self.precisions.values())

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        """Raises `InputError` if the file is damaged, or its weights are not in its folder."""
        status = path.stat()
        file = cls._parse(path, (status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size))
        for name, size in file.external.items():
            if weights_file(path, name).stat().st_size < size:
                raise InputError(f"{path} has its weights in {name}, which is truncated.\nCopy the two together again.")
        return file

    @classmethod
    @lru_cache(maxsize=8)
    def _parse(cls, path: Path, _version: tuple[int, ...]) -> "OnnxFile":
        """A file with its weights inside takes long to parse, and every trial asks."""
        model = read_proto(path)
        graph, weights = model.graph, frozenset(each.name for each in model.graph.initializer)
        return cls(
            inputs={each.name: _input(each.type.tensor_type) for each in graph.input if each.name not in weights},
            outputs=[each.name for each in graph.output],
            results=[_input(each.type.tensor_type) for each in graph.output],
            precisions=precisions_of(model),
            ends=ends_of(graph),
            weights=weights,
            external=_external_files(tensors_in(model)),
            barriers=sum(each.doc_string == BARRIER for each in graph.output),
        )


def read_proto(path: Path) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(
            f"{path} is truncated or damaged ({summarize(error, 120)}).\nSave or copy it again."
        ) from error
    if not (model.graph.output and model.opset_import):
        raise InputError(f"{path} is truncated or damaged: it has no outputs or no opset.\nSave or copy it again.")
    return model


def weights_file(path: Path, name: str) -> Path:
    """The file that a model names for its weights. It may be a link to where the model is one too, as in a cache."""
    found, folders = (path.parent / name).resolve(), (path.parent.resolve(), path.resolve().parent)
    if Path(name).is_absolute() or ".." in Path(name).parts or not any(map(found.is_relative_to, folders)):
        raise InputError(f"{path} has its weights in {name}, which leads out of its folder.\nSave the two together.")
    if not found.is_file():
        raise InputError(f"{path} has its weights in {name}, which is not beside it.\nCopy the two together.")
    return found


def _external_files(tensors: Iterable[Any]) -> dict[str, int]:
    ends: dict[str, int] = {}
    for place in ({each.key: each.value for each in x.external_data} for x in tensors):
        if name := place.get("location"):
            end = sum(int(place[key]) for key in ("offset", "length") if place.get(key, "").isdecimal())
            ends[name] = max(ends.get(name, 0), end)
    return ends


def with_outputs(path: Path, outputs: Sequence[str]) -> Path:
    """A copy beside the file that gives only these, in this order."""
    model = read_proto(path)
    declared = {each.name: each for each in model.graph.output}
    kept = [copy.deepcopy(declared[name]) for name in outputs]
    model.graph.ClearField("output")
    model.graph.output.extend(kept)
    (fewer := path.with_stem(f"{path.stem}.outputs")).write_bytes(model.SerializeToString())
    return fewer


def changed_weight(path: Path, model: nn.Module) -> str | None:
    """The name of a parameter that the file holds with other values. A norm may be folded into its layer."""
    import onnx

    modules = list(model.named_modules())
    folded = {name for (name, _), (_, after) in itertools.pairwise(modules) if hasattr(after, "running_mean")}
    is_folding = any("batch_norm" in getattr(each, "code", "") for _, each in modules)
    weights = {name: x for name, x in model.named_parameters() if name.rpartition(".")[0] not in folded}
    for each in read_proto(path).graph.initializer:
        own = weights.get(each.name.removeprefix("model."), weights.get(each.name))
        if own is None or list(own.shape) != list(each.dims) or (is_folding and own.dim() != 2):
            continue
        stored = torch.from_numpy(onnx.numpy_helper.to_array(each, str(path.parent)).astype("float32"))
        if not compare(own.detach().float().cpu(), stored, Rule(lowest(torch.float16, DTYPES.get(each.data_type)))).ok:
            return str(each.name)
    return None


def _input(tensor: Any) -> FileInput:
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim
    )
    return FileInput(shape if tensor.HasField("shape") else None, DTYPES.get(tensor.elem_type))
