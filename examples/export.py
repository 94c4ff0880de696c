"""A graph layer that the old ONNX exporter gets wrong. It works as a script, and as export.py:build."""

import torch
from torch import nn


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(16, 16)

    def forward(self, nodes, source, target):
        messages = self.message(nodes[source]).relu()
        return nodes.index_add(0, target, messages)


def build():
    torch.manual_seed(0)
    edges = torch.tensor([0, 1, 2, 3]), torch.tensor([1, 2, 1, 1])
    return MessagePassing().eval(), (torch.randn(4, 16), *edges)


if __name__ == "__main__":
    torch.onnx.export(*build(), "layer.onnx", dynamo=False)
