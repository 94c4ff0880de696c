"""Imports run one way, as docs/architecture.md lists them."""

import re

from support import TESTS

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
    "outcome",
    "torch_private",
    "settings",
    "registry",
    "errors",
    "quiet",
    "scratch",
]


def test_imports_run_down_the_layers():
    package = TESTS.parent / "trt_minimize"
    upward = []
    for file in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = file.relative_to(package).parts[0].removesuffix(".py")
        imported = re.findall(r"from trt_minimize(?:\.| import )([a-z]\w*)", file.read_text())
        upward += [(file.name, name) for name in imported if LAYERS.index(name) < LAYERS.index(layer)]
    assert upward == []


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
