"""The part of a reproducer that exports its model and runs the file."""

from collections.abc import Mapping
from typing import Any

from trt_minimize.backends.base import Snippet
from trt_minimize.backends.onnx.builder import Builder
from trt_minimize.backends.onnx.options import for_exporter, for_runtime
from trt_minimize.backends.onnx.quantizers import translations
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.backends.tensorrt.engine_file import library

_LOADER = """import pathlib, numpy

def load_data():
    yield dict(numpy.load(pathlib.Path(__file__).with_name("inputs.npz")))
"""
_BODY = """\
path, named = str(FILES / "model.onnx"), dict(zip(INPUTS, make_inputs(CASTS)))
{export}
used = [each.name for each in onnx.load(path).graph.input]
arrays = {{name: (x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True) for name, x in named.items()}}
numpy.savez(Path(path).with_name("inputs.npz"), **{{name: arrays[name] for name in used}})
runtime = {runtime}

def lowered(*values):
    return [x.to(DEVICE) for x in runtime.run({{name: x for name, x in zip(INPUTS, values) if name in used}})]

"""
_NEW = "torch.onnx.export(program, (), path, input_names=INPUTS, external_data=False, verbose=False{})"
_OLD = """\
class Plain(torch.nn.Module):  # the tracer takes a module with a `graph` for TorchScript
    def __init__(self):
        super().__init__()
        self.model = program.module(check_guards=False)
        self.model.validate_inputs = False
        del self.model.train

    def forward(self, *values):
        return self.model(*values)

axes = {{name: [d for d in range(x.dim()) if x.shape[d] != named[name].shape[d]] for name, x in zip(INPUTS, inputs)}}
torch.onnx.export(Plain().eval(), inputs, path, input_names=INPUTS, dynamic_axes=axes{})"""


def for_onnx_runtime(options: Mapping[str, Any]) -> Snippet:
    return _snippet(options, RuntimeSession, "polygraphy run model.onnx --onnxrt --save-outputs outputs.json")


def for_tensorrt(options: Mapping[str, Any]) -> Snippet:
    variable = "POLYGRAPHY_USE_TENSORRT_RTX=1 " if library().__name__ == "tensorrt_rtx" else ""
    tf32 = "" if options.get("disable_tf32") else " --tf32"  # Polygraphy turns it off unless it is asked for
    return _snippet(options, Builder, f"{variable}polygraphy run model.onnx --trt --strongly-typed{tf32} --onnxrt")


def _snippet(options: Mapping[str, Any], runtime: type, command: str) -> Snippet:
    exporting, running = ("".join(f", {k}={v!r}" for k, v in f(options).items()) for f in (for_exporter, for_runtime))
    has_quantizers = bool(translations())
    if has_quantizers:
        exporting += ", custom_translation_table=translations()"
    export = (_NEW if options.get("dynamo", True) else _OLD).format(exporting)
    opening = f"{runtime.__name__}(path{running})"
    return Snippet(
        imports=("import numpy", "import onnx"),
        body=tuple(_BODY.format(export=export, runtime=opening).splitlines()),
        helpers=(runtime, translations) if has_quantizers else (runtime,),
        runtime=opening,
        files={"data_loader.py": _LOADER},
        command=f"{command} --data-loader-script data_loader.py",
    )
