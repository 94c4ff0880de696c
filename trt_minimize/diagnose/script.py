"""A reduced case of a fault as a stand-alone script."""

import itertools
import keyword
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import Tensor

from trt_minimize.backends.base import Snippet
from trt_minimize.compare import Rule, compare, compare_parts
from trt_minimize.diagnose.reduced_case import ReducedCase
from trt_minimize.errors import Inconclusive
from trt_minimize.excerpt import excerpt
from trt_minimize.graph.ir import GETITEM, Graph, Node, OpRef, Ref, dtype_name
from trt_minimize.graph.shapes import opt_shape
from trt_minimize.judge.parts import labelling
from trt_minimize.outcome import Status
from trt_minimize.report.files import PRIVATE, private_folder

_TAKEN = ("self", "torch", "aten", "math", "operator", "float", "complex", "DEVICE")
_IMPORTS = ("import math", "import sys", "from pathlib import Path", "import torch")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("trt_minimize.diagnose", "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class Script:
    """What stays the same while a case shrinks."""

    snippet: Snippet
    device: torch.device
    rules: list[Rule]  # for each output
    status: Status
    timeout: float
    calls: int

    def write(self, reduced: ReducedCase, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        files = folder
        if real := reduced.real:
            (files := private_folder(folder)).mkdir()
            torch.save(real, files / "data.pt")
        for name, text in self.snippet.files.items():
            (files / name).write_text(text, encoding="utf-8")
        path = folder / "repro.py"
        path.write_text(self._render(reduced), encoding="utf-8")
        return path

    def _render(self, reduced: ReducedCase) -> str:
        names, graph = reduced.names, reduced.graph
        casts = {names[name]: dtype for name, dtype in reduced.dtypes.items() if name in names}
        bodies = {"Model": list(_function(graph, names))}
        if (lowered := list(_function(reduced.lowered, names))) != bodies["Model"]:
            bodies["CastModel"] = lowered
        labels = {at: labelling(graph, name, reduced.is_tensor) for at, name in enumerate(graph.outputs)}
        if labels := {at: nodes for at, nodes in labels.items() if nodes and not self.rules[at].overridden}:
            nodes = (*graph.nodes, *(node for each in labels.values() for node in each))
            parts = replace(graph, nodes=nodes, outputs=tuple(each[-1].name for each in labels.values()))
            bodies["Parts"] = list(_function(parts, names))
        text = "\n".join(line for body in bodies.values() for line in body)
        ours = excerpt(compare, compare_parts, Inconclusive, *self.snippet.helpers, *filter(None, [self.snippet.guard]))
        imports = (
            *_IMPORTS,
            *ours.imports,
            *(["import operator"] if "operator." in text else []),
            *self.snippet.imports,
        )
        dynamic = [reduced.dynamic.get(name, {}) for name in graph.inputs] if reduced.dynamic else []
        return _TEMPLATES.get_template("repro.py.jinja").render(
            script=self,
            imports=dict.fromkeys(imports),
            bodies=bodies,
            tensors={
                new: _draw(reduced.tensors[old]) if old in reduced.random else f'data["{new}"]'
                for old, new in names.items()
                if old in reduced.tensors
            },
            views={names[name]: (names[base], *layout) for name, (base, *layout) in reduced.views.items()},
            inputs=[names[name] for name in graph.inputs],
            parameters={names[name]: needs_gradient for name, needs_gradient in reduced.parameters.items()},
            joined=list(labels),
            narrow=reduced.low_dtypes,
            excerpt=ours.code,
            has_data=bool(reduced.real),
            private=PRIVATE,
            seed=reduced.seed,
            casts=casts,
            dynamic=dynamic,
            examples=[opt_shape(reduced.shape(name), dims) for name, dims in zip(graph.inputs, dynamic, strict=False)],
            guarded=self.status in (Status.CRASH, Status.TIMEOUT),
        )


def describe_ops(reduced: ReducedCase) -> str:
    """The script's ops with their arguments, under the dtype and shape of each tensor."""
    tensors = {
        name: reduced.tensors[reduced.views[name][0] if name in reduced.views else name] for name in reduced.names
    }
    shapes = [
        f"# {reduced.names[name]}: {dtype_name(reduced.dtypes.get(name, tensor.dtype))}{reduced.shape(name)}"
        for name, tensor in tensors.items()
    ]
    return "\n".join([*shapes, *_function(reduced.lowered, reduced.names)])


def _draw(tensor: Tensor) -> str:
    """Code for random values of the same shape and dtype, and roughly the same size."""
    shape = list(tensor.shape)
    if tensor.dtype is torch.bool:
        return f"torch.rand({shape}) < {float(tensor.float().mean().nan_to_num()):.2g}"
    if not (tensor.is_floating_point() or tensor.is_complex()):
        low, high = (int(tensor.min()), int(tensor.max())) if tensor.numel() else (0, 0)
        return f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {shape}, dtype={tensor.dtype})"
    wide = tensor if tensor.is_complex() else tensor.double()  # there is next to no arithmetic in 8-bit floats
    size = float(wide.abs().double().nan_to_num(0, 0, 0).mean().nan_to_num())
    if tensor.is_complex():
        return f"torch.randn({shape}, dtype={tensor.dtype}) * {size:.1g}"
    code = f"torch.rand({shape}) * {2 * size:.1g}" if bool((wide >= 0).all()) else f"torch.randn({shape}) * {size:.1g}"
    return code if tensor.dtype is torch.float32 else f"({code}).to({tensor.dtype})"


def _function(graph: Graph, renamed: Mapping[str, str], name: str = "forward") -> Iterator[str]:
    """The lines of a Python function that computes `graph`. Every name and literal from the model is made safe."""
    names = {old: renamed.get(old) or _identifier(old) for old in graph.inputs}
    parameters = ["self", *names.values()] if name == "forward" else names.values()
    yield f"def {name}({', '.join(parameters)}):"
    names |= {old: f"self.{renamed[old]}" for old in graph.constants}
    inner: list[str] = []
    branches = itertools.count()

    def literal(value: Any) -> str:
        if isinstance(value, Ref):
            return names[value.name]
        if isinstance(value, Graph):
            inner.extend(_function(value, {}, branch := f"branch_{next(branches)}"))
            return branch
        if isinstance(value, list):
            return f"[{', '.join(map(literal, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, torch.device):
            return "DEVICE" if value.type == "cuda" else '"cpu"'
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return _op(value.op) if isinstance(value, OpRef) else repr(value)

    def expression(node: Node) -> str:
        if node.op == GETITEM:
            return f"{literal(node.args[0])}[{literal(node.args[1])}]"
        keywords = (f"{_identifier(key)}={literal(value)}" for key, value in node.kwargs.items())
        return f"{_op(node.op)}({', '.join([*map(literal, node.args), *keywords])})"

    for node in graph.nodes:
        code = expression(node)
        names[node.name] = _identifier(node.name)
        yield from (f"    {line}" for line in (*inner, f"{names[node.name]} = {code}"))
        inner.clear()
    outputs = tuple(map(Ref, graph.outputs))
    yield f"    return {literal(outputs[0] if graph.bare else outputs)}"


def _op(op: str) -> str:
    if ":" in op:
        return op.replace(":", ".").removeprefix("_").removeprefix("builtins.")
    return op if op.startswith("aten.") else f"torch.ops.{op}"


def _identifier(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    is_taken = keyword.iskeyword(name) or name in _TAKEN or re.fullmatch(r"(input|branch)_\d+", name)
    return f"{name}_" if is_taken else name
