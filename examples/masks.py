"""A model that Torch-TensorRT 2.11 cannot build: trt-minimize masks.py:build"""

import torch


class Band(torch.nn.Module):
    def forward(self, x, y):
        inside = (x > 0) * (y < 0)
        return torch.where(inside, x, y)


def build():
    return Band(), (torch.randn(4, 8), torch.randn(4, 8))
