"""The values that a script hands to a compiler: what they are, and how a suite file can hold them."""

import copy
import hashlib
import io
import pickle
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import cloudpickle
import torch
from torch import Tensor, fx

from trt_minimize.backends import versions
from trt_minimize.errors import InputError
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.custom_ops import module_of
from trt_minimize.frontend.saved_graph import Pickler
from trt_minimize.frontend.sources import is_installed
from trt_minimize.frontend.widening import widen_literals, widened
from trt_minimize.graph.layout import copied, identical, is_dense, storage_of
from trt_minimize.observe.journal import BuildRequest, Journal
from trt_minimize.settings import Settings
from trt_minimize.torch_private import OpOverload, OpOverloadPacket, pytree

T = TypeVar("T")


def plain_options(options: Mapping[str, Any], journal: Journal) -> dict[str, Any]:
    """A value that has no literal is pickled beside the suite, and named as {"pickle": file}."""

    def plain(value: Any) -> Any:
        if isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.dtype | Path):
            return str(value)
        if isinstance(value, OpOverload | OpOverloadPacket):
            return f"torch.ops.{value}"
        if isinstance(value, set | frozenset):
            return sorted(map(plain, value), key=str)
        if isinstance(value, list | tuple):
            return [*map(plain, value)]
        if type(value).__module__.startswith("torch_tensorrt") and type(value).__name__ == "dtype":
            return str(value.to(torch.dtype))
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {key: plain(item) for key, item in value.items()}
        raise TypeError

    found = {}
    for name, value in options.items():
        try:
            found[name] = plain(value)
        except TypeError:
            found[name] = {"pickle": pickled(value, "option", journal)}
    return found


def pickled(value: Any, kind: str, journal: Journal) -> str:
    """The name of a file that holds `value`, with its code if that is the user's own.

    It is named by its content, so graphs share the file of their backend unless the script has changed that.
    """
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    with ExitStack() as stack:
        if module and _own_file(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            Pickler(data := io.BytesIO()).dump(value)
        except Exception:
            pickle.dump(_OfThisProcess(value), data := io.BytesIO())
    name = f"{kind}-{hashlib.sha256(data.getvalue()).hexdigest()[:16]}.pickle"
    journal.write_file(name, data.getvalue())
    return name


class _OfThisProcess:
    """It pickles as a reference to a value that cannot be pickled."""

    values: ClassVar[dict[int, Any]] = {}

    def __init__(self, value: Any) -> None:
        self._key = id(self.values.setdefault(id(value), value))

    def __reduce__(self) -> tuple[Any, ...]:
        return of_this_process, (self._key,)


def of_this_process(key: int) -> Any:
    if key not in _OfThisProcess.values:
        raise InputError("the script's backend or one of its options cannot be pickled, so only `run` can hunt it.")
    return _OfThisProcess.values[key]


def op_imports(module: fx.GraphModule) -> list[str]:
    """The modules, or the user's own files, that register the graph's custom ops."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    targets: Iterable[Any] = {node.target for graph in graphs for node in graph.nodes}
    ops = (getattr(op, op.overloads()[0]) if isinstance(op, OpOverloadPacket) else op for op in targets)
    custom = (op for op in ops if isinstance(op, OpOverload) and op.namespace not in ("aten", "prims"))
    names = {name for op in custom if (name := module_of(op)) in sys.modules} - {"__main__"}
    return sorted(("." not in name and _own_file(name)) or name for name in names)


def environment(build: BuildRequest) -> dict[str, Any]:
    backend = "script's own" if build.backend.endswith(".pickle") else build.backend
    return versions(torch.device(build.device)) | {"backend": backend}


def as_reference(module: fx.GraphModule, settings: Settings) -> fx.GraphModule:
    """The graph as the flags want it for a reference: as it is, or else a copy in fp32."""
    if not (settings.reference or settings.precision):
        return module
    widen_literals(full := copy.deepcopy(module).float())
    return cast(fx.GraphModule, modelopt.switch_off(full)) if settings.reference else full


@contextmanager
def reference_inputs(inputs: Sequence[Any], settings: Settings) -> Iterator[Sequence[Any]]:
    """The inputs as `as_reference` takes them. What it writes to them reaches `inputs`."""
    widens = settings.reference or settings.precision
    given = [widened(x) if widens and isinstance(x, Tensor) else x for x in inputs]
    yield given
    for low, full in zip(inputs, given, strict=True):
        if full is not low and not identical(full.to(low.dtype), low):
            low.copy_(full)


def size_of(inputs: Any) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(inputs) if is_dense(leaf))


def snapshot(inputs: T) -> T:
    """A copy on the CPU, with its strides and shared storage. A plain slice of a large tensor is copied alone."""
    tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    sharing = Counter(map(storage_of, tensors))
    with torch.inference_mode(False), torch.no_grad():
        alone: T = pytree.tree_map_only(
            Tensor, lambda x: x.clone() if x.is_contiguous() and sharing[storage_of(x)] == 1 else x, inputs
        )
        return copied(alone, lambda tensor: tensor.to("cpu", copy=True))


def _own_file(module: str) -> str | None:
    file = getattr(sys.modules[module], "__file__", None)
    if not file or module.startswith("torch") or is_installed(path := Path(file).resolve()):
        return None
    return str(path)
