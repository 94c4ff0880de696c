"""Every use of an API that torch does not promise to keep. One that has moved raises an error that names it."""

import copy
import importlib
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trt_minimize.errors import Inconclusive

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "OperatorBase", "TorchDispatchMode", "pytree"]

PRELOADED = ("torch._dynamo", "torch.export._trace")  # every build imports them, and they take seconds


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise Inconclusive(
            f"torch {torch.__version__} has no {module}.{name}. This trt-minimize needs torch 2.11 to 2.15."
        ) from error


def schema(op: OpOverload) -> Any:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def version(tensor: Tensor) -> int:
    """A count that each write to the tensor's storage raises."""
    return tensor._version


def defining_module(op: OpOverload) -> str | None:
    """The imported Python module that registered a custom op."""
    name = schema(op).name
    if definition := _find("torch._library.custom_ops", "OPDEFS").get(name):
        return str(definition._init_fn.__module__)
    files = re.findall(r"registered at (.+\.py):\d+", _find("torch._C", "_dispatch_dump")(name))
    modules = {vars(module).get("__file__"): key for key, module in list(sys.modules.items()) if module}
    return next((modules[file] for file in files if not modules.get(file, "torch.").startswith("torch.")), None)


def without_effect_tokens(program: ExportedProgram) -> ExportedProgram:
    result: ExportedProgram = _find("torch.export._remove_effect_tokens_pass", "_remove_effect_tokens")(program)
    return result


def with_weights(program: ExportedProgram, weights: Mapping[str, Any]) -> ExportedProgram:
    """A program with a graph of its own, no example inputs, and `weights` as its parameters, buffers and constants."""
    module = copy.deepcopy(program.graph_module)
    for ours, theirs in zip(module.graph.nodes, program.graph.nodes, strict=True):
        ours.name = theirs.name  # a copy renames a node that is called `input`
    module.recompile()
    result = program._update(
        module,
        copy.deepcopy(program.graph_signature),
        state_dict={name: weights[name] for name in program.state_dict},
        constants={name: weights[name] for name in program.constants},
    )
    result.example_inputs = None
    return result


@contextmanager
def tracing_regions_by_node() -> Iterator[None]:
    """torch calls the body of a `no_grad` or `autocast` region as a whole, so its nodes would lose their `meta`."""

    def by_node(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: call(
            *(fx.Interpreter(each).run if isinstance(each, fx.GraphModule) else each for each in args), **kwargs
        )

    with ExitStack() as stack:
        for name in ("WrapWithSetGradEnabled", "WrapWithAutocast"):
            region = _find("torch._higher_order_ops.wrap", name)
            stack.enter_context(patch.object(region, "__call__", by_node(region.__call__)))
        yield


def prim_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_find("torch._decomp", "decomposition_table"))


def inductor_options() -> list[str]:
    return list(_find("torch._inductor", "list_options")())


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_find("torch._inductor.decomposition", "select_decomp_table")())


def inductor_mode_options(mode: str | None) -> dict[str, Any]:
    return dict(_find("torch._inductor", "list_mode_options")(mode or "default"))


def find_backend(backend: Any) -> Any:
    """The function that `torch.compile` would call for a name, or for a function."""
    return _find("torch._dynamo", "lookup_backend")(backend)


def enter_autocast() -> Any:
    """The function by which a dynamo graph opens an autocast region."""
    return _find("torch.amp.autocast_mode", "_enter_autocast")


def exit_autocast() -> Any:
    return _find("torch.amp.autocast_mode", "_exit_autocast")


def has_plain_signature(graph: fx.Graph) -> bool:
    """Whether the graph's code takes its placeholders as they are, and not from nested containers."""
    return type(graph._codegen) is fx.graph.CodeGen


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    _find("torch._dynamo", "maybe_mark_dynamic")(tensor, dim)


def compile_always(module: Any, varying: Collection[str] = (), **arguments: Any) -> Callable[..., Any]:
    """`torch.compile`, without the limit on recompiles past which it would run the module in PyTorch.

    The integer arguments named in `varying` are dynamic from the first call on.
    """
    compiled, config = torch.compile(module, **arguments), _find("torch._dynamo", "config")
    sources = ",".join(f"L[{name!r}]" for name in varying)

    def run(*args: Any, **kwargs: Any) -> Any:
        limits = config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)
        with limits, torch.compiler.config.patch(dynamic_sources=sources):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return run


@contextmanager
def loading_devices_as(mapped: Callable[[str], torch.device]) -> Iterator[None]:
    """`torch.export.load` has no `map_location`. `mapped` gives the device for each type of device in a file."""
    with ExitStack() as stack:
        for module in ("torch._export.serde.serialize", "torch.export.pt2_archive._package"):
            _find(module, "deserialize_device")
            stack.enter_context(patch(f"{module}.deserialize_device", lambda saved: mapped(saved.type)))
        yield


@contextmanager
def loading_weights_from(flat: Callable[[str, torch.dtype], Tensor | None]) -> Iterator[None]:
    """`torch.export.load` has no `mmap`. `flat` gives the elements in a member of the archive, where it can."""
    package = "torch.export.pt2_archive._package"
    read_all, as_dtype = _find(package, "_build_file_map"), _find(package, "deserialize_scalar_type")

    def read(archive: Any, config: Any, folder: str) -> dict[str, Tensor]:
        found = {}
        for each in (each for each in config.config.values() if not each.use_pickle):
            if (tensor := flat(folder + each.path_name, as_dtype(each.tensor_meta.dtype))) is not None:
                found[each.path_name] = tensor.to(_find(package, "deserialize_device")(each.tensor_meta.device))
        rest = {name: each for name, each in config.config.items() if each.path_name not in found}
        return found | dict(read_all(archive, type(config)(rest), folder))

    with patch(f"{package}._build_file_map", read):
        yield


@contextmanager
def resolving_annotations_once() -> Iterator[None]:
    """`torch.export.load` resolves the annotations of a class anew for each object, which takes most of its time."""
    resolve, known = typing.get_type_hints, dict[Any, Any]()

    def once(kind: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(kind, "__module__", None) != "torch._export.serde.schema":
            return resolve(kind, *args, **kwargs)
        return known.get(kind) or known.setdefault(kind, resolve(kind, *args, **kwargs))

    with patch.object(typing, "get_type_hints", once):
        yield
