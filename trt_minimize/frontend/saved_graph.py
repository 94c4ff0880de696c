"""Pickling an FX graph as it is. torch's own way traces its code again, which folds constants and drops `meta`.

Saved files name `build_graph`, `_Named` and `graph.ir.resolve`, so those must stay where they are.
"""

import marshal
import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, cast

import cloudpickle
import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from trt_minimize.errors import InputError, summarize
from trt_minimize.graph.ir import op_name, resolve
from trt_minimize.torch_private import OperatorBase, OpOverloadPacket, has_plain_signature

FORMAT, VERSION = "trt_minimize_graph", 1  # a key of the saved dict, and its value
DYNAMIC = "trt_minimize_dynamic"  # in a module's `meta`: the dynamic dimensions of each input, or None for an int
ON_CPU = "trt_minimize_on_cpu"  # and the places of the inputs that the program held on the CPU, beside a GPU
_META = ("stack_trace", "nn_module_stack", "custom")


def describe_graph(graph: fx.Graph, root: nn.Module, leaving: Collection[str] = ()) -> dict[str, Any]:
    """`root` holds the attributes that the graph reads, except those named in `leaving`."""
    nodes = [
        {
            "name": node.name,
            "op": node.op,
            "target": node.target,
            "arguments": fx.node.map_arg((node.args, node.kwargs), lambda each: cast(Any, _Named(each.name))),
            "meta": {key: node.meta[key] for key in _META if key in node.meta},
        }
        for node in graph.nodes
    ]
    held = (str(node.target) for node in graph.nodes if node.op in ("get_attr", "call_module"))
    return {
        FORMAT: VERSION,
        "nodes": nodes,
        "attributes": {name: attrgetter(name)(root) for name in held if name not in leaving},
    }


def build_graph(saved: Mapping[str, Any], device: torch.device | None = None) -> fx.GraphModule:
    """With a `device`, what the graph puts on a GPU goes there."""
    graph, made = fx.Graph(), dict[str, fx.Node]()

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, _Named):
            return made[leaf.node]
        return device if device and isinstance(leaf, torch.device) and leaf.type != "cpu" else leaf

    for each in saved["nodes"]:
        args, kwargs = fx.node.map_aggregate(each["arguments"], argument)
        made[each["name"]] = node = graph.create_node(each["op"], each["target"], args, dict(kwargs), each["name"])
        node.meta.update(each["meta"])
    return fx.GraphModule(dict(saved["attributes"]), graph).eval()


def load_graph(saved: Mapping[str, Any], path: Path, device: torch.device, map_location: Any) -> fx.GraphModule:
    """A graph that `run` saved. Its weights lie in files beside it, which graphs share."""
    if saved[FORMAT] > VERSION:
        raise InputError(f"{path} was saved by a newer trt-minimize.\nUpgrade trt-minimize to open it.")
    weights = {}
    for name, file in saved["weights"].items():
        try:
            weights[name] = torch.load(path.parent / file, map_location)
        except Exception as error:
            raise InputError(
                f"{path} needs {file}, which is missing or damaged ({summarize(error, 120)}).\n"
                "Copy the whole folder again."
            ) from error
    return with_weights(saved, weights, device)


def with_weights(saved: Mapping[str, Any], weights: Mapping[str, Any], device: torch.device | None) -> fx.GraphModule:
    module = build_graph({**saved, "attributes": saved["attributes"] | weights}, device)
    module.meta |= {DYNAMIC: saved.get("dynamic", []), ON_CPU: saved.get("on_cpu", [])}
    return module


@dataclass(frozen=True)
class _Named:
    node: str


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OperatorBase | OpOverloadPacket):
            return resolve, (str(value) if isinstance(value, OpOverloadPacket) else op_name(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__.startswith("torch."):
            return pkgutil.resolve_name, (value.__name__.replace(".", ":", 1),)  # such as `torch.ops`
        if isinstance(value, torch.memory_format):  # pickle would name any module that imports torch, even a script
            return pkgutil.resolve_name, (str(value).replace(".", ":"),)
        if isinstance(value, fx.GraphModule) and has_plain_signature(value.graph):
            return build_graph, (describe_graph(value.graph, value),)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # its class, made at run time, refuses
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


class _KeepingLines(Pickler):
    """cloudpickle drops the file name of the code that it saves, and with it each source line."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def save(value: nn.Module | Mapping[str, Any], path: Path) -> None:
    """As `torch.save`. Classes and functions that no module defines are saved whole."""
    with path.open("wb") as file:
        torch.save(value, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_KeepingLines))
