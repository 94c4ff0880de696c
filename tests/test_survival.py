"""Planted crashes, hangs and signals, with real worker processes."""

import os
import pty
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from torch import nn

from support import COMMAND, ENVIRONMENT, chain, cli, hunt, planted, read, run, save
from trt_minimize.cli.doctor import mismatches
from trt_minimize.executor.pool import open_pool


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
    environment = {key: value for key, value in ENVIRONMENT.items() if key != "CI"}
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(Path("torch").resolve())  # torch makes it when it is imported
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


@pytest.mark.slow
def test_hang():
    hunt(chain, *planted({"at": "tanh", "how": "hang"}), "--jobs", 2, "--timeout", 2).found("tanh", kind="timeout")


@pytest.mark.slow
def test_crashing_reproducer_exits_1():
    flags = planted({"at": "tanh", "how": "segfault"})
    result = hunt(chain, *flags, "--jobs", 2, "--repro", "out").found("tanh", kind="crash")
    assert result.field("repro")[0]["verified"]


SOMETIMES = """
import os, pathlib, torch

def backend(gm, inputs):
    if any(node.name == "tanh" and node.op == "call_function" for node in gm.graph.nodes):
        with pathlib.Path("count").open("a") as file:
            count = file.tell()
            file.write(".")
        if {when}:
            {what}
    return gm
"""


@pytest.mark.slow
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


@pytest.mark.slow
def test_report_is_the_same_whatever_the_jobs_and_whoever_is_killed():
    Path("killer.py").write_text(KILLER)
    flags = [*save(chain), *planted("sin", {"at": "exp", "with": ["add"]}), "--backend", "killer.py:backend"]
    with_deaths = run(*flags, "--jobs", 3).found("sin", ["add", "exp"]).report
    assert Path("killed").exists()
    assert run(*flags, "--jobs", 0).report | {"stats": 0} == with_deaths | {"stats": 0}


STALLS = """
import pathlib, time, planted

def backend(gm, inputs):
    if [node.name for node in gm.graph.nodes if node.op == "call_function"] == ["sin", "mul", "add", "exp", "neg"]:
        pathlib.Path("log").write_text("verifying")
        time.sleep(600)
    return planted.backend(gm, inputs, {"faults": [{"at": "tanh"}]})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "jobs"), [(signal.SIGINT, 0), (signal.SIGHUP, 0), (signal.SIGTERM, 1), (signal.SIGKILL, 1)]
)
def test_signals_keep_what_was_found_and_leave_nothing(number, jobs):
    Path("stalls.py").write_text(STALLS)
    with start(*save(chain), "--backend", "stalls.py:backend", "--jobs", jobs, "--json", "report.json") as command:
        until(logged)
        family = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(number)
    assert len(family) == 1 + 2 * jobs  # one process removes the files if the command is killed
    if number == signal.SIGKILL:
        until(lambda: gone(family))
    else:
        report = read()
        assert (command.returncode, report["verdict"], report["complete"]) == (128 + number, "fail", False)
        assert [culprit["nodes"][0]["name"] for culprit in report["culprits"]] == ["tanh"]
    assert gone(family) and list(Path("tmp").iterdir()) == []


@pytest.mark.slow
def test_plug_in_that_hangs_while_it_is_imported():
    Path("hangs.py").write_text("import time; time.sleep(600)")
    hunt(chain, "--backend", "hangs.py:backend", "--jobs", 1, "--timeout", 1).inconclusive("--timeout", "hangs")


SLOW = """
import time

def backend(gm, inputs):
    time.sleep(600 if len(gm.graph.nodes) == 32 else 0)
    return gm
"""


@pytest.mark.slow
def test_model_that_is_only_slow():
    Path("slow.py").write_text(SLOW)
    model = nn.Sequential(*(nn.Tanh() for _ in range(30)))
    hunt(model, "--backend", "slow.py:backend", "--jobs", 2, "--timeout", 2).inconclusive("--timeout is too short")


def test_suspects_stay_when_the_whole_model_runs_out_of_memory():
    flags = [*save(chain), *planted("tanh", {"at": "sin", "with": ["neg"], "how": "oom"})]
    first, second = (run(*flags, "--jobs", jobs).inconclusive("out of memory") for jobs in (0, 2))
    assert (first.names("suspects"), first.names("latent")) == ([["tanh"]], [])
    assert first.report | {"stats": 0} == second.report | {"stats": 0}


@pytest.mark.slow
def test_pool_grows_back_after_running_out_of_memory():
    def starve_once():
        if not Path("starved").exists():
            Path("starved").touch()
            raise MemoryError

    def meet(name):
        Path(name).touch()
        until(lambda: Path("a").exists() and Path("b").exists())
        return os.getpid()

    with open_pool(2) as pool:
        assert pool.submit(starve_once, 60).result() is None
        assert len({each.result() for each in [pool.submit(partial(meet, name), 90) for name in "ab"]}) == 2


WITHOUT_POSIX = """
import os, signal, sys
import torch._dynamo  # torch has its own ways of telling that it is on Windows
for name in ("fork", "killpg", "getpgid", "setsid", "sched_getaffinity"):
    delattr(os, name)
for name in ("SIGALRM", "SIGHUP", "SIGKILL", "setitimer", "alarm", "pthread_kill"):
    delattr(signal, name)
from trt_minimize.cli import run
print("the script ran", file=open("runs", "a"), flush=True)
run()
"""


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([*planted({"at": "tanh", "how": "segfault"}), "--jobs", "1", "--verdict-only"], 1, "SIGSEGV"),
        ([*planted("tanh"), "--jobs", "0"], 1, "verified complete"),
        pytest.param(
            [*planted({"at": "tanh", "how": "hang"}), "--jobs=1", "--time-limit=8"],
            3,
            "time limit",
            marks=pytest.mark.slow,
        ),
        pytest.param(["doctor", "--backend", "eager"], 0, "passed", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_without_fork_or_alarms(arguments, code, words):
    Path("script.py").write_text(WITHOUT_POSIX)
    files = () if "doctor" in arguments else save(chain)
    command = [sys.executable, "script.py", *files, *arguments]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert (done.returncode, words in done.stdout) == (code, True), done.stdout + done.stderr
    assert Path("runs").read_text() == "the script ran\n"


FILLS = """
import errno, os, planted

def backend(gm, inputs):
    if [node.name for node in gm.graph.nodes if node.op == "call_function"] == ["sin", "mul", "add", "exp", "neg"]:
        try:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "planted.cache")
        except OSError as error:
            raise RuntimeError("the compiler failed") from error
    return planted.backend(gm, inputs, {"faults": [{"at": "tanh"}]})
"""


@pytest.mark.parametrize("jobs", [0, 1])
def test_disk_that_fills_during_the_search(jobs):
    Path("fills.py").write_text(FILLS)
    result = hunt(chain, "--backend", "fills.py:backend", "--jobs", jobs)
    assert (result.code, result.names(), result.report["complete"]) == (1, [["tanh"]], False)
    assert "Set TMPDIR" in result.out


def test_time_limit_before_a_verdict():
    hunt(chain, *planted({"at": "tanh", "how": "hang"}), "--time-limit", 1).inconclusive("time limit")


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("installed", "python", "machine", "advised"),
    [
        ({"torch": "2.13.0"}, (3, 10), "x86_64", "torch-tensorrt==2.13.*"),
        ({"torch": "2.15.0"}, (3, 10), "x86_64", "torch-tensorrt==2.14.*"),
        ({"torch": "2.15.0", "torch-tensorrt-rtx": "2.11.0"}, (3, 12), "x86_64", "torch-tensorrt-rtx==2.14.*"),
        ({"torch": "2.13.0", "torch-tensorrt-rtx": "2.11.0"}, (3, 12), "aarch64", "torch-tensorrt==2.13.*"),
    ],
)
def test_doctor_advises_only_wheels_that_exist(installed, python, machine, advised):
    (advice,) = mismatches(installed, python, machine)
    assert advice.endswith(f'pip install "{advised}"')


def test_doctor():
    result = cli("doctor", "--backend", "planted:always_raises")
    assert result.code == 3 and "this install is broken" in result.out and "torch:" in result.out
