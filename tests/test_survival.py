"""Planted crashes, hangs and signals, with real worker processes."""

import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from support import COMMAND, ENVIRONMENT, chain, cli, hunt, planted, read, run, save


def until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("it never happened")


def logged():
    return Path("log").read_text() if Path("log").exists() else ""


def start(*arguments, **details):
    """Start a hunt that keeps its temporary files in ./tmp."""
    Path("tmp").mkdir(exist_ok=True)
    environment = {key: value for key, value in ENVIRONMENT.items() if key not in ("CI", "TORCHINDUCTOR_CACHE_DIR")}
    environment |= {"TMPDIR": str(Path("tmp").resolve()), "TERM": "xterm"}
    return subprocess.Popen([*COMMAND, "--device", "cpu", *map(str, arguments)], env=environment, **details)


def gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def test_crashes_are_minimised_and_their_neighbours_are_not_blamed():
    faults = {"at": "sin", "how": "segfault"}, {"at": "tanh", "how": "abort"}, {"at": "add", "how": "sticky"}, "neg"
    result = hunt(chain, *planted(*faults), "--jobs", 2)
    assert result.names() == [["sin"], ["tanh"], ["add"], ["neg"]] and result.report["complete"]
    assert result.field("kind") == ["crash", "crash", "crash", "wrong_value"]
    assert all(word in result.out for word in ("SIGSEGV", "SIGABRT", "illegal memory access"))


def test_hang():
    hunt(chain, *planted({"at": "tanh", "how": "hang"}), "--jobs", 2, "--timeout", 2).found("tanh", kind="timeout")


def test_crashing_reproducer_exits_1():
    flags = planted({"at": "tanh", "how": "segfault"})
    result = hunt(chain, *flags, "--jobs", 2, "--repro", "out").found("tanh", kind="crash")
    assert result.field("repro")[0]["verified"]


SOMETIMES = """
import os, pathlib, torch

def backend(gm, inputs):
    if any(node.name == "tanh" for node in gm.graph.nodes):
        with pathlib.Path("count").open("a") as file:
            count = file.tell()
            file.write(".")
        if {when}:
            {what}
    return gm
"""


def test_crash_that_comes_and_goes_is_flaky():
    Path("unsteady.py").write_text(SOMETIMES.format(when="count % 2 == 0", what="os.abort()"))
    result = hunt(chain, "--backend", "unsteady.py:backend", "--jobs", 1).found("tanh", kind="crash")
    assert result.field("flaky") == [True]


@pytest.mark.parametrize(("what", "notes"), [("os.abort()", 1), ("raise torch.OutOfMemoryError('planted')", 0)])
def test_one_mishap_is_tried_again(what, notes):
    Path("once.py").write_text(SOMETIMES.format(when="count == 0", what=what))
    assert len(hunt(chain, "--backend", "once.py:backend", "--jobs", 1).passed().report["notes"]) == notes


CROWDED = """
import os, psutil, torch, planted

def backend(gm, inputs):
    if len(gm.graph.nodes) > 3 and len(psutil.Process(os.getppid()).children()) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory (planted, for as long as there are two workers)")
    return planted.backend(gm, inputs, {"faults": [{"at": "tanh"}]})
"""


def test_out_of_memory_retries_with_fewer_workers():
    Path("crowded.py").write_text(CROWDED)
    hunt(chain, "--backend", "crowded.py:backend", "--jobs", 3).found("tanh")


@pytest.mark.parametrize("jobs", [0, 2])
def test_out_of_memory_is_never_a_culprit(jobs):
    hunt(chain, *planted({"at": "tanh", "how": "oom"}), "--jobs", jobs).inconclusive("out of memory")


KILLER = """
import os, pathlib, signal, planted

def backend(gm, inputs, options):
    if len(gm.graph.nodes) > 3 and not pathlib.Path("killed").exists():
        pathlib.Path("killed").touch()
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    return planted.backend(gm, inputs, options)
"""


def test_report_is_the_same_whatever_the_jobs_and_whoever_is_killed():
    Path("killer.py").write_text(KILLER)
    flags = [*save(chain), *planted("sin", {"at": "exp", "with": ["add"]}), "--backend", "killer.py:backend"]
    with_deaths = run(*flags, "--jobs", 3).found("sin", ["add", "exp"]).report
    assert Path("killed").exists()
    assert run(*flags, "--jobs", 0).report | {"stats": 0} == with_deaths | {"stats": 0}


STALLS = """
import pathlib, time, planted

def backend(gm, inputs):
    if [node.name for node in gm.graph.nodes if node.op == "call_function"] == ["add", "exp", "neg"]:
        pathlib.Path("log").write_text("verifying")
        time.sleep(600)
    return planted.backend(gm, inputs, {"faults": [{"at": "tanh"}]})
"""


@pytest.mark.parametrize(("number", "jobs"), [(signal.SIGINT, 0), (signal.SIGTERM, 1), (signal.SIGKILL, 1)])
def test_signals_keep_what_was_found_and_leave_nothing(number, jobs):
    Path("stalls.py").write_text(STALLS)
    with start(*save(chain), "--backend", "stalls.py:backend", "--jobs", jobs, "--json", "report.json") as command:
        until(logged)
        family = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(number)
    assert len(family) == 2 * jobs
    if number == signal.SIGKILL:
        until(lambda: gone(family))
    else:
        report = read()
        assert (command.returncode, report["verdict"], report["complete"]) == (128 + number, "fail", False)
        assert [culprit["nodes"][0]["name"] for culprit in report["culprits"]] == ["tanh"]
    assert gone(family) and list(Path("tmp").iterdir()) == []


def test_time_limit_before_a_verdict():
    hunt(chain, *planted({"at": "tanh", "how": "hang"}), "--time-limit", 1).inconclusive("time limit")


def test_two_hunts_at_once_and_progress_only_on_a_terminal():
    files, (ours, theirs) = save(chain), pty.openpty()
    first = start(*files, *planted("sin"), "--jobs", 1, "--json", "sin.json", stderr=subprocess.PIPE)
    second = start(*files, *planted("exp"), "--jobs", 0, "--json", "exp.json", stderr=theirs)
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError):  # how a terminal ends
        while True:
            screen += os.read(ours, 4096)
    assert first.communicate()[1] == b"" and b"suspect: exp" in screen
    assert (first.wait(), second.wait()) == (1, 1)
    assert [read(f"{name}.json")["culprits"][0]["nodes"][0]["name"] for name in ("sin", "exp")] == ["sin", "exp"]


def test_doctor():
    result = cli("doctor", "--backend", "planted:always_raises")
    assert result.code == 3 and "this install is broken" in result.out and "torch:" in result.out
