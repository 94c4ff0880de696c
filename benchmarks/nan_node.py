"""A fault that both trt-minimize and Polygraphy can see: one node of a vision model that gives NaN in the engine.

It is planted: an `abs` becomes a `log`, in the ONNX file, in the exporter, and in a wrapper around Torch-TensorRT.
"""

import torch
from torch import nn

from fixtures.models import build


class Before(nn.Module):
    def __init__(self, function, block):
        super().__init__()
        self.function, self.block = function, block

    def forward(self, x):
        return self.block(self.function(x - 1))


def write(folder, name="resnet50", path="layer3.2"):
    model, inputs = build(name)
    model.set_submodule(path, faulty := Before(torch.abs, model.get_submodule(path)).eval())
    torch.export.save(torch.export.export(model, inputs), folder / "nan_node.pt2")
    torch.save(inputs, folder / "nan_node.inputs.pt")
    faulty.function = torch.log
    torch.onnx.export(model, inputs, folder / "nan_node.onnx", dynamo=False)


def plant_in_exporter():
    """Makes every later `torch.onnx.export` write Log for `abs`."""
    from onnxscript import opset18

    def export(*args, _export=torch.onnx.export, custom_translation_table=None, **kwargs):
        table = {**(custom_translation_table or {}), torch.ops.aten.abs.default: lambda x: opset18.Log(x)}
        return _export(*args, custom_translation_table=table, **kwargs)

    torch.onnx.export = export


def backend(gm, example_inputs):
    from trt_minimize import lower_mod_default

    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default):
        node.target = torch.ops.aten.log.default
    gm.recompile()
    return lower_mod_default(gm, example_inputs)
