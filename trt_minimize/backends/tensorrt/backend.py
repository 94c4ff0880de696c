"""Torch-TensorRT's dynamo path as a backend."""

import dataclasses
import inspect
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.torch_version import TorchVersion

from trt_minimize.backends.base import SYNCHRONIZED, Backend, Lowered, Rewrite, Snippet, Source, Traits
from trt_minimize.backends.generic import marking
from trt_minimize.backends.tensorrt import internals
from trt_minimize.backends.tensorrt import options as trt_options
from trt_minimize.backends.tensorrt.compile_route import compile_lazily
from trt_minimize.backends.tensorrt.coverage import has_engine, inheriting_tags, leaving_to_pytorch, left_to_pytorch
from trt_minimize.backends.tensorrt.departure import find_departure
from trt_minimize.backends.tensorrt.messages import tensorrt_errors
from trt_minimize.errors import Inconclusive, summarize
from trt_minimize.frontend.case import Case
from trt_minimize.graph.ir import tag_of
from trt_minimize.report.model import Departure
from trt_minimize.settings import Settings
from trt_minimize.torch_private import dynamo_backend, pytree

_REMEDIES = {"attn_bias_is_causal": False, "disable_tf32": True, "use_fp32_acc": True, "decompose_attention": True}
_IMPORTS = ("import torch_tensorrt",)
_ENGINE_CACHE = ("cache_built_engines", "reuse_cached_engines", "engine_cache_dir", "custom_engine_cache")
_FP32_OPTION = "autocast_excluded_nodes"
_SYNCHRONIZING = """
for part in compiled.children():
    part.register_forward_pre_hook(lambda *_: torch.cuda.synchronize())
    part.register_forward_hook(lambda *_: torch.cuda.synchronize())"""
_NOT_OPTIONS = {"exported_program", "inputs", "arg_inputs", "kwarg_inputs", "kwargs", "device"}
_FALLS_BACK = "Under torch.compile, Torch-TensorRT may hide this failure and run the graph in PyTorch."
_INSTALL = "`pip install torch-tensorrt` or `pip install torch-tensorrt-rtx`, in the version that matches torch"


class TensorRT(Backend):
    def __init__(self, settings: Settings) -> None:
        self._trt = trt = _import()
        parameters = inspect.signature(trt.dynamo.compile).parameters
        self._defaults = {name: p.default for name, p in parameters.items() if name not in _NOT_OPTIONS}
        given, self._route, version = trt_options.converted(settings.options), settings.route, internals.version()
        if not settings.route:  # a script's options reach Torch-TensorRT as they are, whatever it makes of them
            given = trt_options.checked(given, self._defaults, version)

        has_cpp = trt.ENABLED_FEATURES.torch_tensorrt_runtime
        if settings.experimental_rt and not has_cpp:
            raise Inconclusive(
                "--experimental-rt needs Torch-TensorRT's C++ runtime, and this install has none. "
                "Install a full wheel that was built for this torch, or drop the flag."
            )
        self._options: dict[str, Any] = {} if settings.route else {"min_block_size": 1}
        chooses = TorchVersion(trt.__version__) < "2.13.0.dev0"  # from then on the runtime is automatic
        if chooses and not settings.route:
            self._options["use_python_runtime"] = not settings.experimental_rt
        self._options |= given
        in_python = not has_cpp or (chooses and self._options.get("use_python_runtime", False))

        self._device = torch.device(settings.device or "cuda:0")
        self._folder = tempfile.TemporaryDirectory(prefix="trt-minimize-")  # processes must not share a timing cache
        self._timing_cache = Path(self._folder.name, "timing.bin")
        if (real := given.get("timing_cache_path")) and Path(real).is_file():  # so that cuts choose the same tactics
            shutil.copyfile(real, self._timing_cache)
        effective = self._defaults | self._options
        other_runtime = ("use_python_runtime", not in_python) if chooses and has_cpp else None
        one_stream = None if effective.get("max_aux_streams") == 0 else ("max_aux_streams", 0)
        synchronized = None if settings.route == "compile" else (SYNCHRONIZED, True)
        self.traits = Traits(
            environment=internals.environment()
            | {
                "runtime": "python" if in_python else "c++",
                "compile_options": {k: _plain(v) for k, v in self._options.items() if v != self._defaults.get(k)},
            },
            times_kernels=not version.rtx,
            rounding=trt_options.rounding(
                effective | {"enable_autocast": False} if settings.route == "compile" else effective, version
            ),
            notes=tuple(trt_options.ignored(given, version)),
            on_build_error=_FALLS_BACK if settings.route == "compile" else "",
            call=_as_torch_compile if settings.route == "compile" else _as_code,
            workarounds=tuple((k, v) for k, v in _REMEDIES.items() if effective.get(k, v) != v),
            rounding_workarounds=("disable_tf32", "use_fp32_acc"),
            for_fp32=("disable_tf32",),
            exclusion_option="torch_executed_ops",
            fp32_option=_FP32_OPTION if effective.get("enable_autocast") and settings.route != "compile" else None,
            other_runtime=other_runtime,
            for_races=tuple(filter(None, (one_stream, other_runtime, synchronized))),
            defaults=trt_options.defaults_of(given, self._defaults),
        )

    def build(self, case: Case, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        if self._route == "compile":
            dynamic = [case.dynamic.get(name, ()) for name in case.names]
            return self._lazily(case.load_module(), dynamic, options, case.varying_integers())
        program = case.load_program()
        args, kwargs = pytree.tree_map_only(str, lambda _: None, case.example())
        return self._compile(
            program, {"arg_inputs": args, "kwarg_inputs": kwargs}, self._merged(options, not options), cuda_graphs
        )

    def lower(self, source: Source, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        options = {**options, **self._for_cut(source)}
        if self._route == "compile":
            return self._lazily(source.module, source.dynamic or [()] * len(source.inputs), options)
        return self._compile(source.exported, {"arg_inputs": self._inputs(source)}, self._merged(options), cuda_graphs)

    def for_dynamo(self) -> Callable[..., Any]:
        return dynamo_backend("tensorrt", None, self._options)

    def just_in_time(self, function: Callable[..., Any]) -> Lowered:
        return compile_lazily(function, self._merged({}), ())

    def departure(self, build: Callable[[], object]) -> Departure | None:
        return find_departure(build)

    def _for_cut(self, source: Source) -> dict[str, Any]:
        """Options that must change to mean in a cut what they mean in the user's program."""
        options: dict[str, Any] = {"min_block_size": 1} if source.partial else {}
        if patterns := self._options.get("autocast_excluded_node_names"):
            names = {n.name: o.name for n in source.exported.graph.nodes if (o := source.origins.get(tag_of(n) or ""))}
            chosen = (ours for ours, theirs in names.items() if any(re.match(each, theirs) for each in patterns))
            options["autocast_excluded_node_names"] = {f"{re.escape(name)}$" for name in chosen}
        if self._options.get("autocast_calibration_dataloader"):  # its batches are the whole model's inputs
            options["autocast_calibration_dataloader"] = torch.utils.data.DataLoader([source.inputs], batch_size=None)  # type: ignore[arg-type]
        return options

    def _merged(self, options: Mapping[str, Any], is_users: bool = False) -> dict[str, Any]:
        merged = {**self._options, **options, "timing_cache_path": str(self._timing_cache)}
        if self._route or not is_users:  # up to 2.14, the cache's key ignores op arguments, so cuts would collide
            merged = _uncached(merged)
        for name in merged.keys() & {"torch_executed_ops", _FP32_OPTION}:  # a workaround adds to the user's own
            merged[name] = {item for each in (self._options, options) for item in each.get(name) or ()}
        return merged | {"device": self._device}

    def _lazily(
        self,
        module: nn.Module,
        dynamic: Sequence[Iterable[int]],
        options: Mapping[str, Any],
        varying: Collection[str] = (),
    ) -> Lowered:
        lowered = compile_lazily(module, self._merged(options), varying)
        lowered.run = marking(lowered.run, dynamic)
        return lowered

    def _compile(
        self, program: ExportedProgram, inputs: Mapping[str, Any], options: Mapping[str, Any], cuda_graphs: str | None
    ) -> Lowered:
        own = {name: value for name, value in options.items() if name != SYNCHRONIZED}
        with tensorrt_errors(), inheriting_tags(), torch.cuda.device(self._device):
            module = self._trt.dynamo.compile(program, **inputs, **own)
        if options.get(SYNCHRONIZED):
            exec(_SYNCHRONIZING, {"compiled": module, "torch": torch})  # the very code that a fix prints
        run = tensorrt_errors(running=True)(self._replayed(module, cuda_graphs) if cuda_graphs else module.__call__)
        return Lowered(run, has_engine(module), left_to_pytorch(module))

    def save(
        self,
        program: ExportedProgram,
        example: Any,
        names: Sequence[str],
        options: Mapping[str, Any],
        fallback: Collection[str],
        path: Path,
    ) -> None:
        merged = self._merged(options)
        if "use_python_runtime" in merged:  # up to 2.12, only the C++ runtime's engines can be saved
            merged["use_python_runtime"] = False
        inputs = {"arg_inputs": example[0], "kwarg_inputs": example[1]}
        with tensorrt_errors(), inheriting_tags(), leaving_to_pytorch(fallback), torch.cuda.device(self._device):
            module = self._trt.dynamo.compile(program, **inputs, **merged)
            self._trt.save(module, str(path), output_format="exported_program", retrace=False, **inputs)

    def _inputs(self, source: Source) -> list[Any]:
        def described(example: torch.Tensor, dims: Mapping[int, tuple[int, int]]) -> Any:
            low, high = ([dims[d][end] if d in dims else n for d, n in enumerate(example.shape)] for end in (0, 1))
            return self._trt.Input(min_shape=low, opt_shape=list(example.shape), max_shape=high, dtype=example.dtype)

        ranges = source.dynamic or [{}] * len(source.inputs)
        return [described(x, dims) if dims else x for x, dims in zip(source.inputs, ranges, strict=True)]

    def _replayed(self, module: fx.GraphModule, mode: str) -> Callable[..., Any]:
        """Run under Torch-TensorRT's own CUDA graph modes. They are global, so each call sets and restores its own."""
        runtime = self._trt.runtime
        target, code = module, 1  # each engine is a graph of its own
        if mode == "full":
            with runtime.enable_cudagraphs(module) as target:
                code = runtime._cudagraphs._PY_RT_CUDAGRAPHS

        def run(*args: Any, **kwargs: Any) -> Any:
            before = self._set_cuda_graphs_mode(code)
            try:
                return target(*args, **kwargs)
            finally:
                self._set_cuda_graphs_mode(before)

        return run

    def _set_cuda_graphs_mode(self, code: int) -> int:
        """The public setter cannot select the whole-graph mode without capturing anew. Returns the mode before."""
        state = self._trt.runtime._cudagraphs
        before, state._PY_RT_CUDAGRAPHS = state._PY_RT_CUDAGRAPHS, code
        if self._trt.ENABLED_FEATURES.torch_tensorrt_runtime:
            torch.ops.tensorrt.set_cudagraphs_mode(code)
        return int(before)

    def rewrites(self, source: Source) -> Iterator[Rewrite]:
        """The steps of `torch_tensorrt.dynamo.compile` that come before partitioning, one at a time."""
        from torch_tensorrt.dynamo import CompilationSettings, lowering
        from torch_tensorrt.dynamo.lowering import passes

        chosen = self._options | self._for_cut(source)
        options = self._defaults | chosen
        fields = {field.name for field in dataclasses.fields(CompilationSettings)}
        settings = CompilationSettings(**{k: v for k, v in chosen.items() if k in fields})
        table_options = {
            k: options[k] for k in inspect.signature(lowering.get_decompositions).parameters if k in options
        }
        program, module = source.exported, source.module

        def prepare() -> Any:
            """All that `pre_export_lowering` does before its passes, such as calibrating autocast."""
            nonlocal program
            with patch.object(passes.ATEN_PRE_LOWERING_PASSES, "passes", []):
                program = lowering.pre_export_lowering(program, settings)
            return program.module()

        def before(step: Callable[..., Any]) -> fx.GraphModule:
            step(program.graph_module, settings)
            return program.module()

        def decompose() -> Any:
            nonlocal module
            table = lowering.get_decompositions(**table_options)
            if hasattr(lowering, "filter_decomposition_table"):  # from 2.15
                table = lowering.filter_decomposition_table(table, program.graph_module)
            module = program.run_decompositions(table).module()
            return module

        def after(step: Callable[..., Any]) -> Any:
            nonlocal module
            module = step(module, settings)
            module.recompile()
            return module

        yield Rewrite("lowering_pass", "pre_export_lowering", prepare)
        for step in passes.ATEN_PRE_LOWERING_PASSES.passes:
            yield Rewrite("lowering_pass", step.__name__, partial(before, step))
        yield Rewrite("decomposition", None, decompose)
        for step in passes.ATEN_POST_LOWERING_PASSES.passes:
            yield Rewrite("lowering_pass", step.__name__, partial(after, step))

    def snippet(self, cuda_graphs: str | None, dynamic: bool) -> Snippet:
        chosen = _uncached(self._options) | {"min_block_size": 1}
        chosen.pop("timing_cache_path", None)
        if self._route == "compile":
            listed = ", ".join(
                f"{k!r}: {_code(v)}" for k, v in (chosen | {"pass_through_build_failures": True}).items()
            )
            call = f'lowered = torch.compile(module, backend="tensorrt", dynamic={dynamic}, options={{{listed}}})'
            return Snippet(_IMPORTS, ("module = program.module(check_guards=False)", call), tensorrt_errors)
        options = "".join(f", {name}={_code(value)}" for name, value in chosen.items())
        body = [f"lowered = torch_tensorrt.dynamo.compile(program, arg_inputs=inputs{options})"]
        if cuda_graphs == "full":
            body.append("lowered = torch_tensorrt.runtime.enable_cudagraphs(lowered).__enter__()")
        elif cuda_graphs:
            body.append("torch_tensorrt.runtime.set_cudagraphs_mode(True)")
        return Snippet(_IMPORTS, tuple(body), tensorrt_errors)


def _as_code(options: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in options.items() if key != SYNCHRONIZED)
    call = f"compiled = torch_tensorrt.dynamo.compile(exported, inputs, {arguments})"
    return call + _SYNCHRONIZING if SYNCHRONIZED in options else call


def _as_torch_compile(options: Mapping[str, Any]) -> str:
    return f'compiled = torch.compile(model, backend="tensorrt", options={dict(options)!r})'


def _uncached(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _ENGINE_CACHE}


def _import() -> Any:
    if not torch.cuda.is_available():
        cause = "no CUDA GPU is visible" if torch.version.cuda else f"torch {torch.__version__} is a build without CUDA"
        raise Inconclusive(
            f"TensorRT cannot run here: {cause}. It needs an NVIDIA GPU, a CUDA build of torch, and {_INSTALL}. "
            "Without a GPU, try `--backend eager --precision fp16` or `--backend inductor`; neither tests TensorRT."
        )
    try:
        import torch_tensorrt
    except Exception as error:
        raise Inconclusive(
            f"Torch-TensorRT cannot be imported ({summarize(error)}). Install it with {_INSTALL} {torch.__version__}."
        ) from error
    return torch_tensorrt


def _code(value: Any) -> str:
    if isinstance(value, set) and value:
        return f"{{{', '.join(sorted(map(_code, value)))}}}"
    return f"torch.ops.{value}" if callable(value) else repr(value)


def _plain(value: Any) -> Any:
    return value if isinstance(value, bool | int | str | None) else _code(value)
