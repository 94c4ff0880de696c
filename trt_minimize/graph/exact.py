"""The mode in which every reference runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_FLAGS = threading.RLock()  # TF32 is switched for the whole process


@contextmanager
def exactly() -> Iterator[None]:
    """Run PyTorch without autograd and without TF32, which cuDNN uses by default."""
    controls: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]  # type: ignore[attr-defined]
    with _FLAGS, torch.no_grad():
        before = [control.fp32_precision for control in controls]
        try:
            for control in controls:
                control.fp32_precision = "ieee"
            yield
        finally:
            for control, precision in zip(controls, before, strict=True):
                control.fp32_precision = precision
