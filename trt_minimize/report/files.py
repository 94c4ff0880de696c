"""Reading and writing reports. msgspec derives the reader and the JSON Schema from the dataclasses."""

import dataclasses
import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_minimize.errors import InputError
from trt_minimize.report.model import SCHEMA_VERSION, Report, Suite

PRIVATE = ".private"
# Reports are filled in as a hunt goes, so their fields have defaults. A file must have these all the same.
_REQUIRED = {Report: ["schema_version", "verdict", "complete", "culprits"], Suite: ["schema_version", "hunts"]}


def to_json(result: Report | Suite) -> str:
    text = json.dumps(dataclasses.asdict(result), indent=1, allow_nan=False)
    return text.replace("##", "#\\u0023") + "\n"  # on stdout, a CI system could take "##[" for a command


def read_report(path: Path) -> Report | Suite:
    """Unknown keys are ignored: a later release may add some to the same version."""
    import msgspec  # only here and in `schema`: a hunt that reads no report does not pay for it

    try:
        data = json.loads(path.read_bytes(), parse_constant=str)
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
    kind: Any = Suite if version and "hunts" in data else Report
    try:
        result: Report | Suite = msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a trt-minimize report: {error}.") from None
    reports = [entry["report"] for entry in data["hunts"] if entry.get("report")] if kind is Suite else [data]
    for key in (key for report in reports for key in _REQUIRED[Report] if key not in report):
        raise InputError(f"{path} is not a trt-minimize report: it has no {key!r}.")
    return result


def schema() -> dict[str, Any]:
    """What schema.json holds; `make schema` writes it."""
    import msgspec

    kinds, definitions = msgspec.json.schema_components(list(_REQUIRED))
    for kind, keys in _REQUIRED.items():
        definitions[kind.__name__]["required"] = keys
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "trt-minimize report"}
    return head | {"anyOf": list(kinds), "$defs": definitions}


def new_folder(root: Path, name: str) -> Path:
    """An earlier one may have been edited, so none is overwritten."""
    root.mkdir(parents=True, exist_ok=True)
    for copy in itertools.count(1):
        with suppress(FileExistsError):
            folder = root / (name if copy == 1 else f"{name}.{copy}")
            if not private_folder(folder).exists():
                folder.mkdir()
                break
    return folder


def private_folder(folder: Path) -> Path:
    """Where the real weights and activations of the reproducer in `folder` lie, so that they are not sent with it."""
    return folder.with_name(folder.name + PRIVATE)
