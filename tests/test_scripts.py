"""Real compilers under `run`: the exit code must agree with what each script in fixtures/scripts finds by itself."""

import subprocess
import sys

import pytest

from support import COMMAND, ENVIRONMENT, TESTS, read

SCRIPTS = TESTS.parent / "fixtures" / "scripts"
# If the script goes wrong, this is the stage of its culprit, or the node.
CAUSES = {
    "inductor_frozen_weights": "weights",
    "inductor_late_hook": "guard",
    "inductor_package_layout": "input",
    "tensorrt_own_converter": "tanh",
}


def scripts():
    for name in sorted(path.stem for path in SCRIPTS.glob("*_*.py")):
        yield pytest.param(name, marks=pytest.mark.tensorrt if name.startswith("tensorrt") else pytest.mark.slow)


@pytest.mark.parametrize("name", list(scripts()))
def test_run_agrees_with_the_script(name):
    def start(*command):
        return subprocess.run([*command, SCRIPTS / f"{name}.py"], env=ENVIRONMENT, text=True, capture_output=True)

    done = start(*COMMAND, "run", "--jobs", "2", "--json", "report.json")
    print(done.stdout, done.stderr[-2000:])
    # Where a build raises, the script goes on under `run`, and only its own run shows that it is wrong.
    is_right = "direct: right" in done.stdout and (
        done.returncode == 0 or "direct: right" in start(sys.executable).stdout
    )
    assert done.returncode == (0 if is_right else 1)
    if not is_right and name in CAUSES:
        culprits = [culprit for hunt in read()["hunts"] for culprit in hunt["report"]["culprits"]]
        assert [each["nodes"][0]["name"] if each["nodes"] else each["stage"] for each in culprits] == [CAUSES[name]]
