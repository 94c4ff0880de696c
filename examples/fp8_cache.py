"""A model that Inductor cannot build on the CPU with torch 2.13: trt-minimize fp8_cache.py:build --backend inductor"""

import torch


class CachedScores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

    def forward(self, x, cached_keys, is_new):
        new_keys = self.key(x).to(torch.float8_e4m3fn)
        keys = torch.where(is_new, new_keys, cached_keys.to(torch.float8_e4m3fn))
        return (self.query(x) @ keys.float().T / 8).softmax(-1)


def build():
    torch.manual_seed(0)
    is_new = torch.tensor([[False], [False], [True], [True]])
    return CachedScores().eval(), (torch.randn(4, 64), torch.randn(4, 64), is_new)
