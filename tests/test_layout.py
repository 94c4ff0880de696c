"""Imports run one way, as docs/architecture.md lists them."""

import re

from support import TESTS

LAYERS = [
    "__main__",
    "testing",
    "cli",
    "api",
    "hunt",
    "task",
    "observe",
    "config",
    "diagnose",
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


def test_only_classify_decides():
    """`merge` joins the verdicts of a model's graphs, each of which `classify` has given."""
    package = TESTS.parent / "trt_minimize"
    setting = re.compile(r"\b(verdict|complete|verified_by)=|\.(verdict|complete) [|&]?= ")
    files = (file for file in package.rglob("*.py") if setting.search(file.read_text()))
    allowed = {"hunt/verdict.py", "report/merge.py", "search/findings.py"}
    assert {file.relative_to(package).as_posix() for file in files} == allowed
