"""What a hunt is asked to do. Imports no torch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

from trt_minimize import registry
from trt_minimize.errors import InputError, unknown

STRATEGIES = ("auto", "sequential", "binary", "accumulate", "block", "skip", "defined")
FASTEST = "auto"  # as the precision: try each, and take the fastest that meets the metric
PRECISIONS = ("fp16", "bf16", FASTEST)
REFERENCES = ("float",)
METRICS = ("top1", "cosine", "kl", "accuracy")
LEVELS = ("aten", "core", "prims")
CUDA_GRAPH_MODES = ("full", "piecewise")
ROUTES = ("export", "compile")  # by which a script reached its backend
SUITE_VERSION = 3
MODE_OPTION = "torch.compile mode"  # the key under which a script's `mode=` is kept among its options
HOLDOUT, LEAST_FOR_HOLDOUT = 0.25, 8  # the share of the samples that a search does not see, if there are so many
MAX_CALLS, MAX_MIB = 16, 2048  # what is kept of a script: calls of each graph, and inputs in all
RULES = (
    "ties",
    "cancellation",
    "tf32",
    "fp16_sums",
    "steps",
)  # exceptions to the tolerance that a backend claims
# The settings that decide what is compiled, and so must go with a fix.
APPLIED = (
    "backend",
    "experimental_rt",
    "precision",
    "options",
    "device",
    "cuda_graphs",
    "profile",
    "imports",
    "route",
    "reference",
    "unquantized",
)

_NOT_STORED = ("timeout", "trust_inputs", "thorough", "sizes")

Shape = tuple[int, ...]
Profile = Mapping[str, tuple[Shape, Shape, Shape]]  # input name -> its min, opt and max shapes


def is_pickled(option: Any) -> bool:
    """A script's option that has no literal is kept as {"pickle": file}."""
    return isinstance(option, dict) and option.keys() == {"pickle"}


@dataclass(frozen=True)
class Settings:
    """One hunt's settings. Each field is the flag of the same name, unless a comment says otherwise."""

    backend: str = registry.DEFAULT
    experimental_rt: bool = False
    precision: str | None = None
    unquantized: bool = False  # no flag: the model's quantizers are switched off as it is loaded
    options: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None
    cuda_graphs: str | None = None
    profile: Profile = field(default_factory=dict)
    sweep: bool = False
    sizes: tuple[tuple[int, ...], ...] = ()  # no flag: those at which a sweep has doubted the build
    imports: tuple[str, ...] = ()
    trust_inputs: bool = False
    built: Path | None = None
    built_parts: Mapping[str, Path] = field(default_factory=dict)  # --built MODULE=FILE
    route: str | None = None  # no flag: a captured case has one, and its options reach the backend as they were given

    rtol: float | None = None
    atol: float | None = None
    reference: str | None = None
    metrics: Mapping[Any, float] = field(default_factory=dict)  # a name or a function -> its limit

    task: str | Callable[..., Any] | None = None
    labels: str | int | None = None
    holdout: float | None = None

    strategy: str = "auto"
    start: str | None = None
    end: str | None = None
    skip: tuple[str, ...] = ()
    level: str = "aten"
    verdict_only: bool = False
    plans_only: bool = False  # no flag: this is one of the precisions that --precision auto tries
    thorough: bool = False  # no flag: with a baseline, the culprits are verified by a build of the whole model
    find_all: bool = True  # these three have no flag: they are the classic traversals' own
    find_last_node: bool | None = None
    accumulate_error: bool = False

    explain: bool = False
    fix: bool = False
    repro: Path | None = None
    save_fix: Path | None = None

    timeout: float = 900.0

    def __post_init__(self) -> None:
        for what, value, choices in (
            ("strategy", self.strategy, STRATEGIES),
            ("precision", self.precision, PRECISIONS),
            ("route", self.route, ROUTES),
            ("reference", self.reference, REFERENCES),
            ("level", self.level, LEVELS),
            ("CUDA graph mode", self.cuda_graphs, CUDA_GRAPH_MODES),
        ):
            if value is not None and value not in choices:
                raise unknown(what, value, choices)
        for what, number in (("rtol", self.rtol), ("atol", self.atol)):
            if number is not None and not 0 <= number < math.inf:
                raise InputError(f"{what} must be a finite number, 0 or more, not {number}.")
        for metric, limit in self.metrics.items():
            if not (callable(metric) or metric in METRICS or ":" in metric):
                raise unknown("metric", metric, METRICS)
            if not math.isfinite(limit) or (metric in ("top1", "cosine") and not 0 <= limit <= 1):
                raise InputError(f"the limit of {metric} cannot be {limit}. Those of top1 and cosine lie from 0 to 1.")
        if "accuracy" in self.metrics and self.labels is None:
            raise InputError("--metric accuracy needs labels. Say where each sample has them, as with --labels 1.")
        if self.precision == FASTEST and not self.metrics:
            raise InputError("--precision auto needs to know what must hold. Add a --metric, such as cosine=0.99.")
        if self.precision == FASTEST and (self.built_files or self.verdict_only or self.repro):
            raise InputError("--built, --verdict-only and --repro are for one precision, and not for --precision auto.")
        if isinstance(self.task, str) and ":" not in self.task:
            raise InputError(f"--task {self.task} names no function. Give it as file.py:function.")
        if self.holdout is not None and not 0 <= self.holdout < 1:
            raise InputError(f"--holdout is a share of the samples, from 0 to less than 1, not {self.holdout}.")
        if not 0 < self.timeout < math.inf:
            raise InputError(f"timeout must be a positive number of seconds, not {self.timeout}.")
        if self.save_fix and not self.compiler.saves:
            able = ", ".join(name for name, each in registry.BACKENDS.items() if each.saves)
            raise InputError(f"--save-fix works with {able}. {self.backend} has no format to save in.")
        if self.save_fix and self.save_fix.suffix == ".onnx" and not self.compiler.exports:
            raise InputError(f"{self.backend} saves a .pt2 file. For ONNX, use --backend onnxruntime or onnx-tensorrt.")
        if self.built and (self.task or self.built_parts):
            raise InputError("a file for the whole model cannot stand beside a task or the file of a module.")
        if self.fix and self.level != "aten":
            raise InputError("--fix changes the model's own nodes, so it cannot be used with --level core or prims.")
        if self.experimental_rt and not self.compiler.has_runtimes:
            raise InputError(f"--experimental-rt picks a TensorRT runtime, but the backend is {self.backend!r}.")

    @property
    def compiler(self) -> registry.Description:
        return registry.describe(self.backend)

    @property
    def built_files(self) -> list[Path]:
        return [self.built] if self.built else list(self.built_parts.values())

    def under_compile(self) -> "Settings":
        """For a model that `torch.compile` splits into graphs, each of which is to be lowered however small it is."""
        return replace(self, route="compile", profile={}, options={**self.compiler.small_graphs, **self.options})

    def for_trials(self) -> dict[str, Any]:
        """The settings that can change the outcome of a trial."""
        return {name: getattr(self, name) for name in (*APPLIED, "rtol", "atol", "metrics")}


@dataclass(frozen=True)
class Variant:
    """How one trial's lowering departs from the hunt's. Diagnosis is a series of such experiments."""

    options: tuple[tuple[str, Any], ...] = ()  # added compile options; values are hashable
    decompose: tuple[str, ...] = ()  # ops to replace with their core ATen pieces
    widen: frozenset[str] = frozenset()  # nodes to compute in fp32
    unquantized: frozenset[str] = frozenset()  # quantizers to leave out
    static: bool = False  # build for each shape, although the model is dynamic
    uncaptured: bool = False  # run without CUDA graphs
    eager: bool = False  # let PyTorch stand where the backend does


PLAIN = Variant()


def stored(given: Settings) -> dict[str, Any]:
    """For a report: the backend, and each setting that is not at its default and can change a result."""
    default, names = Settings(backend=""), (each.name for each in fields(given) if each.name not in _NOT_STORED)
    return {name: plain(getattr(given, name)) for name in names if getattr(given, name) != getattr(default, name)}


def plain(value: Any) -> Any:
    """`value` as strict JSON can hold it, with sets in order."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in (value if isinstance(value, list | tuple) else sorted(value, key=str))]
    if isinstance(value, Enum):
        return value.value
    is_plain = isinstance(value, bool | int | str | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else getattr(value, "__qualname__", None) or str(value)
