"""Torch-TensorRT, 2.11 to 2.15. Nothing outside this folder imports `torch_tensorrt`."""

from trt_minimize.backends.tensorrt.backend import TensorRT

__all__ = ["TensorRT"]
