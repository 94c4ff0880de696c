"""Two versions of a model, for the gate in docs/ci.md. Both have hand-written layers that overflow in fp16."""

import torch


class Norm(torch.nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))


class Softplus(torch.nn.Module):
    def forward(self, x):
        return torch.log1p(torch.exp(20 * x)) / 20


def released():
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.add_module("norm", Norm())
    model.add_module("score", torch.nn.Linear(16, 8))
    return model.eval(), (300 * torch.randn(4, 16),)


def proposed():
    """The model after a pull request that keeps its scores positive."""
    model, inputs = released()
    model.add_module("positive", Softplus())
    return model.eval(), inputs
