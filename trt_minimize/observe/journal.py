"""What was observed, as files in one folder. They are always current, so a process that dies loses nothing.

Imports no torch.
"""

import errno
import itertools
import os
import pickle
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trt_minimize.errors import Inconclusive, InputError, no_room, summarize
from trt_minimize.outcome import Gap, Outcome
from trt_minimize.registry import describe
from trt_minimize.report.model import Stage
from trt_minimize.settings import MAX_CALLS, MAX_MIB, Settings, is_pickled

VARIABLE = "TRT_MINIMIZE_JOURNAL"  # tells a new process the folder
Id = tuple[int, int]  # a time and a process
_ROOM_FOR_RECORDS = 2**18  # bytes
_LOST = "lost.txt"  # an empty file, which a full disk still takes
_numbers = itertools.count(1)


def new_id() -> Id:
    return time.time_ns(), os.getpid()


@dataclass(frozen=True)
class Step:
    """Something that the script did with a build, and where."""

    stage: Stage
    source: str = ""
    code: str = ""
    detail: str = ""
    advice: str = ""  # in place of the usual one for its stage
    options: tuple[str, ...] = ()  # those that are at fault


@dataclass(frozen=True)
class Miss:
    """A real call that went wrong."""

    call: int
    outcome: Outcome
    sample: str | None = None  # the file of its inputs
    step: Step | None = None  # what may be at fault, if a fresh build is right
    proven: bool = False  # the call itself has shown that `step` is at fault, and no node

    @property
    def sample_name(self) -> str:
        return Path(self.sample or f"call-{max(self.call, 1)}.pt").name


@dataclass(frozen=True)
class BuildRequest:
    """What the script asked of a compiler."""

    label: str
    route: str
    backend: str
    options: dict[str, Any]  # as a suite holds them
    device: str
    id: Id = field(default_factory=new_id)

    def settings(self, flags: Settings, folder: Path) -> Settings:
        """Those of a hunt of this build."""
        device = flags.device or ("cpu" if self.device == "cpu" and not describe(self.backend).needs_gpu else None)
        options = {
            key: {"pickle": str(folder / x["pickle"])} if is_pickled(x) else x for key, x in self.options.items()
        }
        backend = str(folder / self.backend) if self.backend.endswith(".pickle") else self.backend
        return replace(flags, backend=backend, options=options, route=self.route, device=device, profile={})


@dataclass
class Record:
    """The calls that one process made of one build, with one set of weights."""

    build: BuildRequest
    model: str | None = None  # the file of its graph, if that could be saved
    example: str | None = None  # the file of the inputs with which the script exported a module
    built: str | None = None  # the ONNX file whose calls these are, if a step of the script has made it of another
    imports: list[str] = field(default_factory=list)
    step: Step | None = None  # how it came from `parent`
    parent: Id | None = None
    id: Id = field(default_factory=new_id)

    samples: list[str] = field(default_factory=list)
    running: bool = False  # a build or a call has begun, and has not ended
    judged: int = 0
    worst: Gap | None = None  # of the calls that matched
    misses: list[Miss] = field(default_factory=list)  # the first ones, and each that was worse than all before it
    missed: int = 0
    proven: int = 0  # the misses whose cause was known at once, which `missed` does not count
    means: dict[str, Gap] = field(default_factory=dict)  # of each of the user's metrics
    by_graph: int = 0  # the calls for which the reference was a graph, and not the function that was compiled
    lowered: bool = True
    in_pytorch: list[str] = field(default_factory=list)
    nodes: int = 0
    needs_script: bool = False  # it was built with passes, converters or ops that only this process has
    refusal: BaseException | None = None  # why the flags cannot build it
    notes: list[str] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)

    def sibling(self, step: Step | None = None, new_build: bool = False) -> "Record":
        """A record with no calls yet, of the same build or of one that `step` makes of it."""
        shared = ("example", "built", "imports", "lowered", "in_pytorch", "nodes", "needs_script", "environment")
        build = replace(self.build, id=new_id()) if new_build else self.build
        record = Record(build, None if new_build else self.model, **{name: getattr(self, name) for name in shared})
        record.step, record.parent = (step, self.id) if step else (self.step, self.parent)
        return record

    @property
    def inputs(self) -> list[str]:
        """The files of the calls that a hunt makes."""
        return [self.example, *self.samples] if self.example else self.samples

    @property
    def is_unused(self) -> bool:
        """Whether it has nothing to tell, as that of a copy which the script never calls."""
        return not any((self.judged, self.misses, self.refusal, self.running))

    @property
    def failed(self) -> bool:
        """A metric that holds on average holds."""
        holding = {name for name, mean in self.means.items() if mean.ok}
        return any(miss.proven or not (miss.outcome.gap and miss.outcome.gap.metric in holding) for miss in self.misses)


@dataclass
class Journal:
    folder: Path
    settings: Settings  # the flags
    chose_backend: bool = False  # `settings.backend` is no mere default
    keeps_all: bool = False  # calls that match are wanted too, with whatever weights they need
    max_calls: int = MAX_CALLS  # that match, and as many that do not, for each record
    max_bytes: int = MAX_MIB * 2**20  # of the inputs that a process keeps
    judges_functions: bool = True  # and not only the graphs that `torch.compile` makes of them
    owner: int | None = None  # the process of `run`, for which a script that went wrong waits when it has ended
    spent: int = 0
    _has_missed: bool = False

    @property
    def overrides(self) -> bool:
        """Whether the flags ask for another build than the script's."""
        settings = self.settings
        return self.chose_backend or any(
            (settings.precision, settings.options, settings.cuda_graphs, settings.experimental_rt)
        )

    def new_file(self, kind: str, suffix: str) -> Path:
        return self.folder / f"{kind}-{os.getpid()}-{next(_numbers)}{suffix}"

    @contextmanager
    def storing(self, path: Path) -> Iterator[Path]:
        """For a large file. Raises `OSError` unless it leaves room for the records, which hold the verdicts."""
        try:
            yield path
            if shutil.disk_usage(self.folder).free < _ROOM_FOR_RECORDS:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def write_file(self, name: str, content: bytes) -> None:
        """Another process never sees a part of it."""
        (draft := self.folder / f"{os.getpid()}-{threading.get_ident()}.draft").write_bytes(content)
        draft.replace(self.folder / name)

    def put(self, name: str, value: Any) -> None:
        self.write_file(f"{name}.entry", pickle.dumps(value))

    def take(self, name: str) -> Any:
        """What was `put` under that name, once; else None."""
        with suppress(FileNotFoundError):
            value = pickle.loads((path := self.folder / f"{name}.entry").read_bytes())
            path.unlink()
            return value
        return None

    def write(self, record: Record) -> None:
        self.put("record-{}-{}".format(*record.id), record)
        if record.misses and not self._has_missed:
            self._has_missed = True
            self.put("missed", True)

    def erase(self, record: Record) -> None:
        self.take("record-{}-{}".format(*record.id))

    def records(self) -> list[Record]:
        found: list[Record] = [pickle.loads(path.read_bytes()) for path in self.folder.glob("record-*.entry")]
        return sorted(found, key=lambda record: (record.build.id, record.id))

    def note(self, text: str) -> None:
        self._append("notes.txt", text)

    def unjudged(self, text: str) -> None:
        """Say that something was compiled and not compared, which rules out a pass."""
        try:
            self._append("unjudged.txt", text)
        except OSError:
            with suppress(OSError):
                (self.folder / _LOST).touch()

    def notes(self) -> tuple[list[str], list[str]]:
        """What `unjudged` was told, and what `note` was."""
        lost = ["Some calls were not judged, since TMPDIR is full."] if (self.folder / _LOST).exists() else []
        return self._lines("unjudged.txt") + lost, self._lines("notes.txt")

    @contextmanager
    def guarding(self, label: str, needed: bool = True) -> Iterator[None]:
        """What cannot be observed must not stop the script. Unless it is `needed`, the calls are still judged."""
        try:
            yield
        except Exception as error:
            with suppress(OSError):
                cause = (
                    str(error)
                    if isinstance(error, InputError | Inconclusive)
                    else no_room(error) or summarize(error, 200)
                )
                if needed:
                    self.unjudged(f"Part of {label} was not judged: {cause}")
                else:
                    self.note(f"A graph of {label} could not be saved: {cause}")

    def clear_notes(self) -> None:
        for path in self.folder.glob("*.txt"):
            path.unlink()

    def clear(self) -> None:
        """Leave only the graphs and their inputs."""
        for pattern in ("*.entry", "*.draft", "*.txt"):
            for path in self.folder.glob(pattern):
                path.unlink()
        for folder in self.folder.glob("onnx-*"):
            shutil.rmtree(folder)

    def _append(self, name: str, text: str) -> None:
        if (line := " ".join(text.split())) not in self._lines(name):
            with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(line, file=file)

    def _lines(self, name: str) -> list[str]:
        path = self.folder / name
        return list(dict.fromkeys(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []
