"""Backends that follow the torch.compile convention: `function(gm, example_inputs) -> callable`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from trt_minimize import torch_private
from trt_minimize.backends.base import Backend, Lowered, Rewrite, Snippet, Source, Traits
from trt_minimize.backends.cuda_graphs import Replayed
from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.case import Case
from trt_minimize.frontend.imports import find_function, load_pickle
from trt_minimize.registry import BACKENDS
from trt_minimize.settings import MODE_OPTION, RULES, Settings

_GRAPH = "program.module(check_guards=False)"
FP32_SUMS = tuple(rule for rule in RULES if rule != "fp16_sums")  # PyTorch's own kernels keep sums in fp32


class Function(Backend):
    keeps_parameters = False

    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function, self._options = function, options
        self.traits = Traits({"backend": name})

    def build(self, case: Case, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        run = self._compile(case.load_module(), case.varying_integers(), options, cuda_graphs)
        return Lowered(marking(run, [case.dynamic.get(name, ()) for name in case.names]))

    def lower(self, source: Source, options: Mapping[str, Any], cuda_graphs: str | None) -> Lowered:
        if not source.dynamic:
            return Lowered(self._compile(source.module, list(source.inputs), options, cuda_graphs))
        traced = source.traced_inputs()  # a plug-in learns of dynamic sizes from `meta["val"]`, or from marks
        FakeTensorProp(source.module, traced[0].fake_mode).propagate_dont_convert_inputs(*traced)
        examples = marking(lambda *marked: list(marked), source.dynamic)(*source.inputs)
        return Lowered(marking(self._compile(source.module, examples, options, cuda_graphs), source.dynamic))

    def _compile(
        self, module: Any, examples: list[Any], options: Mapping[str, Any], cuda_graphs: str | None
    ) -> Callable[..., Any]:
        merged = {**self._options, **options}
        run = self._function(module, examples, **({"options": merged} if merged else {}))
        if not callable(run):
            raise TypeError(f"the backend returned {type(run).__name__}, not a callable")
        return Replayed(run, list(module.buffers())) if cuda_graphs else run  # type: ignore[no-any-return]

    def snippet(self, cuda_graphs: str | None, dynamic: bool) -> Snippet | None:
        code = self._code(dynamic)
        return code and Snippet(code.imports, (*code.body, *(CAPTURE if cuda_graphs else ())))

    def _code(self, dynamic: bool) -> Snippet | None:
        return None

    def _options_argument(self) -> str:
        if MODE_OPTION in self._options:
            return f", mode={self._options[MODE_OPTION]!r}"
        return f", options={dict(self._options)!r}" if self._options else ""


class Eager(Function):
    def __init__(self) -> None:
        super().__init__("eager", lambda module, _: module, {})
        self.traits = Traits({"backend": "eager"}, rules=FP32_SUMS, times_kernels=False)

    def for_dynamo(self) -> Callable[..., Any]:
        return self._function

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
        return Snippet(("import importlib", f"backend = {import_line(where)}"), (call,))


class Compiler(Function):
    """A backend that is registered with torch.compile, run as users run it."""

    def __init__(self, settings: Settings) -> None:
        name, known = settings.backend, torch.compiler.list_backends(exclude_tags=())
        function = load_pickle(name) if name.endswith(".pickle") else name
        if function is name and name not in known:
            raise unknown("backend", name, {*known, *BACKENDS})
        for option in settings.options if name == "inductor" else ():
            if option not in torch_private.inductor_options():
                raise unknown("inductor option", option, torch_private.inductor_options())

        def compile_(module: fx.GraphModule, examples: Sequence[Any], options: Any = None) -> Callable[..., Any]:
            """For the user's module, `examples` are only the names of the integers that vary."""
            given = dict(options or {})
            mode, varying = given.pop(MODE_OPTION, None), [name for name in examples if isinstance(name, str)]
            run = torch_private.compile_always(module, varying, backend=function, mode=mode, options=given or None)
            if not settings.options.get("triton.cudagraphs"):
                return run
            # In this mode, it is documented that a call overwrites the results of the one before.
            return lambda *args, **kwargs: torch_private.pytree.tree_map_only(
                Tensor, Tensor.clone, run(*args, **kwargs)
            )

        super().__init__(name if function is name else "script's own", compile_, settings.options)
        self._name, self._backend, self.keeps_parameters = name, function, True
        if name in ("inductor", "aot_eager"):
            self.traits = Traits({"backend": name}, rules=FP32_SUMS)

    def for_dynamo(self) -> Callable[..., Any]:
        options = dict(self._options)
        return torch_private.dynamo_backend(self._backend, options.pop(MODE_OPTION, None), options)

    def just_in_time(self, function: Callable[..., Any]) -> Lowered:
        return Lowered(self._compile(function, [], {}, None))

    def rewrites(self, source: Source) -> Iterator[Rewrite]:
        if self._name == "inductor":
            from torch.fx.experimental.proxy_tensor import make_fx

            trace = make_fx(source.module, torch_private.inductor_decompositions())
            yield Rewrite("decomposition", None, lambda: trace(*source.inputs))

    def _code(self, dynamic: bool) -> Snippet:
        backend = repr(self._name)
        if self._name.endswith(".pickle"):
            backend = f"__import__('pickle').loads({Path(self._name).read_bytes()!r})"
        arguments = f"backend={backend}{', dynamic=True' * dynamic}{self._options_argument()}"
        return Snippet((), (f"lowered = torch.compile({_GRAPH}, {arguments})",))


def import_line(spec: str) -> str:
    """For a script that has the user's own files beside it."""
    return f"importlib.import_module({Path(spec).stem if spec.endswith('.py') else spec!r})"


def marking(function: Callable[..., Any], dynamic: Sequence[Iterable[int]]) -> Callable[..., Any]:
    """torch.compile builds in the first call, so it is the arguments of a call that must be marked as dynamic."""

    def marked(*args: Any, **kwargs: Any) -> Any:
        for tensor, dims in zip(torch_private.pytree.tree_leaves((args, kwargs)), dynamic, strict=True):
            for dim in dims:
                torch_private.mark_dynamic(tensor, dim)
        return function(*args, **kwargs)

    return marked if any(dynamic) else function


CAPTURE = (
    "static = [x.clone() for x in inputs]",
    "lowered(*static)  # warm up",
    "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):",
    "    results = lowered(*static)",
    "",
    "def lowered(*values):",
    "    for buffer, value in zip(static, values):",
    "        buffer.copy_(value)",
    "    graph.replay()",
    "    return [result.clone() for result in results]",
    "",
)
