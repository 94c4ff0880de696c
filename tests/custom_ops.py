"""A user's own op and classes, for --import. `stale` is a planted fault."""

import torch
from torch import nn


@torch.library.custom_op("tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("tests::stale", mutates_args=())
def stale(x: torch.Tensor) -> torch.Tensor:
    """Planted: under capture it reuses the sum from its last call, as a cache on the host would."""
    if not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        _cache["sum"] = float(x.abs().sum())
    return x * _cache["sum"]


_cache = {}
double.register_fake(torch.empty_like)
stale.register_fake(torch.empty_like)


def clipped(x):
    return x.clamp(max=len(x))


torch.fx.wrap("clipped")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, scale=2.0):
        return clipped(self.linear(x).tanh() * scale)


class Pair(nn.Module):
    def forward(self, left, right):
        return (left - 2 * right).tanh()
