"""The worked examples of the manual. Those on TensorRT show faults of Torch-TensorRT 2.11."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support import COMMAND, ENVIRONMENT, TESTS


def blocks():
    for page in (TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))):
        for at, block in enumerate(re.findall(r"(?s)```console\n(.*?)```", page.read_text())):
            marks = [pytest.mark.slow] + [pytest.mark.tensorrt] * ("--backend" not in block)
            yield pytest.param(block, marks=marks, id=f"{page.stem}-{at}")


@pytest.mark.parametrize("block", list(blocks()))
def test_example_gives_the_verdict_that_is_shown(block):
    shutil.copytree(TESTS.parent / "examples", Path(), dirs_exist_ok=True)
    for command, verdict in re.findall(r"\$ trt-minimize (.*)\n([^(\n]*)", block):
        done = subprocess.run([*COMMAND, *shlex.split(command)], env=ENVIRONMENT, capture_output=True, text=True)
        assert verdict and done.stdout.startswith(verdict), done.stdout + done.stderr
