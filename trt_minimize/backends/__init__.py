"""The compilers under test, behind one protocol."""

import platform
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from trt_minimize import __version__
from trt_minimize.backends.base import Backend
from trt_minimize.backends.generic import Compiler, PlugIn, eager
from trt_minimize.backends.tensorrt.internals import timing_cache
from trt_minimize.frontend.case import Form
from trt_minimize.frontend.imports import load_pickle
from trt_minimize.settings import Settings, is_pickled


def open_backend(settings: Settings) -> Backend:
    """Raises `InputError` for a wrong name or option, and `Inconclusive` if the machine cannot run the backend."""
    pickled = {name: x["pickle"] for name, x in settings.options.items() if settings.route and is_pickled(x)}
    loaded = {name: load_pickle(file) for name, file in pickled.items()}
    settings = replace(settings, options={**settings.options, **loaded})
    if settings.backend == "tensorrt":
        from trt_minimize.backends.tensorrt import TensorRT

        return TensorRT(settings)
    if settings.backend == "nvfuser":
        from trt_minimize.backends.nvfuser import NvFuser

        return NvFuser(settings)
    if settings.backend == "eager":
        return eager(settings)
    return PlugIn(settings) if is_plug_in(settings.backend) else Compiler(settings)


def describe_compiler(backend: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A backend of `torch.compile` by our name for it, if we have one, and the options that a hunt passes on."""
    given = {name: value for name, value in options.items() if value is not None}
    if str(getattr(backend, "__module__", None)).startswith("torch_tensorrt"):
        return "tensorrt", {name: value for name, value in given.items() if name != "device"} | timing_cache(given)
    return backend, given


def versions(device: torch.device) -> dict[str, Any]:
    found = {"trt_minimize": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return found | {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}


def preferred_form(settings: Settings) -> Form | None:
    """The form in which users hand their model to the backend. None for a plug-in, which is promised our graphs."""
    if is_plug_in(settings.backend):
        return None
    takes_exports = settings.backend == "nvfuser" or (settings.backend == "tensorrt" and settings.route != "compile")
    return "program" if takes_exports else "module"


def is_plug_in(backend: str) -> bool:
    return ":" in backend and not backend.endswith(".pickle")
