"""The public API: upstream's `TensorRTMinimizer`, on the same trials and the same report as the command line."""

import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from trt_minimize.backends import open_backend
from trt_minimize.backends.base import Source
from trt_minimize.errors import Inconclusive, InputError, unknown
from trt_minimize.executor.pool import open_pool
from trt_minimize.frontend.device import choose_device
from trt_minimize.frontend.subject import load_subject
from trt_minimize.graph.functional import calls_of
from trt_minimize.hunt.pipeline import hunt, run_range
from trt_minimize.judge.hooks import Hooks
from trt_minimize.observe.patching import paused
from trt_minimize.outcome import Status
from trt_minimize.output import check_writable
from trt_minimize.quiet import hushed
from trt_minimize.report import table, wording
from trt_minimize.report.model import Report, error_of
from trt_minimize.settings import Settings
from trt_minimize.target.checks import between
from trt_minimize.target.resources import Resources
from trt_minimize.torch_private import pytree

_KEPT_SAMPLES = 2


@dataclass
class TensorRTMinimizerSetting:
    """Mutable, and read when a hunt starts. The fields from `backend` on are the flags of the same names."""

    explicit_batch_dimension: bool = True
    use_experimental_rt: bool = False
    _: KW_ONLY
    traverse_method: str = "auto"
    find_all: bool = False
    accumulate_error: bool = False
    all_outputs: bool = False  # every output is always compared
    return_intermediate: bool = False

    backend: str = Settings.backend
    precision: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None
    cuda_graphs: str | None = None
    rtol: float | None = None
    atol: float | None = None
    timeout: float = Settings.timeout
    explain: bool = False
    fix: bool = False
    repro: str | Path | None = None
    reference: str | None = None
    metrics: Mapping[Any, float] = field(default_factory=dict)
    save_fix: str | Path | None = None
    task: str | Callable[..., Any] | None = None
    labels: str | int | None = None
    holdout: float | None = None
    built: str | Path | Mapping[str, str | Path] | None = None
    sweep: bool = False

    def __post_init__(self) -> None:
        _check_batch(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """A script may keep notes of its own here, so an unknown name is only warned of."""
        known = [each.name for each in fields(self)]
        if not (name in known or name.startswith("_") or hasattr(self, name)):
            warnings.warn(f"{unknown('setting', name, known)} It has no effect.", stacklevel=2)
        super().__setattr__(name, value)


TensorRTMinizerSetting = TensorRTMinimizerSetting  # upstream's spelling


def _check_batch(settings: TensorRTMinimizerSetting) -> None:
    if settings.use_experimental_rt and not settings.explicit_batch_dimension:
        raise InputError("use_experimental_rt needs explicit_batch_dimension=True: that runtime has no implicit batch.")


def as_settings(given: TensorRTMinimizerSetting) -> Settings:
    if given.repro is not None:
        check_writable(Path(given.repro), folder=True)
    built = given.built if isinstance(given.built, Mapping) else {"": given.built}
    files = {module: Path(path) for module, path in built.items() if path}
    shared = ("backend", "precision", "cuda_graphs", "rtol", "atol", "timeout", "explain", "reference", "find_all")
    return Settings(
        **{name: getattr(given, name) for name in (*shared, "task", "labels", "holdout", "sweep")},
        experimental_rt=given.use_experimental_rt,
        device=str(given.device) if given.device else None,
        options=dict(given.options),
        metrics=dict(given.metrics),
        fix=given.fix or bool(given.save_fix),
        save_fix=Path(given.save_fix) if given.save_fix else None,
        built=None if given.task else files.pop("", None),
        built_parts=files,
        strategy=given.traverse_method,
        accumulate_error=given.accumulate_error,
        repro=None if given.repro is None else Path(given.repro),
    )


def lower_mod_default(
    mod: fx.GraphModule, inputs: Sequence[Tensor], batch_size: Any = 2048, use_experimental_rt: bool = False
) -> Callable[..., Any]:
    """Compile `mod`, which is on the GPU, with Torch-TensorRT. `batch_size` is unused: it was for implicit batch."""
    device = next((str(x.device) for x in inputs if x.is_cuda), None)
    with hushed():
        backend = open_backend(Settings(experimental_rt=use_experimental_rt, device=device))
        return backend.lower(Source(copy.deepcopy(mod), inputs), {}, None).run


class TensorRTMinimizer:
    """Finds the nodes of `module` that a lowering gets wrong. docs/api.md is the manual.

    `module` is an `nn.Module`, an `ExportedProgram` or a file. `sample_input` is the model's inputs, or files of
    them. Neither is changed. Trials run in this process, unless `jobs` gives a number of workers, or None for as
    many as fit.
    """

    def __init__(
        self,
        module: Any,
        sample_input: Any,
        compare_fn: Callable[[Any, Any, list[str]], tuple[Any, Any]] | None = None,
        settings: TensorRTMinimizerSetting | None = None,
        max_batch_size: Any = 2048,
        lower_fn: Callable[..., Callable[..., Any]] = lower_mod_default,
        *,
        jobs: int | None = 0,
    ) -> None:
        if jobs is not None and jobs < 0:
            raise InputError(f"jobs must be 0 or more, not {jobs}.")
        self.module, self.sample_input, self.compare_fn = module, sample_input, compare_fn
        self.settings = TensorRTMinimizerSetting() if settings is None else settings
        self.max_batch_size, self.lower_fn = max_batch_size, lower_fn
        self._jobs = jobs
        self._printable: list[str] = []
        self._first_samples: list[Any] = []

    def minimize(
        self,
        start: str | None = None,
        end: str | None = None,
        skip_nodes: Sequence[str] | None = None,
        find_last_node: bool | None = None,
    ) -> set[fx.Node]:
        """The nodes at fault. Raises `Inconclusive` if nothing could be shown, which an empty set would hide."""
        report = self.report(start, end, skip_nodes, find_last_node)
        if report.parts and report.verdict == "fail":
            raise InputError("the culprits of a task are not nodes of one graph. Call report() in place of minimize().")
        if report.parts and report.verdict == "pass":
            return set()
        if report.verdict == "inconclusive":
            raise Inconclusive(report.message)
        if any(culprit.graph for culprit in report.culprits):
            raise InputError(
                "the model cannot be exported, so its culprits are not nodes of one graph. "
                "Call report() in place of minimize()."
            )
        nodes = [node for culprit in report.culprits for node in culprit.nodes]
        if self.settings.traverse_method != "auto":  # a classic traversal asks only whether a node is wrong alone
            nodes += (node for each in report.latent + report.suspects if not each.graph for node in each.nodes)
        elif report.verdict == "fail" and not (nodes or start or end or skip_nodes):
            raise Inconclusive("The model fails, but no node is at fault. Call report() for what was found.")
        users = self._nodes() if nodes else {}
        return {users[node.name] for node in nodes if node.name in users}

    def report(
        self,
        start: str | None = None,
        end: str | None = None,
        skip_nodes: Sequence[str] | None = None,
        find_last_node: bool | None = None,
    ) -> Report:
        """Hunt, and return all that was found. Its attributes are the keys of the JSON report, as `to_dict()` is."""
        with self._resources(start, end, skip_nodes, find_last_node) as (resources, settings):
            report = hunt(self.module, self._inputs(), settings, resources)
        self._printable.append(table.as_text(report))
        return report

    def get_nodes(self, start: str | None = None, end: str | None = None, enable_print: bool = False) -> list[fx.Node]:
        """The module's calls from `start` to `end`, both included."""
        users = self._nodes()
        nodes = [users[name] for name in between(list(users), start, end)]
        if enable_print:
            print(f"Nodes from {start} to {end}: {nodes}")
        return nodes

    def run_nodes(self, start: str | None = None, end: str | None = None) -> bool:
        """Lower the nodes from `start` to `end` as one graph. Returns whether it matches PyTorch."""
        with self._resources(start, end, (), None) as (resources, settings):
            outcome = run_range(self.module, self._inputs(), settings, resources, self.settings.return_intermediate)
        if outcome.status in (Status.UNKNOWN, Status.NOT_LOWERED):
            raise Inconclusive(f"The nodes were not lowered. {outcome.message}".strip())
        detail = wording.describe_error(error_of(outcome.gap)) or outcome.message
        line = f"From {start or 'the first node'} to {end or 'the last'}: {outcome.status.value} ({detail})\n"
        self._printable.append(wording.printable(line))
        return outcome.status is Status.MATCH

    def print_reports(self) -> None:
        """Print the result of each earlier `minimize`, `report` and `run_nodes`."""
        print(*self._printable, sep="\n", end="")

    def run_a(self, mod: fx.GraphModule, inputs: Sequence[Tensor], report_idx: int = -1) -> Any:
        """The reference side of a trial. Override it to compare with something other than PyTorch."""
        with torch.no_grad():
            return mod(*inputs)

    def run_b(self, mod: fx.GraphModule, inputs: Sequence[Tensor], report_idx: int = -1) -> Any:
        """The lowered side of a trial: lower `mod` and run it."""
        with torch.no_grad():
            return self.lower_fn(mod, inputs, self.max_batch_size, self.settings.use_experimental_rt)(*inputs)

    def _nodes(self) -> dict[str, fx.Node]:
        return calls_of(self.module.graph if isinstance(self.module, fx.GraphModule | ExportedProgram) else self._graph)

    @functools.cached_property
    def _graph(self) -> fx.Graph:
        """The graph that stands for a module that has none of its own."""
        settings = Settings(backend="eager", device=self.settings.device, labels=self.settings.labels)
        inputs = iter(self._first_samples) if self._first_samples else self.sample_input
        with hushed():
            return load_subject(self.module, inputs, settings, choose_device(settings)).graph

    def _inputs(self) -> Any:
        """A generator can be read only once, so its first samples are kept for `_graph`."""
        if not isinstance(self.sample_input, Iterator):
            return self.sample_input
        first = list(itertools.islice(self.sample_input, _KEPT_SAMPLES))
        self._first_samples = first or self._first_samples
        return itertools.chain(first, self.sample_input)

    @contextmanager
    def _resources(
        self, start: str | None, end: str | None, skip: Sequence[str] | None, find_last_node: bool | None
    ) -> Iterator[tuple[Resources, Settings]]:
        given, hooks = self.settings, self._hooks()
        _check_batch(given)
        if not given.explicit_batch_dimension and hooks.lower is None:
            raise InputError("TensorRT no longer has an implicit batch dimension. Set explicit_batch_dimension=True.")
        if given.traverse_method == "skip" and skip is None:
            raise InputError("the skip traversal needs skip_nodes.")
        writes_code = given.fix or given.repro or given.save_fix
        if hooks.lower and writes_code:
            raise InputError("fix and repro write code that names the backend. Give it as backend='module:function'.")
        skipped = (skip,) if isinstance(skip, str) else tuple(skip or ())
        settings = replace(as_settings(given), start=start, end=end, skip=skipped, find_last_node=find_last_node)
        if hooks.lower and not settings.device:
            settings = replace(settings, device=self._home())
        with hushed(), paused(), open_pool(self._jobs) as pool:
            yield Resources(pool, hooks=hooks), settings

    def _hooks(self) -> Hooks:
        run_a = None if getattr(self.run_a, "__func__", None) is TensorRTMinimizer.run_a else self.run_a
        run_b = None if getattr(self.run_b, "__func__", None) is TensorRTMinimizer.run_b else self.run_b
        lower_fn, extras = self.lower_fn, (self.max_batch_size, self.settings.use_experimental_rt)

        def lower(mod: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
            return (lambda *inputs: run_b(mod, list(inputs))) if run_b else lower_fn(mod, examples, *extras)

        is_default = run_b is None and lower_fn is lower_mod_default
        return Hooks(None if is_default else lower, run_a, self.compare_fn, builds_on_each_run=run_b is not None)

    def _home(self) -> str | None:
        """The caller's own lowering gets its graphs where the caller put the inputs."""
        tensors = (leaf for leaf in pytree.tree_leaves(self.sample_input) if isinstance(leaf, Tensor))
        return next((str(tensor.device) for tensor in tensors), None)
