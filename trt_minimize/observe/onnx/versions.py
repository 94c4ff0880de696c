"""The files that come of an export. A file is known by its content, since a script may move it or write over it."""

import os
import shutil
import time
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from trt_minimize.backends.onnx.file import OnnxFile
from trt_minimize.errors import Inconclusive
from trt_minimize.observe.frames import step_here
from trt_minimize.observe.journal import Journal, Record, Step
from trt_minimize.observe.onnx.model import ExportedModel
from trt_minimize.observe.patching import Patches

_LARGE = 2**25  # bytes, which cannot be written twice within one tick of a file's time
_CLOCK_SLACK = 0.05  # seconds by which a file's time may lag behind the clock


@dataclass(eq=False)
class Export:
    model: ExportedModel
    record: Record  # it has the saved model, and no calls
    step: Step  # the script's call of the exporter
    time: float = field(default_factory=time.time)


@dataclass(eq=False)
class Version:
    """One content that a file has had."""

    export: Export
    file: OnnxFile
    copy: Path  # ours, which outlasts the script's
    parent: "Version | None"  # the file that it was made from; None if the exporter wrote it
    step: Step  # that made it
    paths: set[Path] = field(default_factory=set)  # where it has been seen
    is_used: bool = False


class Versions:
    def __init__(self, patches: Patches) -> None:
        self.journal: Journal = patches.journal
        self.known: dict[Hashable, Version] = {}  # by checksum; the last was used last

    def exported(self, export: Export, source: Any) -> Version:
        """Enter the exporter's own file. `source` is a path, or the bytes of a file."""
        file, copy = self._copied(source)
        export.model.bind(file)
        return self._enter(
            source,
            _checksum(copy if isinstance(source, bytes) else Path(source), file),
            Version(export, file, copy, None, export.step),
        )

    def find(self, source: Any, is_written: bool = False) -> Version | None:
        """The version that a file is, which may be a new one. None if it comes of no export of the script's.

        If it `is_written` just now, the script's line is the step that made it.
        """
        if not self.known:
            return None
        file, copy = self._copied(source) if isinstance(source, bytes) else (OnnxFile.read(Path(source)), Path(source))
        version = self.known.get(key := _checksum(copy, file))
        if version is None and (parent := self._parent(source, file, is_written)):
            kept = copy if isinstance(source, bytes) else self._copied(source)[1]
            name = "the model" if isinstance(source, bytes) else Path(source).name
            said = f"The file that {name} was made from is right on the same inputs."
            version = Version(parent.export, file, kept, parent, step_here("conversion", said))
        elif isinstance(source, bytes):
            shutil.rmtree(copy.parent)
        return version and self._enter(source, key, version)

    def left_on_disk(self) -> Iterator[Version]:
        """What the script's files hold now."""
        for path in {path for version in self.known.values() for path in version.paths}:
            if path.is_file() and (version := self.find(path)):
                yield version

    def _enter(self, source: Any, key: Hashable, version: Version) -> Version:
        self.known.pop(key, None)
        self.known[key] = version
        if not isinstance(source, bytes):
            version.paths.add(Path(source).resolve())
        return version

    def _parent(self, source: Any, file: OnnxFile, is_written: bool) -> Version | None:
        """The known file that the script has used last, among those whose inputs and outputs this one has."""
        path = None if isinstance(source, bytes) else Path(source).resolve()

        def may_be_parent(version: Version) -> bool:
            if path is None:  # nothing tells how old it is
                return not version.file.weights or not version.file.weights.isdisjoint(file.weights)
            return is_written or path.stat().st_mtime > version.export.time - _CLOCK_SLACK

        def fits(version: Version) -> bool:
            model = version.export.model
            return file.inputs.keys() <= model.places.keys() and not set(model.outputs).isdisjoint(file.outputs)

        newer = [version for version in reversed(self.known.values()) if may_be_parent(version)]
        candidates = [version for version in newer if fits(version)]
        same_path = [version for version in newer if path in version.paths]
        if not candidates and same_path:
            raise Inconclusive(f"{path} no longer has the inputs and outputs that it was exported with.")
        shared = max((len(file.weights & each.file.weights) for each in candidates), default=0)
        alike = [each for each in candidates if len(file.weights & each.file.weights) == shared]
        is_one_export = len({each.export for each in candidates}) == 1
        return next(iter(candidates if is_one_export else alike), None)

    def _copied(self, source: Any) -> tuple[OnnxFile, Path]:
        (folder := self.journal.new_file("onnx", "")).mkdir()
        with self.journal.storing(folder / "model.onnx") as copy:
            copy.write_bytes(source) if isinstance(source, bytes) else shutil.copyfile(source, copy)
        file = OnnxFile.read(copy)
        for name in file.external if isinstance(source, str | os.PathLike) else ():
            if not (target := (folder / name).resolve()).is_relative_to(folder.resolve()):
                raise Inconclusive(f"the weights of {source} lie outside its folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with self.journal.storing(target):
                shutil.copyfile(Path(source).parent / name, target)
        return file, copy


def _checksum(path: Path, file: OnnxFile) -> Hashable:
    parts = (path, *(path.parent / name for name in sorted(file.external)))
    stamped = ((part.resolve(), part.stat()) for part in parts)
    return tuple((_crc if of.st_size < _LARGE else _crc_once)(part, of.st_mtime_ns, of.st_size) for part, of in stamped)


def _crc(path: Path, _time: int, size: int) -> tuple[int, int]:
    total = 0
    with path.open("rb") as stream:
        while block := stream.read(2**24):
            total = zlib.crc32(block, total)
    return total, size


_crc_once = cache(_crc)
