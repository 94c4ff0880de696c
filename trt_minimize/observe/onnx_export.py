"""Observing `torch.onnx.export`. The script gets its file as usual, and that file is judged on the example inputs."""

import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from trt_minimize import registry
from trt_minimize.backends import open_backend
from trt_minimize.backends.built import open_built
from trt_minimize.backends.onnx.options import EXPORTER
from trt_minimize.backends.tensorrt.engine_file import library
from trt_minimize.errors import Inconclusive
from trt_minimize.frontend.binding import Arguments
from trt_minimize.frontend.moving import export, homes, moved_module
from trt_minimize.observe import ahead
from trt_minimize.observe.frames import step_here, unobserved
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.program import ProgramWatch
from trt_minimize.quiet import hushed
from trt_minimize.torch_private import pytree

_WITHOUT_TENSORRT = "TensorRT cannot run here, so the ONNX file was judged in ONNX Runtime."
_IN_TRAINING = "The model was exported in training mode. It was compared with the model in eval mode."
_ON_EXAMPLES = "The ONNX file was judged on its example inputs."
_ONLY_THE_FILE = "A fresh export of this model is right, with the same opset and exporter."


def patch(patches: Patches, onnx: ModuleType) -> None:
    observer = _Observer(patches)
    patches.wrap(onnx, "export", observer.export)
    patches.wrap(onnx.ONNXProgram, "save", observer.save)


class _Observer:
    def __init__(self, patches: Patches) -> None:
        self._patches, self._journal = patches, patches.journal
        self._unsaved: weakref.WeakKeyDictionary[Any, ProgramWatch] = weakref.WeakKeyDictionary()

    def export(self, export_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given, watch = inspect.signature(export_).bind(*args, **kwargs).arguments, None
        with self._journal.guarding("torch.onnx.export"):
            watch = self._start(given)
        if watch is None:
            return export_(*args, **kwargs)
        settings = self._journal.settings
        if settings.precision or settings.options.keys() & {"opset", *EXPORTER} or not _exports(watch.build.backend):
            ahead.module_for(self._patches, watch, None)
            return export_(*args, **kwargs)
        exported = ahead.build_or_raise(self._patches, watch, lambda: export_(*args, **kwargs))
        watch.record.step = step_here("built_file", _ONLY_THE_FILE)
        if given.get("f") is not None:
            self._judge(watch, given["f"])
        else:
            self._unsaved[exported] = watch
            self._patches.at_end.append(lambda: self._save_unsaved(exported))
        return exported

    def save(self, save: Callable[..., Any], program: Any, destination: Any, **kwargs: Any) -> None:
        save(program, destination, **kwargs)
        if watch := self._unsaved.pop(program, None):
            self._judge(watch, destination)

    def _save_unsaved(self, program: Any) -> None:
        if program in self._unsaved:
            with self._journal.guarding("torch.onnx.export"), unobserved():
                self.save(type(program).save, program, path := self._journal.new_file("export", ".onnx"))
                path.unlink()

    @hushed()
    def _start(self, given: Mapping[str, Any]) -> ProgramWatch:
        model, settings, notes = given["model"], self._journal.settings, []
        program = model if isinstance(model, ExportedProgram) else _exported(model, given)
        backend = settings.backend if self._journal.chose_backend and _exports(settings.backend) else ""
        if not backend:
            try:
                library()
                backend = registry.DEFAULT_FOR_ONNX
            except Inconclusive:
                backend, notes = "onnxruntime", [] if self._journal.chose_backend else [_WITHOUT_TENSORRT]
        options = {name: given[name] for name in EXPORTER if given.get(name) is not None}
        if options.get("dynamo") is False:
            options.pop("optimize", None)
            if not given.get("do_constant_folding", True):
                options["optimize"] = False
        elif isinstance(model, nn.Module) and model.training:
            notes.append(_IN_TRAINING)
        device = "cuda" if registry.describe(backend).needs_gpu else next((x.type for x in homes(program)), "cpu")
        watch = ahead.start(self._patches, program, backend, options, device)
        watch.record.notes += notes
        return watch

    def _judge(self, watch: ProgramWatch, file: Any) -> None:
        with self._journal.guarding(watch.build.label):
            if is_stream := not isinstance(file, str | os.PathLike):
                (path := self._journal.new_file("export", ".onnx")).write_bytes(_content(file))
            else:
                path = Path(file)
            settings = watch.build.settings(self._journal.settings, self._journal.folder)
            backend = open_backend(replace(settings, device=watch.build.device))
            built = open_built(path, backend, {})
            built.check(watch.by_name(*watch.examples()), built.outputs or 0, "the example")
            if run := ahead.build(self._patches, watch, built.load):
                watch.record.environment |= backend.traits.environment
                watch.judge_on_examples(lambda *args, **kwargs: run(watch.by_name(args, kwargs)), _ON_EXAMPLES)
            if is_stream:
                path.unlink()


def _exports(backend: str) -> bool:
    return registry.describe(backend).exports


def _content(stream: Any) -> bytes:
    stream.flush()
    return stream.getvalue() if hasattr(stream, "getvalue") else Path(stream.name).read_bytes()


def _exported(model: nn.Module, given: Mapping[str, Any]) -> ExportedProgram:
    """The reference. It is exported by us, so that it takes no branch that the model keeps for ONNX."""
    arguments = _arguments(given)
    tensors = [x for x in (*model.parameters(), *pytree.tree_leaves(arguments)) if isinstance(x, Tensor)]
    module = moved_module(model, tensors[0].device if tensors else torch.device("cpu"), share_parameters=True)
    axes, names = given.get("dynamic_axes") or {}, iter(given.get("input_names") or ())
    leaves = pytree.tree_leaves(arguments)
    dynamic = [axes.get(next(names, None), ()) if isinstance(x, Tensor) else () for x in leaves]
    if shapes := given.get("dynamic_shapes"):
        shapes = pytree.tree_map_only(str, lambda _: torch.export.Dim.AUTO, shapes)
        return torch.export.export(module, *arguments, dynamic_shapes=shapes, strict=False)
    free: Any = (None, None, None)
    return export(module, arguments, [dict.fromkeys(dims, free) for dims in dynamic])


def _arguments(given: Mapping[str, Any]) -> Arguments:
    """A lone tensor stands for a tuple, and a last dict holds the keywords unless those are given."""
    args, kwargs = given.get("args", ()), given.get("kwargs")
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if not kwargs and args and isinstance(args[-1], dict):
        return args[:-1], args[-1]
    return args, kwargs or {}
