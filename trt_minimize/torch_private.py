"""Every use of an API that torch does not promise to keep. One that has moved raises an error that names it."""

import contextlib
import copy
import importlib
import inspect
import itertools
import os
import re
import sys
import threading
import traceback
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trt_minimize.errors import Inconclusive
from trt_minimize.settings import MODE_OPTION

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "OperatorBase", "TorchDispatchMode", "pytree"]

PRELOADED = ("torch._dynamo", "torch.export._trace")  # every build imports them, and they take seconds
_onnx_registries: dict[tuple[int, ...], Any] = {}
_this_thread = threading.local()


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise Inconclusive(
            f"torch {torch.__version__} has no {module}.{name}. This trt-minimize has been run with torch 2.11 to 2.16."
        ) from error


def schema(op: OpOverload) -> Any:
    return op._schema


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    parameters = schema(op).arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
    names = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    if given.get("training") or "update_stats" in op.__name__:  # the schemas of batch norm do not tell
        names += (name for name in ("running_mean", "running_var") if name in given and name not in names)
    return [given.get(name) for name in names]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """A write that autograd does not notice."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data.copy_(values)


def is_in_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    return _find("torch.utils._python_dispatch", "_disable_current_modes")()  # type: ignore[no-any-return]


@contextmanager
def saving_nothing_for_backward() -> Iterator[None]:
    """The script's hooks for saved tensors, such as those of checkpointing, do not see what is computed in here."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        yield


def stops_recomputation(error: BaseException) -> bool:
    """Checkpointing raises this through a function once it has all the tensors that it needs of it."""
    return isinstance(error, _find("torch.utils.checkpoint", "_StopRecomputationError"))


def trace_once(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Run a module under the tracer of the old ONNX exporter."""
    torch.jit._get_trace_graph(module, inputs, strict=False)


@contextmanager
def answering_is_in_onnx_export(answer: Callable[[FrameType], bool]) -> Iterator[None]:
    """`answer` is given the frame of each call of `torch.onnx.is_in_onnx_export`, however that was imported."""
    flags = importlib.import_module("torch.onnx._internal.exporter._flags")

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event in ("call", "return") and frame.f_code is torch.onnx.is_in_onnx_export.__code__:
            vars(flags)["_is_onnx_exporting"] = event == "call" and answer(frame)

    before = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(before)


def set_is_compiling(value: bool) -> None:
    """From torch 2.16, that is no flag of the process, but a session that a thread is in."""
    if not hasattr(torch.compiler, "_session_flags"):
        torch.compiler._is_compiling_flag = value
        return
    session = vars(_this_thread).setdefault("compiling", ExitStack())
    session.close()
    if value:
        session.enter_context(_find("torch.compiler", "_compile_session_context")())


def runs_dynamo(code: CodeType) -> bool:
    """Whether it is the code of what `torch.compile` returns."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


@contextmanager
def dispatching_whole_ops() -> Iterator[None]:
    """A dispatch mode then sees such ops as `linear` as an export has them, and not their pieces."""
    with torch._C._AutoDispatchBelowAutograd():
        yield


def is_composite(op: OpOverload) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def version(tensor: Tensor) -> int:
    """A count that each write to the tensor's storage raises."""
    return tensor._version


def defining_module(op: OpOverload) -> str | None:
    """The imported Python module that registered a custom op."""
    name = schema(op).name
    if definition := _find("torch._library.custom_ops", "OPDEFS").get(name):
        return str(definition._init_fn.__module__)
    files = re.findall(r"registered at (.+\.py):\d+", _find("torch._C", "_dispatch_dump")(name))
    modules = {vars(module).get("__file__"): key for key, module in list(sys.modules.items()) if module}
    return next((modules[file] for file in files if not modules.get(file, "torch.").startswith("torch.")), None)


def without_effect_tokens(program: ExportedProgram) -> ExportedProgram:
    result: ExportedProgram = _find("torch.export._remove_effect_tokens_pass", "_remove_effect_tokens")(program)
    return result


def with_weights(program: ExportedProgram, weights: Mapping[str, Any]) -> ExportedProgram:
    """A program with a graph of its own, no example inputs, and `weights` as its parameters, buffers and constants."""
    module = copy.deepcopy(program.graph_module)
    for ours, theirs in zip(module.graph.nodes, program.graph.nodes, strict=True):
        ours.name = theirs.name  # a copy renames a node that is called `input`
    module.recompile()
    result = program._update(
        module,
        copy.deepcopy(program.graph_signature),
        state_dict={name: weights[name] for name in program.state_dict},
        constants={name: weights[name] for name in program.constants},
    )
    result.example_inputs = None
    return result


@contextmanager
def tracing_regions_by_node() -> Iterator[None]:
    """torch calls the body of a `no_grad` or `autocast` region as a whole, so its nodes would lose their `meta`."""

    def by_node(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: call(
            *(fx.Interpreter(each).run if isinstance(each, fx.GraphModule) else each for each in args), **kwargs
        )

    with ExitStack() as stack:
        for name in ("WrapWithSetGradEnabled", "WrapWithAutocast"):
            region = _find("torch._higher_order_ops.wrap", name)
            stack.enter_context(patch.object(region, "__call__", by_node(region.__call__)))
        yield


def prim_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_find("torch._decomp", "decomposition_table"))


def inductor_options() -> list[str]:
    return list(_find("torch._inductor", "list_options")())


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_find("torch._inductor.decomposition", "select_decomp_table")())


def find_backend(backend: Any) -> Any:
    """The function that `torch.compile` would call for a name, or for a function."""
    return _find("torch._dynamo", "lookup_backend")(backend)


def enter_autocast() -> Any:
    """The function by which a dynamo graph opens an autocast region."""
    return _find("torch.amp.autocast_mode", "_enter_autocast")


def exit_autocast() -> Any:
    return _find("torch.amp.autocast_mode", "_exit_autocast")


def has_plain_signature(graph: fx.Graph) -> bool:
    """Whether the graph's code takes its placeholders as they are, and not from nested containers."""
    return type(graph._codegen) is fx.graph.CodeGen


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    _find("torch._dynamo", "maybe_mark_dynamic")(tensor, dim)


def compile_always(module: Any, varying: Collection[str] = (), **arguments: Any) -> Callable[..., Any]:
    """`torch.compile`, without the limit on recompiles past which it would run the module in PyTorch.

    The integer arguments named in `varying` are dynamic from the first call on.
    """
    compiled, config = torch.compile(module, **arguments), _find("torch._dynamo", "config")

    def run(*args: Any, **kwargs: Any) -> Any:
        sources = "" if config.specialize_int else ",".join(f"L[{name!r}]" for name in varying)
        limits = config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)
        with limits, torch.compiler.config.patch(dynamic_sources=sources):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return run


def specializing_integers(run: Callable[..., Any]) -> Callable[..., Any]:
    """In each call of the result, dynamo builds anew for each value of an integer argument."""
    return _find("torch._dynamo", "config").patch(specialize_int=True)(run)  # type: ignore[no-any-return]


@contextmanager
def loading_devices_as(mapped: Callable[[str], torch.device]) -> Iterator[None]:
    """`torch.export.load` has no `map_location`. `mapped` gives the device for each type of device in a file."""
    with ExitStack() as stack:
        for module in ("torch._export.serde.serialize", "torch.export.pt2_archive._package"):
            _find(module, "deserialize_device")
            stack.enter_context(patch(f"{module}.deserialize_device", lambda saved: mapped(saved.type)))
        yield


@contextmanager
def loading_weights_from(flat: Callable[[str, torch.dtype], Tensor | None]) -> Iterator[None]:
    """`torch.export.load` has no `mmap`. `flat` gives the elements in a member of the archive, where it can."""
    package = "torch.export.pt2_archive._package"
    read_all, as_dtype = _find(package, "_build_file_map"), _find(package, "deserialize_scalar_type")

    def read(archive: Any, config: Any, folder: str) -> dict[str, Tensor]:
        found = {}
        for each in (each for each in config.config.values() if not each.use_pickle):
            if (tensor := flat(folder + each.path_name, as_dtype(each.tensor_meta.dtype))) is not None:
                found[each.path_name] = tensor.to(_find(package, "deserialize_device")(each.tensor_meta.device))
        rest = {name: each for name, each in config.config.items() if each.path_name not in found}
        return found | dict(read_all(archive, type(config)(rest), folder))

    with patch(f"{package}._build_file_map", read):
        yield


@contextmanager
def resolving_annotations_once() -> Iterator[None]:
    """`torch.export.load` resolves the annotations of a class anew for each object, which takes most of its time."""
    resolve, known = typing.get_type_hints, dict[Any, Any]()

    def once(kind: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(kind, "__module__", None) != "torch._export.serde.schema":
            return resolve(kind, *args, **kwargs)
        return known.get(kind) or known.setdefault(kind, resolve(kind, *args, **kwargs))

    with patch.object(typing, "get_type_hints", once):
        yield


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it only holds other tensors, as a subclass or a tensor under `vmap` does."""
    return hasattr(tensor, "__tensor_flatten__") or bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def tensors_sharing(tensor: Tensor) -> int:
    """How many tensors there are on its storage."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


def hint(number: Any) -> Any:
    """The value that a symbolic integer had when it was traced."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def uncompiled_module(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def inductor_settings() -> dict[str, Any]:
    """Those of Inductor's global settings that the process has changed."""
    changed: dict[str, Any] = _find("torch._inductor", "config")._get_dict(skip_default=True)
    return {name: value for name, value in changed.items() if name != "compile_threads"}


@contextmanager
def compiling_afresh() -> Iterator[None]:
    """With no graph or kernel from earlier builds, and with no thread, which a process that is ending cannot start."""
    reset_dynamo()
    with _find("torch._inductor.config", "patch")(compile_threads=1, fx_graph_cache=False):
        yield


@contextmanager
def compiling_side_by_side() -> Iterator[None]:
    """For copies of one model that differ in their hooks. By default dynamo would run one's graphs for the other."""
    reset_dynamo()
    try:
        with _find("torch._dynamo", "config").patch(skip_nnmodule_hook_guards=False):
            yield
    finally:
        reset_dynamo()


def inductor_cache_hits() -> int:
    counters = _find("torch._dynamo.utils", "counters")
    return int(counters["inductor"]["fxgraph_cache_hit"])


def dynamo_backend(backend: Any, mode: str | None, options: Mapping[str, Any]) -> Callable[..., Any]:
    """What `torch.compile` would give dynamo."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, dict(options), None)
    return torch._TorchCompileWrapper(backend, mode, dict(options), None)


def backend_error(error: BaseException) -> BaseException | None:
    """What the backend raised, if that is the cause of `error`, and not dynamo's own control flow."""
    if isinstance(error, _find("torch._dynamo.exc", "BackendCompilerFailed")):
        return error.inner_exception  # type: ignore[no-any-return]
    return None if isinstance(error, _find("torch._dynamo.exc", "TorchDynamoException")) else error


def keeping_helper_frames() -> AbstractContextManager[Any]:
    """Export records only the frames that are named `forward`. Within this it records those of helpers too."""
    foreign = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parent) + os.sep, contextlib.__file__, "<")

    def users_frames(_tracer: Any, stack: traceback.StackSummary) -> traceback.StackSummary:
        inside = itertools.dropwhile(lambda frame: frame.name != "forward", stack)
        kept = [frame for frame in inside if frame.name == "forward" or not frame.filename.startswith(foreign)]
        return traceback.StackSummary.from_list(kept)

    return patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", users_frames, create=True)


def reset_dynamo() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@dataclass(frozen=True)
class Traced:
    """A graph that dynamo is about to give to its backend."""

    backend: Any  # a function, or "inductor"
    options: Mapping[str, Any]  # with the `mode` among them
    name: str  # of the function, or of the class whose method it is
    is_torchs_own: bool  # torch has compiled it in order to run an op such as `cond`
    build: Callable[[Callable[..., Any] | None], Callable[..., Any]]  # with another backend, or with None its own


def dynamo_patches(
    on_function: Callable[[Any, Any, Any], Any], on_graph: Callable[[Traced, fx.GraphModule, Any], Any]
) -> list[tuple[Any, str, Any]]:
    """Methods of dynamo, each with a replacement.

    `on_function` gets the user's function, the object that it is a method of, and its compiled form, which it wraps.
    `on_graph` is called in the backend's place.
    """
    frames = importlib.import_module("torch._dynamo.eval_frame")
    output_graph = _find("torch._dynamo.output_graph", "OutputGraph")
    decorate, call_backend = frames._TorchDynamoContext.__call__, output_graph.call_user_compiler

    def decorated(context: Any, function: Any) -> Any:
        compiled = decorate(context, function)
        if not inspect.isfunction(compiled) or not isinstance(context, frames.OptimizeContext) or context.export:
            return compiled
        if _is_torchs_own():
            return compiled
        written = frames.innermost_fn(function)
        if inspect.isfunction(written) and _is_dynamos_wrapper(written.__code__):
            written = getattr(written, "__wrapped__", written)
        owner = written if isinstance(written, nn.Module) else getattr(written, "__self__", None)
        observed = on_function(written, None if inspect.ismodule(owner) else owner, compiled)
        frames.skip_code(observed.__code__)
        observed._torchdynamo_wrapper_id = id(observed)
        return observed

    def called(graph: Any, module: fx.GraphModule, examples: Any) -> Any:
        def build(backend: Callable[..., Any] | None) -> Any:
            with patch.object(graph, "compiler_fn", backend or graph.compiler_fn):
                return call_backend(graph, module, examples)

        if graph.export or not any(node.op.startswith("call_") for node in module.graph.nodes):
            return build(None)
        return on_graph(
            Traced(*_backend_of(graph.compiler_fn), _name_of(graph), _runs_an_op(), build), module, examples
        )

    return [(frames._TorchDynamoContext, "__call__", decorated), (output_graph, "call_user_compiler", called)]


def _is_dynamos_wrapper(code: CodeType) -> bool:
    return bool(code.co_filename == _find("torch._dynamo.external_utils", "__file__"))


def _is_torchs_own() -> bool:
    """torch uses `torch.compile` itself, to run such ops as `cond`."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(
        name for name in modules if name != "torch" and not name.startswith(("torch._dynamo", "trt_minimize"))
    )
    return caller.startswith(("torch._higher_order_ops", "torch.nn.attention", "torch._inductor", "torch._functorch"))


def _backend_of(backend: Any) -> tuple[Any, dict[str, Any]]:
    backend = _find("torch._dynamo.eval_frame", "innermost_backend")(backend)
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return "inductor", inductor_settings() | backend.config
    if not isinstance(backend, torch._TorchCompileWrapper):
        return backend, {}
    mode = {MODE_OPTION: backend.kwargs["mode"]} if "mode" in backend.kwargs else {}
    name, module = backend.compiler_name, str(getattr(backend.compiler_fn, "__module__", ""))
    is_torchs = name in torch.compiler.list_backends(exclude_tags=()) and module.startswith("torch.")
    return name if is_torchs else backend.compiler_fn, {**backend.kwargs.get("options", {}), **mode}


def _name_of(graph: Any) -> str:
    variables, code = graph.root_tx.f_locals, graph.root_tx.f_code
    owner = variables.get("fn") if _is_dynamos_wrapper(code) else variables.get("self")
    return str(code.co_name if owner is None else getattr(owner, "__name__", type(owner).__name__))


def _runs_an_op() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(name.startswith(("torch._higher_order_ops", "torch.nn.attention")) for name in modules)


def is_traced(value: Any) -> bool:
    """Whether it is a tensor without data, however deep the wrappers of `torch.func` hold it."""
    return isinstance(value, Tensor) and bool(_find("torch._subclasses.fake_tensor", "is_fake")(value))


@contextmanager
def reusing_onnx_registry() -> Iterator[None]:
    """Each export reads the source of every ONNX translation again, which takes longer than all the rest for a cut."""
    kind = _find("torch.onnx._internal.exporter._registration", "ONNXRegistry")
    make = kind.from_torchlib

    def copied(**opset: int) -> Any:
        if (key := tuple(opset.values())) not in _onnx_registries:
            _onnx_registries[key] = make(**opset)
        registry = copy.copy(_onnx_registries[key])
        registry.functions = {op: list(translations) for op, translations in registry.functions.items()}
        return registry

    with patch.object(kind, "from_torchlib", staticmethod(copied)):
        yield


def load_package(path: Path) -> Any:
    """A model that AOTInductor has compiled."""
    return _find("torch._inductor", "aoti_load_package")(str(path))


def occupy_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy for so many of the GPU's cycles. It returns at once."""
    torch.cuda._sleep(cycles)
