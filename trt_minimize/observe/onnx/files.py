"""The watch of each file in each runtime, and the calls that the script did not make itself."""

import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trt_minimize import registry
from trt_minimize.backends import open_backend
from trt_minimize.backends.base import Exporter
from trt_minimize.backends.tensorrt.engine_file import library
from trt_minimize.errors import Inconclusive
from trt_minimize.graph.resizing import Point, declared_axes, inputs_at, points_to_try
from trt_minimize.observe.frames import stack, unobserved
from trt_minimize.observe.journal import Journal
from trt_minimize.observe.onnx.calls import FileWatch, Request
from trt_minimize.observe.onnx.model import Feed
from trt_minimize.observe.onnx.versions import Export, Version, Versions
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.watch import build_failed
from trt_minimize.report.wording import plural

ONNX_RUNTIME = "onnxruntime"
_WITHOUT_TENSORRT = "TensorRT cannot run here, so the ONNX file was judged in ONNX Runtime."
_ON_EXAMPLES = "The script never called {}, so it was judged on its example inputs."
_MORE_CALLS = "After the script's calls of {}, trt-minimize made {}, to try real fp16, a state or another size."
_GONE = "The file that {} exported was replaced or removed before any use, so it was not judged."
_OUTDATED = "The model's weights changed after {} exported it. The file was compared with those of the export."
# These load and run files of their own as they convert one.
_TOOLS = (
    "onnxruntime.quantization",
    "onnxruntime.tools",
    "onnxruntime.transformers",
    "onnxconverter_common",
    "onnx_graphsurgeon",
    "onnxsim",
    "onnxslim",
    "modelopt",
    "torch.onnx",
)


class OnnxFiles:
    def __init__(self, patches: Patches) -> None:
        self.versions, self._patches, self._journal = patches.shared(Versions), patches, patches.journal
        self._watches: dict[tuple[Version, str, Any], FileWatch] = {}
        self._settled: set[Version] = set()

    def opened(self, source: Any) -> Version | None:
        """The version that a runtime is given. None if the script has not exported it, or is only converting it."""
        version = None
        if not any(str(frame.f_globals.get("__name__")).startswith(_TOOLS) for frame in stack()):
            with self._journal.guarding("an ONNX file"):
                if version := self.versions.find(source):
                    version.is_used = True
                    self.settle_at_end()
                else:
                    self._journal.note("The script opens an ONNX file that it did not export. That was not judged.")
        return version

    def watch(self, version: Version, backend: str, floor: torch.dtype | None = None) -> FileWatch:
        if (version, backend, floor) not in self._watches:
            self._watches[version, backend, floor] = FileWatch(self._journal, version, backend, floor)
        return self._watches[version, backend, floor]

    def settle_at_end(self) -> None:
        if self._settle not in self._patches.at_end:
            self._patches.at_end.append(self._settle)

    def _settle(self) -> None:
        """Judge each file that was used or is left, for where it will run and at another size."""
        versions = [each for each in self.versions.known.values() if each.is_used]
        with unobserved():
            with self._journal.guarding("an ONNX file"):
                versions += self.versions.left_on_disk()
            for version in dict.fromkeys(each for each in versions if each not in self._settled):
                self._settled.add(version)
                with self._journal.guarding(version.export.record.build.label):
                    self._call(version)
            self._note_on_exports({each.export for each in self._settled})

    def _note_on_exports(self, judged: set[Export]) -> None:
        for export in {each.export for each in self.versions.known.values()}:
            if export not in judged:
                self._journal.note(_GONE.format(export.step.source))
            elif export.model.is_outdated():
                self._journal.note(_OUTDATED.format(export.step.source))

    def _call(self, version: Version) -> None:
        watches = [watch for (each, *_), watch in self._watches.items() if each is version]
        if any(watch.record.misses for watch in watches):
            return
        called = [watch for watch in watches if watch.record.judged]
        backend = ONNX_RUNTIME if called and importlib.util.find_spec(ONNX_RUNTIME) else default_backend(self._journal)
        if not (requests := list(self._calls_to_add(version, called))):
            return

        watch = self.watch(version, backend)
        name = min((path.name for path in version.paths if path.exists()), default="this file")
        if called:
            watch.record.notes.append(_MORE_CALLS.format(name, plural(len(requests), "more call")))
        else:
            watch.record.notes.append(_ON_EXAMPLES.format(name))
            if backend == ONNX_RUNTIME and not self._journal.chose_backend:
                watch.record.notes.append(_WITHOUT_TENSORRT)
        exporter = open_backend(
            replace(watch.build.settings(self._journal.settings, self._journal.folder), device=watch.build.device)
        )
        assert isinstance(exporter, Exporter)
        watch.record.environment |= exporter.traits.environment
        try:
            runtime = exporter.open(version.copy, {})
        except Exception as error:
            if not called:  # otherwise the script's own runtime has taken it
                build_failed(self._journal, watch.record, error, 0, None)
            return
        for feed, is_invented in requests:
            with suppress(Exception):  # the watch has seen it
                watch.judged(Request(feed, partial(version.run, runtime, feed), is_invented=is_invented))

    def _calls_to_add(self, version: Version, called: list[FileWatch]) -> Iterator[tuple[Feed, bool]]:
        """Their inputs, and whether those are invented."""
        model, file, inputs = version.export.model, version.file, version.as_exported(version.file.inputs)
        example = {name: x for name, x in model.feed.items() if name in inputs}
        hides_rounding = file.floor is torch.float16 and all(each.build.backend == ONNX_RUNTIME for each in called)
        if not called or hides_rounding:
            yield example, False
        if model.is_stateful:
            if sum(each.record.judged for each in called) < 2:
                yield example, False
            return

        axes = declared_axes({name: each.ranges for name, each in inputs.items()}, example)

        def is_valid(point: Point) -> bool:
            sizes = zip(axes, point, strict=True)
            is_allowed = all(size in axis.seen or model.allows(axis.seen[0], size) for axis, size in sizes)
            return is_allowed and model.takes(inputs_at(point, axes, example))

        seen = [dict(each) for watch in called for each in watch.shapes]
        for point in points_to_try(axes, seen, is_valid, self._journal.settings.sweep):
            yield inputs_at(point, axes, example), True


def default_backend(journal: Journal) -> str:
    """The one that runs a file which the script does not run itself."""
    if journal.chose_backend and registry.describe(journal.settings.backend).exports:
        return journal.settings.backend
    try:
        library()
    except Inconclusive:
        return ONNX_RUNTIME
    return registry.DEFAULT_FOR_ONNX
