"""The two ways in which a model is made less precise than its reference, each undone module by module."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from trt_minimize.diagnose.recipes import mixed_code, modelopt_code
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.mixed import mixed_precision
from trt_minimize.graph.precision import has_headroom
from trt_minimize.report.model import Changes, Kind
from trt_minimize.search.modules import Plan, is_inside
from trt_minimize.task.census import Called


@dataclass(frozen=True)
class Narrowing(ABC):
    model: nn.Module  # as it was given, in fp32
    called: Mapping[str, Called]

    @property
    def modules(self) -> list[str]:
        """Those that a plan may name."""
        return list(self.called)

    def overflowing(self, path: str) -> list[int]:
        """The sample in which the module's result is furthest out of the narrow range, if there is one."""
        return []

    @abstractmethod
    @contextmanager
    def only(self, reference: nn.Module, path: str) -> Iterator[nn.Module]:
        """The reference, with one of its modules narrow for as long as this lasts."""

    @abstractmethod
    def undone(self, changes: Changes, plan: Plan, gross: Collection[str]) -> list[Changes]:
        """The ways to keep these modules precise, the most exact first. Only the last is sure to run."""

    @abstractmethod
    def code(self, changes: Changes) -> str:
        """What applies the plan without this package."""

    @abstractmethod
    def words(self, listed: str) -> str: ...

    @abstractmethod
    def kind(self, is_gross: bool) -> Kind: ...


@dataclass(frozen=True)
class Cast(Narrowing):
    dtype: torch.dtype
    samples: Sequence[int]  # those of the search

    def overflowing(self, path: str) -> list[int]:
        peak, peaks = self._peak(path), self.called[path].peaks
        return [at for at in self.samples if peaks.get(at) == peak > torch.finfo(self.dtype).max][:1]

    def _peak(self, path: str) -> float:
        return max(self.called[path].peaks.get(index, 0.0) for index in self.samples)

    @contextmanager
    def only(self, reference: nn.Module, path: str) -> Iterator[nn.Module]:
        wide = reference.get_submodule(path)
        inner = (name for name, each in self.called.items() if each.is_part and is_inside(name, path))
        parts = [name.removeprefix(path).lstrip(".") for name in inner]
        narrow = mixed_precision(copy.deepcopy(wide), self.dtype, parts=["", *parts])
        if not path:
            yield narrow
            return
        reference.set_submodule(path, narrow)
        try:
            yield reference
        finally:
            reference.set_submodule(path, wide)

    def undone(self, changes: Changes, plan: Plan, gross: Collection[str]) -> list[Changes]:
        """A result that is kept precise should not be rounded at once, unless it goes into a product anyway."""

        def is_multiplied(path: str) -> bool:
            parent = max((each for each in self.called if is_inside(path, each)), key=len, default=None)
            return parent is not None and self.called[parent].multiplies

        large = [path for path in plan if not has_headroom(self._peak(path), self.dtype)]
        exact = [path for path in plan if path in large or not (path in gross or is_multiplied(path))]
        products = sorted({each.node.op for each in self.called.values() if each.multiplies and not each.has_weights})
        changes = replace(changes, fp32_modules=list(plan))
        return [replace(changes, fp32_outputs=wide, multiplying=products if wide else []) for wide in (exact, large)]

    def code(self, changes: Changes) -> str:
        return mixed_code(self.dtype, changes.fp32_modules, changes.fp32_outputs, changes.parts, changes.multiplying)

    def words(self, listed: str) -> str:
        return f"keep {listed} in fp32"

    def kind(self, is_gross: bool) -> Kind:
        return "wrong_value" if is_gross else "drift"


@dataclass(frozen=True)
class Quantized(Narrowing):
    @property
    def modules(self) -> list[str]:
        quantizers = modelopt.quantizers(self.model)
        return [path for path in self.called if any(is_inside(name, path) for name in quantizers)]

    @contextmanager
    def only(self, reference: nn.Module, path: str) -> Iterator[nn.Module]:
        inside = [reference.get_submodule(name) for name in modelopt.quantizers(self.model) if is_inside(name, path)]
        try:
            for quantizer in inside:
                quantizer.enable()  # type: ignore[operator]
            yield reference
        finally:
            modelopt.switch_off(reference)

    def undone(self, changes: Changes, plan: Plan, gross: Collection[str]) -> list[Changes]:
        return [replace(changes, unquantized_modules=list(plan))]

    def code(self, changes: Changes) -> str:
        names = modelopt.quantizers(self.model)
        return modelopt_code([n for n in names if any(is_inside(n, path) for path in changes.unquantized_modules)])

    def words(self, listed: str) -> str:
        return f"leave {listed} unquantized"

    def kind(self, is_gross: bool) -> Kind:
        return "quantization"
