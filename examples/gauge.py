"""A model whose conversion to fp16 goes wrong. `python gauge.py` writes gauge.onnx and gauge_fp16.onnx."""

import torch
from torch import nn


class Gauge(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(8, 3, bias=False)
        self.last.weight.data = torch.linspace(-1, 2, 24).view(3, 8)

    def forward(self, counts):
        return self.last(counts / 200000.0)


def build():
    return Gauge().eval(), (torch.linspace(0, 50000, 32).view(4, 8),)


if __name__ == "__main__":
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    torch.onnx.export(*build(), "gauge.onnx", input_names=["counts"], dynamo=False)
    onnx.save(convert_float_to_float16(onnx.load("gauge.onnx"), keep_io_types=True), "gauge_fp16.onnx")
