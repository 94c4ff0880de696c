"""The plug-in for pytest, and `assert_matches`. Every fault here is planted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from support import ENVIRONMENT, read
from trt_minimize import InputError, assert_matches

CONFTEST = """
import pytest, torch, planted

def faulty(*names):
    options = {"faults": [{"at": name} for name in names]}
    return lambda module, examples: planted.compiler(module, examples, options=options)

@pytest.fixture(autouse=True)
def same_inputs():
    torch.manual_seed(0)

shared = torch.compile(lambda x: x.cos().erf() if x.dim() == 2 else x.cos(), backend=faulty("erf"))
"""
TESTS = """
import subprocess, sys
import pytest, torch, trt_minimize
from conftest import faulty, shared

def test_right():
    torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(torch.randn(4))

def test_compiles_nothing():
    pass

def test_wrong():
    torch.compile(lambda x: x.sin().tanh() + 1, backend=faulty("tanh"))(torch.randn(4))

@pytest.mark.parametrize("shape", [(4,), (2, 2), (5,), (3, 3)], ids=str)
def test_shared(shape):
    shared(torch.randn(shape))

@pytest.mark.no_trt_minimize
def test_left_alone():
    torch.compile(lambda x: x.exp(), backend=faulty("exp"))(torch.randn(4))

def test_own_hunt():
    with pytest.raises(AssertionError, match="tanh gives"):
        trt_minimize.assert_matches(torch.nn.Tanh(), torch.randn(4), backend="planted:backend",
                                    options={"faults": [{"at": "tanh"}]})
"""
NEW = """
def test_new():
    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(lambda x: x.atan(), backend=faulty("atan"))(x), x.atan())

def test_child():
    code = "import torch, conftest; torch.compile(lambda x: x.sinh(), backend=conftest.faulty('sinh'))(torch.ones(3))"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)

def test_backward():
    torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(torch.randn(4, requires_grad=True)).backward()
"""
WRONG = {"backend": "planted:backend", "options": {"faults": [{"at": "tanh"}]}}


def run_pytest(*arguments):
    environment = {key: value for key, value in ENVIRONMENT.items() if not key.startswith("PYTEST")}
    environment |= {"COLUMNS": "200", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "xdist.plugin",
        "-p",
        "trt_minimize.testing.plugin",
        *arguments,
    ]
    done = subprocess.run(command, env=environment, text=True, capture_output=True, timeout=280)
    failed = [line.split("::")[1].split(" - ")[0] for line in done.stdout.splitlines() if line.startswith("FAILED")]
    return done.returncode, sorted(failed), done.stdout + done.stderr


@pytest.mark.slow
def test_only_the_test_that_made_a_wrong_call_fails():
    Path("conftest.py").write_text(CONFTEST)
    Path("test_it.py").write_text(TESTS)
    code, failed, out = run_pytest("-k", "test_right or test_wrong", "--trt-minimize-flags=--jobs 0")
    assert (code, failed) == (1, ["test_wrong"]) and "tanh gives a wrong result" in out, out


@pytest.mark.slow
def test_the_test_that_made_a_wrong_call_fails_unless_the_baseline_has_it():
    Path("conftest.py").write_text(CONFTEST)
    Path("test_it.py").write_text(TESTS)
    code, failed, out = run_pytest("--trt-minimize-json=known.json", "--trt-minimize-flags=--jobs 1")
    assert (code, failed) == (1, ["test_shared[(2, 2)]", "test_shared[(3, 3)]", "test_wrong"]), out
    assert "test_wrong - Failed: FAIL: the outputs do not match" in out and "tanh gives a wrong result" in out
    assert "Of 6 graphs, 3 matched PyTorch, 3 went wrong." in out and "torch.__trace" not in out

    Path("test_it.py").write_text(TESTS + NEW)
    files = "--trt-minimize-baseline=known.json", "--trt-minimize-html=page.html", "--trt-minimize-json=new.json"
    code, failed, out = run_pytest("-n", "2", *files)
    assert (code, failed) == (1, ["test_backward", "test_child", "test_new"]), out
    assert "Tensor-likes are not close" in out and "atan gives a wrong result" in out
    assert "Gradients are not judged" in out and "3 went wrong as in the baseline" in out
    found = {hunt["name"].split(": ")[0]: hunt["report"]["culprits"] for hunt in read("new.json")["hunts"]}
    assert [each["status"] for name in ("wrong", "child") for each in found[f"test_it.py::test_{name}"]] == [
        "known",
        "new",
    ]
    page = Path("page.html").read_text().replace("<wbr>", "")
    assert page.index("test_new") < page.index("test_wrong") < page.index("test_right")


@pytest.mark.slow
def test_a_known_fault_whose_error_grew_fails_and_says_so():
    call = "torch.compile(lambda x: x.tanh() + {}, backend=conftest.faulty('tanh'))(torch.ones(4))"
    test = f"import torch, conftest\ndef test_it(): {call}"
    Path("conftest.py").write_text(CONFTEST)
    Path("test_it.py").write_text(test.format(9.0))
    run_pytest("--trt-minimize-json=known.json", "--trt-minimize-flags=--jobs 0")
    Path("test_it.py").write_text(test.format(0.25))
    code, _, out = run_pytest("--trt-minimize-baseline=known.json", "--trt-minimize-flags=--jobs 0")
    assert code == 1 and "error is larger than the baseline's" in out, out
    assert "so the exit code is 0" not in out and "Changed: backend" not in out, out


def test_the_plugin_imports_no_torch_unless_asked_and_refuses_bad_flags():
    Path("test_it.py").write_text("import sys\ndef test_it(): assert not {'torch', 'click'} & sys.modules.keys()")
    assert run_pytest()[0] == 0
    for flags, words in (("--fxi", "--fxi"), ("--jobs many", "not a valid"), ("--baseline gone.json", "cannot read")):
        code, _, out = run_pytest(f"--trt-minimize-flags={flags}")
        assert code == 4 and words in out and "Traceback" not in out


def test_assert_matches_begins_with_the_verdict():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)
    assert_matches(model, x, backend="eager", precision="fp16")
    with pytest.raises(AssertionError, match=r"(?s)^FAIL: the outputs do not match.*tanh"):
        assert_matches(model, x, **WRONG)
    with pytest.raises(AssertionError, match=r"^INCONCLUSIVE"):
        assert_matches(model, x, backend="planted:always_raises")


def test_assert_matches_takes_the_flags_of_the_command():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)
    with pytest.raises(AssertionError):
        assert_matches(model, x, **WRONG, json=Path("known.json"), html="page.html", log="trials.jsonl")
    assert "tanh" in Path("page.html").read_text() and json.loads(Path("trials.jsonl").read_text().splitlines()[0])
    assert_matches(model, x, **WRONG, baseline="known.json")
    with pytest.raises(AssertionError, match="No culprit was looked for"):
        assert_matches(model, x, **WRONG, verdict_only=True)
    with pytest.raises(AssertionError, match="time limit"):
        assert_matches(model, x, **WRONG | {"options": {"faults": [{"at": "tanh", "how": "hang"}]}}, time_limit=1)
    with pytest.raises(InputError, match="Did you mean 'baseline'"):
        assert_matches(model, x, **WRONG, basline="known.json")
