"""Which modules of a model a task calls, from which line, and how large their results are."""

import functools
import inspect
import linecache
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.report.model import Node
from trt_minimize.torch_private import pytree

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear", "scaled_dot_product_attention"}


@dataclass
class Called:
    node: Node  # the module, as a report lists it
    weights: int
    has_weights: bool  # of its own
    is_part: bool = False  # the task itself calls it
    peaks: dict[int, float] = field(default_factory=dict)  # by sample: its largest result, masks aside
    multiplies: bool = False  # its own code has a matrix product, whose operands must be of one dtype


def take_census(model: nn.Module, sample: Callable[[], int]) -> dict[str, Called]:
    """Changes `model`, so that its calls fill in the result. Modules are listed in the order of their first calls."""
    found: dict[str, Called] = {}
    running: list[str] = []

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            found[running[-1]].multiplies |= getattr(function, "__name__", "").strip("_") in _PRODUCTS
            return function(*args, **(kwargs or {}))

    def counted(path: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if path not in found:
            weights = sum(each.numel() for each in module.parameters())
            found[path] = Called(_node(path, module), weights, any(True for _ in module.parameters(recurse=False)))
        found[path].is_part |= not running
        running.append(path)
        try:
            with Products() if len(running) == 1 else nullcontext():
                result = forwards[path](*args, **kwargs)
        finally:
            running.pop()
        for x in (x for x in floats_in(result) if x.numel()):
            if (peak := float(torch.stack(x.aminmax()).abs().max())) < 1e30:
                found[path].peaks[sample()] = max(found[path].peaks.get(sample(), 0.0), peak)
        return result

    forwards = {path: module.forward for path, module in model.named_modules()}
    for path, module in model.named_modules():
        replace_forward(module, functools.partial(counted, path, module))
    return found


def replace_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    """It keeps its signature, which `generate` reads."""
    module.forward = functools.wraps(module.forward)(lambda *args, **kwargs: function(*args, **kwargs))


def floats_in(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _node(path: str, module: nn.Module) -> Node:
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    file, line = next((place for place in places if not place[0].startswith(_LIBRARIES)), ("", 0))
    source, code = f"{Path(file).name}:{line}" if file else None, linecache.getline(file, line).strip()
    return Node(path or "model", type(module).__name__, path, source, path, code=code)
