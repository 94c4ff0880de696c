"""What surrounds the hunts of one command: the pool, signals, the time limit, and who may write to the terminal."""

import ctypes
import importlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from threading import Thread
from typing import IO, Any

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from trt_minimize.cli.alarm import Alarm
from trt_minimize.errors import Inconclusive, InputError, Stopped
from trt_minimize.executor.pool import Pool, open_pool
from trt_minimize.output import Guard, check_writable
from trt_minimize.report.model import Report
from trt_minimize.report.wording import printable
from trt_minimize.search.problem import Progress
from trt_minimize.settings import Settings
from trt_minimize.store.cache import NodeCache
from trt_minimize.store.log import TrialLog
from trt_minimize.verdict.evidence import End, Evidence, Reason
from trt_minimize.verdict.report import conclude


@dataclass
class Session:
    start_pool: Callable[[], Pool]
    progress: Progress
    alarm: Alarm
    log: TrialLog
    cache: NodeCache
    guard: Guard
    _warming: Thread | None = None

    @cached_property
    def pool(self) -> Pool:
        return self.start_pool()

    def hunt(self, model: Any, inputs: Any, settings: Settings) -> Report:
        """Raises `InputError`."""
        return conclude(self.gather(model, inputs, settings, Evidence.of(model, settings)))

    def gather(self, model: Any, inputs: Any, settings: Settings, evidence: Evidence) -> Evidence:
        """As `pipeline.gather`, until a signal or the time limit ends it."""
        try:
            with self.alarm.armed(), evidence.keeping_errors():
                self.progress.step("starting")
                pool = self.pool  # before torch is imported here, so that both imports overlap
                (self._warming or _import_in_background()).join()
                from trt_minimize.hunt.pipeline import gather
                from trt_minimize.target.resources import Resources

                resources = Resources(pool, self.progress, self.log, self.cache, guard=self.guard)
                gather(model, inputs, settings, evidence, resources)
        except SystemExit as error:
            evidence.end = End(Reason.REFUSED, f"the code of {evidence.setup.model} called sys.exit({error.code!r}).")
        except BaseException:
            if not self.alarm.reason:
                raise
            evidence.end = End(Reason.STOPPED, self.alarm.reason)
        if evidence.end and self.alarm.reason:  # a library may have turned our interrupt into an error of its own
            evidence.end = End(Reason.STOPPED, self.alarm.reason)
        return evidence

    def warm_up(self, likely: Callable[[], Settings]) -> None:
        """While a script runs on, this process and the workers get ready to hunt."""
        pool = self.pool

        def open_backend() -> None:
            from trt_minimize.frontend.device import choose_device
            from trt_minimize.trial.smoke_build import warm_up

            with suppress(InputError, Inconclusive, StopIteration):
                warm_up(replace(settings := likely(), device=str(choose_device(settings))), pool)

        self._warming = self._warming or _import_in_background(open_backend)

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Inside this, a signal or the time limit raises `Stopped`, although a library may catch it first."""
        try:
            with self.alarm.armed():
                yield
        except KeyboardInterrupt as error:
            raise Stopped(self.alarm.reason) from error

    def go_on_after(self, number: int) -> None:
        """Hunt although this signal has come. The exit code still tells of it."""
        if self.alarm.signal == number:
            self.alarm.reason = None

    def exit_code(self, code: int) -> int:
        return 128 + self.alarm.signal if self.alarm.signal else code


def _import_in_background(then: Callable[[], None] = lambda: None) -> Thread:
    """On a thread, where no signal handler runs: torch aborts if an exception interrupts its import."""

    def run() -> None:
        importlib.import_module("trt_minimize.hunt.pipeline")
        then()

    (thread := Thread(target=run, daemon=True)).start()
    return thread


@contextmanager
def open_session(flags: Mapping[str, Any], guard: Guard) -> Iterator[Session]:
    jobs, time_limit, verbose = flags["jobs"], flags["time_limit"], flags["verbose"]
    if time_limit and math.isnan(time_limit):
        raise InputError("--time-limit must be a number of seconds.")
    if flags["cache"] and not flags["cache"].is_dir():  # one that exists may be read-only
        check_writable(flags["cache"], folder=True)
    with ExitStack() as stack:
        alarm = stack.enter_context(Alarm(time_limit))
        terminal = stack.enter_context(_diverted_output(verbose))
        progress = Progress()
        if verbose:
            progress = _Log(terminal)
        elif terminal.isatty() and not os.environ.get("CI"):
            progress = stack.enter_context(closing(_Bars(terminal)))

        def start_pool() -> Pool:
            (pool := stack.enter_context(open_pool(jobs, verbose))).cap = flags["max_memory"]
            return pool

        log = TrialLog(flags["log"], partial(guard.write, "--log", flags["log"], ""))
        yield Session(start_pool, progress, alarm, log, NodeCache(flags["cache"]), guard)
        log.write("")


@contextmanager
def _diverted_output(verbose: bool) -> Iterator[IO[str]]:
    """Keep stdout for results: what the model or a C++ library prints goes to stderr with -v, else nowhere.

    Gives the real stderr.
    """
    sys.stdout.flush()
    saved = {handle: os.dup(handle) for handle in (1, 2)}
    try:
        with Path(os.devnull).open("w") as nowhere, open(saved[2], "w", closefd=False) as terminal:
            for handle in saved:
                os.dup2(saved[2] if verbose else nowhere.fileno(), handle)
            target = sys.stderr if verbose else nowhere
            with redirect_stdout(target), redirect_stderr(target):
                yield terminal
    finally:
        with suppress(OSError, AttributeError, TypeError):
            ctypes.CDLL(None).fflush(None)
        for handle, original in saved.items():
            os.dup2(original, handle)
            os.close(original)


class _Log(Progress):
    """A line for each step. Bars would be torn by the backend's own output."""

    def __init__(self, terminal: IO[str]) -> None:
        self._terminal, self._started, self._doing = terminal, time.monotonic(), ""

    def step(self, doing: str, done: int = 0, total: int | None = None) -> None:
        if doing != self._doing:
            self._doing = doing
            self._write(doing)

    def suspect(self, description: str) -> None:
        self._write(f"suspect: {description}")

    def verdict(self, line: str) -> None:
        self._write(line)

    def _write(self, text: str) -> None:
        print(printable(f"[{time.monotonic() - self._started:6.1f} s] {text}"), file=self._terminal, flush=True)


class _Bars(Progress):
    def __init__(self, terminal: IO[str]) -> None:
        columns: list[Any] = [bars.SpinnerColumn(), "{task.description}", bars.BarColumn(), bars.TimeElapsedColumn()]
        self._bars = bars.Progress(
            *columns, console=Console(file=terminal), transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._task, self._doing = self._bars.add_task("", total=None), ""

    def close(self) -> None:
        self._bars.stop()

    def step(self, doing: str, done: int = 0, total: int | None = None) -> None:
        self._bars.start()  # not before the first step: a script may be writing to the terminal
        if doing != self._doing:
            self._bars.remove_task(self._task)
            self._task, self._doing = self._bars.add_task(doing, total=total), doing
        self._bars.update(self._task, completed=done)

    def suspect(self, description: str) -> None:
        self._bars.console.print(Text(printable(f"suspect: {description}"), "yellow"))

    def verdict(self, line: str) -> None:
        if line.startswith("FAIL"):  # after a match, the report follows at once
            self._bars.console.print(Text(printable(f"{line} Looking for the cause."), "red"))
