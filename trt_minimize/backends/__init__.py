"""The compilers under test, behind one protocol."""

from trt_minimize.backends.base import Backend
from trt_minimize.backends.generic import Compiler, PlugIn, eager
from trt_minimize.frontend.case import Form
from trt_minimize.settings import Settings


def open_backend(settings: Settings) -> Backend:
    """Raises `InputError` for a wrong name or option, and `Inconclusive` if the machine cannot run the backend."""
    if settings.backend == "tensorrt":
        from trt_minimize.backends.tensorrt import TensorRT

        return TensorRT(settings)
    if settings.backend == "eager":
        return eager(settings)
    return PlugIn(settings) if ":" in settings.backend else Compiler(settings)


def preferred_form(settings: Settings) -> Form | None:
    """The form in which users hand their model to the backend. None for a plug-in, which is promised our graphs."""
    return "program" if settings.backend == "tensorrt" else None if ":" in settings.backend else "module"
