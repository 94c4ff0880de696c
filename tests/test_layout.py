"""Imports run one way, as docs/architecture.md lists them."""

import re

from support import TESTS

LAYERS = [
    "__main__",
    "cli",
    "api",
    "hunt",
    "observe",
    "config",
    "diagnose",
    "trial",
    "search",
    "runtime",
    "judge",
    "executor",
    "backends",
    "frontend",
    "graph",
    "store",
    "report",
    "compare",
    "outcome",
    "torch_private",
    "settings",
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
    private = re.compile(r"(?<![\w\"])torch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _|\._schema\b")
    assert {file.name for file in package.rglob("*.py") if private.search(file.read_text())} == {"torch_private.py"}
