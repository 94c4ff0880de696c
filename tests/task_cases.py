"""Small models with tasks and data, for `test_tasks`. Each fault is planted."""

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))


class Speller(nn.Module):
    """Its encoder is called outside `forward`, and has a norm that overflows in fp16."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), Norm(), nn.Linear(16, 16))
        self.embed, self.head = nn.Embedding(4, 16), nn.Linear(16, 4)
        self.encoder[0].weight.data *= 900
        self.encoder[2].weight.data *= 9

    def forward(self, state, token):
        return self.head(state + self.embed(token))


def spell(model, x):
    state, tokens = model.encoder(x), [x.new_zeros(len(x), dtype=torch.long)]
    for _ in range(3):
        tokens.append(model(state, tokens[-1]).argmax(-1))
    return torch.stack(tokens, 1)


def speller(count=12, seed=1):
    torch.manual_seed(0)
    numbers = torch.Generator().manual_seed(seed)
    return Speller().eval(), (torch.randn(2, 8, generator=numbers) for _ in range(count))


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return self.linear(F.silu(x)).tanh()


def stepper():
    torch.manual_seed(0)
    return Step().eval(), (torch.randn(8, 64),)


def iterate(model, x):
    """The sum of many steps, less that of their usual size, in which a small bias adds up."""
    return sum(model(x * (1 + step / 20)) - model(-x * (1 + step / 20)).neg() for step in range(10)) / 10


def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(*Speller().encoder, nn.Linear(16, 4)).eval()
    x = torch.randn(128, 8)
    with torch.no_grad():
        return model, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, model(x).argmax(-1)), 8)


def wrong_share(expected, got, labels):
    return (got.argmax(-1) != labels).float().mean()
