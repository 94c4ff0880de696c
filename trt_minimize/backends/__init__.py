"""The compilers under test, behind one protocol."""

from trt_minimize.backends.base import Backend
from trt_minimize.backends.generic import Compiler, PlugIn, eager
from trt_minimize.settings import Settings


def open_backend(settings: Settings) -> Backend:
    """Raises `InputError` for a wrong name or option, and `Inconclusive` if the machine cannot run the backend."""
    if settings.backend == "tensorrt":
        from trt_minimize.backends.tensorrt import TensorRT

        return TensorRT(settings)
    if settings.backend == "eager":
        return eager(settings)
    return PlugIn(settings) if ":" in settings.backend else Compiler(settings)
