"""`torch.onnx.export` with TensorRT or ONNX Runtime behind it, as backends."""

import importlib
import inspect
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from trt_minimize.backends.base import Exporter, IsRight, Lowered, Runtime, Snippet, Source, Traits
from trt_minimize.backends.onnx import options as onnx_options
from trt_minimize.backends.onnx import snippets, stages
from trt_minimize.backends.onnx.builder import Builder, ParserError
from trt_minimize.backends.onnx.export import Dynamic, Exported, as_module, export
from trt_minimize.backends.onnx.kept_export import export_once
from trt_minimize.backends.onnx.profiler import profile_call
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.backends.tensorrt.engine_file import library
from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.binding import Arguments, Binder
from trt_minimize.frontend.case import Case
from trt_minimize.report.model import OnnxNode, Stage
from trt_minimize.scratch import Scratch, shared_folder
from trt_minimize.settings import Settings
from trt_minimize.torch_private import pytree

_NEWEST_OPSET = 23
_LARGEST = 2**20  # a bound for a size that is only known to vary
_Kept = Callable[[Any, Arguments, Dynamic], Exported]  # gives an export that outlasts its build


class Onnx(Exporter):
    def __init__(self, settings: Settings, known: Mapping[str, Any], workarounds: Mapping[str, Any]) -> None:
        if settings.cuda_graphs:
            raise InputError(f"--cuda-graphs does not work with {settings.backend}.")
        self._options, self._route = onnx_options.checked(settings.options, known), settings.route
        self.device = torch.device(settings.device or "cpu")
        is_new = self._options.get("dynamo", True)
        exports = {"optimize": False, "opset_version": _NEWEST_OPSET if is_new else 20, "dynamo": not is_new}
        workarounds = {**workarounds, **exports}
        self.traits = Traits(
            environment={"backend": settings.backend, **_versions("onnx", "onnxscript")}
            | {"compile_options": self._options},
            call=onnx_options.as_code,
            workarounds=tuple((name, value) for name, value in workarounds.items() if self._options.get(name) != value),
            defaults=tuple((k, v) for k, v in onnx_options.DEFAULTS.items() if self._options.get(k, v) != v),
            detours=("dynamo",),
        )

    def build(self, case: Case, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        if self._route == "compile":  # its integers vary, and its sizes may
            return Lowered(_AsCalled(self, case.load_module(), options))
        given = _users(case)
        if options.keys().isdisjoint(onnx_options.EXPORTER):
            return Lowered(self._built(*given, options, lambda *_: self._users_export(case, lambda: given)))
        return Lowered(self._built(*given, options))

    def export(self, case: Case, path: Path) -> None:
        from trt_minimize.graph.onnx.assemble import copy_file

        copy_file(self._users_export(case, partial(_users, case)).path, path)

    def lower(self, source: Source, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        return Lowered(self._built(*_parts(source), options))

    def just_in_time(self, function: Callable[..., Any], folder: Path | None = None) -> Lowered:
        by_layout: dict[str, _AsCalled] = {}

        def run(*args: Any, **kwargs: Any) -> Any:
            leaves, layout = pytree.tree_flatten((args, kwargs))
            if (key := str(layout)) not in by_layout:
                kept = partial(self._parts_export, folder, key) if folder else None
                by_layout[key] = _AsCalled(self, _Function(function, layout), {}, kept=kept)
            return by_layout[key](*leaves)

        return Lowered(run)

    def save(
        self,
        program: ExportedProgram,
        example: Any,
        names: Sequence[str],
        options: Mapping[str, Any],
        fallback: Collection[str],
        path: Path,
    ) -> None:
        is_traceable = not _reads_sizes(program)
        examples = Binder(program).examples
        dynamic = [
            {d: (0, 0, _LARGEST) for d, n in enumerate(getattr(x, "shape", ())) if type(n) is not int} for x in examples
        ]
        export(
            program,
            example,
            dynamic,
            {**self._options, **options, **({} if is_traceable else {"dynamo": True})},
            path,
            names,
        )

    def onnx_nodes(self, program: ExportedProgram) -> Mapping[str, list[OnnxNode]]:
        if not self._options.get("dynamo", True):
            return {}
        with Scratch() as folder:
            return export(program, ((), {}), (), self._options, Path(folder, "model.onnx")).made

    def op_types(self, source: Source) -> list[OnnxNode]:
        with Scratch() as folder:
            return stages.op_types(export(*_parts(source), self._options, Path(folder, "model.onnx")).path)

    def stage_at_fault(self, source: Source, is_right: IsRight) -> tuple[Stage, str]:
        with Scratch() as folder:

            def exported(optimize: bool) -> Exported:
                options = {"optimize": optimize} | self._options | ({} if optimize else {"optimize": False})
                return export(*_parts(source), options, Path(folder, f"{optimize}.onnx"))

            found = stages.in_export(exported, is_right, isinstance(self, OnnxRuntime))
            return found or self._stage_in_runtime(exported(True), is_right)

    @abstractmethod
    def _stage_in_runtime(self, exported: Exported, is_right: IsRight) -> tuple[Stage, str]:
        """The exported file is not at fault."""

    def _users_export(self, case: Case, load: Callable[[], tuple[Any, Arguments, Dynamic]]) -> Exported:
        """It calls `load` only if no process has made this export yet."""
        key = case.saved, case.calls[0].values, case.dynamic, onnx_options.for_exporter(self._options)
        exported = export_once(case.folder, key, lambda path: export(*load(), self._options, path, case.names))
        case.keep_onnx_nodes(exported.made)
        return exported

    def _parts_export(self, folder: Path, layout: str, model: Any, example: Arguments, dynamic: Dynamic) -> Exported:
        key = layout, pytree.tree_map_only(Tensor, lambda x: (x.dtype, x.shape), example), dynamic
        return export_once(folder, key, partial(export, model, example, dynamic, self._options))

    def _built(
        self, model: Any, example: Arguments, dynamic: Dynamic, options: Mapping[str, Any], kept: _Kept | None = None
    ) -> Callable[..., Any]:
        merged = {**self._options, **options}
        if any(dynamic) and not merged.get("dynamo", True) and _reads_sizes(model):
            return _AsCalled(self, as_module(model), options, generalizes=False)
        if kept:
            folder, exported = None, kept(model, example, dynamic)
        else:
            folder = Scratch()
            exported = export(model, example, dynamic, merged, folder.path / "model.onnx")
        runtime = self.open(exported.path, options, _profile(exported, example, dynamic))
        return _Build(exported, runtime, self.device, folder)


class OnnxRuntime(Onnx):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, onnx_options.ONNX_RUNTIME, {"graph_optimization_level": "disable"})
        self.traits.environment.update(_versions("onnxruntime"))
        self.traits = replace(self.traits, times_kernels=self.device.type != "cpu")
        providers = importlib.import_module("onnxruntime").get_available_providers()
        if (provider := self._options.get("provider")) and provider not in providers:
            raise unknown("provider", provider, providers)

    def open(self, path: Path, options: Mapping[str, Any], profile: Mapping[str, Any] | None = None) -> Runtime:
        return RuntimeSession(str(path), **onnx_options.for_runtime({**self._options, **options}))

    def snippet(self, cuda_graphs: str | None, dynamic: bool) -> Snippet:
        return snippets.for_onnx_runtime(self._options)

    def _stage_in_runtime(self, exported: Exported, is_right: IsRight) -> tuple[Stage, str]:
        if stages.reads_rightly(exported, stages.unoptimized, is_right):
            return "optimizer", "The file is right until ONNX Runtime's own graph optimizations rewrite it."
        return "engine", "The fault is not in the ONNX file, but in the kernel that ONNX Runtime has for it."


class TensorRT(Onnx):
    def __init__(self, settings: Settings) -> None:
        trt = library()
        super().__init__(settings, onnx_options.TENSORRT, {"disable_tf32": True, "optimization_level": 0})
        self.traits.environment[trt.__name__] = trt.__version__
        self.traits = replace(
            self.traits,
            rounding_workarounds=("disable_tf32",),
            for_fp32=("disable_tf32",),
            times_kernels=trt.__name__ != "tensorrt_rtx",
        )

    def open(self, path: Path, options: Mapping[str, Any], profile: Mapping[str, Any] | None = None) -> Runtime:
        cache = shared_folder() / "onnx.timings" if self.traits.times_kernels else None
        return Builder(str(path), profile, timing_cache=cache, **onnx_options.for_runtime({**self._options, **options}))

    def snippet(self, cuda_graphs: str | None, dynamic: bool) -> Snippet:
        return snippets.for_tensorrt(self._options)

    def _stage_in_runtime(self, exported: Exported, is_right: IsRight) -> tuple[Stage, str]:
        try:
            self.open(exported.path, {})
        except ParserError:
            return "parser", "The ONNX file is valid, and TensorRT's parser refuses it."
        return "engine", "The fault is not in the ONNX file, but in the engine that TensorRT builds from it."


@dataclass(frozen=True)
class _Build:
    """The build of an export, which is called as its model is."""

    exported: Exported
    runtime: Runtime
    device: torch.device
    folder: Scratch | None  # it holds the file for as long as this lives

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.runtime.run(self.exported.feed((args, kwargs)))
        return self.exported.result([x.to(self.device) for x in outputs])


class _AsCalled:
    """It exports a module in its first call. A size that then changes becomes dynamic. A new number is a new export."""

    def __init__(
        self,
        backend: Onnx,
        module: nn.Module,
        options: Mapping[str, Any],
        generalizes: bool = True,
        kept: _Kept | None = None,
    ) -> None:
        self._kept = kept
        self._backend, self._module, self._options, self._generalizes = backend, module, options, generalizes
        self._built: dict[Hashable, tuple[list[list[int | None]], Callable[..., Any]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, layout = pytree.tree_flatten((args, kwargs))
        shapes: list[list[Any]] = [list(x.shape) if isinstance(x, Tensor) else [] for x in leaves]
        key = (str(layout), *(self._kind(x) if isinstance(x, Tensor) else x for x in leaves))
        known, run = self._built.get(key, (shapes, None))
        fixed = [
            [a if a == b else None for a, b in zip(*pair, strict=True)] for pair in zip(known, shapes, strict=True)
        ]
        if run is None or fixed != known:
            pairs = zip(fixed, shapes, strict=True)
            dynamic = [{d: (0, n, _LARGEST) for d, n in enumerate(shape) if its[d] is None} for its, shape in pairs]
            run = self._backend._built(self._module, (args, kwargs), dynamic, self._options, self._kept)
            self._built[key] = fixed, run
        result = run(*args, **kwargs)
        if isinstance(run, _Build):
            profile_call(self._module, run.exported, run.runtime, (args, kwargs))
        return result

    def _kind(self, x: Tensor) -> Hashable:
        """The exporter fixes any size of 0 or 1."""
        return x.dtype, tuple(min(size, 2) if self._generalizes else size for size in x.shape)


class _Function(nn.Module):
    """It takes the leaves of its arguments, since `torch.export` cannot make the sizes in `**kwargs` dynamic."""

    def __init__(self, function: Callable[..., Any], layout: pytree.TreeSpec) -> None:
        super().__init__()
        self.model, self.training = getattr(inspect.unwrap(function), "__self__", None), False
        self._function, self._layout = function, layout

    def forward(self, *leaves: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(leaves, self._layout)
        return self._function(*args, **kwargs)


def _users(case: Case) -> tuple[nn.Module | ExportedProgram, Arguments, Dynamic]:
    model = case.load_module() if case.saved.module else case.load_program()
    return model, case.example(), [case.dynamic.get(name, {}) for name in case.names]


def _parts(source: Source) -> tuple[ExportedProgram, Arguments, Dynamic]:
    pairs = zip(source.inputs, source.dynamic, strict=False)
    dynamic = [{dim: (low, x.shape[dim], high) for dim, (low, high) in dims.items()} for x, dims in pairs]
    return source.exported, (tuple(source.inputs), {}), dynamic


def _profile(exported: Exported, example: Arguments, dynamic: Dynamic) -> dict[str, list[list[int]]]:
    """The min, opt and max shapes of each input whose range is known."""
    ranges = {name: dynamic[at] for name, at in exported.inputs.items() if dynamic and dynamic[at]}
    return {
        name: [[ranges[name][d][end] if d in ranges[name] else n for d, n in enumerate(x.shape)] for end in range(3)]
        for name, x in exported.feed(example).items()
        if name in ranges and all(high < _LARGEST for *_, high in ranges[name].values())
    }


def _reads_sizes(model: Any) -> bool:
    """A graph of ATen ops has its sizes as Python numbers, which the old exporter's tracer takes for constants."""
    graph = model.graph if isinstance(model, ExportedProgram | fx.GraphModule) else fx.Graph()
    return bool(graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int))


def _versions(*packages: str) -> dict[str, Any]:
    return {name: importlib.import_module(name).__version__ for name in packages}
