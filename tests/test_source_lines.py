"""The line of the user's code that a culprit is shown with. The faults are planted."""

import json
from pathlib import Path

from support import planted, run

MODEL = """import torch
def squash(x):
    return torch.nn.functional.gelu(x * 2)
class Net(torch.nn.Module):
    def forward(self, x):
        return squash(x.sin()) + x
def build():
    return Net(), torch.linspace(-1, 1, 32)
"""


def hunt(fault, *flags):
    Path("helped.py").write_text(MODEL)
    return run("helped.py:build", *planted(fault), *flags)


def test_op_in_a_helper_has_its_own_line_and_then_the_callers():
    shown = [line.strip() for line in hunt("gelu").found("gelu").out.splitlines()]
    at = shown.index("helped.py:3: return torch.nn.functional.gelu(x * 2)")
    assert shown[at + 1] == "called from helped.py:6: return squash(x.sin()) + x"


def test_op_in_forward_has_no_caller():
    (node,) = hunt("sin").report["culprits"][0]["nodes"]
    assert (node["source"], node["caller"]) == ("helped.py:6", None)


def test_baseline_with_the_callers_line_still_matches():
    report = hunt("gelu").report
    (node,) = report["culprits"][0]["nodes"]
    node["source"], node["code"] = node.pop("caller"), node.pop("caller_code")
    Path("known.json").write_text(json.dumps(report))
    result = hunt("gelu", "--baseline", "known.json")
    assert (result.code, result.field("status")) == (0, ["known"])
