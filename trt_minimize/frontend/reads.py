"""The data files that a plug-in reads. A cached outcome depends on them, and a reproducer needs them."""

import inspect
import itertools
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

_DEPTH = 5  # calls between the plug-in and `open`: enough for `torch.load`, and too few for a compiler's own files
_found: dict[tuple[Path, ...], set[Path]] = defaultdict(set)  # it lasts, since a module is imported only once
_watched: list[tuple[Path, ...]] = []


@contextmanager
def noting_reads(sources: Sequence[Path]) -> Iterator[set[Path]]:
    """Gives the files that the code in `sources` has opened for reading in any such block, as it named them."""
    if sources:
        _install()
    _watched.append(key := tuple(sources))
    try:
        yield _found[key]
    finally:
        _watched.pop()


@cache
def _install() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _watched or isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    path, sources = Path(os.fsdecode(arguments[0])), _watched[-1]
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), 1, 1 + _DEPTH)
    callers = (Path(frame.f_code.co_filename).resolve() for frame, _ in frames)
    if path.suffix not in (".py", ".pyc") and any(file.is_relative_to(each) for file in callers for each in sources):
        _found[sources].add(path)
