"""A verdict says what the user's own build does: each case is built directly and hunted, and the two must agree."""

from pathlib import Path

import pytest
import torch

from fixtures import agreement
from support import process, run, save

# Inductor compiles C++ for each trial, so the quick run takes only these. `make agreement` takes every case.
QUICK = ("shifted_history",)


def saved(name):
    model, samples = agreement.build(name)
    path, _ = save(model, *(tensor.clone() for tensor in samples[0]))
    Path("samples").mkdir()
    for number, sample in enumerate(samples):
        torch.save(sample, f"samples/{number}.pt")
    return path, "samples"


def assert_agrees(result, right):
    assert result.code == (0 if right else 1), result.out + result.err
    assert bool(result.names()) != right and result.report["complete"], result.out


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in agreement.CASES]
)
def test_inductor(name):
    assert_agrees(run(*saved(name), "--backend", "inductor"), agreement.direct(name, "inductor"))


@pytest.mark.parametrize("name", agreement.CASES)
def test_backend_that_loses_writes_and_refuses_strides(name):
    result = run(*saved(name), "--backend", "planted_stateless", "--import", "planted")
    assert_agrees(result, agreement.direct(name, "planted_stateless"))
    assert set(result.field("stage")) <= {"state", "input"}, result.out


@pytest.mark.tensorrt
@pytest.mark.parametrize("name", agreement.CASES)
def test_tensorrt(name):
    result = process(*saved(name), "--jobs", 2, "--fix", "--repro", "out")
    assert_agrees(result, right := agreement.direct(name, "tensorrt"))
    assert right or (result.report["fix"]["verified"] and all(each["verified"] for each in result.field("repro")))
