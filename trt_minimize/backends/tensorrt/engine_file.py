"""Running a serialized engine with TensorRT's own runtime. It needs no Torch-TensorRT.

A reproducer may hold a copy of this code.
"""

import importlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trt_minimize.backends.tensorrt.launches import launch
from trt_minimize.backends.tensorrt.messages import logger, tensorrt_errors
from trt_minimize.errors import Inconclusive

DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}
_MOST_LANES = 64  # of a vectorized format, whose last vector is padded


def library() -> Any:
    for name in ("tensorrt", "tensorrt_rtx") if torch.cuda.is_available() else ():
        with suppress(ImportError):
            return importlib.import_module(name)
    raise Inconclusive(
        "TensorRT cannot run here. It needs an NVIDIA GPU, a CUDA build of torch, and `pip install tensorrt` or "
        "`pip install tensorrt-rtx`. Without a GPU, --backend onnxruntime runs an ONNX file."
    )


def plan_in(file: bytes) -> bytes:
    """Ultralytics writes the length of some JSON, and that JSON, before the plan."""
    length = int.from_bytes(file[:4], "little")
    has_header = file[4:5] == b"{" and file[3 + length : 4 + length] == b"}"
    return file[4 + length :] if has_header else file


def load_plugins(trt: Any) -> None:
    """The parser needs them for such ops as `RoiAlign`, and so does an engine that has one."""
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger(trt), "")


def offsets(context: Any, name: str, shape: Sequence[int]) -> Tensor | None:
    """Where each element of a tensor lies in its buffer. None for the usual row-major format."""
    engine, profile = context.engine, context.active_optimization_profile
    if engine.get_tensor_format(name, profile).name == "LINEAR":
        return None
    vectorized = engine.get_tensor_vectorized_dim(name, profile)
    lanes = max(engine.get_tensor_components_per_element(name, profile), 1) if vectorized >= 0 else 1
    found = torch.zeros((), dtype=torch.long)
    for dim, (size, stride) in enumerate(zip(shape, context.get_tensor_strides(name), strict=True)):
        index = torch.arange(size)
        steps = index // lanes * stride * lanes + index % lanes if dim == vectorized else index * stride * lanes
        found = found.unsqueeze(-1) + steps
    return found


class Engine:
    def __init__(self, serialized: bytes) -> None:
        load_plugins(trt := library())
        self._runtime = trt.Runtime(logger(trt))
        self._runtime.engine_host_code_allowed = True  # a version-compatible engine brings its own runtime
        with tensorrt_errors():
            self._engine = self._runtime.deserialize_cuda_engine(plan_in(serialized))
            if self._engine is None:
                raise RuntimeError("Failed to create the engine")
            self._context = self._engine.create_execution_context()
            if self._context is None:
                raise RuntimeError("Failed to create its execution context")
        names = [self._engine.get_tensor_name(at) for at in range(self._engine.num_io_tensors)]
        self.inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.profiles = range(self._engine.num_optimization_profiles)
        self._on_host = {name for name in names if self._engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self._allocator, self._stream = _allocator(trt), torch.cuda.Stream()

    def run(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The engine decides the dtypes and the formats. It runs with the first profile that the inputs fit."""
        context, given = self._context, {name: torch.as_tensor(inputs[name]) for name in self.inputs}
        profile = next((at for at in self.profiles if all(self._fits(name, x, at) for name, x in given.items())), 0)
        with tensorrt_errors(running=True):
            if profile != context.active_optimization_profile:
                context.set_optimization_profile_async(profile, self._stream.cuda_stream)
            for name, tensor in given.items():
                context.set_input_shape(name, tuple(tensor.shape))
            buffers = {name: self._buffer(name, tensor) for name, tensor in given.items()}
            aliases = {name: source for name in self.outputs if (source := self._aliased_input(name))}
            for name, source in (*zip(buffers, buffers, strict=True), *aliases.items()):
                context.set_tensor_address(name, buffers[source].data_ptr())
            for name in (name for name in self.outputs if name not in aliases):
                context.set_output_allocator(name, self._allocator)
                context.set_tensor_address(name, 0)
            torch.cuda.current_stream().synchronize()
            launch(context.execute_async_v3, self._stream)  # TensorRT advises against the default stream

        outputs = []
        for name in self.outputs:
            source = aliases.get(name)
            memory, shape = (buffers[source], given[source].shape) if source else self._allocator.take(name)
            flat, places = memory.view(self._dtype(name)), offsets(context, name, shape)
            outputs.append(flat[: shape.numel()].view(shape) if places is None else flat[places.to(flat.device)])
        return outputs

    def layers(self) -> list[dict[str, Any]]:
        """What the inspector says of each, if the engine was built with details."""
        report = self._engine.create_engine_inspector().get_engine_information(library().LayerInformationFormat.JSON)
        return [each for each in json.loads(report)["Layers"] if isinstance(each, dict)]

    def attach_profiler(self) -> Mapping[str, list[float]]:
        """The result fills with the milliseconds of each layer in later calls, whose layers no longer overlap."""
        times: dict[str, list[float]] = {}

        class Profiler(library().IProfiler):  # type: ignore[misc]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times.setdefault(layer_name, []).append(ms)

        self._context.profiler = Profiler()
        return times

    def ranges(self, name: str) -> list[tuple[int, int]]:
        """The least and greatest size of each dimension of an input, over all the profiles."""
        each = zip(*(self._ranges(name, profile) for profile in self.profiles), strict=True)
        return [(min(low for low, _ in sizes), max(high for _, high in sizes)) for sizes in each]

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        return any(all(self._fits(name, inputs[name], at) for name in self.inputs) for at in self.profiles)

    def _ranges(self, name: str, profile: int) -> list[tuple[int, int]]:
        if -1 not in (shape := tuple(self._engine.get_tensor_shape(name))):
            return [(size, size) for size in shape]
        low, _, high = self._engine.get_tensor_profile_shape(name, profile)
        return list(zip(low, high, strict=True))

    def _fits(self, name: str, value: Any, profile: int) -> bool:
        sizes = zip(getattr(value, "shape", ()), self._ranges(name, profile), strict=False)
        return all(low <= size <= high for size, (low, high) in sizes)

    def _buffer(self, name: str, tensor: Tensor) -> Tensor:
        """A new one, since TensorRT needs an address that is aligned to 256 bytes, and may write to an input."""
        values = tensor.to("cpu" if name in self._on_host else "cuda", self._dtype(name)).flatten()
        if (places := offsets(self._context, name, tensor.shape)) is None or not values.numel():
            return torch.cat([values, values.new_zeros(1)])
        buffer = values.new_zeros(int(places.max()) + _MOST_LANES)
        buffer[places.flatten().to(values.device)] = values
        return buffer

    def _aliased_input(self, name: str) -> str | None:
        find = getattr(self._engine, "get_aliased_input_tensor", None)
        return find(name) if find else None

    def _dtype(self, name: str) -> torch.dtype:
        return DTYPES[self._engine.get_tensor_dtype(name).name]


def _allocator(trt: Any) -> Any:
    """An output's size may depend on the data, so TensorRT asks for the memory as it runs."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._memory: dict[str, Tensor] = {}
            self._shapes: dict[str, torch.Size] = {}

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            if name not in self._memory or len(self._memory[name]) < size:  # a launch that is repeated keeps its own
                self._memory[name] = torch.empty(size // 8 * 8 + 8, dtype=torch.uint8, device="cuda")
            return self._memory[name].data_ptr()

        def notify_shape(self, name: str, shape: Any) -> None:
            self._shapes[name] = torch.Size(shape)

        def take(self, name: str) -> tuple[Tensor, torch.Size]:
            return self._memory.pop(name), self._shapes.pop(name)

    return Allocator()
