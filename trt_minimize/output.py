"""The one way in which a user's file is written, and the guard that keeps it off the files that are read."""

import os
import shutil
import sys
import tempfile
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from trt_minimize.errors import InputError
from trt_minimize.frontend.formats import may_be_sample, samples_in

_INPUT = "an input of this command"
_listeners: list[list[Any]] = []


class Guard:
    """It knows what a command reads and what it will write, so that a clash is refused before the work."""

    def __init__(self) -> None:
        self._read: dict[Hashable, str] = {}
        self._claimed: dict[Hashable, str] = {}
        self._sample_folders: set[Path] = set()
        self._own_folders: dict[Path, str] = {}

    def protect(self, sources: Iterable[str | Path], what: str = _INPUT) -> None:
        """A folder stands for the samples in it."""
        for path in (Path(each) for each in sources if str(each) and "\0" not in str(each)):
            if os.path.isdir(path):  # noqa: PTH112
                self._sample_folders.add(path.resolve())
                self.protect(samples_in(path), what)
            elif os.path.isfile(path):  # noqa: PTH113
                self._read[key := _identity(path)] = what
                if flag := self._claimed.get(key):
                    raise InputError(f"{flag} {path} would overwrite {what}.")

    @contextmanager
    def protecting_reads(self) -> Iterator[None]:
        """Protects each file that is opened for reading meanwhile, such as the weights that a model's code loads."""
        _listen()
        _listeners.append(opened := list[Any]())
        try:
            yield
        finally:
            _listeners[:] = (each for each in _listeners if each is not opened)
            self.protect(filter(os.path.isfile, set(opened)), "a file that the model's code reads")

    def claim(self, flag: str, path: Path) -> None:
        """Raises `InputError` unless `write` will take this path, and no other output has it."""
        self.check(flag, path)
        folder = next((owner for place, owner in self._own_folders.items() if path.resolve().is_relative_to(place)), "")
        if (other := folder or self._claimed.setdefault(_identity(path), flag)) != flag:
            raise InputError(f"{flag} {path} would overwrite the output of {other}.")

    def claim_folder(self, flag: str, path: Path) -> None:
        """For an output that chooses the names in a folder, which nothing else may then go into."""
        check_writable(path, folder=True)
        self._own_folders[path.resolve()] = flag

    def write(self, flag: str, path: Path, content: str | bytes | Path) -> None:
        """A reader sees the old file or the new one, never a part. A link stays a link, and the mode stays."""
        self.check(flag, path)
        target = Path(os.path.realpath(path))
        draft = path if _is_device(path) else target.with_name(f".trt-minimize-{os.getpid()}.tmp")
        try:
            with draft.open("wb") as file:
                with suppress(FileNotFoundError, PermissionError):
                    shutil.copymode(target, draft)
                if isinstance(content, Path):
                    with content.open("rb") as source:
                        shutil.copyfileobj(source, file)
                else:
                    file.write(content if isinstance(content, bytes) else content.encode(errors="backslashreplace"))
            if draft is not path:
                draft.replace(target)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from error
        finally:
            if draft is not path:
                with suppress(OSError):
                    draft.unlink()

    def check(self, flag: str, path: Path) -> None:
        check_writable(path)
        target = path.resolve()
        is_code = target.suffix == ".py" and target.is_file()  # which of them get imported is known only too late
        if what := self._read.get(_identity(path), "Python source" if is_code else ""):
            raise InputError(f"{flag} {path} would overwrite {what}.")
        if may_be_sample(path) and target.parent in self._sample_folders:
            raise InputError(f"{flag} {path} would be taken for a sample in the next hunt of that folder.")


def check_writable(path: Path, *, folder: bool = False) -> None:
    """Refuse a path before the hunt, so that no result is lost after it."""
    try:
        target = Path(os.path.realpath(path))
        parent = next(each for each in (target, *target.parents) if each.exists()) if folder else target.parent
        if not folder and target.is_dir():
            raise InputError(f"cannot write {path}: it is a folder.")
        if folder or not _is_device(path):
            with tempfile.TemporaryFile(dir=parent):
                pass
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error


def _identity(path: Path) -> Hashable:
    """Equal for two names of one file, as links and a file system that ignores case give them."""
    try:
        return (status := path.stat()).st_dev, status.st_ino
    except OSError:
        return os.path.realpath(path)


def _is_device(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


@cache
def _listen() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "open" and not (isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_RDWR))
        for opened in _listeners if is_read else ():
            opened.append(os.fsdecode(arguments[0]))

    sys.addaudithook(note)
