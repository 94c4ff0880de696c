"""When the builds of a pytest run are judged, and where the results go."""

import os
import pickle
from collections.abc import Generator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import click
import pytest

from trt_minimize.cli.script import run_script
from trt_minimize.errors import InputError
from trt_minimize.observe.patching import paused
from trt_minimize.report import table
from trt_minimize.report.model import Entry, Suite, entries
from trt_minimize.report.wording import inert, plural, printable
from trt_minimize.testing.observer import Observer
from trt_minimize.testing.plugin import MARKER

_OPT_OUT = f"\nTo leave this test unjudged, mark it with @pytest.mark.{MARKER}."
_ATTRIBUTE = "trt_minimize"  # of a test's report, which xdist sends to the process that writes the files


class PytestHooks(ExitStack):
    def __init__(self, words: Sequence[str]) -> None:
        super().__init__()
        try:
            flags = run_script.make_context("pytest", [*words, "pytest"]).params
        except click.ClickException as error:
            raise InputError(error.format_message()) from error
        if flags["script"] != ("pytest",):
            raise InputError(f"{flags['script'][0]} is no flag of `trt-minimize run`.")
        self._observer = self.enter_context(Observer(flags, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
        self._unsent: list[Suite] = []
        self._hunts: dict[str, Entry] = {}
        self._unjudged: list[str] = []
        self._ran: set[str] = set()
        self._said: list[str] = []

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """pytest would show the log that torch keeps for its own tools, whatever the level, below each report."""
        if logs := session.config.pluginmanager.get_plugin("logging-plugin"):
            logs.report_handler.addFilter(lambda record: record.name != "torch.__trace")

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if failure := self._judge(collector.nodeid or "conftest.py"):
            report.outcome, report.longrepr = "failed", failure
        self._ran.add(collector.nodeid or "conftest.py")
        self._send(report)
        return report

    def pytest_collection_finish(self) -> None:
        self._observer.begin_tests()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with paused() if item.get_closest_marker(MARKER) else nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """A test that fails by itself keeps its own error, and gets the culprits beside it."""
        __tracebackhide__ = True
        try:
            yield
        except (Exception, pytest.fail.Exception):
            item.add_report_section("call", "trt-minimize", self._judge_test(item.nodeid))
            raise
        if failure := self._judge_test(item.nodeid):
            pytest.fail(failure, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:
            failure = self._judge_test(f"{item.nodeid}::teardown")
        if failure:
            pytest.fail(failure, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        self._send(report)
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" and not report.skipped:
            self._ran |= {report.nodeid, f"{report.nodeid}::teardown"}
        self._receive(report)

    def pytest_collectreport(self, report: Any) -> None:
        self._receive(report)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput") or session.config.option.collectonly:
            return
        hunts = [self._hunts[name] for name in sorted(self._hunts)]
        suite = Suite(hunts=hunts, script="pytest", notes=self._unjudged, partial=bool(self._unjudged))
        outputs = self._observer.outputs
        known = entries(outputs.baseline) if outputs.baseline else []
        missing = {each.name.rpartition(": ")[0] for each in known if each.name not in self._hunts} - self._ran
        try:
            kept = outputs.write(suite, partial=bool(missing))
        except InputError as error:
            kept, session.exitstatus = f"error: {error}", pytest.ExitCode.USAGE_ERROR
        self._said = [_summary(suite), *filter(None, [kept])]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._said:
            terminalreporter.write_line(inert(printable(f"trt-minimize: {line}")))

    def _judge_test(self, name: str) -> str:
        self._observer.end_test()
        return self._judge(name)

    def _judge(self, name: str) -> str:
        """What is wrong with the calls since the last time, or nothing."""
        if not (suite := self._observer.judge(name)):
            return ""
        self._unsent.append(suite)
        if suite.exit_code == 0:
            return ""
        return table.as_text(suite) + (_OPT_OUT if suite.exit_code == 3 else "")

    def _send(self, report: Any) -> None:
        """xdist sends no report of a collection that passed."""
        if self._unsent and (report.when != "collect" or report.failed):
            setattr(report, _ATTRIBUTE, pickle.dumps(self._unsent).hex())
            self._unsent.clear()

    def _receive(self, report: Any) -> None:
        for suite in pickle.loads(bytes.fromhex(sent)) if (sent := vars(report).pop(_ATTRIBUTE, "")) else ():
            self._hunts |= {entry.name: entry for entry in suite.hunts}
            self._unjudged += (f"{suite.script}: {note}" for note in suite.notes if suite.partial)


def _summary(suite: Suite) -> str:
    if not suite.hunts:
        return "No call of anything compiled was judged."
    reports = [entry.report for entry in suite.hunts if entry.report]
    failing = [report for report in reports if report.verdict == "fail"]
    counts = {
        "matched PyTorch": sum(report.verdict == "pass" for report in reports),
        "went wrong": sum(report.exit_code != 0 for report in failing),
        "went wrong as in the baseline": sum(report.exit_code == 0 for report in failing),
    }
    counts["had no verdict"] = len(suite.hunts) - sum(counts.values())
    return (
        f"Of {plural(len(suite.hunts), 'graph')}, " + ", ".join(f"{n} {what}" for what, n in counts.items() if n) + "."
    )
