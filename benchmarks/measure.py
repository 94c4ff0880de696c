"""Running one command, with its wall time and its peak memory."""

import os
import pty
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

# What a hunt writes to its terminal.
MARKS = {"suspect": b"suspect:", "fix": b"looking for a fix"}


@dataclass
class Run:
    seconds: float = 0.0
    code: int = 0
    out: str = ""
    screen: bytes = b""
    first_seen: dict[str, float] = field(default_factory=dict)  # when each of `MARKS` was
    host_bytes: int = 0  # proportional set size of all its processes, so that shared pages count once
    gpu_bytes: int = 0


def measure(command, *, memory=False, timeout=900, **details):
    """Its stderr is a terminal, as a user's is. Sampling memory costs time, so it is off unless asked for."""
    run, (screen, terminal) = Run(), pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "CI"} | {"TERM": "xterm"}
    started = time.monotonic()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=terminal, env=environment, text=True, **details
    )
    os.close(terminal)

    def watch_screen():
        with suppress(OSError):
            while text := os.read(screen, 65536):
                run.screen += text
                for name in (name for name, mark in MARKS.items() if mark in text):
                    run.first_seen.setdefault(name, time.monotonic() - started)
        os.close(screen)

    def watch_memory():
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
                run.host_bytes = max(run.host_bytes, sum(each.memory_full_info().pss for each in family))
                run.gpu_bytes = max(run.gpu_bytes, _gpu_bytes({each.pid for each in family}))
            time.sleep(0.5)

    for watcher in (watch_screen, watch_memory)[: 1 + memory]:
        threading.Thread(target=watcher, daemon=True).start()
    try:
        run.out = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.kill()
    run.seconds, run.code = time.monotonic() - started, process.wait()
    return run


def _gpu_bytes(pids):
    with suppress(OSError, ValueError, IndexError):
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
        rows = [line.split(",") for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines()]
        return sum(int(mebibytes) for pid, mebibytes in rows if int(pid) in pids) * 2**20
    return 0
