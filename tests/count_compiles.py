"""For --import on a GPU: appends the ops of each graph that Torch-TensorRT compiles to compiles.log."""

import functools
from pathlib import Path

import torch_tensorrt

_compile = torch_tensorrt.dynamo.compile


@functools.wraps(_compile)
def _counted(program, *args, **kwargs):
    with Path("compiles.log").open("a") as log:
        print(*(node.target for node in program.graph.nodes if node.op == "call_function"), file=log)
    return _compile(program, *args, **kwargs)


torch_tensorrt.dynamo.compile = _counted
