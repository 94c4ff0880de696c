"""The flags, in the groups that `--help` shows. A suite file's keys are the same flags."""

import ast
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from trt_minimize.errors import InputError
from trt_minimize.executor.memory import UNLIMITED, Memory
from trt_minimize.frontend.formats import Built, is_onnx, recognise_built
from trt_minimize.output import check_writable
from trt_minimize.registry import DEFAULT, DEFAULT_FOR_ONNX
from trt_minimize.search.module_tree import is_at_or_inside, is_inside
from trt_minimize.settings import (
    CUDA_GRAPH_MODES,
    HOLDOUT,
    LEAST_FOR_HOLDOUT,
    LEVELS,
    PRECISIONS,
    REFERENCES,
    STRATEGIES,
    Profile,
    Settings,
)

PATH = click.Path(path_type=Path, readable=False)
_SECONDS = click.FloatRange(0, 1e8, min_open=True)


def _options(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            options[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # A word would be true, whatever it says.
            options[key] = {"true": True, "false": False}.get(text.lower(), text)
    return options


def _profile(_: click.Context, __: click.Parameter, specs: tuple[str, ...]) -> Profile:
    profile = {}
    for spec in specs:
        name, _equals, shapes = spec.partition("=")
        if not re.fullmatch(r"(\d+(x\d+)*,){2}\d+(x\d+)*", shapes):
            raise click.BadParameter(f"{spec!r} is not INPUT=MIN,OPT,MAX, such as x=1x3x32x32,4x3x32x32,8x3x32x32.")
        low, opt, high = (tuple(map(int, shape.split("x"))) for shape in shapes.split(","))
        is_ordered = all(0 < a <= b <= c for a, b, c in zip(low, opt, high, strict=False))
        if not (len(low) == len(opt) == len(high) and is_ordered):
            raise click.BadParameter(f"{spec!r} needs three shapes of one rank, with 0 < MIN <= OPT <= MAX.")
        profile[name] = low, opt, high
    return profile


def _metrics(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, float]:
    try:
        return {name: float(limit) for name, limit in (pair.rsplit("=", 1) for pair in pairs)}
    except ValueError:
        raise click.BadParameter("give NAME=LIMIT, such as top1=0.99.") from None


def _memory(_: click.Context, __: click.Parameter, text: str | None) -> Memory:
    try:
        return UNLIMITED if text is None else Memory.parse(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a size with its unit, such as 24G or host=32G,gpu=16G.") from None


def _flag(names: str, text: str, **details: Any) -> click.Option:
    if not details.keys() & {"type", "metavar"}:  # to click, `is_flag=False` would make the value optional
        details["is_flag"] = True
    return click.Option(names.split(), help=text, **details)


GROUPS = {
    "Lowering": [
        _flag(
            "--backend",
            "tensorrt (default), onnx-tensorrt, onnxruntime, eager, nvfuser, a torch.compile one, or module:function.",
            metavar="NAME",
        ),
        _flag(
            "--built",
            "Judge this .onnx, engine or compiled module; repeatable for modules.",
            metavar="[MODULE=]FILE",
            multiple=True,
        ),
        _flag("--experimental-rt", "Use Torch-TensorRT's C++ runtime."),
        _flag(
            "--precision",
            "Cast the model, and compare with it in fp32. auto finds the fastest that meets --metric.",
            type=click.Choice(PRECISIONS),
        ),
        _flag(
            "--option options", "A compile option; repeatable.", metavar="KEY=VALUE", multiple=True, callback=_options
        ),
        _flag(
            "--profile",
            "Shapes for a dynamic input, as 1x8,4x8,16x8.",
            metavar="INPUT=MIN,OPT,MAX",
            multiple=True,
            callback=_profile,
        ),
        _flag("--sweep", "Also try the ends of each dynamic range, and sizes between."),
        _flag("--cuda-graphs", "Run under capture and replay.", type=click.Choice(CUDA_GRAPH_MODES)),
        _flag("--device", "cpu, cuda or cuda:N. Default: the GPU, if any.", metavar="D"),
    ],
    "Loading": [
        _flag("--import imports", "A module or .py file to import first; repeatable.", metavar="MODULE", multiple=True),
        _flag("--trust-inputs", "Let input files run code as they load."),
    ],
    "Judging": [
        _flag("--rtol", "Relative tolerance, in place of the built-in rule.", type=float, metavar="R"),
        _flag("--atol", "Absolute tolerance, in place of the built-in rule.", type=float, metavar="A"),
        _flag("--reference", "Compare with the model in fp32. --precision implies it.", type=click.Choice(REFERENCES)),
        _flag(
            "--metric metrics",
            "Judge by top1, cosine, kl, accuracy or file.py:function; repeatable.",
            metavar="NAME=LIMIT",
            multiple=True,
            callback=_metrics,
        ),
        _flag("--task", "Judge what function(model, *inputs) returns.", metavar="FILE.py:FUNCTION"),
        _flag("--labels", "Where each sample has its labels.", metavar="KEY_OR_INDEX"),
        _flag(
            "--holdout",
            f"Samples that only test a fix (default {HOLDOUT}, from {LEAST_FOR_HOLDOUT} samples on).",
            type=float,
            metavar="SHARE",
        ),
    ],
    "Going further": [
        _flag("--explain", "Find the stage and the primitive at fault."),
        _flag("--fix", "Find the cheapest change that makes the model match."),
        _flag("--save-fix", "Write the fixed model; implies --fix.", type=PATH, metavar="OUT"),
        _flag("--repro", "Write a reproducer for each fault.", type=PATH, metavar="DIR"),
    ],
    "Output": [
        _flag("--json", "Write the report; - is stdout.", type=PATH, metavar="PATH"),
        _flag("--junit", "Write JUnit XML.", type=PATH, metavar="PATH"),
        _flag("--markdown", "Write a job summary.", type=PATH, metavar="PATH"),
        _flag("--html", "Write one self-contained page.", type=PATH, metavar="PATH"),
    ],
    "Running": [
        _flag("--baseline", "An earlier report: fail only for what is new or worse.", type=PATH, metavar="PATH"),
        _flag("--bisect", "For `git bisect run`: exit 125 in place of 2 and 3.", expose_value=False),
        _flag("--jobs", "Worker processes; 0 runs trials in this one.", type=click.IntRange(0, 1024), metavar="N"),
        _flag("--time-limit", "Stop after this long, and report what was found.", type=_SECONDS, metavar="SECONDS"),
        _flag("--max-memory", "A cap, as 24G or as host=32G,gpu=16G.", metavar="SIZE", callback=_memory),
        _flag("--cache", "Keep what each node did here, and try the known faults first.", type=PATH, metavar="DIR"),
        _flag("--log", "Write each trial and its outcome as a line of JSON.", type=PATH, metavar="PATH"),
        _flag("-v --verbose", "Show the backend's own output."),
    ],
    "Searching": [
        _flag("--verdict-only", "Stop at the whole model's verdict."),
        _flag(
            "--timeout",
            "The limit for one trial (default 900).",
            type=_SECONDS,
            metavar="SECONDS",
            default=Settings.timeout,
        ),
        _flag("--start", "The first node to search.", metavar="NODE"),
        _flag("--end", "The last node to search.", metavar="NODE"),
        _flag("--skip", "A node not to search; repeatable.", metavar="NODE", multiple=True),
        _flag(
            "--strategy", f"auto, or a classic traversal: {', '.join(STRATEGIES[1:])}.", metavar="NAME", default="auto"
        ),
        _flag("--level", "The grain of the hunt.", type=click.Choice(LEVELS), default="aten"),
    ],
}
HUNT_GROUPS = ("Lowering", "Loading", "Judging", "Going further", "Searching")
_MOST_USED = ("backend", "precision", "metrics", "explain", "fix", "json", "baseline")


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        titles = {flag.name: title for title, flags in GROUPS.items() for flag in flags}
        titles |= dict.fromkeys(_MOST_USED, "Most used")
        *middle, last = GROUPS
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Most used", *middle, "Other", last)}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections[titles.get(parameter.name, "Other")].append((record[0], parameter.help or ""))
        for title, rows in (each for each in sections.items() if each[1]):
            with formatter.section(title):
                formatter.write_dl(rows)


def command(*groups: str, interspersed: bool = True, **details: Any) -> Callable[[Callable[..., int]], click.Command]:
    flags: list[click.Parameter] = [flag for group in groups for flag in GROUPS[group]]
    context = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    context |= {"allow_interspersed_args": interspersed, "ignore_unknown_options": not interspersed}
    return click.command(cls=Command, params=flags, context_settings=context, **details)


def settings_from(flags: Mapping[str, Any], model: object = None, folder: Path = Path()) -> Settings:
    """The files that the flags and `model` name lie in `folder`."""
    files = _built_files(flags["built"], folder)
    kinds = {recognise_built(folder / path) for path in files.values()}
    is_from_onnx = is_onnx(folder / model if isinstance(model, str) else model) or kinds & {Built.ONNX, Built.ENGINE}
    backend = flags["backend"] if flags["backend"] is not None else DEFAULT_FOR_ONNX if is_from_onnx else DEFAULT
    built = files.pop("") if list(files) == [""] and not flags["task"] else None
    flags = {**flags, "backend": backend, "built": built, "built_parts": files}
    flags["fix"] = flags["fix"] or bool(flags["save_fix"])
    settings = Settings(**{field.name: flags[field.name] for field in fields(Settings) if field.name in flags})
    if settings.strategy == "skip" and not settings.skip:
        raise InputError("--strategy skip needs at least one --skip NODE.")
    if settings.repro:
        check_writable(settings.repro, folder=True)
    return for_baseline(settings) if flags["baseline"] else settings


def _built_files(given: Iterable[str], folder: Path) -> dict[str, Path]:
    """By the module that each stands for, which is "" for the whole model."""
    files: dict[str, Path] = {}
    for text in given:
        is_of_module = re.match(r"[\w.]+=", text) and not os.path.exists(folder / text)  # noqa: PTH110
        module, _, path = text.partition("=") if is_of_module else ("", "", text)
        for other in (other for other in files if is_at_or_inside(module, other) or is_inside(other, module)):
            raise InputError(
                f"--built names two files for {max(module, other) or 'the whole model'}, and one would not be judged.\n"
                "Give each as MODULE=FILE for a module of its own, or list several hunts in a suite."
            )
        files[module] = Path(path)
    return files


def for_baseline(settings: Settings) -> Settings:
    """Known culprits make the exit code 0, so no shortcut may verify them."""
    if settings.verdict_only:
        raise InputError("--baseline compares culprits, and --verdict-only looks for none. Drop one of the two.")
    return replace(settings, thorough=True)
