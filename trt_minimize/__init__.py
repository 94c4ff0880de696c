"""Find the nodes of a PyTorch model that Torch-TensorRT gets wrong.

The names in `__all__` are the public API. They load on first use, so that the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trt_minimize.errors import Inconclusive, InputError

if TYPE_CHECKING:
    from trt_minimize.api.apply import apply_fix
    from trt_minimize.api.capture import capture
    from trt_minimize.api.minimizer import (
        TensorRTMinimizer,
        TensorRTMinimizerSetting,
        TensorRTMinizerSetting,
        assert_matches,
        lower_mod_default,
    )

__version__ = "0.1.0"
__all__ = [
    "Inconclusive",
    "InputError",
    "TensorRTMinimizer",
    "TensorRTMinimizerSetting",
    "TensorRTMinizerSetting",
    "apply_fix",
    "assert_matches",
    "capture",
    "lower_mod_default",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"apply_fix": ".api.apply", "capture": ".api.capture"}.get(name, ".api.minimizer")
    return getattr(importlib.import_module(module, __name__), name)
