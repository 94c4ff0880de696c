"""Running the command as a user would, in the test's own folder."""

import importlib.util
import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path

import pytest
import torch
from torch import nn

from trt_minimize.cli import main

TESTS = Path(__file__).parent
COMMAND = [sys.executable, "-m", "trt_minimize"]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent), *sys.path])}


class Net(nn.Module):
    """Runs `function(*inputs)`, or `function(self, *inputs)` when it has parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs) if self.has_parts else self.function(*inputs)


def chain(x):
    """Its nodes are sin, mul, tanh, add, exp and neg."""
    return -(x.sin().mul(2).tanh() + 1).exp()


@dataclass
class Result:
    code: int
    out: str
    err: str
    report: dict | None

    def names(self, section="culprits"):
        return [[node["name"] for node in culprit["nodes"]] for culprit in self.report[section]]

    def field(self, name):
        return [culprit[name] for culprit in self.report["culprits"]]

    def found(self, *names, kind="wrong_value"):
        """Assert exactly these culprits, each a name or a list of names, and that the list is complete."""
        assert self.code == 1, self.out + self.err
        assert self.names() == [[each] if isinstance(each, str) else each for each in names], self.out
        assert set(self.field("kind")) == {kind}, self.out
        assert (self.report["verdict"], self.report["complete"]) == ("fail", True), self.out
        return self

    def passed(self):
        assert self.code == 0, self.out + self.err
        assert (self.report["verdict"], self.report["complete"]) == ("pass", True)
        assert self.report["culprits"] == self.report["latent"] == [], self.out
        return self

    def refused(self, *words):
        assert self.code == 2, self.out + self.err
        assert "Traceback" not in self.err
        assert [word for word in words if word not in self.err] == [], self.err
        return self

    def inconclusive(self, *words):
        assert (self.code, self.report["verdict"]) == (3, "inconclusive"), self.out + self.err
        assert not self.report["culprits"] and not self.report["complete"]
        assert [word for word in words if word not in self.out] == [], self.out
        return self


@cache
def _validator():
    import jsonschema

    return jsonschema.Draft202012Validator(
        json.loads((resources.files("trt_minimize.report") / "schema.json").read_text())
    )


def read(path="report.json"):
    """A report, which must be strict JSON and, where jsonschema is installed, fit the schema that ships."""
    if not Path(path).exists():
        return None

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    report = json.loads(Path(path).read_text(), parse_constant=refuse)
    if importlib.util.find_spec("jsonschema"):
        _validator().validate(report)
    return report


def cli(*arguments):
    """Run the command in this process."""
    Path("report.json").unlink(missing_ok=True)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main(list(map(str, arguments)))
    return Result(code, out.getvalue(), err.getvalue(), read())


def process(*arguments, **details):
    """Run the command in a new process."""
    command = [*COMMAND, *map(str, arguments), "--json", "report.json"]
    done = subprocess.run(
        command, **{"env": ENVIRONMENT, "text": True, "capture_output": True, "timeout": 280} | details
    )
    return Result(done.returncode, done.stdout, done.stderr, read())


def planted(*faults, **options):
    """Flags for the backend with planted faults. A fault that is only a name makes that node half as large again."""
    options["faults"] = [{"at": fault} if isinstance(fault, str) else fault for fault in faults]
    return ["--backend", "planted:backend", *(f"--option={key}={value!r}" for key, value in options.items())]


def run(*arguments):
    """Hunt on the CPU in this process, with the eager backend, unless the arguments say otherwise."""
    return cli("--backend", "eager", "--device", "cpu", "--jobs", "0", "--json", "report.json", *arguments)


def save(model, *inputs, name="model", **export):
    """Export a module or a function, and return the two files."""
    module = model if isinstance(model, nn.Module) else Net(model)
    inputs = inputs or (torch.randn(4, 8),)
    torch.export.save(torch.export.export(module.eval(), inputs, **export), f"{name}.pt2")
    torch.save(inputs, f"{name}.inputs.pt")
    return f"{name}.pt2", f"{name}.inputs.pt"


def hunt(model, *flags, inputs=()):
    return run(*save(model, *inputs), *flags)


def modelopt():
    """Its module for quantization. The test is skipped where that cannot be imported."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("ModelOpt needs torch.jit.script, which torch 2.16 has removed")
    return pytest.importorskip("modelopt.torch.quantization")


def run_script(path, **details):
    return subprocess.run([sys.executable, str(path)], capture_output=True, text=True, timeout=280, **details)
