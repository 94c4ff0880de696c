"""Undoing what a call does to Python objects and to tensors, so that the same call can be made a second time."""

import io
import itertools
import logging
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from trt_minimize import torch_private
from trt_minimize.graph.layout import is_dense, is_plain, storage_of
from trt_minimize.observe.frames import is_own_file
from trt_minimize.torch_private import TorchDispatchMode, pytree

_MOST_OBJECTS, _MOST_ARRAY_BYTES = 500_000, 2**26
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_NOTHING, _CACHE = object(), type(cache(bool))
_LAZY = nn.UninitializedParameter | nn.UninitializedBuffer  # the first call changes their class
_NOT_THE_SCRIPTS = ("torch", "trt_minimize")  # what their functions hold is no state of the script
_MACHINERY = ("torch._", "torch.fx", "trt_minimize", "typing", "logging", "functools")  # nor what their objects hold

# The types that are written in C, and whose state is constant or is saved here. Any other may hide some.
_KNOWN: tuple[type, ...] = (
    *(object, int, float, complex, str, bytes, tuple, frozenset, range, slice, type(...), dict, list, set, deque),
    *(property, staticmethod, classmethod, types.SimpleNamespace, types.MappingProxyType, types.GenericAlias),
    *(types.CodeType, weakref.ref, operator.attrgetter, operator.itemgetter, torch.finfo, torch.iinfo, numpy.ndarray),
)
_CONSTANT = numpy.generic | numpy.dtype | numpy.ufunc


class NotUndoable(BaseException):
    """The call is about to do what cannot be taken back. Not an `Exception`, so that its code lets this through."""


@dataclass
class _Place:
    """Something that a call may change."""

    read: Callable[[], Any]  # gives a shallow copy
    write: Callable[[Any], None]  # changes nothing if it holds that already
    saved: Any


class Snapshot:
    """The state that a call can reach, as it was before the call."""

    def __init__(self) -> None:
        self.written: list[Tensor] = []  # the tensors that were there before, and that the call has written to
        self._places: list[_Place] = []
        self._containers: list[tuple[Any, Any]] = []  # each dict and list, and a copy of it
        self._seen: dict[int, Any] = {}
        self._saved_views: set[Hashable] = set()
        self._array_bytes = 0

    def add(self, root: Any) -> None:
        """Save all that `root` refers to. Raises `NotUndoable` for what may change and cannot be saved."""
        pending = [root]
        while pending:
            value = pending.pop()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            pending += self._save(value)
            if len(self._seen) + len(pending) > _MOST_OBJECTS:
                raise NotUndoable

    def add_globals(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        """Save a module's variables, and what those of these `names` refer to. The others may be whole data sets."""
        pending, visited = [namespace], set[int]()
        while pending:
            visited.add(id(namespace := pending.pop()))
            if id(namespace) not in self._seen:
                self._seen[id(namespace)] = namespace
                self._save_dict(namespace)
            for value in (namespace[name] for name in names if name in namespace):
                if not isinstance(value, types.ModuleType):
                    self.add(value)
                elif _is_own_module(vars(value)) and id(vars(value)) not in visited:
                    pending.append(vars(value))

    def add_tensor(self, tensor: Tensor) -> None:
        """Save a tensor's values, before an op writes to it."""
        view = storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
        if view not in self._saved_views:
            self._saved_views.add(view)
            self.written.append(tensor)
            self._places.append(_Place(tensor.clone, partial(torch_private.overwrite, tensor), tensor.detach().clone()))

    def changes(self) -> list[Callable[[], Any]]:
        """For each variable, attribute, key or stretch of a list that has changed, a function that reads it."""
        found: list[Callable[[], Any]] = []
        for live, saved in self._containers:
            if isinstance(live, dict) and not _is_same(live.values(), saved.values()):
                found += (partial(live.get, key) for key, new in live.items() if saved.get(key, _NOTHING) is not new)
            elif not isinstance(live, dict | set) and not _is_same(live, saved):
                unchanged = sum(1 for _ in itertools.takewhile(bool, map(operator.is_, live, saved)))
                found.append(partial(_from, live, unchanged))
        return found

    def restore(self) -> None:
        _write_all(self._places, [place.saved for place in self._places])

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """For a while, everything is as it was saved. Afterwards it is as it is now."""
        with torch_private.outside_dispatch_modes(), torch.no_grad():
            now = [place.read() for place in self._places]
        try:
            self.restore()
            yield
        finally:
            _write_all(self._places[: len(now)], now)

    def _save(self, value: Any) -> list[Any]:
        """Returns what it refers to."""
        kind = type(value)
        if issubclass(kind, types.ModuleType | logging.Logger):
            return []
        if issubclass(kind, torch.Generator | _LAZY) or _is_own_cache(value):
            raise NotUndoable
        if issubclass(kind, type):
            return self._save_class(value)
        if kind is types.FunctionType:
            is_the_scripts = str(value.__globals__.get("__name__")).partition(".")[0] not in _NOT_THE_SCRIPTS
            held = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
            return held if is_the_scripts else [vars(value).get("__wrapped__")]
        if kind in (types.MethodType, types.BuiltinMethodType):
            return [value.__self__, getattr(value, "__func__", None)]
        if kind is partial:
            return [value.func, value.args, value.keywords]
        if kind is types.CellType:
            with suppress(ValueError):  # it is empty
                self._keep(partial(getattr, value, "cell_contents"), partial(setattr, value, "cell_contents"))
                return [value.cell_contents]
            return []
        if kind.__module__.startswith(_MACHINERY) and not issubclass(kind, nn.Module | Tensor):
            return []
        return [*self._save_contents(value), *self._save_attributes(value)]

    def _save_contents(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, dict):
            self._save_dict(value)
            return list(dict.values(value))
        if issubclass(kind, list | set | deque):
            self._keep(partial(list, value), partial(_refill, value))
            self._containers.append((value, self._places[-1].saved))
            return list(value)
        if issubclass(kind, tuple | frozenset):
            return list(value)
        if issubclass(kind, numpy.ndarray) and value.flags.writeable:
            self._array_bytes += value.nbytes
            if self._array_bytes > _MOST_ARRAY_BYTES:
                raise NotUndoable
            self._keep(value.copy, partial(numpy.copyto, value))
        elif issubclass(kind, Tensor):
            return self._save_tensor(value)
        elif issubclass(kind, io.IOBase):
            if not value.closed and value.readable():
                raise NotUndoable
        elif issubclass(kind, Iterator) or not (issubclass(kind, _CONSTANT) or _native_base(kind) in _KNOWN):
            raise NotUndoable
        return []

    def _save_tensor(self, tensor: Tensor) -> list[Any]:
        """What can be assigned. Its values are saved only when an op writes to them."""
        if is_plain(tensor):
            self._keep(partial(getattr, tensor, "data"), partial(_set_data, tensor))
        if not tensor.is_leaf:
            return []
        for name in ("requires_grad", "grad"):
            self._keep(partial(getattr, tensor, name), partial(_set_if_changed, tensor, name))
        return [tensor.grad]

    def _save_attributes(self, value: Any) -> list[Any]:
        held: list[Any] = [type(value)] if type(value).__module__ != "builtins" else []
        with suppress(AttributeError):
            held.append(object.__getattribute__(value, "__dict__"))
        for kind in (kind for kind in type(value).__mro__ if "__slots__" in vars(kind)):
            for slot in (each for each in vars(kind).values() if type(each) is types.MemberDescriptorType):
                with suppress(AttributeError):
                    self._keep(partial(slot.__get__, value), partial(slot.__set__, value))
                    held.append(slot.__get__(value))
        return held

    def _save_class(self, kind: type) -> list[Any]:
        if not _is_own_module(getattr(sys.modules.get(kind.__module__), "__dict__", {})):
            return []
        if "__del__" in vars(kind):  # it would run for what a rehearsal has made
            raise NotUndoable
        self._keep(lambda: dict(vars(kind)), partial(_set_class_attributes, kind))
        return [*kind.__bases__, *vars(kind).values()]

    def _save_dict(self, live: dict[Any, Any]) -> None:
        self._keep(lambda: dict(live.items()), partial(_refill_dict, live))
        self._containers.append((live, self._places[-1].saved))

    def _keep(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self._places.append(_Place(read, write, read()))


class SavingWrites(TorchDispatchMode):
    """Saves each tensor that an op is about to write to, unless an op under this mode has made it."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot, self._made = snapshot, set[Hashable]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:  # other processes take part
            raise NotUndoable
        if sys.getprofile() is None:  # the code has caught the error that was to stop it
            raise NotUndoable
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        for target in pytree.tree_leaves(torch_private.written_arguments(op, args, kwargs or {})):
            if not isinstance(target, Tensor) or (is_dense(target) and storage_of(target) in self._made):
                continue
            joins_autograd = torch.is_grad_enabled() and any(x.requires_grad for x in given)
            if joins_autograd or not is_dense(target) or torch.Tag.inplace_view in op.tags:
                raise NotUndoable
            self._snapshot.add_tensor(target)

        result = op(*args, **(kwargs or {}))
        made = {storage_of(x) for x in pytree.tree_leaves(result) if is_dense(x)}
        is_fresh = op is torch.ops.aten.lift_fresh.default
        self._made |= made if is_fresh else made - {storage_of(x) for x in given if is_dense(x)}
        return result


def _write_all(places: list[_Place], values: list[Any]) -> None:
    """The last first, since two tensors may share some of their memory."""
    with torch_private.outside_dispatch_modes(), torch.no_grad():
        for place, value in zip(reversed(places), reversed(values), strict=True):
            place.write(value)


def _native_base(kind: type) -> type:
    """The class that gives its instances their layout in memory."""
    return next(base for base in kind.__mro__ if type(vars(base).get("__new__")) is types.BuiltinFunctionType)


def _is_own_cache(value: Any) -> bool:
    """A function of the script's under `functools.lru_cache`, which would keep what a rehearsal has made."""
    return type(value) is _CACHE and _is_own_module(getattr(value.__wrapped__, "__globals__", {}))


def _from(container: Any, start: int) -> list[Any]:
    return list(container)[start:]


def _set_if_changed(owner: Any, name: str, value: Any) -> None:
    if getattr(owner, name) is not value:
        setattr(owner, name, value)


def _is_own_module(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__") == "__main__" or is_own_file(namespace.get("__file__") or "<frozen>")


def _is_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


def _refill(container: Any, items: list[Any]) -> None:
    if not _is_same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(live: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Dynamo keeps its compiled code among a module's variables, under names that begin with two underscores."""
    for key in [key for key in live if key not in saved and not (isinstance(key, str) and key.startswith("__"))]:
        del live[key]
    keys = [key for key in live if key in saved]
    is_reordered = not _is_same(keys, saved)
    for key, value in saved.items():
        if is_reordered:
            live.pop(key, None)
        if is_reordered or live[key] is not value:
            live[key] = value


def _set_class_attributes(kind: type, saved: dict[str, Any]) -> None:
    for name in vars(kind).keys() - saved.keys():
        delattr(kind, name)
    for name, value in saved.items():
        if name not in vars(kind) or vars(kind)[name] is not value:
            setattr(kind, name, value)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if (storage_of(tensor), tensor.shape, tensor.dtype) != (storage_of(data), data.shape, data.dtype):
        tensor.data = data
