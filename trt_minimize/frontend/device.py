"""Where a hunt runs."""

import torch

from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.settings import Settings


def choose_device(settings: Settings) -> torch.device:
    """The device asked for, else the GPU if there is one. Indexed, because graphs compare devices."""
    try:
        device = torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"unknown device {settings.device!r}. Use cpu, cuda or cuda:N.") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"unsupported device {settings.device!r}. Use cpu, cuda or cuda:N.")
    if device.type == "cpu":
        if settings.device and settings.compiler.needs_gpu and torch.cuda.is_available():
            raise InputError("TensorRT does not run on the CPU. Drop --device, or choose another --backend.")
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise Inconclusive(f"There is no {device} here: torch {torch.__version__} sees {count} CUDA GPUs.")
    return torch.device("cuda", device.index or 0)
