"""Building an ONNX file with TensorRT's parser, strongly typed. A reproducer holds a copy of this code."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from trt_minimize.backends.tensorrt.engine_file import Engine, library, load_plugins
from trt_minimize.backends.tensorrt.messages import logger, tensorrt_errors

Range = Sequence[Sequence[int]]  # the min, opt and max shapes of an input, or the values of one that holds sizes
_PROFILED_CALLS = 3


class ParserError(RuntimeError):
    pass


def parser_error(parser: Any) -> str:
    """Only the first, since two faults in one message would pass for a third. Its description may be just "false"."""
    if not parser.num_errors:
        return "TensorRT cannot read the file"
    error = parser.get_error(0)
    return f"{error.node_operator()} ({error.code().name}): {error.desc()}".strip()


def nodes_of(layer: Mapping[str, Any]) -> list[str]:
    """The ONNX nodes that the inspector names in one layer of an engine."""
    return re.findall(r"\[ONNX Layer: ([^]]+)]", layer.get("Metadata", ""))


class Builder:
    """It builds in the first call, and again with a wider profile for each call that lies outside the profile."""

    def __init__(self, path: str, profile: Mapping[str, Range] | None = None, **options: Any) -> None:
        self._trt = trt = library()
        load_plugins(trt)
        self._builder, self._options, self._profile = trt.Builder(logger(trt)), options, dict(profile or {})
        self._network = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._parser = parser = trt.OnnxParser(self._network, logger(trt))  # it owns the weights
        if not parser.parse_from_file(path):
            raise ParserError(parser_error(parser))
        self._inputs = [self._network.get_input(at) for at in range(self._network.num_inputs)]
        self._varying = [each for each in self._inputs if each.is_shape_tensor or -1 in tuple(each.shape)]
        self._engine: Engine | None = None

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        names = (each.name for each in self._inputs)  # the parser calls an input __x if x is an output too
        inputs = {name: inputs[name if name in inputs else name.removeprefix("__")] for name in names}
        for each in self._varying:
            sizes = inputs[each.name].flatten().tolist() if each.is_shape_tensor else list(inputs[each.name].shape)
            low, opt, high = map(list, self._profile.setdefault(each.name, [sizes] * 3))
            if (wider := [list(map(min, low, sizes)), opt, list(map(max, high, sizes))]) != [low, opt, high]:
                self._profile[each.name], self._engine = wider, None
        self._engine = self._engine or Engine(self.serialized())
        outputs = dict(zip(self._engine.outputs, self._engine.run(inputs), strict=True))  # in an order of its own
        return [outputs[self._network.get_output(at).name] for at in range(self._network.num_outputs)]

    def fused_layers(self) -> list[list[str]]:
        return [nodes_of(each) for each in self._engine.layers()] if self._engine else []

    def layer_times(self, inputs: Mapping[str, Tensor]) -> list[tuple[list[str], float]]:
        assert self._engine
        times = self._engine.attach_profiler()
        for _ in range(_PROFILED_CALLS):
            self.run(inputs)
        return [(nodes_of(each), min(times[each["Name"]])) for each in self._engine.layers() if each["Name"] in times]

    def serialized(self) -> bytes:
        config, profile = self._config(), self._builder.create_optimization_profile()
        with tensorrt_errors(), self._timing_cache(config):
            for each in (each for each in self._varying if each.name in self._profile):
                declare = profile.set_shape_input if each.is_shape_tensor else profile.set_shape
                declare(each.name, *self._profile[each.name])
            config.add_optimization_profile(profile)
            if (engine := self._builder.build_serialized_network(self._network, config)) is None:
                raise RuntimeError("Failed to build the engine")
        return bytes(engine)

    @contextmanager
    def _timing_cache(self, config: Any) -> Iterator[None]:
        """Standard TensorRT chooses its kernels by timing them, so builds repeat only if they share those times."""
        if not (path := self._options.get("timing_cache")):
            yield
            return

        def stored() -> Any:
            return config.create_timing_cache(path.read_bytes() if path.exists() else b"")

        config.set_timing_cache(cache := stored(), False)
        yield
        cache.combine(stored(), False)  # another process may have added to it meanwhile
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(bytes(cache.serialize()))
        draft.replace(path)

    def _config(self) -> Any:
        trt, options, config = self._trt, self._options, self._builder.create_builder_config()
        config.builder_optimization_level = options.get("optimization_level", config.builder_optimization_level)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # it changes no kernel
        config.max_aux_streams = options.get("max_aux_streams", config.max_aux_streams)
        if options.get("workspace_size"):
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options["workspace_size"])
        if options.get("disable_tf32"):
            config.clear_flag(trt.BuilderFlag.TF32)
        if options.get("hardware_compatible"):
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
        for name in filter(options.get, ("sparse_weights", "version_compatible")):
            config.set_flag(getattr(trt.BuilderFlag, name.upper()))
        return config
