"""The files that hold the code of a module of the user's, and of the modules of theirs that it imports."""

import ast
import importlib.machinery
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from trt_minimize.frontend.imports import function_source
from trt_minimize.settings import Settings, is_pickled

_CODE = (".py", ".so", ".pyd")


def own_sources(specs: Iterable[str]) -> list[Path]:
    """Each is a single file or a whole package. `specs` are dotted names or .py files. Nothing is imported."""
    found: dict[Path, None] = {}
    pending = [Path(spec).resolve() if spec.endswith(".py") else _locate(spec, Path.cwd()) for spec in specs]
    while pending:
        if (source := pending.pop()) and source not in found and not is_installed(source):
            found[source] = None
            pending += (_locate(name, source.parent) for file in code_files(source) for name in _imported(file))
    return sorted(found)


def backend_sources(settings: Settings) -> list[Path]:
    """The user's own code that a build runs: the plug-in and the --import modules."""
    return own_sources([*settings.imports, *filter(None, [function_source(settings.backend)])])


def code_files(source: Path) -> list[Path]:
    return sorted(file for file in source.rglob("*") if file.suffix in _CODE) if source.is_dir() else [source]


def is_installed(path: Path) -> bool:
    """Whether it is a part of Python, of an installed distribution or of this package."""
    folders = (*sysconfig.get_paths().values(), str(Path(__file__).parents[1]))
    has_metadata = any(path.parent.glob(f"{path.stem}*.dist-info"))
    return has_metadata or "site-packages" in path.parts or any(path.is_relative_to(Path(f).resolve()) for f in folders)


def _locate(name: str, beside: Path) -> Path | None:
    spec = importlib.machinery.PathFinder.find_spec(top := name.partition(".")[0], [*sys.path, str(beside)])
    if spec is None and (file := getattr(sys.modules.get(top), "__file__", None)):  # as an editable install is found
        return Path(file).resolve().parent if file.endswith("__init__.py") else Path(file).resolve()
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place).resolve() if place else None


def _imported(file: Path) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


def files_named(model: object, inputs: Iterable[Path], settings: Settings) -> list[str | Path]:
    """The files that a hunt is told to read. A captured graph has its weights in files beside it."""
    path = Path(model) if isinstance(model, str | Path) else None
    weights = path.parent.glob("weight-*.pt") if path and settings.route else ()
    options = (each["pickle"] for each in settings.options.values() if is_pickled(each))
    return [path or "", *inputs, settings.backend, *settings.built_files, *weights, *options]
