"""Observing Torch-TensorRT: its ahead-of-time entries, refits, runtime modes and the mutable module."""

import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch.export import ExportedProgram

from trt_minimize.backends.tensorrt import internals
from trt_minimize.backends.tensorrt.coverage import has_engine, left_to_pytorch
from trt_minimize.backends.tensorrt.engine_file import Engine
from trt_minimize.backends.tensorrt.messages import tensorrt_errors
from trt_minimize.backends.tensorrt.options import converted, ignored, rounding
from trt_minimize.frontend.binding import by_name_or_position
from trt_minimize.observe import ahead, tensorrt_export
from trt_minimize.observe.files import SavedFiles
from trt_minimize.observe.frames import step_here, this_thread
from trt_minimize.observe.journal import Step
from trt_minimize.observe.lives import Lives
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.program import ProgramWatch

_NOT_OPTIONS = ("exported_program", "inputs", "arg_inputs", "kwarg_inputs", "device")
_MODES = ("enable_pre_allocated_outputs", "enable_output_allocator", "weight_streaming", "optimization_profile")


def patch(patches: Patches, trt: ModuleType) -> None:
    observer, files, lives = _Observer(patches, trt), patches.shared(SavedFiles), patches.shared(Lives)
    patches.wrap(trt.dynamo, "trace", observer.trace)
    patches.wrap(trt.dynamo, "compile", observer.compile)
    patches.wrap(trt.dynamo, "convert_exported_program_to_serialized_trt_engine", observer.convert)
    patches.wrap(trt.dynamo, "refit_module_weights", observer.refit)
    patches.wrap(trt.dynamo, "export", files.converting)
    patches.wrap(trt, "save", files.saving_build)
    patches.wrap(trt, "load", files.loading)
    for name in (*filter(vars(trt.runtime).get, _MODES), "enable_cudagraphs", "set_cudagraphs_mode"):
        patches.wrap(trt.runtime, name, observer.setting_mode)
    patches.replace(*internals.mutable_call(observer.following_weights))
    patches.replace(*internals.whole_cuda_graph(lambda forward: lives.judging(forward, lambda it: it.compiled_module)))
    patches.replace(*internals.compile_backend(observer.raising))
    patches.replace(*internals.engine_cache(observer.cache_hit))
    for owner, name, what in internals.other_entries():
        patches.cannot_judge(owner, name, what)


class _Observer:
    def __init__(self, patches: Patches, trt: Any) -> None:
        self._patches, self._journal, self._lives, self._trt = patches, patches.journal, patches.shared(Lives), trt
        self._registries = internals.registries()
        self._modes: dict[str, Step] = {}

    def trace(self, trace: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """The export that Torch-TensorRT makes of a module is the first step of its build."""
        try:
            return trace(module, *args, **kwargs)
        except Exception as error:
            program = None
            with self._journal.guarding(type(module).__name__):
                program = tensorrt_export.record_failure(self._patches, error, trace, module, (args, kwargs))
            if program is None:
                raise
            return program

    def compile(self, compile_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        program, options = _given(compile_, args, kwargs)
        if options.get("dryrun") or (watch := self._start(program, options)) is None:
            return compile_(*args, **kwargs)
        settings, more = self._journal.settings, converted(self._journal.settings.options)

        def make() -> Any:
            with tensorrt_errors():
                return self._noted(compile_(*args, **kwargs | more), options | more)

        is_its_own = watch.build.backend == "tensorrt" and not (settings.precision or settings.cuda_graphs)
        return ahead.module_for(self._patches, watch, make if is_its_own else None)

    def convert(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The script wants the bytes of an engine, so nothing can stand in for it."""
        program, options = _given(convert, args, kwargs)
        if (watch := self._start(program, options)) is None:
            return convert(*args, **kwargs)
        if self._journal.overrides:
            ahead.module_for(self._patches, watch, None)
            return convert(*args, **kwargs)
        engine = ahead.build_or_raise(
            self._patches, watch, lambda: self._noted(convert(*args, **kwargs), options), tensorrt_errors
        )

        def run(*args: Any, **kwargs: Any) -> Any:
            opened = Engine(bytes(engine))
            return opened.run(by_name_or_position(opened.inputs, watch.by_name(args, kwargs)))

        self._lives.expect_call(watch, run)
        return engine

    def refit(self, refit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("compiled_module", "new_weight_module"), args, strict=False)) | kwargs  # it has no signature
        if (watch := self._lives.watch_of(given["compiled_module"])) is None:
            self._journal.unjudged("The script refitted a module that it did not build, which was not judged.")
            return refit(*args, **kwargs)
        self._lives.settle(watch)  # the refit may be in place
        after = None
        with self._journal.guarding(watch.build.label):
            after = watch.followed(step_here("refit"), given["new_weight_module"])
        if after is None:
            return refit(*args, **kwargs)
        return ahead.module_for(self._patches, after, None if watch.stands_in else lambda: refit(*args, **kwargs))

    def following_weights(self, call: Callable[..., Any], model: Any) -> Any:
        """A mutable module promises to follow `model`, however its weights are changed."""
        if not this_thread.unobserved and self._patches.active:
            with self._lives.following(model, step_here("weights")):
                return call()
        return call()

    def setting_mode(self, set_mode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stage: Any = "cuda_graph" if "cudagraphs" in set_mode.__name__ else "runtime"
        self._modes[stage] = step_here(stage, f"It goes wrong after the script has called {set_mode.__name__}.")
        return set_mode(*args, **kwargs)

    def raising(self, build: Callable[[bool], Any], options: Mapping[str, Any]) -> Any:
        """Under `torch.compile`, a build that fails only warns and falls back. It must raise, for us to see."""
        if self._patches.facts is None:
            return build(False)
        with tensorrt_errors():
            return _checked(self._noted(build(True), options))

    def cache_hit(self) -> None:
        if facts := self._patches.facts:
            facts.step = step_here("engine_cache")

    def _start(self, program: ExportedProgram, options: Mapping[str, Any]) -> ProgramWatch | None:
        with self._journal.guarding("Torch-TensorRT"):
            options = {**options, **internals.timing_cache(options)}
            watch = ahead.start(self._patches, program, "tensorrt", options, "cuda")
            watch.mode, watch.around = self._mode, _checked
            return watch
        return None

    def _mode(self) -> Step | None:
        runtime = self._trt.runtime
        in_cuda_graphs = runtime.get_cudagraphs_mode() or runtime.get_whole_cudagraphs_mode()
        return self._modes.get("cuda_graph" if in_cuda_graphs else "runtime")

    def _noted(self, built: Any, options: Mapping[str, Any]) -> Any:
        """Enter in its record what a build has shown of itself."""
        facts, version = self._patches.facts, internals.version()
        assert facts
        record = facts.record
        facts.rounding = rounding(options, version)
        record.notes += ignored(record.build.options, version)
        record.environment |= internals.environment()
        record.needs_script |= internals.registries() != self._registries
        if hasattr(built, "modules"):
            record.lowered, record.in_pytorch = has_engine(built), sorted(left_to_pytorch(built))
        return built


def _checked(built: Callable[..., Any]) -> Callable[..., Any]:
    """Some runtimes only log a launch that fails."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with tensorrt_errors(running=True):
            return built(*args, **kwargs)

    return run


def _given(entry: Callable[..., Any], args: Any, kwargs: Any) -> tuple[ExportedProgram, dict[str, Any]]:
    """The program, and the options that are not at their defaults."""
    signature = inspect.signature(entry)
    given = signature.bind(*args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    options = {name: value for name, value in given.items() if name not in _NOT_OPTIONS and value is not None}
    return given["exported_program"], {name: x for name, x in options.items() if x != defaults.get(name, ...)}
