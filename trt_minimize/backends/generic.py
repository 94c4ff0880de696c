"""Backends that follow the torch.compile convention: `function(gm, example_inputs) -> callable`."""

import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from trt_minimize.backends.base import TWIN_CODE, Backend, Lowered, Rewrite, Snippet, Source, Traits
from trt_minimize.backends.cuda_graphs import Replayed
from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.imports import find_function
from trt_minimize.settings import Settings

_GRAPH = "program.module(check_guards=False)"


class Function(Backend):
    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function, self._options = function, options
        self.traits = Traits({"backend": name})

    def lower(self, source: Source, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        if source.dynamic:
            _mark_dynamic(source)
        merged = {**self._options, **options}
        run = self._function(source.module, list(source.inputs), **({"options": merged} if merged else {}))
        if not callable(run):
            raise TypeError(f"the backend returned {type(run).__name__}, not a callable")
        return Lowered(Replayed(run) if cuda_graphs else run)

    def snippet(self, cuda_graphs: str | None, dynamic: bool) -> Snippet | None:
        code = self._code(dynamic)
        return code and Snippet(code.imports, (*code.body, *(_CAPTURE if cuda_graphs else ())))

    def _code(self, dynamic: bool) -> Snippet | None:
        return None

    def _options_argument(self) -> str:
        return f", options={dict(self._options)!r}" if self._options else ""


class Eager(Function):
    def __init__(self) -> None:
        super().__init__("eager", lambda module, _: module, {})

    def _code(self, dynamic: bool) -> Snippet:
        return Snippet((), (f"lowered = {_GRAPH}",))


def eager(settings: Settings) -> Eager:
    for name in settings.options:
        raise InputError(f"unknown option {name!r}: the eager backend takes none.")
    return Eager()


class PlugIn(Function):
    """`module:function` or `file.py:function`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.backend, find_function(settings.backend), settings.options)
        try:
            inspect.signature(self._function).bind(None, None, **({"options": {}} if settings.options else {}))
        except TypeError as error:
            call = "function(gm, example_inputs" + (", options={...})" if settings.options else ")")
            raise InputError(f"the plug-in {settings.backend} cannot be called as {call}: {error}.") from error
        self._spec = settings.backend

    def _code(self, dynamic: bool) -> Snippet:
        where, _, name = self._spec.rpartition(":")
        call = f"lowered = backend.{name}({_GRAPH}, list(inputs){self._options_argument()})"
        return Snippet(import_lines(where, alias="backend"), (call,))


class Compiler(Function):
    """A backend that is registered with torch.compile, run as users run it."""

    def __init__(self, settings: Settings) -> None:
        name, known = settings.backend, torch.compiler.list_backends(exclude_tags=())
        if name not in known:
            raise unknown("backend", name, [*known, "tensorrt"])
        if name == "inductor":
            from torch._inductor import list_options

            for option in settings.options.keys() - set(list_options()):
                raise unknown("inductor option", option, list_options())

        def compile_(module: fx.GraphModule, _: Sequence[Tensor], **options: Any) -> Callable[..., Any]:
            return torch.compile(module, backend=name, **options)

        super().__init__(name, compile_, settings.options)
        self._name = name

    def rewrites(self, source: Source) -> Iterator[Rewrite]:
        if self._name == "inductor":
            from torch._inductor.decomposition import select_decomp_table
            from torch.fx.experimental.proxy_tensor import make_fx

            yield Rewrite("decomposition", None, lambda: make_fx(source.module, select_decomp_table())(*source.inputs))

    def _code(self, dynamic: bool) -> Snippet:
        arguments = f"backend={self._name!r}{', dynamic=True' * dynamic}{self._options_argument()}"
        return Snippet((), (f"lowered = torch.compile({_GRAPH}, {arguments})",))


def import_lines(spec: str, alias: str | None = None) -> tuple[str, ...]:
    """Statements with which a script elsewhere imports the module or .py file `spec`, which is imported here."""
    name = Path(spec).stem if spec.endswith(".py") else spec
    file = Path(spec if spec.endswith(".py") else getattr(sys.modules[name], "__file__", None) or sys.prefix).resolve()
    statement = f"{f'{alias} = ' if alias else ''}importlib.import_module({name!r})"
    if any(file.is_relative_to(Path(folder).resolve()) for folder in sysconfig.get_paths().values()):
        return "import importlib", statement
    root = file.parents[(0 if spec.endswith(".py") else name.count(".")) + (file.name == "__init__.py")]
    return "import importlib", f"sys.path.append({str(root)!r})", statement


def _mark_dynamic(source: Source) -> None:
    """Tell the backend of dynamic sizes in both of torch's ways: marks on the examples, and `meta["val"]`."""
    traced = source.traced_inputs()
    for example, dims in zip(source.inputs, source.dynamic, strict=True):
        for dim in dims:
            torch._dynamo.maybe_mark_dynamic(example, dim)
    FakeTensorProp(source.module, traced[0].fake_mode).propagate_dont_convert_inputs(*traced)


_CAPTURE = (
    f"static = {TWIN_CODE}",
    "lowered(*static)  # warm up",
    "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):",
    "    results = lowered(*static)",
    "",
    "def lowered(*values):",
    "    for buffer, value in zip(static, values):",
    "        buffer.copy_(value)",
    "    graph.replay()",
    "    return results",
    "",
)
