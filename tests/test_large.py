"""A large model is verified without a second whole build. Here every model counts as large. The faults are planted."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from support import hunt, planted
from trt_minimize.trial import large


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(large, "LARGE", 0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return x + self.linear(x).tanh().neg() * 0.5


def hunt_layers(*faults):
    """Returns the result, and the kinds of trial that were built."""
    torch.manual_seed(0)
    result = hunt(nn.Sequential(*(Residual() for _ in range(32))), *planted(*faults), "--log", "log")
    return result, {json.loads(line)["kind"] for line in Path("log").read_text().splitlines()}


@pytest.mark.parametrize(
    ("fault", "names"), [("tanh_9", "tanh_9"), ({"at": "mul_9", "with": ["neg_9"]}, ["neg_9", "mul_9"])]
)
def test_culprit_that_reproduces_the_build_needs_no_second_one(fault, names):
    result, kinds = hunt_layers(fault)
    result.found(names)
    assert "Reproduce" in kinds and "Verify" not in kinds and "not built a second time" in result.out


def test_pair_that_no_segment_holds_is_found():
    hunt_layers("tanh_9", {"at": "tanh_30", "with": ["tanh_1"]})[0].found(["tanh_1", "tanh_30"], "tanh_9")


def test_pair_that_the_culprit_hides_is_found():
    zeros, pair = {"at": "mul_9", "by": 1e-30}, {"at": "tanh_9", "with": ["linear_9"]}
    hunt_layers(zeros, pair)[0].found(["linear_9", "tanh_9"], "mul_9")


def test_node_that_is_wrong_only_when_cut_out_is_not_blamed():
    edge, pair = {"at": "tanh_9", "at_edge": True}, {"at": "tanh_30", "with": ["tanh_1"]}
    hunt_layers(edge, pair)[0].found(["tanh_1", "tanh_30"])


def test_nan_is_verified_in_full():
    result, kinds = hunt_layers({"at": "tanh_9", "how": "nan"})
    result.found("tanh_9")
    assert "Verify" in kinds
