"""The files that come of an export. A file is known by its content, since a script may move it or write over it."""

import math
import shutil
import time
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.errors import Inconclusive
from trt_minimize.graph.layout import gpus_in_use
from trt_minimize.graph.onnx.file import OnnxFile, with_outputs
from trt_minimize.graph.onnx.proto import End
from trt_minimize.observe.frames import step_here, unobserved
from trt_minimize.observe.journal import Journal, Record, Step
from trt_minimize.observe.onnx.model import ExportedModel, Feed
from trt_minimize.observe.patching import Patches

T = TypeVar("T")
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
    renamed: Mapping[str, str] = field(default_factory=dict)  # an input or an output -> its name in the export

    def as_exported(self, values: Mapping[str, T]) -> dict[str, T]:
        return {self.renamed.get(name, name): value for name, value in values.items()}

    def own_name(self, exported: str) -> str:
        return next((name for name, other in self.renamed.items() if other == exported), exported)

    def run(self, runtime: Any, feed: Feed) -> dict[str, Tensor]:
        """`runtime` has opened the file. The feed and the results have the names of the export."""
        return self.as_exported(_run(self.file, runtime, {self.own_name(name): x for name, x in feed.items()}))

    @cached_property
    def to_search(self) -> Path:
        """With just the model's outputs in their order, if it has them all and more."""
        wanted = [self.own_name(name) for name in self.export.model.outputs]
        has_others = wanted != self.file.outputs and set(wanted).issubset(self.file.outputs)
        return with_outputs(self.copy, wanted) if has_others else self.copy

    def renamed_in(self, child: OnnxFile) -> dict[str, str]:
        """`renamed` for a file that is made from this one. A new name is known by the nodes that it touches."""
        gone = {name: ends for name, ends in self.file.ends.items() if ends and name not in child.ends}
        added = {name: ends for name, ends in child.ends.items() if name not in self.file.ends}
        new = {name: old for name, ends in added.items() for old in gone if _are_same(gone[old], ends)}
        kept = {name: exported for name, exported in self.renamed.items() if name in child.ends}
        return kept | {name: self.renamed.get(old, old) for name, old in new.items()}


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
        if version is None and (parent := self._parent(source, copy, file, is_written)):
            kept = copy if isinstance(source, bytes) else self._copied(source)[1]
            name = "the model" if isinstance(source, bytes) else Path(source).name
            said = f"The file that {name} was made from is right on the same inputs."
            version = Version(parent.export, file, kept, parent, step_here("conversion", said))
            version.renamed = parent.renamed_in(file)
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

    def _parent(self, source: Any, copy: Path, file: OnnxFile, is_written: bool) -> Version | None:
        """Among the known files whose inputs and outputs this one has, the last used of the model that it is like."""
        path = None if isinstance(source, bytes) else Path(source).resolve()

        def may_be_parent(version: Version) -> bool:
            if path is None:  # nothing tells how old it is
                return not version.file.weights or _shares_weights(file, version.file)
            return is_written or path.stat().st_mtime > version.export.time - _CLOCK_SLACK

        def fits(version: Version) -> bool:
            model, renamed = version.export.model, version.renamed_in(file)
            inputs, outputs = ({renamed.get(name, name) for name in each} for each in (file.inputs, file.outputs))
            return inputs <= model.places.keys() and not outputs.isdisjoint(model.outputs)

        newer = [version for version in reversed(self.known.values()) if may_be_parent(version)]
        candidates = [version for version in newer if fits(version)]
        same_path = [version for version in newer if path in version.paths]
        if not candidates and same_path:
            raise Inconclusive(f"{path} no longer has the inputs and outputs that it was exported with.")
        if not (candidates or is_written) and any(_shares_weights(file, version.file) for version in newer):
            raise Inconclusive("it has the weights of an export, and other inputs or outputs than that model.")
        if len(exports := list(dict.fromkeys(each.export for each in candidates))) > 1:
            distances = {each: _distance(copy, file, each.model) for each in exports}
            candidates.sort(key=lambda each: (distances[each.export], -len(file.weights & each.file.weights)))
        return next(iter(candidates), None)

    def _copied(self, source: Any) -> tuple[OnnxFile, Path]:
        (folder := self.journal.new_file("onnx", "")).mkdir()
        with self.journal.storing(folder / "model.onnx") as copy:
            copy.write_bytes(source) if isinstance(source, bytes) else shutil.copyfile(source, copy)
        file = OnnxFile.read(copy if isinstance(source, bytes) else Path(source))
        for name in file.external:
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with self.journal.storing(target):
                shutil.copyfile(Path(source).parent / name, target)
        return file, copy


def _are_same(before: Sequence[End], after: Sequence[End]) -> bool:
    """A tool may have put a prefix before every name."""
    if len(before) != len(after):
        return False
    pairs = zip(before, after, strict=True)
    return all((old.op, old.place) == (new.op, new.place) and new.node.endswith(old.node) for old, new in pairs)


def _shares_weights(file: OnnxFile, parent: OnnxFile) -> bool:
    """Some by their names, or all behind one prefix."""
    first = min(parent.weights, default="")
    prefixes = (name.removesuffix(first) for name in file.weights if first and name.endswith(first))
    is_prefixed = any(all(prefix + name in file.weights for name in parent.weights) for prefix in prefixes)
    return is_prefixed or not file.weights.isdisjoint(parent.weights)


def _distance(path: Path, file: OnnxFile, model: ExportedModel) -> float:
    """The relative error of the file on the model's example. It is infinite if that cannot be measured."""
    with suppress(Exception), unobserved(), torch.random.fork_rng(gpus_in_use()):
        got = _run(file, RuntimeSession(str(path)), model.feed)
        expected = model.run(model.new_module(), model.feed, by_name=False)
        pairs = [(x.double(), got[name].double()) for name, x in expected.items() if name in got]
        error = sum(float((theirs - ours).norm() / ours.norm()) for ours, theirs in pairs if ours.any())
        return math.inf if math.isnan(error) else error
    return math.inf


def _run(file: OnnxFile, runtime: Any, feed: Feed) -> dict[str, Tensor]:
    given = {name: feed[name].to(each.dtype or feed[name].dtype) for name, each in file.inputs.items()}
    return dict(zip(file.outputs, runtime.run(given), strict=True))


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
