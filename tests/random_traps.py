"""Seeded gross faults, each planted beside something that a tolerance rule excuses. None may pass."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from support import Net, hunt, planted


def _attention(rng):
    q, k, v = (torch.randn(2, 2, 16, 16) for _ in range(3))
    keep = torch.ones(16, 16).tril().bool().expand(2, 1, 16, 16).clone()
    keep[1, :, :, : rng.randint(0, 12)] = False
    mask = torch.zeros(keep.shape).masked_fill(~keep, rng.choice([-1e4, -1e9, torch.finfo().min]))
    return lambda *x: F.scaled_dot_product_attention(*x), [q, k, v, mask], "scaled_dot_product_attention"


def _beside_a_fill(rng):
    fill, scale = rng.choice([(-1e3, 1), (-1e4, 1), (-1e9, 1), (-1e9, 9000), (-65504, 10)])
    x, hidden = torch.randn(16, 32), torch.rand(16, 32) < rng.uniform(0.1, 0.7)
    return lambda x, hidden: (x.sin() * scale).masked_fill(hidden, fill), [x, hidden], "sin"


def _ties(rng):
    levels = rng.choice([2, 4, 16])
    return lambda x: tuple((x.sin() * levels).round().topk(8)), [torch.randn(16, 32)], "sin"


def _cancellation(rng):
    offset = rng.choice([1e2, 1e3, 1e4])
    return lambda x: (x.sin() + offset) - offset, [torch.randn(16, 32)], "sin"


def _steps(rng):
    step, head = rng.choice([0.01, 0.05, 0.1]), nn.Linear(32, 10)
    model = Net(lambda m, x: m.head(torch.fake_quantize_per_tensor_affine(x.sin(), step, 0, -128, 127)), head=head)
    return model, [torch.randn(32, 32)], "sin"


def _labels(_):
    return lambda x: x.sin().argmax(-1), [torch.randn(64, 16)], "sin"


def _probabilities(_):
    return lambda x: (4 * x.sin()).softmax(-1), [torch.randn(16, 10)], "sin"


TRAPS = [_attention, _beside_a_fill, _ties, _cancellation, _steps, _labels, _probabilities]
# A gain changes no order and no angle, and is so no fault under top1 or cosine.
METRICS = {"": [-1, 1e-30, 1.5], "cosine=0.99": [-1], "top1=0.99": [-1], "kl=1e-3": [-1]}


def passed_faults(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    trap, metric = TRAPS[seed % len(TRAPS)], list(METRICS)[seed // len(TRAPS) % len(METRICS)]
    model, inputs, op = trap(rng)
    by = -1 if trap is _labels else rng.choice(METRICS[metric])
    flags = planted({"at": op, "by": by}) + (["--metric", metric] if metric else [])
    result = hunt(model, *flags, "--verdict-only", inputs=inputs)
    is_caught = result.code == 1 or (result.code == 2 and "needs an output of" in result.err)
    return (
        {} if is_caught else {"not caught": f"seed {seed}: {trap.__name__} times {by}, under {metric or 'no metric'}"}
    )
