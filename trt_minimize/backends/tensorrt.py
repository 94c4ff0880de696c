"""Torch-TensorRT's dynamo path, 2.11 to 2.15. No other module imports `torch_tensorrt`."""

import dataclasses
import inspect
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.torch_version import TorchVersion

from trt_minimize.backends.base import TWIN_CODE, Backend, Lowered, Rewrite, Snippet, Source, Traits
from trt_minimize.errors import Inconclusive, InputError, summarize, unknown
from trt_minimize.graph.ir import tag_of
from trt_minimize.settings import Settings

_REMEDIES = {"attn_bias_is_causal": False, "disable_tf32": True, "use_fp32_acc": True, "decompose_attention": True}
_NOT_OPTIONS = {"exported_program", "inputs", "arg_inputs", "kwarg_inputs", "kwargs", "device"}
_DTYPE_OPTIONS = ("autocast_low_precision_type", "enabled_precisions")
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_TENSORRT_LOG = "torch_tensorrt [TensorRT Conversion Context]"
_INSTALL = "`pip install torch-tensorrt` or `pip install torch-tensorrt-rtx`, in the version that matches torch"


class TensorRT(Backend):
    def __init__(self, settings: Settings) -> None:
        self._trt = trt = _import()
        parameters = inspect.signature(trt.dynamo.compile).parameters
        self._defaults = {name: p.default for name, p in parameters.items() if name not in _NOT_OPTIONS}
        for name in settings.options.keys() - self._defaults.keys():  # from 2.14, `compile` would swallow them
            raise unknown(f"Torch-TensorRT {trt.__version__} option", name, self._defaults)

        has_cpp = trt.ENABLED_FEATURES.torch_tensorrt_runtime
        if settings.experimental_rt and not has_cpp:
            raise Inconclusive(
                "--experimental-rt needs Torch-TensorRT's C++ runtime, and this install has none. "
                "Install a full wheel that was built for this torch, or drop the flag."
            )
        self._options: dict[str, Any] = {"min_block_size": 1}
        chooses = TorchVersion(trt.__version__) < "2.13.0.dev0"  # from then on the runtime is automatic
        if chooses:
            self._options["use_python_runtime"] = not settings.experimental_rt
        self._options |= {k: _dtypes(k, v) if k in _DTYPE_OPTIONS else v for k, v in settings.options.items()}
        in_python = not has_cpp or (chooses and self._options["use_python_runtime"])

        self._device = torch.device(settings.device or "cuda:0")
        self._folder = tempfile.TemporaryDirectory(prefix="trt-minimize-")  # processes must not share a timing cache
        library = "tensorrt_rtx" if trt.ENABLED_FEATURES.tensorrt_rtx else "tensorrt"
        effective = self._defaults | self._options
        self.traits = Traits(
            environment={
                "backend": "tensorrt",
                "torch_tensorrt": trt.__version__,
                library: sys.modules["tensorrt"].__version__,
                "runtime": "python" if in_python else "c++",
                "compile_options": {k: _plain(v) for k, v in self._options.items() if v != self._defaults[k]},
            },
            rounding=_rounding(effective),
            remedies=tuple((k, v) for k, v in _REMEDIES.items() if effective.get(k, v) != v),
            exclusion_option="torch_executed_ops",
            other_runtime=("use_python_runtime", not in_python) if chooses and has_cpp else None,
        )

    def lower(self, source: Source, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        merged = {"timing_cache_path": str(Path(self._folder.name, "timing.bin")), **self._options, **options}
        merged["torch_executed_ops"] = {
            op for o in (self._options, options) for op in o.get("torch_executed_ops") or ()
        }
        if source.partial:
            merged["min_block_size"] = 1
        exported = source.exported
        with _tensorrt_errors(), torch.cuda.device(self._device):
            module = self._trt.dynamo.compile(exported, arg_inputs=self._inputs(source), device=self._device, **merged)
        graphs = [child for child in module.modules() if isinstance(child, fx.GraphModule)]
        left = {tag_of(node) for graph in graphs for node in graph.graph.nodes if node.op == "call_function"}
        compiled = any("TorchTensorRTModule" in type(child).__name__ for child in module.modules())
        run = self._replayed(module, cuda_graphs) if cuda_graphs else module
        return Lowered(run, compiled, frozenset(filter(None, left)))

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

        def run(*inputs: torch.Tensor) -> Any:
            before = self._set_cuda_graphs_mode(code)
            try:
                return target(*inputs)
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
        from torch_tensorrt.dynamo import CompilationSettings
        from torch_tensorrt.dynamo.lowering import get_decompositions
        from torch_tensorrt.dynamo.lowering.passes import ATEN_POST_LOWERING_PASSES, ATEN_PRE_LOWERING_PASSES

        options = self._defaults | self._options
        fields = {field.name for field in dataclasses.fields(CompilationSettings)}
        settings = CompilationSettings(**{k: v for k, v in self._options.items() if k in fields})
        table_options = {k: options[k] for k in inspect.signature(get_decompositions).parameters if k in options}
        program, module = source.exported, source.module

        def before(step: Callable[..., Any]) -> fx.GraphModule:
            step(program.graph_module, settings)
            return program.module()

        def decompose() -> Any:
            nonlocal module
            module = program.run_decompositions(get_decompositions(**table_options)).module()
            return module

        def after(step: Callable[..., Any]) -> Any:
            nonlocal module
            module = step(module, settings)
            module.recompile()
            return module

        yield from (Rewrite("lowering_pass", p.__name__, partial(before, p)) for p in ATEN_PRE_LOWERING_PASSES.passes)
        yield Rewrite("decomposition", None, decompose)
        yield from (Rewrite("lowering_pass", p.__name__, partial(after, p)) for p in ATEN_POST_LOWERING_PASSES.passes)

    def snippet(self, cuda_graphs: str | None, dynamic: bool) -> Snippet:
        options = "".join(f", {name}={value!r}" for name, value in (self._options | {"min_block_size": 1}).items())
        body = [f"lowered = torch_tensorrt.dynamo.compile(program, arg_inputs=inputs{options})"]
        if cuda_graphs == "full":
            body.append("lowered = torch_tensorrt.runtime.enable_cudagraphs(lowered).__enter__()")
        elif cuda_graphs:
            body.append("torch_tensorrt.runtime.set_cudagraphs_mode(True)")
        if cuda_graphs:
            body.append(f"lowered(*{TWIN_CODE})  # capture")
        return Snippet(("import torch_tensorrt",), tuple(body))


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


@contextmanager
def _tensorrt_errors() -> Iterator[None]:
    """A failed build raises about a missing engine. TensorRT's own reason is in its log: put that first."""
    messages: list[str] = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger(_TENSORRT_LOG).addHandler(handler)
    try:
        yield
    except Exception as error:
        if not messages:
            raise
        raised = "" if "deserialize_cuda_engine" in str(error) else f" ({summarize(error, 120)})"
        raise RuntimeError(f"TensorRT: {messages[0].strip()}{raised}") from error
    finally:
        logging.getLogger(_TENSORRT_LOG).removeHandler(handler)


def _dtypes(option: str, value: Any) -> Any:
    """A command line has no literal for a dtype, so these options take words: fp16, float16 or torch.float16."""
    if isinstance(value, set | list | tuple):
        return {_dtypes("", item) for item in value}
    dtype = (
        _DTYPES.get(value) or getattr(torch, value.removeprefix("torch."), None) if isinstance(value, str) else value
    )
    if isinstance(value, str) and not isinstance(dtype, torch.dtype):
        raise InputError(f"{value!r} is not a dtype. Use fp16, bf16 or fp32.")
    return {dtype} if option == "enabled_precisions" else dtype


def _rounding(options: Mapping[str, Any]) -> torch.dtype | None:
    asked = list(options.get("enabled_precisions") or ())
    if options.get("enable_autocast"):
        asked.append(options.get("autocast_low_precision_type") or torch.float16)
    if options.get("truncate_double"):
        asked.append(torch.float32)
    return next((dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if dtype in asked), None)


def _plain(value: Any) -> Any:
    return value if isinstance(value, bool | int | str | None) else repr(value)
