"""Where a result goes: the table, and the files that were asked for."""

import io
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
from trt_minimize.report.wording import printable

_VIEWS = {"json": to_json, "junit": to_junit, "markdown": to_markdown, "html": to_html}
_STDOUT = Path("-")


class Outputs:
    """Checks its paths when it is made, so that a bad one is refused before the work."""

    def __init__(self, flags: Mapping[str, Any], sources: Iterable[Path] = ()) -> None:
        self._paths: dict[str, Path] = {view: flags[view] for view in _VIEWS if flags[view] is not None}
        taken = {source.resolve(): "an input of this command" for source in sources}
        for view, path in self._paths.items():
            if other := taken.get(path.resolve()):
                raise InputError(f"--{view} {path} would overwrite {other}.")
            taken[path.resolve()] = f"the output of --{view}"
            if path != _STDOUT:
                check_writable(path)

    def deliver(self, result: Report | Suite, changes: Iterable[str] = ()) -> None:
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
        with suppress(BrokenPipeError, SystemExit):  # the reader has seen enough; rich exits for that
            sys.stdout.writelines(piped)
            console = table.console_for(sys.stderr if piped else sys.stdout)
            table.show(result, console)
            for change in changes:
                console.print(printable(f"Changed: {change}"), markup=False, emoji=False, soft_wrap=True)
        if failures:
            raise failures[0]
