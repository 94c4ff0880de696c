"""Reading a suite: `[defaults]` and `[[hunt]]` tables whose keys are the command's flags."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trt_minimize.config.flags import HUNT_GROUPS, settings_from
from trt_minimize.config.keys import as_flags, keys_of, listed
from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.imports import function_source
from trt_minimize.frontend.sources import files_named
from trt_minimize.output import Guard
from trt_minimize.report.files import read_report
from trt_minimize.report.model import Report
from trt_minimize.settings import SUITE_VERSION, Settings, is_pickled

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = keys_of(HUNT_GROUPS)
_FILE_KEYS = ("model", "inputs", "baseline", "backend", "import", "imports", "task", "built")
_OWN_KEYS = ("name", "model", "inputs", "baseline", "route", "resources")
_HEAD_KEYS = ("version", "notes", "partial", "end")
_CUT_SHORT = "This capture has lost its end, so some of its graphs may be missing."


@dataclass(frozen=True)
class SuiteHunt:
    name: str
    model: str = ""
    inputs: tuple[Path, ...] = ()
    settings: Settings = field(default_factory=Settings)
    baseline: Report | None = None
    error: str | None = None  # why this hunt cannot run; the others still do
    files: tuple[Path, ...] = ()  # whatever its entry may name, which no output may replace
    resources: Mapping[str, float] = field(default_factory=dict)  # what its Ray task holds

    @property
    def arguments(self) -> tuple[str, list[Path] | None, Settings]:
        """The model, the inputs and the settings, as a hunt takes them."""
        return self.model, list(self.inputs) or None, self.settings

    def with_files(self, move: Callable[[str], str]) -> "SuiteHunt":
        """This hunt with `move` applied to the path of each file that it reads."""
        given = self.settings

        def code(spec: str) -> str:
            """A file among module names, as in `file.py:function`."""
            file = function_source(spec) or spec
            return move(file) + spec.removeprefix(file) if file.endswith((".py", ".pickle")) else spec

        settings = replace(
            given,
            backend=code(given.backend),
            task=code(given.task) if isinstance(given.task, str) else given.task,
            built=given.built and Path(move(str(given.built))),
            built_parts={part: Path(move(str(path))) for part, path in given.built_parts.items()},
            imports=tuple(map(code, given.imports)),
            metrics={code(name): limit for name, limit in given.metrics.items()},
            options={key: {"pickle": code(x["pickle"])} if is_pickled(x) else x for key, x in given.options.items()},
        )
        is_function = ":" in self.model and function_source(move(self.model))
        model, inputs = code(self.model) if is_function else move(self.model), (move(str(x)) for x in self.inputs)
        return replace(self, model=model, inputs=tuple(map(Path, inputs)), settings=settings)


@dataclass(frozen=True)
class Listing:
    hunts: list[SuiteHunt]
    notes: list[str]
    partial: bool  # it comes from a script, and holds only part of what that compiled


def read_suite(path: Path) -> Listing:
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, and TOML must be UTF-8.\nSave it again as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a TOML file: {error}.") from error
    if data.get("version", 1) not in range(1, SUITE_VERSION + 1):
        raise InputError(f"{path} has version {data['version']!r}, and this trt-minimize reads up to {SUITE_VERSION}.")
    for key in data.keys() - {"defaults", "hunt", *_HEAD_KEYS}:
        raise unknown(f"table in {path}", key, ("defaults", "hunt"))
    defaults, hunts = data.get("defaults", {}), data.get("hunt", [])
    is_cut_short = data.get("version") == SUITE_VERSION and "end" not in data
    is_partial = bool(data.get("partial")) or is_cut_short
    are_tables = isinstance(hunts, list) and all(isinstance(table, dict) for table in (defaults, *hunts))
    if not (are_tables and (hunts or is_partial)):
        raise InputError(f"{path} needs one or more [[hunt]] tables, and may have one [defaults] table.")
    defaults = _canonical(defaults)

    found: dict[str, SuiteHunt] = {}
    for number, table in enumerate(hunts, 1):
        given = str(table.get("name") or table.get("model") or f"hunt {number}")
        names = itertools.chain([given], (f"{given} ({copy})" for copy in itertools.count(2)))
        name = next(name for name in names if name not in found)  # baselines find a hunt by its name
        try:
            hunt = _hunt_of(name, defaults, _canonical(table), path.parent)
        except (OSError, ValueError) as error:  # `InputError`, or a path that no system takes
            hunt = SuiteHunt(name, error=str(error))
        named = (value for key, value in (*defaults.items(), *table.items()) if key in _FILE_KEYS)
        values = (list(value.values()) if isinstance(value, dict) else value for value in named)
        words = (word for value in values for word in listed(value) if isinstance(word, str))
        named_files = (path.parent / (function_source(word) or word) for word in words)
        implied = map(Path, filter(None, files_named(hunt.model or None, (), hunt.settings)))
        found[name] = replace(hunt, files=(*named_files, *implied))
    notes = [*map(str, listed(data.get("notes", []))), *([_CUT_SHORT] if is_cut_short else [])]
    return Listing(list(found.values()), notes, is_partial)


def write_capture(path: Path, hunts: Sequence[Mapping[str, Any]], notes: Sequence[str], partial: bool) -> None:
    """The last table shows a reader that the file is whole."""
    import tomli_w

    head = tomli_w.dumps({"version": SUITE_VERSION, "notes": notes, "partial": partial})
    tables = ("[[hunt]]\n" + tomli_w.dumps({"hunt": hunt}).removeprefix("[hunt]\n") for hunt in hunts)
    Guard().write("--save", path, "\n".join([head, *tables, "[end]\n"]))


def _canonical(table: dict[str, Any]) -> dict[str, Any]:
    """The table under the names that the flags have in `Settings`."""
    found = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _KEYS and name not in _OWN_KEYS:
            raise unknown("key", key, [*_KEYS, *_OWN_KEYS])
        found[str(_KEYS[name].name) if name in _KEYS else name] = value
    return found


def _hunt_of(name: str, defaults: dict[str, Any], own: dict[str, Any], folder: Path) -> SuiteHunt:
    table = defaults | own
    if not isinstance(model := table.get("model"), str):
        raise InputError('this hunt has no model. Add model = "model.pt2".')
    given = {key: value for key, value in table.items() if key in _KEYS and key != "options"}
    flags = as_flags(given, *({"options": each.get("options", {})} for each in (defaults, own)))
    flags |= {key: table.get(key) for key in ("route", "baseline")}
    flags |= {key: folder / flags[key] for key in ("save_fix", "repro") if flags[key]}
    earlier = read_report(folder / str(table["baseline"])) if "baseline" in table else None
    if not isinstance(earlier, Report | None):
        raise InputError(f"{table['baseline']} is the report of a suite. Pass it to the command as --baseline.")
    settings = settings_from(flags, model, folder)
    resources = table.get("resources", {})
    if not isinstance(resources, dict) or not all(type(n) in (int, float) and n >= 0 for n in resources.values()):
        raise InputError(f"resources must be a table of amounts, such as {{GPU = 1, CPU = 8}}, not {resources!r}.")
    inputs = tuple(Path(str(item)) for item in listed(table.get("inputs", [])))
    return SuiteHunt(name, model, inputs, settings, earlier, resources=resources).with_files(
        lambda path: str(folder / path)
    )
