"""One build gets one verdict and the same culprits, however it is handed over. The faults are planted."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import ways
from support import Net


@dataclass
class Case:
    model: Callable[[], nn.Module]
    culprits: set[str]  # none for a healthy build
    backend: str = "planted:backend"
    faults: list[dict] = field(default_factory=list)
    settings: dict = field(default_factory=dict)
    sample: Callable[[], tuple] = lambda: (torch.randn(32, 16),)
    in_a_file: bool = True  # an exported file can hold the fault


def layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.GELU())


def detector(finish=lambda x: x):
    def forward(self, x):
        return finish(torch.cat([self.box(x).abs() * 640 + 100, (self.score(x) + 2).sigmoid()], -1))

    return Net(forward, box=nn.Linear(16, 4), score=nn.Linear(16, 1))


def filled(x):
    out = torch.empty_like(x)
    out[:, ::2], out[:, 1::2] = x[:, ::2].cos(), x[:, 1::2].sin()
    return out


def with_bf16_bias():
    def forward(self, x):
        return self.linear(x + (self.position * 0.125).to(x.dtype)).tanh()

    model = Net(forward, linear=nn.Linear(16, 16))
    model.register_buffer("position", torch.arange(16).bfloat16())
    return model


def with_bf16_layer():
    def forward(self, x):
        return (self.low(x.bfloat16()).float() * 4).tanh()

    return Net(forward, low=nn.Linear(16, 16).bfloat16())


def tied():
    return (torch.randint(3, (8, 16)).float(),)


SIGMOID = [{"at": "sigmoid", "by": 0.3}]
CASES = {
    "healthy": Case(layers, set()),
    "wrong value": Case(layers, {"tanh"}, faults=[{"at": "tanh"}]),
    "build error": Case(layers, {"gelu"}, faults=[{"at": "gelu", "how": "raise"}], in_a_file=False),
    "second call": Case(layers, {"tanh"}, faults=[{"at": "tanh", "from_call": 2}], in_a_file=False),
    "scores beside boxes": Case(lambda: detector(torch.t), {"sigmoid"}, faults=SIGMOID),
    "one score beside its box": Case(detector, {"sigmoid"}, faults=SIGMOID, sample=lambda: (torch.randn(1, 16),)),
    "write to an input": Case(
        lambda: Net(lambda x, cache: (cache.copy_(x.tanh()), x.sin())[1]),
        {"tanh"},
        faults=[{"at": "tanh"}],
        sample=lambda: (torch.randn(4, 8), torch.zeros(4, 8)),
        in_a_file=False,
    ),
    "top1 of the second output": Case(
        lambda: Net(lambda self, x: (x.tanh(), self.head(x.tanh())), head=nn.Linear(16, 10)),
        {"linear"},
        faults=[{"at": "linear", "by": -1}],
        settings={"metrics": {"top1": 0.99}},
    ),
    "overwritten output": Case(lambda: Net(torch.neg), {"neg"}, "planted:reuses_its_outputs", in_a_file=False),
    "filled empty output": Case(lambda: Net(filled), {"sin"}, faults=[{"at": "sin", "by": -1}]),
    "small fault after exact bf16": Case(with_bf16_bias, {"tanh"}, faults=[{"at": "tanh", "by": 1.03}]),
    "healthy bf16 layer": Case(with_bf16_layer, set(), "planted:rounds_differently"),
    "healthy ties": Case(
        lambda: Net(lambda x: x.topk(3)[1]), set(), "planted:reversed_ties", sample=tied, in_a_file=False
    ),
}


def answer(way, name, samples=3, **settings):
    case = CASES[name]
    if case.faults:
        settings["options"] = {"faults": case.faults}
    model = case.model().eval()
    return way(model, [case.sample() for _ in range(samples)], backend=case.backend, **case.settings, **settings)


def _pairs():
    for name, case in CASES.items():
        for way in (way for way in ways.WAYS if case.in_a_file or way is not ways.built_file):
            is_quick = name in ("healthy", "wrong value") or way in (ways.a_list, ways.task)
            yield pytest.param(way, name, id=f"{name}-{way.__name__}", marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("way", "name"), list(_pairs()))
def test_one_verdict_and_the_same_culprits(way, name):
    expected, found = CASES[name].culprits, answer(way, name)
    if (way, name) == (ways.live_calls, "overwritten output"):  # the overwrite is seen as it happens, with no search
        expected = set()
    assert found == ways.Answer("fail" if CASES[name].culprits else "pass", frozenset(expected), complete=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ways.WAYS)
@pytest.mark.parametrize("samples", [3, 9])
def test_fix_and_the_number_of_samples_change_no_answer(way, samples):
    assert answer(way, "healthy", samples, fix=True).verdict == "pass"
    assert answer(way, "wrong value", samples, fix=True) == ways.Answer("fail", frozenset({"tanh"}), True, fixed=True)


@pytest.mark.parametrize("way", [ways.files, ways.stream])
def test_fault_in_one_late_sample_of_many(way):
    samples = [(torch.randn(4, 16) * 0.1,) for _ in range(40)]
    samples[31][0][0, 0] = 50
    options = {"faults": [{"at": "abs", "above": 20}]}
    found = way(Net(lambda x: x.abs().sqrt()), samples, backend="planted:backend", options=options)
    assert found == ways.Answer("fail", frozenset({"abs"}), complete=True)
