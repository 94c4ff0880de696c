"""No output takes the place of a file that a hunt reads, or of another output."""

import os
from pathlib import Path

import pytest
import torch

from fixtures import models
from support import chain, cli, hunt, run, save
from trt_minimize import InputError, TensorRTMinimizer, TensorRTMinimizerSetting

MODEL, FP16 = "fp16_overflow.pt2", ("--precision", "fp16")
LOADS = """import torch
def build():
    (model := torch.nn.Linear(8, 8)).load_state_dict(torch.load("weights.pt"))
    return model.eval(), (torch.randn(4, 8),)
"""


@pytest.fixture
def model():
    models.save("fp16_overflow", Path())
    before = Path(MODEL).read_bytes()
    yield
    assert Path(MODEL).read_bytes() == before


def suite(*targets, flags=()):
    head = f'[defaults]\nmodel = "{MODEL}"\nbackend = "eager"\ndevice = "cpu"\nprecision = "fp16"\n'
    Path("hunts.toml").write_text(head + "".join(f'[[hunt]]\nsave_fix = "{each}"\n' for each in targets))
    return [
        each["error"]
        for each in cli("suite", "hunts.toml", "--jobs", 0, "--json", "report.json", *flags).report["hunts"]
    ]


@pytest.mark.slow
def test_saved_fix_of_a_suite(model):
    os.link(MODEL, "other_name.pt2")
    first, second, third, fourth, fifth = suite(MODEL, "other_name.pt2", "report.json", "fixed.pt2", "fixed.pt2")
    assert "overwrite an input" in first and "overwrite an input" in second and "--json" in third
    assert fourth is None and "the output of the save_fix" in fifth


def test_saved_fix_of_the_api(model):
    settings = TensorRTMinimizerSetting(backend="eager", device="cpu", precision="fp16", save_fix=MODEL)
    with pytest.raises(InputError, match="would overwrite an input"):
        TensorRTMinimizer(MODEL, None, settings=settings).report()


@pytest.mark.slow
def test_saved_fix_keeps_a_link_and_a_mode(model):
    Path("real.pt2").touch(0o600)
    Path("link.pt2").symlink_to("real.pt2")
    assert run(MODEL, *FP16, "--save-fix", "link.pt2").report["fix"]["saved"]
    assert Path("link.pt2").is_symlink() and Path("real.pt2").stat().st_mode & 0o777 == 0o600
    torch.export.load("real.pt2")


def test_code_is_never_overwritten():
    Path("scores.py").write_text(code := "def error(a, b): return 0.0\n")
    hunt(chain, "--metric", "scores:error=1", "--log", "scores.py").refused("would overwrite Python source")
    cli("run", "--log", "scores.py", "-m", "scores").refused("would overwrite Python source")
    assert Path("scores.py").read_text() == code


@pytest.mark.parametrize("flag", ["--log", "--json", "--save-fix"])
def test_file_that_the_models_code_reads(flag):
    Path("loads.py").write_text(LOADS)
    torch.save(torch.nn.Linear(8, 8).state_dict(), "weights.pt")
    run("loads.py:build", flag, "weights.pt").refused("a file that the model's code reads")
    assert torch.load("weights.pt").keys() == {"weight", "bias"}


def test_nothing_else_goes_into_the_folder_of_a_capture():
    Path("script.py").touch()
    Path("cap").mkdir()
    cli("run", "--save", "cap", "--json", "cap/suite.toml", "script.py").refused("the output of --save")


def test_log_of_an_earlier_hunt_outlives_a_refused_one():
    Path("log").write_text("kept")
    run(save(chain)[0], "missing.pt", "--log", "log").refused("missing.pt")
    assert Path("log").read_text() == "kept"


ORDINARY = """import torch
torch.compile(torch.nn.Linear(8, 8), backend="eager")(torch.randn(4, 8))
torch.compile(torch.func.grad(lambda x: x.tanh().sum()), backend="aot_eager")(torch.randn(4, 8))
exec("def f(x): return x + 1", made := {})
torch.compile(made["f"], backend="eager")(torch.ones(1))
"""


@pytest.mark.slow
def test_gradient_function_without_a_module_and_damaged_weight():
    Path("script.py").write_text(ORDINARY)
    result = cli("run", "--jobs", 0, "--save", "cap", "--json", "report.json", "script.py")
    assert (result.code, len(result.report["hunts"])) == (0, 3), result.out
    (weight := min(Path("cap").glob("weight-*"))).write_bytes(weight.read_bytes()[:100])
    cli("suite", "cap/suite.toml", "--json", weight).refused("would overwrite an input")
    result = cli("suite", "cap/suite.toml", "--jobs", 0, "--json", "report.json")
    damaged, *others = result.report["hunts"]
    assert "missing or damaged" in damaged["error"] and {each["report"]["verdict"] for each in others} == {"pass"}


@pytest.mark.slow
def test_build_that_passes_replaces_an_older_saved_file():
    Path("fixed.pt2").write_text("older")
    model, x = torch.nn.Linear(8, 4), torch.randn(4, 8)
    assert "is saved as fixed.pt2" in run(*save(model, x), "--save-fix", "fixed.pt2").passed().out
    torch.testing.assert_close(torch.export.load("fixed.pt2").module()(x), model(x))


def test_build_that_passes_and_cannot_be_saved_is_no_success():
    run(*save(lambda x: x.add_(1).sin()), "--save-fix", "fixed.pt2").refused("the build passes", "writes to its")
    run("model.pt2", "--save-fix", "fixed.onnx").refused("saves a .pt2")
    assert not list(Path().glob("fixed.*"))
