"""The compilers under test, behind one protocol."""

import importlib.util
import pkgutil
import platform
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from trt_minimize import __version__
from trt_minimize.backends.base import Backend
from trt_minimize.backends.tensorrt.internals import timing_cache
from trt_minimize.errors import Inconclusive
from trt_minimize.frontend.imports import load_pickle
from trt_minimize.settings import Settings, is_pickled


def open_backend(settings: Settings) -> Backend:
    """Raises `InputError` for a wrong name or option, and `Inconclusive` if the machine cannot run the backend."""
    pickled = {name: x["pickle"] for name, x in settings.options.items() if settings.route and is_pickled(x)}
    loaded = {name: load_pickle(file) for name, file in pickled.items()}
    settings = replace(settings, options={**settings.options, **loaded})
    for name in (name for name in settings.compiler.needs if not importlib.util.find_spec(name)):
        raise Inconclusive(f'The {settings.backend} backend needs {name}. Run: pip install "trt-minimize[onnx]"')
    backend: Backend = pkgutil.resolve_name(f"{__name__}.{settings.compiler.opener}")(settings)
    return backend


def describe_compiler(backend: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A backend of `torch.compile` by our name for it, if we have one, and the options that a hunt passes on."""
    given = {name: value for name, value in options.items() if value is not None}
    if str(getattr(backend, "__module__", None)).startswith("torch_tensorrt"):
        return "tensorrt", {name: value for name, value in given.items() if name != "device"} | timing_cache(given)
    return backend, given


def versions(device: torch.device) -> dict[str, Any]:
    found = {"trt_minimize": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return found | {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}
