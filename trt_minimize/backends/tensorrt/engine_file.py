"""Running a serialized engine with TensorRT's own runtime. It needs no Torch-TensorRT.

A reproducer may hold a copy of this code.
"""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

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


def library() -> Any:
    for name in ("tensorrt", "tensorrt_rtx") if torch.cuda.is_available() else ():
        with suppress(ImportError):
            return importlib.import_module(name)
    raise Inconclusive(
        "TensorRT cannot run here. It needs an NVIDIA GPU, a CUDA build of torch, and `pip install tensorrt` or "
        "`pip install tensorrt-rtx`. Without a GPU, --backend onnxruntime runs an ONNX file."
    )


class Engine:
    def __init__(self, serialized: bytes) -> None:
        trt = library()
        self._runtime = trt.Runtime(logger(trt))
        self._runtime.engine_host_code_allowed = True  # a version-compatible engine brings its own runtime
        with tensorrt_errors():
            self._engine = self._runtime.deserialize_cuda_engine(serialized)
            if self._engine is None:
                raise RuntimeError("Failed to create the engine")
            self._context = self._engine.create_execution_context()
            if self._context is None:
                raise RuntimeError("Failed to create its execution context")
        names = [self._engine.get_tensor_name(at) for at in range(self._engine.num_io_tensors)]
        self.inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self._on_host = {name for name in names if self._engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self._allocator, self._stream = _allocator(trt), torch.cuda.Stream()

    def run(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The engine decides the dtypes."""
        context, held = self._context, []
        with tensorrt_errors(running=True):
            for name in self.inputs:
                tensor = torch.as_tensor(inputs[name]).to("cpu" if name in self._on_host else "cuda", self._dtype(name))
                held.append(
                    tensor := tensor.contiguous() if tensor.numel() else tensor.new_empty(1)[:0].view(tensor.shape)
                )
                context.set_input_shape(name, tuple(tensor.shape))
                context.set_tensor_address(
                    name, tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize
                )
            for name in self.outputs:
                context.set_output_allocator(name, self._allocator)
                context.set_tensor_address(name, 0)
            torch.cuda.current_stream().synchronize()
            if not context.execute_async_v3(self._stream.cuda_stream):  # TensorRT advises against the default one
                raise RuntimeError("Failed to run the engine")
            self._stream.synchronize()
        return [self._allocator.take(name, self._dtype(name)) for name in self.outputs]

    def ranges(self, name: str) -> list[tuple[int, int]]:
        """The least and greatest size of each dimension of an input."""
        if -1 not in (shape := tuple(self._engine.get_tensor_shape(name))):
            return [(size, size) for size in shape]
        low, _, high = self._engine.get_tensor_profile_shape(name, 0)
        return list(zip(low, high, strict=True))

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
            self._memory[name] = torch.empty(max(size, 1), dtype=torch.uint8, device="cuda")
            return self._memory[name].data_ptr()

        def notify_shape(self, name: str, shape: Any) -> None:
            self._shapes[name] = torch.Size(shape)

        def take(self, name: str, dtype: torch.dtype) -> Tensor:
            shape = self._shapes.pop(name)
            return self._memory.pop(name)[: shape.numel() * dtype.itemsize].view(dtype).view(shape)

    return Allocator()
