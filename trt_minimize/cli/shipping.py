"""Which files of a suite's folder go to a Ray cluster."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_NEVER = (".git", ".venv", "__pycache__")


@contextmanager
def shipped_copy(folder: Path, named: Iterable[Path]) -> Iterator[Path]:
    """A folder of links: to the files that git does not ignore, and to those that the suite names, as models are."""
    folder = _absolute(folder)
    parents = [each for each in folder.parents if any((top / ".git").exists() for top in (each, *each.parents))]
    files = set(_not_ignored(folder, [(each, _patterns(each)) for each in parents]))
    for path in (path for path in map(_absolute, named) if path.is_relative_to(folder)):
        files.update(path.rglob("*") if path.is_dir() else [path])
    with tempfile.TemporaryDirectory(prefix="trt-minimize-") as name:
        for file in filter(os.path.isfile, files):
            (link := Path(name, file.relative_to(folder))).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        yield Path(name)


def _not_ignored(folder: Path, outer: list[tuple[Path, Any]]) -> Iterator[Path]:
    rules = [*outer, (folder, _patterns(folder))]
    for path in (path for path in folder.iterdir() if path.name not in _NEVER):
        end = "/" if path.is_dir() else ""
        if not any(patterns.match_file(path.relative_to(base).as_posix() + end) for base, patterns in rules):
            yield from _not_ignored(path, rules) if path.is_dir() else [path]


def _patterns(folder: Path) -> Any:
    import pathspec

    files = filter(Path.is_file, (folder / ".gitignore", folder / ".rayignore"))
    lines = [line for file in files for line in file.read_text("utf-8-sig", "replace").splitlines()]
    return pathspec.GitIgnoreSpec.from_lines(lines)


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))
