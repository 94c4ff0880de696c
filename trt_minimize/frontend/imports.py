"""Importing the user's code, by module name or by file. Imports no torch."""

import importlib
import importlib.util
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from trt_minimize.errors import InputError, summarize, unknown

_added: set[Path] = set()  # the folders that we have put on `sys.path`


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


def load_pickle(path: str) -> Any:
    """A backend or an option that a script defined."""
    try:
        return pickle.loads(Path(path).read_bytes())
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be loaded: {summarize(error)}\nIt may be damaged, or need the script's Python and modules."
        ) from error


def function_source(spec: str) -> str | None:
    """The module or file of `module:function`; None if `spec` is a path or a plain name."""
    return spec.rpartition(":")[0] if ":" in spec and not os.path.exists(spec) else None  # noqa: PTH110


def absolute(spec: str) -> str:
    """`file.py` or `file.py:function` as it is named from any folder. A module's name stays as it is."""
    file, suffix, function = spec.rpartition(".py")
    return f"{Path(file + suffix).resolve()}{function}" if suffix and function[:1] in ("", ":") else spec


def _import_name(name: str) -> ModuleType:
    use_working_folder()
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"cannot import {path}: there is no such file.")
    _extend_path(path.parent)
    # Pickles name a class by its file's stem. Another module may have that name already, and must keep it.
    for name in (path.stem, f"{path.stem}@{path.parent}"):
        if name not in sys.modules:
            break
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == path:
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def use_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()


def _extend_path(folder: Path) -> None:
    """Let modules in `folder` be found: after the installed ones, and before those of an earlier folder of ours.

    Two hunts of a suite may each have a `model.py`. The later one must not be given the earlier one's.
    """
    for name, module in list(sys.modules.items()) if _added - {folder} else ():
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        is_ours = isinstance(file, str) and any(file.startswith(str(other / top)) for other in _added - {folder})
        if is_ours and ((folder / f"{top}.py").exists() or (folder / top / "__init__.py").exists()):
            del sys.modules[name]
    if folder in _added or str(folder) not in sys.path:
        _added.add(folder)
        sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
        at = next((at for at, entry in enumerate(sys.path) if Path(entry) in _added), len(sys.path))
        sys.path.insert(at, str(folder))
    importlib.invalidate_caches()
