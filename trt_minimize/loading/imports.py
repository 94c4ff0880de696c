"""Importing the user's code, by module name or by file. Imports no torch."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from trt_minimize.errors import InputError, summarize, unknown


def import_module(spec: str) -> ModuleType:
    """Import a dotted name, found as `python -m` would find it, or a .py file, under its stem."""
    try:
        return _import_file(Path(spec).resolve()) if spec.endswith(".py") else _import_name(spec)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {spec}: {summarize(error)}") from error


def find_function(spec: str) -> Callable[..., Any]:
    """The callable that `module:function` or `file.py:function` names."""
    where, _, name = spec.rpartition(":")
    found: Any = import_module(where)
    for part in name.split("."):
        if not hasattr(found, part):
            raise unknown(f"function in {where}", part, (key for key in dir(found) if not key.startswith("__")))
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{spec} is a {type(found).__name__}, not a function.")
    return found  # type: ignore[no-any-return]


def _import_name(name: str) -> ModuleType:
    extend_path(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"cannot import {path}: there is no such file.")
    # Pickles name a class by its file's stem. Another module may have that name already, and must keep it.
    for name in (path.stem, f"{path.stem}@{path.parent}"):
        if name not in sys.modules:
            break
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == path:
            return sys.modules[name]
    extend_path(path.parent)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def extend_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
