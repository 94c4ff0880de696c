"""Observing ONNX Runtime: each session on a file of the script's, and each way to call one."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

from trt_minimize.graph.onnx.file import DTYPES
from trt_minimize.observe.journal import Step
from trt_minimize.observe.onnx.calls import FileWatch, Request
from trt_minimize.observe.onnx.files import ONNX_RUNTIME, OnnxFiles
from trt_minimize.observe.onnx.memory import Addresses, Buffer
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.watch import build_failed


def patch(patches: Patches, runtime: ModuleType) -> None:
    observer = _Observer(patches)
    patches.wrap(runtime.InferenceSession, "__init__", observer.open)
    patches.wrap(runtime.InferenceSession, "run", observer.run)
    patches.wrap(runtime.InferenceSession, "run_with_ort_values", observer.run_with_ort_values)
    patches.wrap(runtime.InferenceSession, "run_with_iobinding", observer.run_with_iobinding)
    for name in ("run_async", "run_with_ortvaluevector"):
        patches.cannot_judge(runtime.InferenceSession, name, f"a model that it calls with {name}")
    for name in ("bind_cpu_input", "bind_ortvalue_input", "bind_ortvalue_output"):
        patches.wrap(runtime.IOBinding, name, observer.bind_value)
    for name in ("bind_input", "bind_output"):
        patches.wrap(runtime.IOBinding, name, observer.bind_address)
    for name in ("clear_binding_inputs", "clear_binding_outputs"):
        patches.wrap(runtime.IOBinding, name, observer.clear)


@dataclass(frozen=True)
class _AtAddress:
    buffer: Buffer
    shape: torch.Size
    dtype: torch.dtype


@dataclass
class _Bound:
    """What one `IOBinding` holds: arrays, values and addresses. An output that ONNX Runtime allocates has None."""

    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)

    def side(self, method: Callable[..., Any]) -> dict[str, Any]:
        return self.inputs if "input" in method.__name__ else self.outputs

    def misuse(self) -> Step | None:
        given = ((name, x) for name, x in (self.inputs | self.outputs).items() if isinstance(x, _AtAddress))
        return next(filter(None, (x.buffer.misuse(name, x.shape, x.dtype) for name, x in given)), None)


class _Observer:
    def __init__(self, patches: Patches) -> None:
        self._journal, self._files, self._addresses = (
            patches.journal,
            patches.shared(OnnxFiles),
            patches.shared(Addresses),
        )
        self._watches: weakref.WeakKeyDictionary[Any, FileWatch] = weakref.WeakKeyDictionary()
        self._bindings: weakref.WeakKeyDictionary[Any, _Bound] = weakref.WeakKeyDictionary()

    def open(self, init: Callable[..., None], session: Any, path_or_bytes: Any, *args: Any, **kwargs: Any) -> None:
        is_there = isinstance(path_or_bytes, bytes) or os.path.isfile(path_or_bytes)  # noqa: PTH113
        version = self._files.opened(path_or_bytes) if is_there else None
        if version and not args and kwargs.get("sess_options") is None:
            kwargs["sess_options"] = _without_spinning()
        try:
            init(session, path_or_bytes, *args, **kwargs)
        except (TypeError, ValueError):  # a wrong argument
            raise
        except Exception as error:
            if version:
                build_failed(self._journal, self._files.watch(version, ONNX_RUNTIME).record, error, 0, None)
            raise
        if version:
            options = session.get_provider_options().get("TensorrtExecutionProvider", {})
            floor = torch.float16 if options.get("trt_fp16_enable") == "1" else None
            self._watches[session] = self._files.watch(version, ONNX_RUNTIME, floor)

    def run(
        self, run: Callable[..., Any], session: Any, output_names: Any, input_feed: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def outputs(results: Sequence[Any]) -> dict[str, Any]:
            return dict(zip(output_names or (each.name for each in session.get_outputs()), results, strict=True))

        return self._judged(
            session, input_feed, lambda: run(session, output_names, input_feed, *args, **kwargs), outputs
        )

    def run_with_ort_values(
        self,
        run: Callable[..., Any],
        session: Any,
        output_names: Any,
        input_dict_ort_values: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        return self.run(run, session, output_names, input_dict_ort_values, *args, **kwargs)

    def run_with_iobinding(
        self, run: Callable[..., Any], session: Any, iobinding: Any, *args: Any, **kwargs: Any
    ) -> Any:
        bound = self._bindings.get(iobinding, _Bound())

        def outputs(_: None) -> dict[str, Any]:
            iobinding.synchronize_outputs()
            pairs = zip(bound.outputs.items(), iobinding.get_outputs(), strict=True)
            return {name: own if isinstance(own, _AtAddress) else value for (name, own), value in pairs}

        return self._judged(
            session, bound.inputs, lambda: run(session, iobinding, *args, **kwargs), outputs, bound.misuse
        )

    def bind_value(self, bind: Callable[..., None], binding: Any, *args: Any, **kwargs: Any) -> None:
        bind(binding, *args, **kwargs)
        name, value = (*args, *(kwargs[key] for key in sorted(kwargs, key=lambda key: key != "name")))
        self._bindings.setdefault(binding, _Bound()).side(bind)[name] = value

    def bind_address(self, bind: Callable[..., None], binding: Any, *args: Any, **kwargs: Any) -> None:
        bind(binding, *args, **kwargs)
        names = ("name", "device_type", "device_id", "element_type", "shape", "buffer_ptr")
        given, value = dict(zip(names, args, strict=False)) | kwargs, None
        with self._journal.guarding("ONNX Runtime"):
            if given.get("buffer_ptr") is not None:
                kind = given["element_type"]
                dtype = DTYPES[kind] if isinstance(kind, int) else torch.from_numpy(numpy.empty(0, kind)).dtype
                buffer = self._addresses.bound(given["buffer_ptr"], given.get("device_type", "cpu") != "cpu")
                value = _AtAddress(buffer, torch.Size(given["shape"]), dtype)
            self._bindings.setdefault(binding, _Bound()).side(bind)[given["name"]] = value

    def clear(self, clear: Callable[..., None], binding: Any) -> None:
        clear(binding)
        self._bindings.get(binding, _Bound()).side(clear).clear()

    def _judged(
        self,
        session: Any,
        inputs: Mapping[str, Any],
        call: Callable[[], Any],
        outputs: Callable[[Any], Mapping[str, Any]],
        misuse: Callable[[], Step | None] = lambda: None,
    ) -> Any:
        """A call that lacks an input, or has one of another dtype, is the script's own mistake, and raises."""
        if (watch := self._watches.get(session)) is None:
            return call()
        declared = watch.version.file.inputs
        if not watch.version.file.weights.isdisjoint(inputs):
            self._journal.unjudged("A call that feeds other weights to an ONNX file was not judged.")
            return call()
        feed = {name: _tensor(value) for name, value in inputs.items() if name in declared}
        if not all(name in feed and each.dtype in (None, feed[name].dtype) for name, each in declared.items()):
            return call()

        def read(result: Any) -> dict[str, Tensor]:
            return {name: _tensor(value) for name, value in outputs(result).items()}

        return watch.judged(Request(feed, call, read, misuse))


def _tensor(value: Any) -> Tensor:
    if isinstance(value, _AtAddress):
        if value.buffer.on_gpu:
            torch.cuda.synchronize()
        return value.buffer.read(value.shape, value.dtype).to(value.dtype)
    return torch.from_numpy(numpy.array(value.numpy() if hasattr(value, "numpy") else value))


def _without_spinning() -> Any:
    """The default options, but idle threads do not spin after a call, on the cores that the reference then needs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
