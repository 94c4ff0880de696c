"""Suites on a real Ray cluster of two nodes, on loopback and on the CPU. The faults are planted."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import support
from fixtures import models
from support import COMMAND, TESTS, chain, process, read, save

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # every part of Ray then stays on loopback
pytest.importorskip("ray")
ENVIRONMENT = support.ENVIRONMENT | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

GATE = """
import os, pathlib, time
def backend(gm, inputs):
    pathlib.Path({folder!r}, f"{{os.getpid()}}.pid").touch()
    while pathlib.Path({folder!r}, "closed").exists():
        time.sleep(0.05)
    return gm
"""
SUITE = """
[defaults]
device = "cpu"
backend = "planted.py:backend"
model = "model.pt2"
inputs = "model.inputs.pt"
[[hunt]]
name = "gated"
backend = "gate.py:backend"
resources = {spare = 1}
[[hunt]]
name = "faulty"
options = {faults = [{at = "tanh"}]}
repro = "repros"
[[hunt]]
name = "broken"
model = "missing.pt2"
[[hunt]]
name = "overflow"
model = "fp16_overflow.pt2"
inputs = "fp16_overflow.inputs.pt"
backend = "eager"
precision = "fp16"
save_fix = "fixed.pt2"
"""


@pytest.fixture
def cluster(monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    node = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    started = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False, "_system_config": quick})
    with tempfile.TemporaryDirectory() as root:  # each node needs its own copy of what is shipped, under a short path
        started.add_spare = lambda: started.add_node(
            **node, resources={"spare": 1}, temp_dir=tempfile.mkdtemp(dir=root)
        )
        yield started
        started.shutdown()


def write_suite():
    (folder := Path("nightly")).mkdir()
    save(chain, name="nightly/model")
    models.save("fp16_overflow", folder)
    shutil.copy(TESTS / "planted.py", folder)
    (folder / "gate.py").write_text(GATE.format(folder=str(Path.cwd())))
    (folder / "hunts.toml").write_text(SUITE)
    (folder / ".gitignore").write_text("*.pt2\n")
    return "suite", "nightly/hunts.toml", "--jobs", "0", "--json", "report.json"


def wait_for(condition, suite):
    deadline = time.monotonic() + 100
    while not condition():
        if suite.poll() is not None or time.monotonic() > deadline:
            suite.kill()
            pytest.fail("the suite did not get that far")
        time.sleep(0.1)


def comparable(suite):
    for report in filter(None, (hunt["report"] for hunt in suite["hunts"])):
        del report["stats"]
        if report["fix"]:
            report["fix"] = {key: value for key, value in report["fix"].items() if "latency" not in key}
    return json.dumps(suite, indent=0)


@pytest.mark.slow
def test_report_is_a_local_runs_although_a_node_dies(cluster):
    arguments, doomed = write_suite(), cluster.add_spare()
    Path("closed").touch()
    with subprocess.Popen([*COMMAND, *arguments, "--ray", cluster.address], env=ENVIRONMENT) as suite:
        wait_for(lambda: any(Path().glob("*.pid")), suite)
        cluster.remove_node(doomed, allow_graceful=False)
        first = psutil.Process(int(next(Path().glob("*.pid")).stem))
        wait_for(lambda: not first.is_running() or first.status() == psutil.STATUS_ZOMBIE, suite)
        Path("closed").unlink()
        cluster.add_spare()
    remote = read()
    assert suite.returncode == 1 and len(list(Path().glob("*.pid"))) == 2
    assert Path("nightly/fixed.pt2").exists() and Path("nightly/repros/01-tanh/REPORT.md").exists()

    shutil.rmtree("nightly/repros")
    assert comparable(remote).splitlines() == comparable(process(*arguments, env=ENVIRONMENT).report).splitlines()
    assert [hunt["report"] and hunt["report"]["verdict"] for hunt in remote["hunts"]] == ["pass", "fail", None, "fail"]


@pytest.mark.slow
def test_interrupt_cancels_the_tasks_and_writes_what_was_found(cluster):
    arguments, _ = write_suite(), cluster.add_spare()
    with Path("nightly/hunts.toml").open("a") as file:
        file.write('[[hunt]]\nname = "large"\nresources = {GPU = 1}\ntimeout = 1\n')
    Path("closed").touch()
    with subprocess.Popen([*COMMAND, *arguments, "--ray", cluster.address], env=ENVIRONMENT) as suite:
        wait_for(lambda: Path("nightly/repros").exists() and any(Path().glob("*.pid")), suite)
        time.sleep(1)
        suite.send_signal(signal.SIGINT)
    hunts = {hunt["name"]: hunt for hunt in json.loads(Path("report.json").read_text())["hunts"]}
    assert suite.returncode == 130 and hunts["faulty"]["report"]["complete"]
    assert "Stopped by SIGINT" in hunts["gated"]["report"]["message"] and "no node" in hunts["large"]["error"]
    pid = int(next(Path().glob("*.pid")).stem)
    assert not psutil.pid_exists(pid) or psutil.wait_procs([psutil.Process(pid)], 20)[0]


RELATIVE = """
import json, pathlib, planted
def backend(gm, inputs):
    assert not (pathlib.Path(__file__).parent / ".env").exists()
    return planted.backend(gm, inputs, json.loads(pathlib.Path("faults.json").read_text()))
"""


@pytest.mark.slow
def test_local_cluster_needs_no_gpu_reads_the_callers_files_and_ships_no_ignored_one():
    (folder := Path("nightly")).mkdir()
    save(chain, name="nightly/model")
    Path("faults.json").write_text('{"faults": [{"at": "tanh"}]}')
    files = {"faults.json": "{}", "plug.py": RELATIVE, ".env": "KEY=1", ".gitignore": ".env\n*.pt2\n"}
    for name, text in (files | {"hunts.toml": '[[hunt]]\nmodel = "model.pt2"\nbackend = "plug.py:backend"\n'}).items():
        (folder / name).write_text(text)
    (hunt,) = process("suite", "nightly/hunts.toml", "--ray", "local", env=ENVIRONMENT).report["hunts"]
    assert [each["nodes"][0]["name"] for each in hunt["report"]["culprits"]] == ["tanh"]


@pytest.mark.slow
def test_unreachable_cluster():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = process(*write_suite(), "--ray", f"127.0.0.1:{unused.getsockname()[1]}", env=ENVIRONMENT)
    assert result.code == 3 and "cannot be reached" in result.err and "Traceback" not in result.err
