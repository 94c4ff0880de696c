"""What is known of each backend before it is opened. The rest is in its `Traits`. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Form = Literal["program", "module"]
DEFAULT, DEFAULT_FOR_ONNX = "tensorrt", "onnx-tensorrt"


@dataclass(frozen=True)
class Description:
    opener: str  # the class under `backends`, as module:name
    title: str = ""
    form: Form | None = "module"  # in which users hand it their model; None if it is promised our graphs
    traces_too: bool = False  # it also takes a module, through `torch.compile`
    compiles: bool = True  # if not, PyTorch runs the model as it is
    needs_gpu: bool = False
    builds_slowly: bool = False
    weight_copies: tuple[float, float] = (1.0, 1.0)  # on the host and on the GPU, of each weight that is being built
    saves: str = ""  # the suffix of the file that --save-fix writes
    library: str = ""  # a module that takes seconds to import
    has_runtimes: bool = False
    exports: bool = False  # it builds an ONNX file, and can leave no node to PyTorch
    needs: tuple[str, ...] = ()  # modules of the extra `onnx`
    small_graphs: Mapping[str, Any] = field(default_factory=dict)  # options with which it takes a graph of any size

    def form_on(self, route: str | None) -> Form | None:
        return "module" if route == "compile" and self.traces_too else self.form


BACKENDS = {
    "tensorrt": Description(
        "tensorrt.backend:TensorRT",
        "TensorRT",
        "program",
        traces_too=True,
        needs_gpu=True,
        builds_slowly=True,
        weight_copies=(3.0, 2.0),  # these fit a Llama built by TensorRT-RTX
        saves=".pt2",
        library="torch_tensorrt",
        has_runtimes=True,
        small_graphs={"min_block_size": 1},
    ),
    "onnx-tensorrt": Description(
        "onnx.backend:TensorRT",
        "TensorRT",
        needs_gpu=True,
        builds_slowly=True,
        weight_copies=(3.0, 2.0),
        saves=".onnx",
        library="onnxscript",
        exports=True,
        needs=("onnx", "onnxscript"),
    ),
    "onnxruntime": Description(
        "onnx.backend:OnnxRuntime",
        "ONNX Runtime",
        builds_slowly=True,
        weight_copies=(3.0, 1.0),
        saves=".onnx",
        library="onnxscript",
        exports=True,
        needs=("onnx", "onnxscript", "onnxruntime"),
    ),
    "nvfuser": Description("nvfuser:NvFuser", "nvFuser", "program"),
    "eager": Description("generic:eager", compiles=False, saves=".pt2"),
    "inductor": Description("generic:Compiler", builds_slowly=True),
}


def describe(backend: str) -> Description:
    """Any other name is a plug-in, or a backend of `torch.compile`."""
    if ":" in backend and not backend.endswith(".pickle"):
        return Description("generic:PlugIn", form=None)
    return BACKENDS.get(backend, Description("generic:Compiler"))
