"""The data files that a plug-in or an --import module reads, which a reproducer needs beside it."""

import inspect
import itertools
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_DEPTH = 5  # calls between the user's code and `open`: enough for `torch.load`, and too few for a compiler's own files
_LIST = "files-read"
_watched: dict[Path, Path] = {}  # a source -> the list that its reads go into


def watch_reads(sources: Sequence[Path], folder: Path) -> None:
    """From now on, list in `folder` what the code in `sources` reads in this process."""
    _watched.clear()
    _watched.update(dict.fromkeys(sources, folder / _LIST))
    if sources:
        _install()


def files_read(folder: Path) -> list[Path]:
    """By any process that lists them in `folder`, as the code named them."""
    names = (folder / _LIST).read_bytes().split(b"\0")[:-1] if (folder / _LIST).exists() else []
    return [Path(os.fsdecode(name)) for name in dict.fromkeys(names)]


@cache
def _install() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    name, frames = os.fsencode(arguments[0]), traceback.walk_stack(inspect.currentframe())
    callers = [frame.f_code.co_filename for frame, _ in itertools.islice(frames, 1, 1 + _DEPTH)]
    for source, listing in list(_watched.items()) if not name.endswith((b".py", b".pyc")) else ():
        if any(_is_in(source, file) for file in callers):
            with suppress(OSError), listing.open("ab") as file:  # the hunt may have ended
                file.write(name + b"\0")


@cache
def _is_in(source: Path, file: str) -> bool:
    return Path(file).resolve().is_relative_to(source)
