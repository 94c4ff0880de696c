"""What a script hands to a compiler -> what a suite file can hold."""

import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor, fx

from trt_minimize.frontend.custom_ops import module_of
from trt_minimize.frontend.saved_graph import Pickler
from trt_minimize.graph.layout import copied, storage_of
from trt_minimize.observe.recorder import Recorder
from trt_minimize.torch_private import OpOverload, OpOverloadPacket, pytree

T = TypeVar("T")


def plain_options(options: Mapping[str, Any], recorder: Recorder) -> dict[str, Any]:
    """A value that has no literal is pickled beside the suite, and named as {"pickle": file}."""

    def plain(value: Any) -> Any:
        if isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, OpOverload | OpOverloadPacket):
            return f"torch.ops.{value}"
        if isinstance(value, set | frozenset | list | tuple):
            return sorted(map(plain, value), key=str) if isinstance(value, set | frozenset) else [*map(plain, value)]
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {key: plain(item) for key, item in value.items()}
        raise TypeError

    found = {}
    for name, value in options.items():
        try:
            found[name] = plain(value)
        except TypeError:
            found[name] = {"pickle": pickled(value, "option", recorder)}
    return found


def pickled(value: Any, kind: str, recorder: Recorder) -> str:
    """The name of a new file that holds `value`, with its code if that is the user's own."""
    module = sys.modules.get(getattr(value, "__module__", ""))
    with ExitStack() as stack:
        if module and _own_file(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        with (path := recorder.new_file(kind, ".pickle")).open("wb") as file:
            Pickler(file).dump(value)
    return path.name


def op_imports(module: fx.GraphModule) -> list[str]:
    """The modules, or the user's own files, that register the graph's custom ops."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    targets: Iterable[Any] = {node.target for graph in graphs for node in graph.nodes}
    ops = (getattr(op, op.overloads()[0]) if isinstance(op, OpOverloadPacket) else op for op in targets)
    custom = (op for op in ops if isinstance(op, OpOverload) and op.namespace not in ("aten", "prims"))
    names = {name for op in custom if (name := module_of(op)) in sys.modules} - {"__main__"}
    return sorted(("." not in name and _own_file(name)) or name for name in names)


def size_of(inputs: Any) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor))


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
    with suppress(AttributeError, TypeError):
        file = Path(sys.modules[module].__file__).resolve()  # type: ignore[arg-type]
        installed = any(file.is_relative_to(Path(folder).resolve()) for folder in sysconfig.get_paths().values())
        return None if installed or "site-packages" in file.parts or module.startswith("torch") else str(file)
    return None
