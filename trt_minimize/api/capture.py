"""`capture()`: what `trt-minimize run` does, for a block of code in a notebook or a test."""

import tempfile
from pathlib import Path
from typing import Any

from trt_minimize.api.minimizer import TensorRTMinimizerSetting, as_settings
from trt_minimize.api.quiet import hushed
from trt_minimize.config.suite_file import read_suite
from trt_minimize.errors import Inconclusive
from trt_minimize.executor.pool import open_pool
from trt_minimize.frontend.imports import absolute
from trt_minimize.hunt.hunter import Hunter
from trt_minimize.observe.patching import capturing
from trt_minimize.observe.recorder import Recorder
from trt_minimize.report.merge import settle_unlowered
from trt_minimize.report.model import Suite
from trt_minimize.settings import MAX_CALLS, MAX_MIB


def capture(*, max_calls: int = MAX_CALLS, max_mib: int = MAX_MIB, **settings: Any) -> "Captured":
    """A context in which whatever is compiled runs in PyTorch, and is kept with its calls for `report()`.

    `settings` are fields of `TensorRTMinimizerSetting`. `backend`, `precision` and `options` override the code's own.
    """
    return Captured(max_calls, max_mib, settings)


class Captured:
    def __init__(self, max_calls: int, max_mib: int, given: dict[str, Any]) -> None:
        self._settings = as_settings(TensorRTMinimizerSetting(**given))
        self._folder = tempfile.TemporaryDirectory(prefix="trt-minimize-")
        self._recorder = Recorder(Path(self._folder.name), {}, max_calls, max_mib * 2**20)
        self._recorder.overrides = {key: absolute(str(given[key])) for key in ("backend", "device") if given.get(key)}

    def __enter__(self) -> "Captured":
        self._patches = capturing(self._recorder)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._recorder.lost = True
            self._recorder.note(f"The block raised {kind.__name__}.")
        self._patches.close()

    def report(self, *, jobs: int | None = 0) -> Suite:
        """Hunt each graph. The attributes are the keys of a suite's JSON, and `exit_code` is the command's."""
        if not self._recorder.graphs:
            raise Inconclusive("Nothing was compiled and called inside the block.")
        listed = read_suite(self._recorder.folder / "suite.toml", may_be_empty=True)
        with hushed(), open_pool(jobs) as pool:
            hunts = Hunter(pool).captured(listed.plans, self._settings)
        suite = Suite(script="capture()", hunts=hunts, notes=listed.notes, partial=listed.partial)
        settle_unlowered(suite)
        return suite
