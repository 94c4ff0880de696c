"""Imports run one way, as docs/architecture.md lists them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support import ENVIRONMENT, TESTS
from trt_minimize.backends.onnx.builder import Builder
from trt_minimize.backends.onnx.quantizers import translations
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.backends.tensorrt.messages import tensorrt_errors
from trt_minimize.compare import compare
from trt_minimize.excerpt import excerpt
from trt_minimize.frontend.mixed import mixed_precision

LAYERS = [
    "__main__",
    "testing",
    "cli",
    "api",
    "hunt",
    "fix",
    "diagnose",
    "explain",
    "target",
    "observe",
    "config",
    "verdict",
    "trial",
    "search",
    "runtime",
    "judge",
    "executor",
    "backends",
    "output",
    "frontend",
    "graph",
    "store",
    "report",
    "compare",
    "torch_private",
    "settings",
    "registry",
    "errors",
    "quiet",
    "scratch",
    "excerpt",
    "outcome",
]


def test_imports_run_down_the_layers():
    package = TESTS.parent / "trt_minimize"
    upward = []
    for file in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = file.relative_to(package).parts[0].removesuffix(".py")
        imported = re.findall(r"from trt_minimize(?:\.| import )([a-z]\w*)", file.read_text())
        upward += [(file.name, name) for name in imported if LAYERS.index(name) < LAYERS.index(layer)]
    assert upward == []


def test_hunt_needs_no_package_of_the_onnx_extra():
    code = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxruntime", "onnxscript"]))
import torch, trt_minimize, trt_minimize.cli
settings = trt_minimize.TensorRTMinimizerSetting(backend="eager")
print(trt_minimize.TensorRTMinimizer(torch.nn.Linear(4, 4), (torch.randn(2, 4),), settings=settings).report().verdict)
"""
    done = subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.stdout.split() == ["pass"], done.stderr


def test_private_torch_apis_sit_in_one_module():
    package = TESTS.parent / "trt_minimize"
    private = re.compile(r"(?<![\w\"])torch(\.\w+)*\._[a-zA-Z]|from torch\b[\w.]* import _|\._schema\b")
    assert {file.name for file in package.rglob("*.py") if private.search(file.read_text())} == {"torch_private.py"}


def test_only_decide_decides():
    """`report_of` copies the decision into a report, and `for_display` shows several reports as one."""
    package = TESTS.parent / "trt_minimize"
    setting = re.compile(r"\b(verdict|complete)=|\.(verdict|complete|verified_by) [|&]?= |\bDecision\(")
    files = (file for file in package.rglob("*.py") if setting.search(file.read_text()))
    allowed = {"verdict/decide.py", "verdict/report.py", "report/merge.py"}
    assert {file.relative_to(package).as_posix() for file in files} == allowed


@pytest.mark.parametrize("copied", [compare, mixed_precision, Builder, RuntimeSession, translations, tensorrt_errors])
def test_code_that_a_reproducer_or_a_fix_copies_stands_alone(copied):
    """Some of it runs only on a GPU, so its names are checked too."""
    pytest.importorskip("ruff")
    ours = excerpt(copied)
    (path := Path("copy.py")).write_text("\n".join([*ours.imports, ours.code]))
    assert "trt_minimize" not in path.read_text() and copied.__name__ in runpy.run_path(str(path))
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821,F811", path], check=True)
