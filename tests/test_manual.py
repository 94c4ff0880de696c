"""The worked examples of the manual. Those on TensorRT show faults of Torch-TensorRT 2.11.

A `console` block is run command by command, in a copy of `examples/`. It may leave out lines of the real output, and
`...` stands for part of a line. A `python` block whose first line is a comment with a file name is saved as that file.
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support import COMMAND, ENVIRONMENT, TESTS, modelopt

DOCS = TESTS.parent / "docs"
PAGES = [TESTS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
GUIDES = [
    *("wrong-answers", "failed-builds", "precision", "generation"),
    *("ci", "transformers", "tasks", "onnx"),
]
FIGURE = re.compile(r"\d+(\.\d+)?e[-+]\d+|\d+\.\d+|\d+(?=%| dB| times)")  # these depend on the processor


def blocks(page):
    return re.findall(r"(?s)```console\n(.*?)```", page.read_text(encoding="utf-8"))


def needs_tensorrt(block):
    return "--backend" not in block


def examples():
    for page in PAGES:
        for at, block in enumerate(blocks(page)):
            marks = [pytest.mark.slow] + [pytest.mark.tensorrt] * needs_tensorrt(block)
            yield pytest.param(page, block, marks=marks, id=f"{page.stem}-{at}")


def assert_printed(shown, printed):
    """Each line that is shown was printed, in that order, whatever its figures and its spacing."""

    def plain(text):
        return [" ".join(FIGURE.sub("#", line).split()) for line in text.splitlines() if line.strip()]

    remaining = iter(plain(printed))
    for line in plain(shown):
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, each) for each in remaining), f"not printed: {line}"


@pytest.mark.parametrize(("page", "block"), list(examples()))
def test_example_prints_what_is_shown(page, block):
    shutil.copytree(TESTS.parent / "examples", Path(), dirs_exist_ok=True)
    for code, name in re.findall(r"(?s)```python\n(# (\w+\.py)\n.*?)```", page.read_text(encoding="utf-8")):
        Path(name).write_text(code, encoding="utf-8")
    if ":int8" in block:
        modelopt()
    done = None
    for step in re.split(r"(?m)^\$ ", block)[1:]:
        command, _, shown = step.partition("\n")
        if command == "echo $?":
            assert done.returncode == int(shown)
            continue
        program, *arguments = shlex.split(command)
        assert program == "trt-minimize" and shown.strip()
        done = subprocess.run([*COMMAND, *arguments], env=ENVIRONMENT, capture_output=True, text=True)
        print(f"$ {command}", done.stdout, done.stderr, sep="\n")
        verdict = re.match(r"[^(\n]*", shown)[0]
        assert done.stdout.startswith(verdict)
        if not needs_tensorrt(block):  # TensorRT's messages and plans differ between versions and GPUs
            assert_printed(shown, done.stdout)
    assert done


@pytest.mark.parametrize("guide", GUIDES)
def test_guide_has_an_example_that_needs_no_gpu(guide):
    assert not all(map(needs_tensorrt, blocks(DOCS / f"{guide}.md")))


def test_links_between_pages_lead_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
