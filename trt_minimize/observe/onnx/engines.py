"""Observing TensorRT's own API: from the parser, through the builder and a plan, to each execution context."""

import inspect
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.backends.onnx.builder import parser_error
from trt_minimize.backends.tensorrt.engine_file import DTYPES, offsets
from trt_minimize.compare import QUANTIZED
from trt_minimize.errors import Inconclusive
from trt_minimize.graph.shapes import show
from trt_minimize.observe.frames import step_here
from trt_minimize.observe.journal import Step
from trt_minimize.observe.onnx.calls import FileWatch, Request
from trt_minimize.observe.onnx.files import OnnxFiles
from trt_minimize.observe.onnx.memory import Addresses, Buffer
from trt_minimize.observe.onnx.versions import Version
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.watch import build_failed
from trt_minimize.registry import DEFAULT_FOR_ONNX

_FLOORS = {"INT8": QUANTIZED, "FP8": QUANTIZED, "BF16": torch.bfloat16, "FP16": torch.float16}  # of weak typing
_REFUSED = "set_input_shape refused {} for {} and returned False, so the engine ran with the shape before."


def patch(patches: Patches, trt: Any) -> None:
    observer = patches.shared(_Observer)
    if trt.OnnxParser in observer.patched:  # one library may go by both names
        return
    observer.patched.add(trt.OnnxParser)
    observer.flags = {
        getattr(trt.BuilderFlag, name): floor for name, floor in _FLOORS.items() if hasattr(trt.BuilderFlag, name)
    }
    for owner, name, around in (
        (trt.OnnxParser, "__init__", observer.new_parser),
        (trt.OnnxParser, "parse", observer.parse),
        (trt.OnnxParser, "parse_from_file", observer.parse),
        (trt.Builder, "build_serialized_network", observer.build),
        (trt.Builder, "build_engine_with_config", observer.build),
        (trt.ICudaEngine, "serialize", observer.serialize),
        (trt.Runtime, "deserialize_cuda_engine", observer.deserialize),
        (trt.IExecutionContext, "set_input_shape", observer.set_shape),
        (trt.IExecutionContext, "set_tensor_address", observer.set_address),
        (trt.IExecutionContext, "set_output_allocator", observer.set_allocator),
        (trt.IExecutionContext, "execute_async_v3", observer.execute),
        (trt.IExecutionContext, "execute_v2", observer.execute_with_bindings),
    ):
        if hasattr(owner, name):
            patches.wrap(owner, name, around)


@dataclass
class _Context:
    """What the script has told one execution context."""

    buffers: dict[str, Buffer] = field(default_factory=dict)
    shapes: dict[str, torch.Size] = field(default_factory=dict)  # of the outputs that an allocator was told of
    refused: dict[str, Step] = field(default_factory=dict)


class _Observer:
    def __init__(self, patches: Patches) -> None:
        self.patched: set[type] = set()
        self.flags: dict[Any, torch.dtype] = {}
        self._journal, self._files, self._addresses = (
            patches.journal,
            patches.shared(OnnxFiles),
            patches.shared(Addresses),
        )
        self._networks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by parser
        self._parsed: weakref.WeakKeyDictionary[Any, Version] = weakref.WeakKeyDictionary()  # by network
        self._plans: dict[int, FileWatch] = {}  # by checksum
        self._engines: weakref.WeakKeyDictionary[Any, FileWatch] = weakref.WeakKeyDictionary()
        self._contexts: weakref.WeakKeyDictionary[Any, _Context] = weakref.WeakKeyDictionary()

    def new_parser(self, init: Callable[..., None], parser: Any, network: Any, *args: Any, **kwargs: Any) -> None:
        init(parser, network, *args, **kwargs)
        self._networks[parser] = network

    def parse(self, parse: Callable[..., bool], parser: Any, model: Any, *args: Any, **kwargs: Any) -> bool:
        is_parsed, path = parse(parser, model, *args, **kwargs), next(iter((*args, *kwargs.values())), None)
        with self._journal.guarding("TensorRT"):
            source = model if isinstance(model, str) else path or bytes(model)
            if parser in self._networks and (version := self._files.opened(source)):
                self._parsed[self._networks[parser]] = version
                if not is_parsed:
                    self._failed(version, parser_error(parser))
        return is_parsed

    def build(self, build: Callable[..., Any], builder: Any, network: Any, config: Any) -> Any:
        built = build(builder, network, config)
        with self._journal.guarding("TensorRT"):
            if version := self._parsed.get(network):
                floor = next((floor for flag, floor in self.flags.items() if config.get_flag(flag)), None)
                if built is None:
                    self._failed(version, "Failed to build the engine")
                elif hasattr(built, "create_execution_context"):
                    self._engines[built] = self._files.watch(version, DEFAULT_FOR_ONNX, floor)
                else:
                    self._plans[zlib.crc32(built)] = self._files.watch(version, DEFAULT_FOR_ONNX, floor)
        return built

    def serialize(self, serialize: Callable[..., Any], engine: Any) -> Any:
        plan = serialize(engine)
        if plan is not None and engine in self._engines:
            self._plans[zlib.crc32(plan)] = self._engines[engine]
        return plan

    def deserialize(self, deserialize: Callable[..., Any], runtime: Any, *args: Any, **kwargs: Any) -> Any:
        engine, plan = deserialize(runtime, *args, **kwargs), next(iter((*args, *kwargs.values())))
        with self._journal.guarding("TensorRT"):
            if engine is not None and (watch := self._plans.get(_checksum(plan)) or self._built_elsewhere(engine)):
                self._engines[engine] = watch
        return engine

    def set_shape(self, set_shape: Callable[..., bool], context: Any, name: str, shape: Any) -> bool:
        refused = self._contexts.setdefault(context, _Context()).refused
        refused.pop(name, None)
        if not (is_taken := set_shape(context, name, shape)):
            step = step_here("input", _REFUSED.format(show(tuple(shape)), name))
            refused[name] = replace(
                step, advice="Build the engine with a profile that holds it, and check that result."
            )
        return is_taken

    def set_address(self, set_address: Callable[..., bool], context: Any, name: str, memory: int) -> bool:
        is_taken = set_address(context, name, memory)
        with self._journal.guarding("TensorRT"):
            if context.engine in self._engines:
                self._bind(context, name, int(memory))
        return is_taken

    def set_allocator(self, set_allocator: Callable[..., bool], context: Any, name: str, output_allocator: Any) -> bool:
        """TensorRT looks up an allocator's methods as it calls them, so it gets ours."""
        if output_allocator is not None and context.engine in self._engines:
            state, allocator = self._contexts.setdefault(context, _Context()), weakref.ref(output_allocator)

            def allocating(method: str, tensor: str, *args: Any) -> Any:
                address = getattr(type(allocator()), method)(allocator(), tensor, *args)
                state.buffers[tensor] = Buffer(int(address or 0), on_gpu=True)
                return address

            def notified(tensor: str, shape: Any) -> None:
                state.shapes[tensor] = torch.Size(shape)
                type(output := allocator()).notify_shape(output, tensor, shape)  # type: ignore[union-attr]

            for method in ("reallocate_output", "reallocate_output_async"):
                if inspect.isfunction(getattr(type(output_allocator), method, None)):
                    setattr(output_allocator, method, partial(allocating, method))
            output_allocator.notify_shape = notified
        return set_allocator(context, name, output_allocator)

    def execute_with_bindings(self, execute: Callable[..., bool], context: Any, bindings: Sequence[int]) -> Any:
        for at, address in enumerate(bindings) if context.engine in self._engines else ():
            self._bind(context, context.engine.get_tensor_name(at), int(address))
        return self.execute(execute, context, bindings)

    def execute(self, execute: Callable[..., bool], context: Any, *args: Any, **kwargs: Any) -> Any:
        watch, state = self._engines.get(engine := context.engine), self._contexts.setdefault(context, _Context())
        if watch and torch.cuda.is_current_stream_capturing():
            self._journal.unjudged(
                f"The script captured {watch.build.label} in a CUDA graph, whose replays were not judged."
            )
        elif watch and state.refused:
            watch.misused(next(iter(state.refused.values())))
        elif watch:
            torch.cuda.synchronize()
            names = [engine.get_tensor_name(at) for at in range(engine.num_io_tensors)]
            inputs = [name for name in names if engine.get_tensor_mode(name).name == "INPUT"]
            if all(name in state.buffers and -1 not in tuple(context.get_tensor_shape(name)) for name in inputs):
                return self._judged(watch, context, names, inputs, lambda: execute(context, *args, **kwargs))
        return execute(context, *args, **kwargs)

    def _judged(
        self, watch: FileWatch, context: Any, names: list[str], inputs: list[str], execute: Callable[[], bool]
    ) -> bool:
        state = self._contexts[context]

        def binding(name: str) -> tuple[torch.Size, torch.dtype]:
            shape = state.shapes.get(name) or torch.Size(context.get_tensor_shape(name))
            return shape, DTYPES[context.engine.get_tensor_dtype(name).name]

        def read(name: str) -> Tensor:
            shape, dtype = binding(name)
            return state.buffers[name].read(shape, dtype, offsets(context, name, shape))

        def run() -> bool:
            if not execute():
                raise _NotLaunched("TensorRT could not launch the engine")
            return True

        def misuse() -> Step | None:
            bound = (name for name in names if name in state.buffers)
            return next(filter(None, (state.buffers[name].misuse(name, *binding(name)) for name in bound)), None)

        state.shapes.clear()
        feed = {name: read(name) for name in inputs}
        try:
            watch.judged(
                Request(feed, run, lambda _: {name: read(name) for name in names if name not in inputs}, misuse)
            )
        except _NotLaunched:
            return False
        return True

    def _bind(self, context: Any, name: str, address: int) -> None:
        on_gpu = context.engine.get_tensor_location(name).name != "HOST"
        self._contexts.setdefault(context, _Context()).buffers[name] = self._addresses.bound(address, on_gpu)

    def _built_elsewhere(self, engine: Any) -> FileWatch | None:
        """Another program, such as trtexec, may have built it. It is known by the names of its tensors."""
        names = {engine.get_tensor_name(at) for at in range(engine.num_io_tensors)}
        versions = [
            each for each in self._files.versions.known.values() if names == {*each.file.inputs, *each.file.outputs}
        ]
        if len({each.export for each in versions}) > 1:
            raise Inconclusive("an engine that was built elsewhere fits several of the script's exports.")
        return self._files.watch(versions[-1], DEFAULT_FOR_ONNX, torch.float16) if versions else None

    def _failed(self, version: Version, message: str) -> None:
        build_failed(self._journal, self._files.watch(version, DEFAULT_FOR_ONNX).record, RuntimeError(message), 0, None)


class _NotLaunched(RuntimeError):
    """TensorRT itself only returns False."""


def _checksum(plan: Any) -> int:
    """A plan that comes as a stream has none."""
    try:
        return zlib.crc32(plan)
    except TypeError:
        return -1
