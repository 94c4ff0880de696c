"""Which modules and methods of a model are called, from which line, and how large their results are."""

import functools
import inspect
import linecache
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.frontend.case import Case
from trt_minimize.frontend.parts import wrap_part
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.program import Call
from trt_minimize.report.model import Node
from trt_minimize.torch_private import pytree

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear", "scaled_dot_product_attention"}
_SAMPLING = {"multinomial", "bernoulli", "normal", "rand", "randn", "rand_like", "randn_like", "randint"}
_MASK = 1e30  # a value of this size is the fill of a mask
_Methods = tuple[str, ...]  # the model's methods that are running, the outermost first


@dataclass
class ModuleUse:
    node: Node  # the module, as a report lists it
    weights: int
    has_weights: bool  # of its own
    peak: float = 0.0  # its largest result in the samples of the search, masks aside
    peak_call: int = 0
    multiplies: bool = False  # its own code has a matrix product, whose operands must be of one dtype


@dataclass(frozen=True)
class Census:
    modules: dict[str, ModuleUse] = field(default_factory=dict)  # in the order of their first calls
    parts: list[str] = field(default_factory=list)  # the modules and methods that the task itself calls
    reads_weights: bool = False  # the task's own code computes with the model's weights


def take_census(case: Case) -> Census:
    """Run each sample once on a copy of the reference."""
    counter = _Counter(model := case.load_reference())
    for index, call in enumerate(case.calls):
        if not call.varied and call.values not in counter.seen:
            counter.seen.add(call.values)
            counter.call, arguments = (index, call), case.arguments(call)
            with exactly(), counter:
                case.call(model, arguments, call.sample)
        if index + 1 < len(case.calls) and case.calls[index + 1].fresh:
            model = counter.watching(case.load_reference())
    return counter.census()


def floats_in(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


class _Counter(torch.overrides.TorchFunctionMode):
    """A method is a part if it computes with floats, unless it drives the model as `generate` does.

    It drives the model if it calls its own module, draws random numbers, or calls a method that does either.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.seen: set[int] = set()
        self.call = 0, Call("", 0)
        self._modules: dict[str, ModuleUse] = {}
        self._running: list[str] = []
        self._entries: dict[tuple[_Methods, str], None] = {}  # the modules that were called from outside any other
        self._computing: dict[_Methods, None] = {}
        self._drivers: set[str] = set()
        self._reads_weights = False
        self.watching(model)

    def watching(self, model: nn.Module) -> nn.Module:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._weights = set(map(id, model.parameters()))
        for path, module in list(model.named_modules()):
            wrap_part(model, path, functools.partial(functools.partial, self._counted, path, module))
        return model

    def census(self) -> Census:
        calling = {method for methods, _ in self._entries for method in methods}
        found = set()
        for methods in self._computing:
            rest = [method for method in methods if method not in self._drivers]
            if rest and (rest[0] in calling or len(rest) == len(methods)):  # a driver's mere helper is a part of it
                found.add(rest[0])
        parts = [next((method for method in methods if method in found), path) for methods, path in self._entries]
        return Census(self._modules, list(dict.fromkeys([*parts, *sorted(found)])), self._reads_weights)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "").strip("_")
        if self._running:
            self._modules[self._running[-1]].multiplies |= name in _PRODUCTS
        elif name in _SAMPLING:
            self._drivers.update(self._methods())
        elif floats_in(result) and (operands := floats_in((args, kwargs))):
            if methods := self._methods():
                self._computing[methods] = None
            else:
                self._reads_weights |= any(id(operand) in self._weights for operand in operands)
        return result

    def _counted(self, path: str, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if path not in self._modules:
            weights = sum(each.numel() for each in module.parameters())
            has_weights = any(True for _ in module.parameters(recurse=False))
            self._modules[path] = ModuleUse(_node(path, module), weights, has_weights)
        if not self._running:
            self._entries[methods := self._methods(), path] = None
            own = [at for at, method in enumerate(methods) if method.rpartition(".")[0] == path]
            self._drivers.update(methods[: own[-1] + 1] if own else ())
        self._running.append(path)
        try:
            result = forward(*args, **kwargs)
            self._note_peak(self._modules[path], result)
        finally:
            self._running.pop()
        return result

    def _note_peak(self, use: ModuleUse, result: Any) -> None:
        index, call = self.call
        for tensor in (each for each in floats_in(result) if each.numel() and each.itemsize > 1 and not call.held_out):
            if use.peak < (peak := float(torch.stack(tensor.aminmax()).abs().max())) < _MASK:
                use.peak, use.peak_call = peak, index

    def _methods(self) -> _Methods:
        found = []
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            code = frame.f_code
            if code.co_argcount and not code.co_filename.startswith(_LIBRARIES) and code.co_name != "__call__":
                owner = frame.f_locals.get(code.co_varnames[0])
                if id(owner) in self._paths and inspect.isfunction(getattr(type(owner), code.co_name, None)):
                    found.append(f"{self._paths[id(owner)]}.{code.co_name}".lstrip("."))
        return tuple(reversed(found))


def _node(path: str, module: nn.Module) -> Node:
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    file, line = next((place for place in places if not place[0].startswith(_LIBRARIES)), ("", 0))
    source, code = f"{Path(file).name}:{line}" if file else None, linecache.getline(file, line).strip()
    return Node(path or "model", type(module).__name__, path, source, path, code=code)
