"""The keys under which outcomes are cached. Each covers all that can change the outcome."""

import hashlib
import os
import platform
from collections.abc import Collection
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.frontend.imports import function_source, import_module
from trt_minimize.frontend.sources import code_files, is_installed, own_sources
from trt_minimize.graph.ir import Graph
from trt_minimize.graph.layout import flat_storage, storage_of
from trt_minimize.graph.precision import Plan
from trt_minimize.graph.program import Call
from trt_minimize.settings import plain
from trt_minimize.store.log import digest
from trt_minimize.torch_private import pytree
from trt_minimize.trial.context import Context

_VARIABLES = ("TORCH", "PYTORCH", "TRT", "TENSORRT", "NVIDIA_TF32", "CUBLAS", "CUDNN", "NVFUSER")


class Keys:
    def __init__(self, context: Context, generation: str = "") -> None:
        self._context, self._program, self._generation = context, context.program, generation
        self._value = cache(self._value_uncached)

    def in_model(self, trial: Any) -> str:
        """For an outcome that may depend on any part of the model."""
        return digest([self._generation, self._model, type(trial).__name__, trial])

    def alone(self, names: Collection[str], how: Any) -> str:
        """For a cut that is right. That depends on its own nodes and values, and not on the rest of the model."""
        graph, program = self._context.cut(names).graph, self._program
        values = [self._value(name, each) for name in (*graph.inputs, *graph.constants) for each in self._calls]
        exposed = [name for name in graph.outputs if name in program.graph.outputs]
        return digest([self._generation, self.set_up, self._describe(graph), values, exposed, program.calls, how])

    @cached_property
    def _calls(self) -> list[Call]:
        return list({each.values: each for each in self._program.calls}.values())

    @cached_property
    def _model(self) -> str:
        program, case = self._program, self._context.case
        weights = [_contents(program.store("weights").mapped(path)) for path in program.weights.values()]
        inputs = [
            self._value(name, each) for name in program.graph.inputs for each in self._calls if not program.original
        ]
        arguments = [_arguments(pytree.tree_leaves(case.arguments(each))) for each in self._calls]
        expected = [_contents(case.expected(each).mapped(x)) for each in self._calls for x in case.labels[each.values]]
        facts = program.calls, program.original, program.mutations, self._context.builds_our_graph
        return digest([self.set_up, self._describe(program.graph), weights, inputs, arguments, expected, facts])

    def _describe(self, graph: Graph) -> Any:
        program, plan = self._program, self._plan
        names = (*graph.inputs, *graph.constants, *(node.name for node in graph.nodes))
        origins = (program.origins.get(node.name) for node in graph.nodes)
        return [
            repr(graph),
            [(program.values.get(name), plan.dtype(name), program.parameters.get(name)) for name in names],
            [origin and (origin.name, origin.stack, origin.name in program.follows) for origin in origins],
        ]

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self._program)

    def _value_uncached(self, name: str, each: Call) -> str:
        if name in self._program.constants and each != self._calls[0]:
            return ""
        store, key = self._program.locate(name, each)
        return _contents(store.mapped(key))

    @cached_property
    def set_up(self) -> str:
        settings, device = self._context.settings, self._program.device
        functions = (function_source(each) for each in (settings.backend, *settings.metrics))
        specs = [*settings.imports, *filter(None, functions)]
        named = [Path(import_module(spec).__file__ or "").resolve() for spec in specs]  # a patched library counts too
        sources = dict.fromkeys([*own_sources(specs), *filter(is_installed, named)])
        code = [file_digest(file) for source in sources for file in code_files(source)]
        machine = (
            torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
        )
        chosen = pytree.tree_map_only(
            str, lambda x: file_digest(Path(x)) if x.endswith(".pickle") else x, plain(settings.for_trials())
        )
        return digest([_software(), code, machine, chosen])


@cache
def _software() -> str:
    versions = [(each.name, each.version) for each in metadata.distributions()]
    variables = [pair for pair in os.environ.items() if pair[0].startswith(_VARIABLES) and not pair[0].endswith("_DIR")]
    ours = map(file_digest, code_files(Path(__file__).parents[1]))
    return digest([platform.python_version(), set(versions), sorted(variables), list(ours)])


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else str(path)


def _contents(tensor: Tensor) -> str:
    data = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data.data).hexdigest()}"


def _arguments(leaves: list[Any]) -> list[Any]:
    """With their strides, and with which of them share memory."""
    storages = [storage_of(x) if isinstance(x, Tensor) else None for x in leaves]
    return [
        (_contents(flat_storage(x)), x.shape, x.stride(), x.storage_offset(), storages.index(at)) if at else repr(x)
        for x, at in zip(leaves, storages, strict=True)
    ]
