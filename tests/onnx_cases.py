"""Models for the ONNX route. `plant` gives an exporter with a planted fault: it writes Sinh for Tanh."""

import torch
from onnxscript import opset18
from torch import nn

EXPORT = torch.onnx.export


def plant():
    def export(*args, custom_translation_table=None, **kwargs):
        table = {**(custom_translation_table or {}), torch.ops.aten.tanh.default: lambda x: opset18.Sinh(x)}
        return EXPORT(*args, custom_translation_table=table, **kwargs)

    return export


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x, gate, scale=2):
        hidden = self.first(x).tanh()
        return {"scores": self.last(hidden * gate.sigmoid()) * scale, "nothing": None}


def gated():
    torch.manual_seed(0)
    return Gated().eval(), {"gate": torch.randn(4, 8), "x": torch.randn(4, 8), "scale": 3}


def gated_stream():
    return gated()[0], ({"gate": torch.randn(rows, 8), "x": torch.randn(rows, 8)} for rows in (2, 3, 4))


class Norm(nn.Module):
    """Its squares overflow in fp16."""

    def forward(self, x):
        return x / (x * x).mean(-1, keepdim=True).sqrt()


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(16, 16), Norm(), nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.norm(self.first(x) * 900))


def overflowing(count=12, seed=1):
    torch.manual_seed(0)
    model, generator = Overflowing().eval(), torch.Generator().manual_seed(seed)
    return model, (torch.randn(2 + at % 3, 16, generator=generator) for at in range(count))
