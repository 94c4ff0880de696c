"""An ONNX file with fixed shapes and one output, as a module that can time its last call again."""

import time

import onnx
import torch
from torch import nn

from trt_minimize.backends.onnx.builder import Builder
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.backends.tensorrt.engine_file import DTYPES, library
from trt_minimize.backends.tensorrt.messages import logger

HALVES = {onnx.TensorProto.FLOAT16: torch.float16, onnx.TensorProto.BFLOAT16: torch.bfloat16}


class File(nn.Module):
    def __init__(self, path):
        super().__init__()
        graph = onnx.load(path, load_external_data=False).graph
        self.inputs = {each.name: HALVES.get(each.type.tensor_type.elem_type) for each in graph.input}
        self.output, self.calls = graph.output[0].name, 0

    def forward(self, *arguments):
        self.calls += 1
        pairs = zip(self.inputs.items(), arguments, strict=True)
        return self.run({name: x.to(dtype) for (name, dtype), x in pairs}).float()


class InOnnxRuntime(File):
    CALLS = 10

    def __init__(self, path):
        super().__init__(path)
        self.session = RuntimeSession(str(path))

    def run(self, feed):
        self.feed = feed
        return self.session.run(feed)[0]

    def milliseconds(self):
        started = time.perf_counter()
        for _ in range(self.CALLS):
            self.session.run(self.feed)
        return 1000 * (time.perf_counter() - started) / self.CALLS


class InTensorRT(File):
    """Its buffers are bound once, so only the launches are timed."""

    CALLS = 50

    def __init__(self, path):
        super().__init__(path)
        self.runtime, self.stream, self.bound = library().Runtime(logger(library())), torch.cuda.Stream(), {}
        self.engine = engine = self.runtime.deserialize_cuda_engine(Builder(str(path)).serialized())
        if (context := engine.create_execution_context()) is None:
            raise RuntimeError("Failed to create its execution context")
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape, dtype = tuple(engine.get_tensor_shape(name)), DTYPES[engine.get_tensor_dtype(name).name]
            self.bound[name] = torch.zeros(shape, dtype=dtype, device="cuda")
            context.set_tensor_address(name, self.bound[name].data_ptr())
        self.context = context

    def run(self, feed):
        for name, x in feed.items():
            self.bound[name].copy_(x)
        torch.cuda.synchronize()
        self.launch()
        self.stream.synchronize()
        return self.bound[self.output].clone()

    def launch(self):
        if not self.context.execute_async_v3(self.stream.cuda_stream):
            raise RuntimeError("Failed to run the engine")

    def milliseconds(self):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self.stream)
        for _ in range(self.CALLS):
            self.launch()
        end.record(self.stream)
        end.synchronize()
        return start.elapsed_time(end) / self.CALLS


RUNTIMES = {"onnxruntime": InOnnxRuntime, "onnx-tensorrt": InTensorRT}
