"""The two ways in which a model is made less precise than its reference, each undone module by module."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from trt_minimize.frontend import modelopt
from trt_minimize.frontend.census import Census
from trt_minimize.frontend.mixed import mixed_precision
from trt_minimize.graph.precision import has_headroom
from trt_minimize.report.model import Changes, Kind
from trt_minimize.search.module_tree import ModuleTree, Plan, enclosing, is_inside


@dataclass(frozen=True)
class LowPrecision(ABC):
    census: Census

    @property
    @abstractmethod
    def tree(self) -> ModuleTree:
        """Of the modules that a plan may name."""

    def overflowing(self, path: str) -> list[int]:
        """The call in which the module's result is furthest out of the low precision's range, if there is one."""
        return []

    @abstractmethod
    @contextmanager
    def only(self, reference: nn.Module, path: str) -> Iterator[nn.Module]:
        """The reference, with one of its modules in low precision for as long as this lasts."""

    @abstractmethod
    def undone(self, changes: Changes, plan: Plan, gross: Collection[str]) -> list[Changes]:
        """The ways to keep these modules in fp32 or unquantized, the most exact first. Only the last is sure to run."""

    @abstractmethod
    def plan_in(self, changes: Changes) -> list[str]: ...

    @abstractmethod
    def kind(self, is_gross: bool) -> Kind: ...


@dataclass(frozen=True)
class Cast(LowPrecision):
    dtype: torch.dtype

    @property
    def tree(self) -> ModuleTree:
        return self._tree

    @cached_property
    def _tree(self) -> ModuleTree:
        return ModuleTree(self.census.modules)

    def overflowing(self, path: str) -> list[int]:
        use = self.census.modules[path]
        return [use.peak_call] if use.peak > torch.finfo(self.dtype).max else []

    @contextmanager
    def only(self, reference: nn.Module, path: str) -> Iterator[nn.Module]:
        in_fp32 = reference.get_submodule(path)
        parts = [name.removeprefix(path).lstrip(".") for name in self.census.parts if is_inside(name, path)]
        low = mixed_precision(copy.deepcopy(in_fp32), self.dtype, parts=["", *parts])
        if not path:
            yield low
            return
        reference.set_submodule(path, low)
        try:
            yield reference
        finally:
            reference.set_submodule(path, in_fp32)

    def undone(self, changes: Changes, plan: Plan, gross: Collection[str]) -> list[Changes]:
        """A result that is kept in fp32 should not be rounded at once, unless it goes into a product anyway."""
        uses = self.census.modules

        def is_multiplied(path: str) -> bool:
            return any(uses[parent].multiplies for parent in self.tree.ancestors[path][-1:])

        chosen = set(plan)
        plan = tuple(path for path in uses if path in chosen)  # in the model's order
        large = [path for path in plan if not has_headroom(uses[path].peak, self.dtype)]
        exact = [path for path in plan if path in large or not (path in gross or is_multiplied(path))]
        products = sorted({each.node.op for each in uses.values() if each.multiplies and not each.has_weights})
        changes = replace(changes, fp32_modules=list(plan))
        return [
            replace(changes, fp32_outputs=in_fp32, multiplying=products if in_fp32 else [])
            for in_fp32 in (exact, large)
        ]

    def plan_in(self, changes: Changes) -> list[str]:
        return changes.fp32_modules

    def kind(self, is_gross: bool) -> Kind:
        return "wrong_value" if is_gross else "drift"


@dataclass(frozen=True)
class Quantized(LowPrecision):
    quantizers: tuple[str, ...]  # the paths of those that are on in the model

    @property
    def tree(self) -> ModuleTree:
        holding = {outer for name in self.quantizers for outer in enclosing(name)}
        return ModuleTree(path for path in self.census.modules if path in holding)

    @contextmanager
    def only(self, reference: nn.Module, path: str) -> Iterator[nn.Module]:
        inside = [reference.get_submodule(name) for name in self.quantizers if is_inside(name, path)]
        try:
            for quantizer in inside:
                quantizer.enable()  # type: ignore[operator]
            yield reference
        finally:
            modelopt.switch_off(reference.get_submodule(path))

    def undone(self, changes: Changes, plan: Plan, gross: Collection[str]) -> list[Changes]:
        return [replace(changes, unquantized_modules=sorted(plan))]

    def plan_in(self, changes: Changes) -> list[str]:
        return changes.unquantized_modules

    def kind(self, is_gross: bool) -> Kind:
        return "quantization"
