"""Torch-TensorRT as a backend of `torch.compile`, which prepares a graph in its own way."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import fx

from trt_minimize import torch_private
from trt_minimize.backends.base import Lowered
from trt_minimize.backends.tensorrt.coverage import has_engine, inheriting_tags, left_to_pytorch
from trt_minimize.backends.tensorrt.messages import tensorrt_errors
from trt_minimize.graph.functional import tag


def compile_lazily(module: Callable[..., Any], options: Mapping[str, Any], varying: Collection[str]) -> Lowered:
    """It is built in its first call. A build that fails raises, where users would get PyTorch and a warning."""

    def backend(graph: fx.GraphModule, examples: Any) -> Any:
        tag(graph.graph)  # dynamo names a node after the variable that holds it, which is the name that it had
        with tensorrt_errors(), inheriting_tags():
            strict = {**options, "pass_through_build_failures": True}
            built = torch_private.find_backend("tensorrt")(graph, examples, options=strict)
        lowered.compiled |= has_engine(built)
        lowered.left |= left_to_pytorch(built)
        return tensorrt_errors(running=True)(built.__call__)

    lowered = Lowered(torch_private.compile_always(module, varying, backend=backend), compiled=False)
    return lowered
