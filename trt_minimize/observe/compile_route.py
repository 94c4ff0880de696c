"""Capturing `torch.compile`: dynamo traces as it always does, and PyTorch runs each graph in the backend's place."""

import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn

from trt_minimize import torch_private
from trt_minimize.frontend import saved_graph
from trt_minimize.graph.layout import identical, storage_of
from trt_minimize.graph.shapes import sizes
from trt_minimize.observe.patching import rebind
from trt_minimize.observe.recorder import Graph, Recorder
from trt_minimize.observe.values import op_imports, pickled, plain_options, size_of, snapshot
from trt_minimize.settings import MODE_OPTION

_TENSORRT = ("tensorrt", "torch_tensorrt", "aot_torch_tensorrt_aten")
WeightFiles = dict[Hashable, str]


def patch_compile(recorder: Recorder, stack: ExitStack) -> None:
    original, weight_files = torch.compile, WeightFiles()
    active = [True]
    stack.callback(active.clear)

    @functools.wraps(original)
    def compile_(model: Any = None, *, backend: Any = None, mode: Any = None, options: Any = None, **rest: Any) -> Any:
        if model is None:
            return functools.partial(compile_, backend=backend, mode=mode, options=options, **rest)
        if torch.compiler.is_compiling() or rest.get("disable") or _is_torchs_own(model):
            return original(model, backend=backend or "inductor", mode=mode, options=options, **rest)
        given = dict(options or {})
        if "guard_filter_fn" in given:  # this one is dynamo's, and not the backend's
            rest["options"] = {"guard_filter_fn": given.pop("guard_filter_fn")}
        site = _Site(recorder, weight_files, active, model, backend or "inductor", mode, given)
        return site.counting(original(model, backend=site, **rest))

    rebind(original, compile_, stack)


def _is_torchs_own(model: Any) -> bool:
    """torch uses `torch.compile` itself, to run such ops as `cond`."""
    return not isinstance(model, nn.Module) and getattr(model, "__module__", "").startswith("torch._higher_order_ops")


class _Site:
    """One call of `torch.compile`, and the backend for all its graphs."""

    def __init__(
        self,
        recorder: Recorder,
        weight_files: WeightFiles,
        active: list[bool],
        model: Any,
        backend: Any,
        mode: str | None,
        options: Mapping[str, Any],
    ) -> None:
        self.recorder, self.weight_files, self.active, self.calls = recorder, weight_files, active, 0
        owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
        self.label = type(owner).__name__ if owner is not None else getattr(model, "__name__", type(model).__name__)
        self._backend, self._mode, self._options = backend, mode, options
        self.__name__ = "trt_minimize"

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any], **_: Any) -> Callable[..., Any]:
        with self.recorder.guarding(Graph(f"{self.label}'s graph", {})):
            return _Compiled(self, module, examples).run
        return module

    def counting(self, compiled: Any) -> Any:
        def count(*_: Any) -> None:
            if not torch.compiler.is_compiling():
                self.calls += 1

        if isinstance(compiled, nn.Module):
            compiled.register_forward_pre_hook(count)
            return compiled

        @functools.wraps(compiled)
        def counted(*args: Any, **kwargs: Any) -> Any:
            count()
            return compiled(*args, **kwargs)

        return counted

    @functools.cached_property
    def lowering(self) -> tuple[str, dict[str, Any]]:
        """The backend and its options, as a suite names them."""
        backend, options = self._backend, dict(self._options)
        if backend in _TENSORRT or getattr(backend, "__module__", "").startswith("torch_tensorrt"):
            backend = "tensorrt"
            options.pop("device", None)
        elif backend == "inductor":
            options = torch_private.inductor_mode_options(self._mode) | options
        elif "backend" not in self.recorder.overrides:  # one that is overridden need not exist here
            function = torch_private.find_backend(backend)
            if callable(backend) or not getattr(function, "__module__", "").startswith("torch."):
                backend = pickled(function, "backend", self.recorder)
        if self._mode and backend != "inductor":
            options[MODE_OPTION] = self._mode
        return str(backend), plain_options({k: v for k, v in options.items() if v is not None}, self.recorder)


class _Compiled:
    """One graph. Dynamo passes it the weights as inputs; its cases hold them as weights again."""

    def __init__(self, site: _Site, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._site, self._recorder, self._module = site, site.recorder, module
        self._placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._shapes = [sizes(node.meta.get("example_value")) for node in self._placeholders]
        self._symbols = [_symbol(node.meta.get("example_value")) for node in self._placeholders]
        on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in examples) or "cuda" in module.code
        self._device = "cuda" if on_gpu else "cpu"
        self._graph = self._recorder.add_graph(site.label, "compile", *site.lowering, self._device)
        # Dynamo passes a Python float as a tensor, which the graph at once reads back.
        self._floats = [at for at, node in enumerate(self._placeholders) if _is_float(node, examples[at])]
        self._cases: dict[Hashable, dict[str, Any]] = {}

    def run(self, *inputs: Any) -> Any:
        recorder = self._recorder
        data = {at: x for at, x in enumerate(inputs) if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)}
        data = {at: x for at, x in data.items() if at not in self._floats}
        buffers = {at: x for at, x in data.items() if "_buffers_" in self._placeholders[at].name}
        if not self._site.active or not recorder.admits(self._graph, lambda: size_of(data) - size_of(buffers)):
            return self._module(*inputs)
        before = None
        with recorder.guarding(self._graph):
            before = snapshot(data)
        outputs = self._module(*inputs)
        with recorder.guarding(self._graph):
            if before is not None:  # a buffer that the graph writes to is an input of each call
                constant = {at for at, x in buffers.items() if identical(before[at], x.cpu())}
                self._keep(inputs, {at: x for at, x in before.items() if at not in constant})
        return outputs

    def _keep(self, inputs: Sequence[Any], data: Mapping[int, Tensor]) -> None:
        numbers = {
            at: x for at, x in enumerate(inputs) if self._symbols[at] is not None and not self._size_in(at, data)
        }
        fixed = {at: x for at, x in enumerate(inputs) if at not in data and self._symbols[at] is None}
        fixed |= {at: inputs[at].item() for at in self._floats}
        autocast = torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None
        key = autocast, *((at, _identity(x)) for at, x in fixed.items())
        if key not in self._cases:
            if self._cases:
                self._recorder.note(
                    f"{self._graph.name} ran with several sets of weights. Each got a build of its own."
                )
            path = self._recorder.new_file("graph", ".pt")
            saved_graph.save(self._described(inputs, data, numbers, autocast), path)
            self._cases[key] = self._recorder.add_case(self._graph, path.name, imports=op_imports(self._module))
        save = functools.partial(torch.save, (*data.values(), *numbers.values()))
        self._recorder.add_call(self._cases[key], max(self._site.calls, 1), save)

    def _size_in(self, at: int, data: Mapping[int, Tensor]) -> tuple[int, int] | None:
        """The tensor and the dimension whose size the input `at` is, if it is one."""
        places = (
            (each, dim) for each in data for dim, size in enumerate(self._shapes[each]) if size == self._symbols[at]
        )
        return next(places, None)

    def _described(
        self, inputs: Sequence[Any], data: Mapping[int, Tensor], numbers: Mapping[int, int], autocast: Any
    ) -> dict[str, Any]:
        graph, made, weights = fx.Graph(), dict[fx.Node, Any](), {}
        nodes = self._placeholders
        made |= {nodes[at]: graph.placeholder(nodes[at].name) for at in (*data, *numbers)}
        for at, (node, value) in enumerate(zip(nodes, inputs, strict=True)):
            if at in data:
                on_cpu = self._device != value.device.type  # samples are loaded onto the GPU
                made[node] = graph.call_method("cpu", (made[node],)) if on_cpu else made[node]
            elif at in numbers:
                continue
            elif at in self._floats:
                made |= dict.fromkeys([node, *node.users], value.item())
            elif size := self._size_in(at, data):
                made[node] = graph.call_method("size", (made[nodes[size[0]]], size[1]))
            elif isinstance(value, Tensor):
                made[node], weights[node.name] = graph.create_node("get_attr", node.name), self._weight_file(value)
            else:
                made[node] = value
        region = autocast and graph.call_function(torch_private.enter_autocast(), (self._device, autocast, True, None))
        results = graph.graph_copy(self._module.graph, made)
        if region:
            graph.call_function(torch_private.exit_autocast(), (region,))
        graph.output(results)
        for node in graph.nodes:
            stack = node.meta.get("nn_module_stack", {}).items()
            node.meta["nn_module_stack"] = {key: (_path(path), _class_name(kind)) for key, (path, kind) in stack}
        dynamic = [[dim for dim, size in enumerate(self._shapes[at]) if not isinstance(size, int)] for at in data]
        described = saved_graph.describe_graph(graph, self._module, leaving=weights)
        return described | {"weights": weights, "dynamic": [*dynamic, *[None] * len(numbers)]}

    def _weight_file(self, tensor: Tensor) -> str:
        files = self._site.weight_files
        if (key := _identity(tensor)) not in files:
            alone = tensor.detach().clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor.detach()
            path = self._recorder.new_file("weight", ".pt")
            torch.save(nn.Parameter(alone, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else alone, path)
            files[key] = path.name
        return files[key]


def _is_float(node: fx.Node, example: Any) -> bool:
    is_scalar = isinstance(example, Tensor) and example.dtype is torch.float64 and example.is_cpu and not example.dim()
    return is_scalar and all(user.target == "item" for user in node.users)


def _symbol(example: Any) -> Any:
    return example.node.expr if isinstance(example, torch.SymInt) else None


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else torch_private.version(tensor)


def _identity(value: Any) -> Hashable:
    """Equal for the same Python value, or the same tensor with no write in between."""
    if not isinstance(value, Tensor):
        return repr(value)
    return storage_of(value), value.storage_offset(), value.shape, value.stride(), value.dtype, _version(value)


def _path(source: str) -> str:
    """Dynamo's `L['self']._modules['layers'][0].mlp` is the module `layers.0.mlp`."""
    parts = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\['\w+'\]", "", source))
    return ".".join(part for part in parts if part != "_modules")


def _class_name(kind: Any) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
