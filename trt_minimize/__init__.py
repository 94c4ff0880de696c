"""Find the nodes of a PyTorch model that Torch-TensorRT gets wrong.

The names in `__all__` are the public API. They load on first use, so that the command line starts without torch.
PYTEST_DONT_REWRITE, since this package may be imported before pytest finds its plug-in.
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
        lower_mod_default,
    )
    from trt_minimize.testing.assertion import assert_matches

__version__ = "0.2.2"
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
_MODULES = {"apply_fix": ".api.apply", "capture": ".api.capture", "assert_matches": ".testing.assertion"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES.get(name, ".api.minimizer"), __name__), name)
