"""The view for a job summary or a pull request."""

import html
import re
from collections.abc import Iterable, Sequence

from trt_minimize.report import advice, candidates, summary, wording
from trt_minimize.report.model import Report, Suite, entries
from trt_minimize.report.rows import HEADINGS, sections


def to_markdown(result: Report | Suite) -> str:
    lines: list[str] = []
    if isinstance(result, Suite):
        lines += ["## trt-minimize suite", ""]
        rows = [(entry.name, summary.entry_result(entry), summary.entry_error(entry)) for entry in result.hunts]
        lines += _table(("Hunt", "Result", "Error"), rows)
        lines += _bullets(result.notes)
    for entry in entries(result):
        lines += [f"## {escape(entry.name)}", ""]
        lines += _report(entry.report) if entry.report else [f"**Broken:** {escape(entry.error or '')}", ""]
    return "\n".join(lines)


def _report(report: Report) -> list[str]:
    lines = [f"**{escape(wording.verdict(report))}**", ""]
    for title, rows in sections(report):
        lines += [f"### {escape(title)}", ""]
        for row in rows:
            lines += [escape(row.headline), "", *([fenced("\n".join(row.code)), ""] if row.code else [])]
            lines += _bullets(row.details)
        lines += _table(HEADINGS, [row.cells for row in rows])
    lines += _bullets(summary.lines(report))
    if report.candidates:
        lines += ["### Precisions", "", *_table(candidates.HEADINGS, list(map(candidates.cells, report.candidates)))]
        lines += _bullets(candidates.lines(report))
    if report.fix:
        lines += ["### Fix", "", *_bullets(advice.describe_fix(report.fix, report))]
        for title, code in advice.fix_code(report.fix):
            lines += [title, "", fenced(code, "python"), ""]
    return [*lines, summary.effort(report), "", escape(f"Versions: {summary.versions(report)}"), ""]


def _table(headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    cells = [headings, ("---",) * len(headings), *(tuple(map(escape, row)) for row in rows)]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""]


def _bullets(lines: Iterable[str]) -> list[str]:
    bullets = [f"- {escape(line)}" for line in lines]
    return [*bullets, ""] if bullets else []


def escape(text: str) -> str:
    """`text` on one line, with nothing in it that Markdown, HTML or GitHub would act on."""
    text = html.escape(wording.printable(text.strip()), quote=False)
    active = r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]"
    return re.sub(r"^\d+(?=[.)])", r"\g<0>\\", re.sub(active, r"\\\g<0>", text)).replace("\n", "<br>")


def fenced(code: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{wording.inert(wording.printable(code.rstrip()))}\n{fence}"
