"""The view for a terminal."""

import io
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import IO

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from trt_minimize.report import advice, brief, candidates, summary, wording
from trt_minimize.report.merge import for_display
from trt_minimize.report.model import Entry, Report, Suite
from trt_minimize.report.rows import HEADINGS, sections

_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_LOG_WIDTH = 200  # where there is no terminal, so that names are not folded


def console_for(file: IO[str] | None = None) -> Console:
    console = Console(file=file, highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _LOG_WIDTH
    return console


def as_text(result: Report | Suite) -> str:
    buffer = io.StringIO()
    show(result, console_for(buffer))
    return buffer.getvalue()


def show(result: Report | Suite, console: Console) -> None:
    with console.capture() as captured:
        _show(result, console)
    console.file.write(wording.inert(captured.get()))
    console.file.flush()


def _show(result: Report | Suite, console: Console) -> None:
    if isinstance(result, Report):
        _show_report(result, console)
        return
    if result.script:  # one program: its faults are shown once, however many graphs hold them
        many = len(result.hunts) > brief.MOST_ROWS
        passing = [entry for entry in result.hunts if many and entry.report and entry.report.verdict == "pass"]
        graphs = _overview("Graph", [entry for entry in result.hunts if entry not in passing])
        if passing:
            graphs.add_row(wording.plural(len(passing), "graph"), "pass", "0")
        _show_report(for_display(result), console, graphs if len(result.hunts) > 1 else None)
        return
    for entry in result.hunts:
        console.rule(_text(entry.name))
        if entry.report:
            _show_report(entry.report, console)
        else:
            _say(console, f"error: {entry.error}", "red")
    console.print(_overview("Hunt", result.hunts))
    for note in result.notes:
        _say(console, f"Note: {note}")


def _overview(heading: str, hunts: Sequence[Entry]) -> Table:
    table = Table(heading, "Result", "Exit", box=box.SIMPLE_HEAD)
    for entry in hunts:
        table.add_row(_text(entry.name), _text(summary.entry_result(entry)), str(entry.exit_code))
    return table


def _show_report(report: Report, console: Console, graphs: Table | None = None) -> None:
    """The verdict, then each fault's place and cause, then the rest, and last the thing to do next."""
    _say(console, wording.verdict(report), _STYLES[report.verdict])
    for title, every_row in sections(report, brief.causes):
        rows, rest = brief.first_of(every_row, brief.MOST_ROWS, "faults")
        are_culprits = rows[0].culprits[0] in report.culprits
        console.print()
        if not are_culprits:
            _say(console, title, "bold")
        for row in (row for row in rows if are_culprits or row.details):
            _say(console, row.headline, "bold")
            for line, style in (*((line, "cyan") for line in row.code), *((line, "") for line in row.details)):
                _say(console, f"  {line}", style)
        console.print(_table(HEADINGS, [row.cells for row in rows]))
        for line in rest:
            _say(console, line)
    if graphs:
        console.print(graphs)
    notes, rest = brief.fewer_notes(report)
    for line in filter(None, (*summary.lines(replace(report, notes=notes)), *rest, summary.effort(report))):
        _say(console, line)
    if report.candidates:
        console.print()
        console.print(_table(candidates.HEADINGS, [candidates.cells(each) for each in report.candidates]))
        for line in candidates.lines(report):
            _say(console, line, "bold")
    if report.fix:
        console.print()
        for at, line in enumerate(advice.describe_fix(report.fix, report)):
            _say(console, line, "" if at else "bold")
        for title, code in advice.fix_code(report.fix):
            console.print()
            _say(console, title)
            console.print(_text(f"\n{code}", "cyan"), soft_wrap=True)
    if step := advice.next_step(report):
        console.print()
        _say(console, step, "bold")


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.ROUNDED, show_lines=True)
    used = [at for at in range(len(headings)) if any(row[at] for row in rows)]
    for at in used:
        table.add_column(headings[at], overflow="fold", no_wrap=headings[at] == "Kind")
    for row in rows:
        table.add_row(*(_Cell(row[at]) for at in used))
    return table


class _Cell:
    """Text in which a name that is too long for its column breaks after a dot or an underscore."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, _text(self._text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = max(options.max_width, 2)
        yield _text(re.sub(rf"(?=\S{{{width + 1}}})(\S{{1,{width - 1}}}[._])", "\\1\n", self._text))


def _text(text: str, style: str = "") -> Text:
    """Never a `str`, which rich would read as markup."""
    return Text(wording.printable(text), style)


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(_text(text.replace("\n", "\n  "), style), soft_wrap=True)
