"""Where a result goes: the table, and the files that were asked for."""

import io
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_minimize.errors import InputError
from trt_minimize.report import table
from trt_minimize.report.files import check_writable, to_json, write_atomically
from trt_minimize.report.html import to_html
from trt_minimize.report.junit import to_junit
from trt_minimize.report.markdown import to_markdown
from trt_minimize.report.model import Report, Suite

_VIEWS = {"json": to_json, "junit": to_junit, "markdown": to_markdown, "html": to_html}
_STDOUT = Path("-")


class Outputs:
    """Checks its paths when it is made, so that a bad one is refused before the work."""

    def __init__(self, flags: Mapping[str, Any], sources: Iterable[str | Path]) -> None:
        self._paths: dict[str, Path] = {view: flags[view] for view in _VIEWS if flags[view] is not None}
        taken = {os.path.realpath(source): "an input of this command" for source in sources if "\0" not in str(source)}
        if flags.get("baseline") not in (None, flags["json"]):  # --json may bring the baseline up to date
            taken[os.path.realpath(flags["baseline"])] = "the baseline"
        for view, path in self._paths.items():
            if other := taken.get(os.path.realpath(path)):
                raise InputError(f"--{view} {path} would overwrite {other}.")
            taken[os.path.realpath(path)] = f"the output of --{view}"
            if path != _STDOUT:
                check_writable(path)

    def deliver(self, result: Report | Suite) -> None:
        """Write every output that can be written, then raise for the first that could not."""
        failures = []
        for view, path in self._paths.items():
            try:
                if path != _STDOUT:
                    write_atomically(path, _VIEWS[view](result))
            except InputError as error:
                failures.append(error)
        piped = [_VIEWS[view](result) for view, path in self._paths.items() if path == _STDOUT]
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with suppress(OSError, SystemExit):  # the reader has gone; rich exits for that
            sys.stdout.writelines(piped)
            table.show(result, table.console_for(sys.stderr if piped else sys.stdout))
        if failures:
            raise failures[0]
