"""The compilers under test, behind one protocol."""

import pickle
from dataclasses import replace
from pathlib import Path

from trt_minimize.backends.base import Backend
from trt_minimize.backends.generic import Compiler, PlugIn, eager
from trt_minimize.frontend.case import Form
from trt_minimize.settings import Settings, is_pickled


def open_backend(settings: Settings) -> Backend:
    """Raises `InputError` for a wrong name or option, and `Inconclusive` if the machine cannot run the backend."""
    pickled = {name: x["pickle"] for name, x in settings.options.items() if settings.route and is_pickled(x)}
    loaded = {name: pickle.loads(Path(file).read_bytes()) for name, file in pickled.items()}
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


def preferred_form(settings: Settings) -> Form | None:
    """The form in which users hand their model to the backend. None for a plug-in, which is promised our graphs."""
    if is_plug_in(settings.backend):
        return None
    takes_exports = settings.backend == "nvfuser" or (settings.backend == "tensorrt" and settings.route != "compile")
    return "program" if takes_exports else "module"


def is_plug_in(backend: str) -> bool:
    return ":" in backend and not backend.endswith(".pickle")
