"""The code that registers a custom op, which must be imported wherever the op is used."""

from trt_minimize.frontend import modelopt
from trt_minimize.torch_private import OpOverload, defining_module

_LIBRARIES = {  # the start of an op's name -> the module that registers it
    "torchvision.": "torchvision",
    "torchaudio.": "torchaudio",
    "torchao.": "torchao.quantization",
    "transformers.": "transformers.integrations.moe",
    "tensorrt.quantize_op": modelopt.PACKAGE,
    "tensorrt.dynamic_block_quantize_op": modelopt.PACKAGE,
}


def library_of(op: str) -> str | None:
    return next((module for start, module in _LIBRARIES.items() if op.startswith(start)), None)


def module_of(op: OpOverload) -> str:
    """For an op that is registered in this process. Its namespace is the last guess."""
    return defining_module(op) or library_of(str(op)) or op.namespace
