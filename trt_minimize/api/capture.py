"""`capture()`: what `trt-minimize run` does, for a block of code in a notebook or a test."""

import os
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from trt_minimize.api.minimizer import TensorRTMinimizerSetting, as_settings
from trt_minimize.errors import Inconclusive
from trt_minimize.executor.pool import open_pool
from trt_minimize.frontend.imports import absolute
from trt_minimize.hunt.pipeline import gather
from trt_minimize.hunt.script import ScriptHunts
from trt_minimize.observe.graphs import CapturedGraphs
from trt_minimize.observe.journal import Journal
from trt_minimize.observe.patching import observing, paused
from trt_minimize.observe.process import child_environment
from trt_minimize.quiet import hushed
from trt_minimize.report.model import Suite
from trt_minimize.scratch import Scratch
from trt_minimize.settings import MAX_CALLS, MAX_MIB
from trt_minimize.target.resources import Resources
from trt_minimize.torch_private import reset_dynamo


def capture(*, max_calls: int = MAX_CALLS, max_mib: int = MAX_MIB, scan: bool = False, **settings: Any) -> "Captured":
    """A context in which each call of whatever is compiled is compared with PyTorch, for `report()`.

    `settings` are fields of `TensorRTMinimizerSetting`. `backend`, `precision` and `options` override the code's own.
    """
    return Captured(max_calls, max_mib, scan, settings)


class Captured:
    def __init__(self, max_calls: int, max_mib: int, scan: bool, given: dict[str, Any]) -> None:
        settings = as_settings(TensorRTMinimizerSetting(**given))
        settings = replace(settings, backend=absolute(settings.backend))
        self._folder, self._scan = Scratch(), scan
        self._journal = Journal(self._folder.path, settings, "backend" in given, scan, max_calls, max_mib * 2**20)

    def __enter__(self) -> "Captured":
        reset_dynamo()  # a graph that was compiled earlier would run unseen
        self._patches = observing(self._journal)
        self._patches.enter_context(patch.dict(os.environ, child_environment(self._journal)))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._patches:
            if kind:
                self._journal.unjudged(f"The block raised {kind.__name__}.")
            self._patches.end()

    def report(self, *, jobs: int | None = 0) -> Suite:
        """Hunt each graph that went wrong. The attributes are the keys of a suite's JSON, and `exit_code`."""
        hunts = ScriptHunts(CapturedGraphs(self._journal), "capture()", keeps_files=True)
        if not hunts.graphs.records:
            unjudged, _ = self._journal.notes()
            raise Inconclusive(" ".join(unjudged) or "Nothing was compiled and called inside the block.")
        with hushed(), paused(), open_pool(jobs) as pool:
            return hunts.suite(
                hunts.gather(partial(gather, resources=Resources(pool)), lambda task: task(), self._scan)
            )
