"""Capturing Torch-TensorRT's ahead-of-time entries. The script gets the PyTorch module in the engine's place."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from trt_minimize.frontend.moving import homes, moved_program
from trt_minimize.observe.patching import rebind
from trt_minimize.observe.recorder import Recorder
from trt_minimize.observe.saves import Saves, mark
from trt_minimize.observe.values import op_imports, plain_options, size_of, snapshot
from trt_minimize.torch_private import pytree, with_weights

_NOT_OPTIONS = ("exported_program", "inputs", "arg_inputs", "kwarg_inputs", "device")


def patch_entries(recorder: Recorder, stack: ExitStack) -> None:
    trt = sys.modules["torch_tensorrt"]
    compile_, convert = trt.dynamo.compile, trt.dynamo.convert_exported_program_to_serialized_trt_engine
    saves, options_of = Saves(recorder), dict[int, Mapping[str, Any]]()

    @functools.wraps(compile_)
    def captured_compile(*args: Any, **kwargs: Any) -> fx.GraphModule:
        program, options = _given(compile_, args, kwargs)
        module = _Lowering(recorder, program, options).stand_in(saves)
        options_of[id(module)] = options
        return module

    @functools.wraps(convert)
    def captured_convert(*args: Any, **kwargs: Any) -> Any:
        _Lowering(recorder, *_given(convert, args, kwargs))
        return convert(*args, **kwargs)  # the script wants the bytes of a real engine

    def captured_refit(compiled_module: Any, new_weight_module: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        if id(compiled_module) not in options_of:
            return refit(compiled_module, new_weight_module, *args, **kwargs)
        recorder.note("A refit was judged as a new build with the new weights.")
        return captured_compile(new_weight_module, **options_of[id(compiled_module)])

    refit = trt.dynamo.refit_module_weights
    for original, replacement in ((compile_, captured_compile), (convert, captured_convert), (refit, captured_refit)):
        rebind(original, replacement, stack)
    saves.patch(trt, stack)


def _given(entry: Callable[..., Any], args: Any, kwargs: Any) -> tuple[ExportedProgram, dict[str, Any]]:
    """The program, and the options that are not at their defaults."""
    signature = inspect.signature(entry)
    given = signature.bind(*args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    options = {name: value for name, value in given.items() if name not in _NOT_OPTIONS and value is not None}
    return given["exported_program"], {name: x for name, x in options.items() if x != defaults.get(name, ...)}


class _Lowering:
    def __init__(self, recorder: Recorder, program: ExportedProgram, options: Mapping[str, Any]) -> None:
        self._recorder, self._program = recorder, program
        self._device = next(iter(homes(program)), torch.device("cpu"))
        stacks = (node.meta.get("nn_module_stack") for node in program.graph.nodes)
        label = next((str(next(iter(stack.values()))[1]).rpartition(".")[2] for stack in stacks if stack), "model")
        self._graph = recorder.add_graph(
            label, "export", "tensorrt", plain_options(options, recorder), self._device.type
        )
        self._case: dict[str, Any] | None = None
        with recorder.guarding(self._graph):
            saved = with_weights(program, {**program.state_dict, **program.constants})
            saved.example_inputs = snapshot(program.example_inputs)
            torch.export.save(saved, path := recorder.new_file("graph", ".pt2"))
            self._case = recorder.add_case(
                self._graph, path.name, trust_inputs=True, imports=op_imports(saved.graph_module)
            )

    def stand_in(self, saves: Saves) -> fx.GraphModule:
        """It has buffers of its own and needs no gradient, as an engine does."""
        program = moved_program(self._program, self._device, share_parameters=True)
        weights = {**program.state_dict, **program.constants}
        frozen = {k: torch.nn.Parameter(x, False) for k, x in weights.items() if isinstance(x, torch.nn.Parameter)}
        module = with_weights(program, weights | frozen).module(check_guards=False)
        mark(module)

        def keep(_: Any, args: Any, kwargs: Any) -> None:
            saves.traced |= torch.jit.is_tracing()
            real = all(type(x) is Tensor for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            if real and self._case and not torch.jit.is_tracing() and not torch.compiler.is_compiling():
                self._keep(self._case, (args, kwargs))

        module.register_forward_pre_hook(keep, with_kwargs=True, prepend=True)
        return module

    def _keep(self, case: dict[str, Any], call: Any) -> None:
        if self._recorder.admits(self._graph, lambda: size_of(call)):
            with self._recorder.guarding(self._graph):
                self._recorder.add_call(case, self._graph.calls, functools.partial(torch.save, snapshot(call)))
