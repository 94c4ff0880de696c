"""A large model is verified without a second whole build. Here every model counts as large. The faults are planted."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from support import Net, hunt, planted
from trt_minimize.trial import oracles

FAR_PAIR = {"at": "tanh_30", "with": ["tanh_1"]}


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(oracles, "LARGE", 0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return x + self.linear(x).tanh().neg() * 0.5


def hunt_layers(*faults, head=lambda x: x, flags=()):
    """Returns the result, and the kinds of trial that were built."""
    torch.manual_seed(0)
    result = hunt(nn.Sequential(*(Residual() for _ in range(32)), Net(head)), *planted(*faults), "--log", "log", *flags)
    return result, {json.loads(line)["kind"] for line in Path("log").read_text().splitlines()}


@pytest.mark.parametrize(
    ("fault", "names"), [("tanh_9", "tanh_9"), ({"at": "mul_9", "with": ["neg_9"]}, ["neg_9", "mul_9"])]
)
def test_culprit_that_reproduces_the_build_needs_no_second_one(fault, names):
    result, kinds = hunt_layers(fault)
    result.found(names)
    assert "Reproduce" in kinds and "Verify" not in kinds
    assert result.report["verified_by"] == "reproduction" and "by reproduction" in result.out


@pytest.mark.parametrize(("second", "basis"), [(1.5, "reproduction"), (3, "rebuilt_graph")])
def test_equal_culprits_share_a_build_only_if_that_gives_the_users_error(second, basis):
    result, _ = hunt_layers({"at": "tanh_9", "by": 1.5}, {"at": "tanh_20", "by": second})
    assert result.found("tanh_9", "tanh_20").report["verified_by"] == basis


@pytest.mark.parametrize("by", [1.5, 100])
def test_pair_that_no_segment_holds_is_found(by):
    hunt_layers({"at": "add_9", "by": by}, FAR_PAIR)[0].found(["tanh_1", "tanh_30"], "add_9")


def test_harmless_node_reproduces_nothing_where_ties_are_excused():
    result, _ = hunt_layers("cos", FAR_PAIR, head=lambda x: (x + 1e-6 * x.cos(), x.topk(2)[1]))
    assert result.found(["tanh_1", "tanh_30"]).names("latent") == [["cos"]]


def test_pair_that_the_culprit_hides_is_found():
    zeros, pair = {"at": "mul_9", "by": 1e-30}, {"at": "tanh_9", "with": ["linear_9"]}
    hunt_layers(zeros, pair)[0].found(["linear_9", "tanh_9"], "mul_9")


@pytest.mark.slow
def test_node_that_is_wrong_only_when_cut_out_is_not_blamed():
    hunt_layers({"at": "tanh_9", "at_edge": True}, FAR_PAIR)[0].found(["tanh_1", "tanh_30"])


def test_nan_is_verified_in_full():
    result, kinds = hunt_layers({"at": "tanh_9", "how": "nan"})
    result.found("tanh_9")
    assert "Verify" in kinds


def test_baseline_is_met_only_after_a_whole_build():
    hunt_layers("tanh_9")
    Path("report.json").rename("known.json")
    result, kinds = hunt_layers("tanh_9", flags=["--baseline", "known.json"])
    assert (result.code, result.report["verified_by"], "Verify" in kinds) == (0, "rebuilt_graph", True)
