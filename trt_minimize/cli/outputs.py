"""Where a result goes: the table, and the files that were asked for."""

import io
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_minimize.errors import InputError
from trt_minimize.output import Guard
from trt_minimize.report import baseline, table
from trt_minimize.report.baseline import Result
from trt_minimize.report.files import read_report, to_json
from trt_minimize.report.html import to_html
from trt_minimize.report.junit import to_junit
from trt_minimize.report.markdown import to_markdown
from trt_minimize.report.model import Report, Suite, is_finished
from trt_minimize.report.wording import inert, printable

_VIEWS = {"json": to_json, "junit": to_junit, "markdown": to_markdown, "html": to_html}
_STDOUT = Path("-")


class Outputs:
    """Checks its paths and reads the baseline when it is made, so that a bad one is refused before the work."""

    def __init__(self, flags: Mapping[str, Any], sources: Iterable[str | Path], of_suite: bool = False) -> None:
        self._paths: dict[str, Path] = {view: flags[view] for view in _VIEWS if flags[view] is not None}
        self.piped = [view for view, path in self._paths.items() if path == _STDOUT]
        self.guard, earlier, json = Guard(), flags.get("baseline"), self._paths.get("json")
        self._updates_baseline = bool(earlier and json and os.path.realpath(json) == os.path.realpath(earlier))
        self.guard.protect(sources)
        if earlier and not self._updates_baseline:
            self.guard.protect([earlier], "the baseline")
        if flags.get("save"):
            self.guard.claim_folder("--save", flags["save"])
        if len(self.piped) > 1:
            raise InputError(f"--{self.piped[1]} - would overwrite the output of --{self.piped[0]}.")
        for name in (*_VIEWS, "log", "save_fix"):
            if (path := flags.get(name)) and name not in self.piped:
                self.guard.claim(f"--{name.replace('_', '-')}", path)
        self.baseline = read_report(earlier) if earlier else None
        if self.baseline and isinstance(self.baseline, Suite) != of_suite:
            raise InputError(f"{earlier} is the report of a {'single hunt' if of_suite else 'suite'}, unlike this run.")

    def compared(self, result: Result) -> Result:
        """`result`, marked against the baseline if there is one."""
        return baseline.compared(self.baseline, result) if self.baseline else result

    def deliver(self, result: Report | Suite, partial: bool = False) -> int:
        """Returns the exit code. The table is shown even if a file cannot be written."""
        result = baseline.compared(self.baseline, result) if self.baseline else result
        kept = ""
        try:
            kept = self.write(result, partial)
        finally:
            piped = [_VIEWS[view](result) for view in self.piped]
            for stream in (sys.stdout, sys.stderr):
                if isinstance(stream, io.TextIOWrapper):
                    stream.reconfigure(errors="backslashreplace")
            with suppress(OSError):  # the reader has gone
                sys.stdout.writelines(piped)
                table.show(result, table.console_for(sys.stderr if piped else sys.stdout))
                if kept:
                    print(inert(printable(kept)), file=sys.stderr if piped else sys.stdout)
        return result.exit_code

    def write(self, result: Report | Suite, partial: bool = False) -> str:
        """Write every file that can be written, then raise for the first that could not.

        A baseline is replaced only by a finished hunt that is not `partial`. If it is kept, a sentence says so.
        """
        failures, paths, kept = [], dict(self._paths), ""
        if self._updates_baseline and (partial or not is_finished(result)):
            paths["json"] = paths["json"].with_name(f"{paths['json'].stem}.partial.json")
            kept = f"This run is partial, so the baseline was kept. The new report is {paths['json']}."
        for view, path in paths.items():
            try:
                if path != _STDOUT:
                    self.guard.write(f"--{view}", path, _VIEWS[view](result))
            except InputError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return kept
