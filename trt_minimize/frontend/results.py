"""What a call returns -> labelled tensors, which is the form in which every result is stored and compared."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from trt_minimize.graph.program import boxed
from trt_minimize.torch_private import pytree

Results = dict[str, Tensor]  # labelled "output 0", "input x" for an input that was written to, and STRUCTURE
STRUCTURE = "structure"  # all of a result that is not numbers: its nesting, keys, lengths and text, as JSON
_NO_DATA = nn.Module | ModuleType | type | FunctionType | MethodType | torch.dtype | torch.device


def labelled(result: Any) -> Results:
    """Its tensors and numbers in the order of an export, as a graph or a built file gives them."""
    leaves = pytree.tree_leaves(result)
    opened = (each for leaf in leaves for each in ([leaf] if isinstance(leaf, Tensor | int | float) else _inside(leaf)))
    return _numbered(map(boxed, opened))


def with_structure(result: Any) -> Results:
    """All of a result that Python code has put together: its numbers, and the STRUCTURE around them."""
    opener = _Opener()
    text = json.dumps(opener.outline(result)).encode()
    return _numbered(opener.tensors) | {STRUCTURE: torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def structure_in(results: Mapping[str, Tensor]) -> Any:
    """Lists, dicts, text and None, with 0 in the place of each tensor."""
    return json.loads(bytes(results[STRUCTURE].tolist()))


def outputs_among(labels: Iterable[str]) -> list[str]:
    return [label for label in labels if label.startswith("output ")]


def _numbered(tensors: Iterable[Tensor]) -> Results:
    return {f"output {at}": tensor for at, tensor in enumerate(tensors)}


def _inside(leaf: Any) -> list[Tensor]:
    """The tensors that an array or an object such as a cache holds."""
    opener = _Opener(takes_numbers=False)
    opener.outline(leaf)
    return opener.tensors


class _Opener:
    """Numbers that stand together in a list or a dict become one tensor, so that they are judged on one scale."""

    def __init__(self, takes_numbers: bool = True) -> None:
        self.tensors: list[Tensor] = []
        self._takes_numbers = takes_numbers
        self._open: set[int] = set()  # the containers around the current value

    def outline(self, value: Any) -> Any:
        if value is None or isinstance(value, str):
            return value
        if (tensor := self._as_tensor(value)) is not None:
            self.tensors.append(tensor)
            return 0
        if isinstance(value, _NO_DATA) or id(value) in self._open:
            return None
        self._open.add(id(value))
        try:
            return self._container(value)
        finally:
            self._open.remove(id(value))

    def _container(self, value: Any) -> Any:
        if isinstance(value, numpy.ndarray | numpy.generic):
            return self.outline(value.tolist())
        if isinstance(value, Mapping):
            keys = sorted(value, key=str)
            if self._takes_numbers and _are_numbers(items := [value[key] for key in keys], nested=False):
                self.tensors.append(torch.tensor(items))
                return dict.fromkeys(map(str, keys), 0)
            return {str(key): self.outline(value[key]) for key in keys}
        if isinstance(value, set | frozenset):
            return self.outline(sorted(value, key=str))
        if isinstance(value, list | tuple):
            return [self.outline(item) for item in value]
        if is_dataclass(value):
            return {each.name: self.outline(getattr(value, each.name, None)) for each in fields(value)}
        names = sorted({*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())})
        if names and not isinstance(value, Enum):
            return {name: self.outline(getattr(value, name, None)) for name in names}
        has_a_value = isinstance(value, Enum) or any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
        return repr(value) if has_a_value else None

    def _as_tensor(self, value: Any) -> Tensor | None:
        if isinstance(value, Tensor):
            return value
        if hasattr(value, "__array_interface__") and (array := numpy.asarray(value)).dtype.kind in "biufc":
            return torch.from_numpy(numpy.array(array, array.dtype.newbyteorder("="), order="C"))
        if not self._takes_numbers:
            return None
        if isinstance(value, int | float | complex) and not isinstance(value, Enum):
            return torch.tensor(value)
        if isinstance(value, list | tuple) and _are_numbers(value, nested=True):
            return torch.tensor(value)
        return None


def _are_numbers(items: Any, nested: bool) -> bool:
    """Whether the items are numbers of one type or, if `nested`, lists of equal shape that hold such."""
    kinds = {type(item) for item in items}
    if nested and kinds and kinds <= {list, tuple} and len({len(item) for item in items}) == 1:
        return _are_numbers([each for item in items for each in item], nested)
    return len(kinds) == 1 and kinds <= {bool, int, float}


def flaw(output: Tensor) -> str | None:
    """Why a match with this result of the reference shows little, if it does."""
    if output.numel() == 0:
        return "empty"
    if not output.is_floating_point():
        return None
    if not output.float().isfinite().any():
        return "all NaN or inf"
    if not output.double().nan_to_num().any():
        return "all zeros"
    return "partly NaN" if output.isnan().any() else None


def shows_something(flaws: Iterable[str | None], is_part: bool) -> bool:
    """Whether a match with results of these flaws is evidence. A part of a program may well give only zeros."""
    usable = {None, "partly NaN", *(("all zeros", "empty") if is_part else ())}
    return not usable.isdisjoint(flaws)


def texts_in(outline: Any) -> Iterator[str]:
    if isinstance(outline, str):
        yield outline
    elif isinstance(outline, dict | list):
        for item in outline.values() if isinstance(outline, dict) else outline:
            yield from texts_in(item)
