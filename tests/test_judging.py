"""What the limits and the metrics must catch, and what they must let pass. The faults are planted."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Net, hunt, planted


def test_bias_of_a_pointwise_op_is_no_rounding():

    model = Net(lambda x: F.silu(x).mean(-1) - 0.2)
    hunt(model, *planted({"at": "silu", "how": "shift", "by": 0.0012}), inputs=[torch.randn(4, 4096)]).found("silu")


def test_one_flipped_label_on_the_varied_call_is_no_fault():
    torch.manual_seed(6)
    layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 100))
    model = Net(lambda m, x: ((y := m.layers(x)), y.argmax(-1)), layers=layers)
    assert hunt(model, "--precision", "bf16", inputs=[torch.randn(4, 16)]).code == 0


def test_kl_sees_rows_that_do_not_sum_to_one():
    hunt(lambda x: x.softmax(-1), *planted({"at": "softmax", "by": 3}), "--metric", "kl=1e-4").found("softmax")


@pytest.mark.parametrize(
    ("model", "metric"),
    [(lambda x: x.argmax(-1), "cosine=0.99"), (nn.Linear(8, 1), "top1=1"), (nn.Linear(8, 1), "kl=0.1")],
)
def test_metric_that_cannot_judge_the_outputs_is_refused(model, metric):
    hunt(model, "--metric", metric).refused("needs an output of")


def test_metric_that_the_reference_itself_misses_is_refused(tmp_path):
    (tmp_path / "scores.py").write_text("def agreement(a, b): return (a == b).float().mean()")
    hunt(torch.sin, "--metric", "scores.py:agreement=0.1").refused("against itself")
