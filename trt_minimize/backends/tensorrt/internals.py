"""The parts of Torch-TensorRT that an observer patches or reads, and that Torch-TensorRT does not promise to keep.

Each function that is given one of ours returns an owner, a name, and what to put there.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from trt_minimize.backends.tensorrt.options import Version

Patch = tuple[Any, str, Any]


def version() -> Version:
    import torch_tensorrt

    return Version(torch_tensorrt.__version__, torch_tensorrt.ENABLED_FEATURES.tensorrt_rtx)


def environment() -> dict[str, str]:
    found = version()
    library = "tensorrt_rtx" if found.rtx else "tensorrt"
    return {"backend": "tensorrt", "torch_tensorrt": found.number, library: sys.modules["tensorrt"].__version__}


def timing_cache(options: Mapping[str, Any]) -> dict[str, str]:
    """The option that names the timing cache of a build, which is a file of the process by default. RTX has none."""
    from torch_tensorrt.dynamo._defaults import TIMING_CACHE_PATH

    return {} if version().rtx else {"timing_cache_path": options.get("timing_cache_path", TIMING_CACHE_PATH)}


def registries() -> list[Any]:
    """The lowering passes, converters and decompositions that a build would use now."""
    from torch_tensorrt.dynamo.conversion._ConverterRegistry import DYNAMO_ATEN_CONVERTERS
    from torch_tensorrt.dynamo.lowering._decomposition_groups import TORCH_TRT_DECOMPOSITIONS
    from torch_tensorrt.dynamo.lowering.passes import ATEN_POST_LOWERING_PASSES, ATEN_PRE_LOWERING_PASSES

    converters = {op: [each.converter_implementation for each in found] for op, found in DYNAMO_ATEN_CONVERTERS.items()}
    passes = [*ATEN_PRE_LOWERING_PASSES.passes, *ATEN_POST_LOWERING_PASSES.passes]
    return [passes, converters, dict(TORCH_TRT_DECOMPOSITIONS)]


def mutable_call(around: Callable[[Callable[[], Any], Any], Any]) -> Patch:
    """`around` gets the call, and the PyTorch model that the mutable module stands for."""
    from torch_tensorrt.dynamo.runtime._MutableTorchTensorRTModule import MutableTorchTensorRTModule

    call = MutableTorchTensorRTModule._forward

    @functools.wraps(call)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(call, module, *args, **kwargs), vars(module)["original_model"])

    return MutableTorchTensorRTModule, "_forward", forward


def whole_cuda_graph(wrap: Callable[[Callable[..., Any]], Any]) -> Patch:
    """A replay of this module does not call the module inside it."""
    from torch_tensorrt.dynamo.runtime._CudaGraphsTorchTensorRTModule import CudaGraphsTorchTensorRTModule

    return CudaGraphsTorchTensorRTModule, "forward", wrap(CudaGraphsTorchTensorRTModule.forward)


def compile_backend(around: Callable[[Callable[[bool], Any], Mapping[str, Any]], Any]) -> Patch:
    """`around` gets a function that builds, and that raises on a failure if it is told to; and the options."""
    from torch_tensorrt.dynamo.backend.backends import _pretraced_backend

    def backend(graph: Any, inputs: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
        def build(strict: bool) -> Any:
            chosen = replace(settings, pass_through_build_failures=True) if strict else settings
            return _pretraced_backend(graph, inputs, chosen, *args, **kwargs)

        return around(build, vars(settings) | {"enable_autocast": False})  # this route ignores that option

    return sys.modules[_pretraced_backend.__module__], "_pretraced_backend", backend


def engine_cache(on_hit: Callable[[], None]) -> Patch:
    from torch_tensorrt.dynamo.conversion._conversion import pull_cached_engine

    def pull(*args: Any, **kwargs: Any) -> Any:
        if (engine := pull_cached_engine(*args, **kwargs)) is not None:
            on_hit()
        return engine

    return sys.modules[pull_cached_engine.__module__], "pull_cached_engine", pull


def other_entries() -> Iterator[tuple[Any, str, str]]:
    """The ways to an engine that no observer follows, each with what it builds."""
    import torch_tensorrt
    from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter

    yield torch_tensorrt.dynamo, "cross_compile_for_windows", "an engine for Windows"
    yield TRTInterpreter, "run", "an engine with Torch-TensorRT's own parts"
    if torch_tensorrt.ENABLED_FEATURES.torchscript_frontend:
        for name in ("compile", "convert_method_to_trt_engine"):
            yield importlib.import_module("torch_tensorrt.ts._compiler"), name, 'a module with ir="ts"'
