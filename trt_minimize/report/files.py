"""Reading and writing reports. The JSON Schema and the reader both follow from the dataclasses."""

import dataclasses
import json
import math
import os
import tempfile
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast

from trt_minimize.errors import InputError
from trt_minimize.report.model import SCHEMA_VERSION, Report, Suite

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", dict: "object"}
_REQUIRED = {Report: ("schema_version", "verdict", "complete", "culprits"), Suite: ("schema_version", "hunts")}
_hints: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)


def to_json(result: Report | Suite) -> str:
    return json.dumps(dataclasses.asdict(result), indent=1, allow_nan=False) + "\n"


def read_report(path: Path) -> Report | Suite:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON report: {error}.") from error
    version = data.get("schema_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise InputError(
            f"{path} has schema version {version}, and this trt-minimize reads up to {SCHEMA_VERSION}.\n"
            "Upgrade trt-minimize to open it."
        )
    try:
        return cast(Report | Suite, parse(Suite if version and "hunts" in data else Report, data, "the file"))
    except InputError as error:
        raise InputError(f"{path} is not a trt-minimize report: {error}") from None


def parse(kind: Any, data: Any, where: str) -> Any:
    """`data` as the type `kind`. Unknown keys are ignored: a later release may add some to the same version."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if data is None else parse(arguments[0], data, where)
    if origin is list and isinstance(data, list):
        return [parse(arguments[0], item, f"{where}[{at}]") for at, item in enumerate(data)]
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        if missing := [name for name in _required(kind) if name not in data]:
            raise InputError(f"{where} has no {missing[0]!r}.")
        return kind(**{name: parse(hint, data[name], name) for name, hint in _hints(kind).items() if name in data})  # type: ignore[operator]
    if kind is float and type(data) in (int, float) and math.isfinite(data):
        return float(data)
    if data in arguments if origin is Literal else kind is not float and type(data) is (origin or kind):
        return data
    raise InputError(f"{where} cannot be {json.dumps(data, default=repr)[:40]}.")


def schema() -> dict[str, Any]:
    """What schema.json holds; `make schema` writes it."""
    definitions: dict[str, Any] = {}

    def describe(kind: Any) -> dict[str, Any]:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is Literal:
            return {"enum": list(arguments)}
        if origin in (typing.Union, types.UnionType):
            return {"anyOf": list(map(describe, arguments))}
        if origin is list:
            return {"type": "array", "items": describe(arguments[0])}
        if not dataclasses.is_dataclass(kind):
            return {"type": _JSON_TYPES[origin or kind]}
        assert isinstance(kind, type)
        properties = {name: describe(hint) for name, hint in _hints(kind).items()}
        definitions[kind.__name__] = {"type": "object", "properties": properties, "required": _required(kind)}
        return {"$ref": f"#/$defs/{kind.__name__}"}

    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "trt-minimize report"}
    return head | describe(Report | Suite) | {"$defs": definitions}


def _required(kind: Any) -> list[str]:
    fields = dataclasses.fields(kind)
    return list(_REQUIRED.get(kind, ())) or [f.name for f in fields if f.default is f.default_factory]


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


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    data = text.encode(errors="backslashreplace")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".trt-minimize-{os.getpid()}.tmp")
    try:
        if _is_device(path):
            path.write_bytes(data)
            return
        draft.write_bytes(data)
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise InputError(f"cannot write {path}: {error.strerror}.") from error


def _is_device(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and not replaced."""
    return path.exists() and not path.is_file()
