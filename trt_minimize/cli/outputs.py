"""Where a result goes: the table, and the files that were asked for."""

import io
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_minimize.errors import InputError
from trt_minimize.frontend.formats import may_be_sample, samples_in
from trt_minimize.report import table
from trt_minimize.report.files import check_writable, to_json, write_atomically
from trt_minimize.report.html import to_html
from trt_minimize.report.junit import to_junit
from trt_minimize.report.markdown import to_markdown
from trt_minimize.report.model import Report, Suite, is_finished
from trt_minimize.report.wording import inert, printable

_VIEWS = {"json": to_json, "junit": to_junit, "markdown": to_markdown, "html": to_html}
_STDOUT = Path("-")


class Outputs:
    """Checks its paths when it is made, so that a bad one is refused before the work."""

    def __init__(self, flags: Mapping[str, Any], sources: Iterable[str | Path]) -> None:
        self._paths: dict[str, Path] = {view: flags[view] for view in _VIEWS if flags[view] is not None}
        inputs = [Path(source) for source in sources if str(source) and "\0" not in str(source)]
        folders = [path for path in inputs if os.path.isdir(path)]  # noqa: PTH112
        inputs += (sample for folder in folders for sample in samples_in(folder))
        taken = {os.path.realpath(source): "an input of this command" for source in inputs}
        baseline = flags.get("baseline") and os.path.realpath(flags["baseline"])
        self._updates_baseline = "json" in self._paths and os.path.realpath(self._paths["json"]) == baseline
        if baseline and not self._updates_baseline:
            taken[baseline] = "the baseline"
        others = {name.replace("_", "-"): flags[name] for name in ("log", "save_fix") if flags.get(name)}
        for flag, path in (self._paths | others).items():
            if other := taken.get(os.path.realpath(path)):
                raise InputError(f"--{flag} {path} would overwrite {other}.")
            if may_be_sample(path) and path != _STDOUT and path.resolve().parent in map(Path.resolve, folders):
                raise InputError(f"--{flag} {path} would be taken for a sample in the next hunt of that folder.")
            taken[os.path.realpath(path)] = f"the output of --{flag}"
            if path != _STDOUT:
                check_writable(path)

    @property
    def takes_stdout(self) -> bool:
        return _STDOUT in self._paths.values()

    def deliver(self, result: Report | Suite, partial: bool = False) -> None:
        """Write every output that can be written, then raise for the first that could not.

        A baseline is replaced only by a finished hunt, and not by one that is `partial` in any other way.
        """
        failures, paths = [], dict(self._paths)
        if self._updates_baseline and (partial or not is_finished(result)):
            paths["json"] = paths["json"].with_name(f"{paths['json'].stem}.partial.json")
        for view, path in paths.items():
            try:
                if path != _STDOUT:
                    write_atomically(path, _VIEWS[view](result))
            except InputError as error:
                failures.append(error)
        piped = [_VIEWS[view](result) for view, path in self._paths.items() if path == _STDOUT]
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with suppress(OSError):  # the reader has gone
            sys.stdout.writelines(piped)
            table.show(result, table.console_for(sys.stderr if piped else sys.stdout))
            if paths != self._paths:
                kept = f"This run is partial, so the baseline was kept. The new report is {paths['json']}."
                print(inert(printable(kept)), file=sys.stderr if piped else sys.stdout)
        if failures:
            raise failures[0]
