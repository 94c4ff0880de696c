"""Where in the PyTorch source an ONNX node comes from, as far as its exporter has noted that."""

import linecache
import re
from dataclasses import dataclass
from pathlib import PurePath

import onnx_ir as ir

_DYNAMO_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n {4}(.*))?')  # the outermost comes first
_TRACER_FRAME = re.compile(r"(?m)^(.+)\((\d+)\): \S+()$")  # the innermost comes first
_TRACER = re.compile(r"[/\\]torch[/\\]jit[/\\]_trace\.py")  # the frames after it called the exporter
_NOT_THE_MODEL = re.compile(r"[/\\](torch|trt_minimize)[/\\]|^<")


@dataclass(frozen=True)
class Origin:
    module: str = ""
    source: str | None = None
    code: str = ""


def origin_of(node: ir.Node, is_ours: bool = False) -> Origin:
    """A source file is read only if the export `is_ours`, since a stranger's file may name any path."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        module = "".join(re.findall(r"'([^']*)'", scopes)[-2:-1])
        frames = _DYNAMO_FRAME.findall(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))[::-1]
    else:
        module, frames = _module_in(node.name or ""), _TRACER_FRAME.findall(_TRACER.split(node.doc_string or "")[0])
        if is_ours:  # the old exporter is given the user's module inside one of ours
            module = module.partition(".")[2]
    for file, line, code in frames:
        if not _NOT_THE_MODEL.search(file):
            code = linecache.getline(file, int(line)) if is_ours else code
            return Origin(module, f"{PurePath(file).name}:{line}", code.strip())
    return Origin(module)


def _module_in(name: str) -> str:
    """The old exporter names a node as in /layer1/layer1.0/conv1/Conv."""
    scopes = name.split("/")[1:-1] if name.startswith("/") else []
    return ".".join(
        each for each, inner in zip(scopes, [*scopes[1:], ""], strict=False) if not inner.startswith(f"{each}.")
    )
