"""Observing `torch.onnx.export` and the functions that read and write ONNX files."""

import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from trt_minimize import registry
from trt_minimize.backends.onnx.options import EXPORTER
from trt_minimize.errors import Inconclusive
from trt_minimize.frontend import saved_graph
from trt_minimize.frontend.moving import export, homes
from trt_minimize.observe import ahead, overrides
from trt_minimize.observe.frames import step_here, unobserved
from trt_minimize.observe.journal import BuildRequest, Record
from trt_minimize.observe.onnx.files import OnnxFiles, default_backend
from trt_minimize.observe.onnx.model import ExportedModel
from trt_minimize.observe.onnx.versions import Export
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.program import label_of
from trt_minimize.observe.values import environment, snapshot
from trt_minimize.observe.watch import build_failed
from trt_minimize.quiet import hushed
from trt_minimize.torch_private import keeping_helper_frames, pytree

_FRESH_IS_RIGHT = "A fresh export of this model is right, with the same opset and exporter."
_LABEL = "torch.onnx.export"


def patch(patches: Patches, onnx: ModuleType) -> None:
    observer = patches.shared(_Observer)
    patches.wrap(onnx, "export", observer.export)
    patches.wrap(onnx.ONNXProgram, "save", observer.save_program)


class _Observer:
    def __init__(self, patches: Patches) -> None:
        self._patches, self._journal = patches, patches.journal
        self._programs: weakref.WeakKeyDictionary[Any, Export] = weakref.WeakKeyDictionary()
        self._unsaved: list[Any] = []  # programs, which are saved when the script ends
        self._follows_files = False

    def export(self, export_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given, started = inspect.signature(export_).bind(*args, **kwargs).arguments, None
        with self._journal.guarding(_LABEL):
            started = self._start(given)
        if started is None:
            return export_(*args, **kwargs)
        try:
            program = export_(*args, **kwargs)
        except Exception as error:
            from trt_minimize.backends.onnx.export import root_cause

            is_wrapped = isinstance(error, torch.onnx.OnnxExporterError)
            build_failed(self._journal, started.record, root_cause(error) if is_wrapped else error, 0, None)
            raise

        self._journal.erase(started.record)
        if program is not None:
            self._programs[program] = started
        if given.get("f") is None:
            self._unsaved.append(program)
            self._patches.at_end.insert(0, self._save_unsaved)
        else:
            self._exported(started, given["f"])
        return program

    def save_program(self, save: Callable[..., Any], program: Any, destination: Any, **kwargs: Any) -> None:
        save(program, destination, **kwargs)
        if any(program is each for each in self._unsaved):
            self._unsaved = [each for each in self._unsaved if each is not program]
            self._exported(self._programs[program], destination)
        elif program in self._programs:
            self._written(destination)

    def save_model(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)
        if isinstance(file := args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("path")), str | os.PathLike):
            self._written(file)

    def load_model(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What is saved next likely comes of this file."""
        model = load(*args, **kwargs)
        if isinstance(file := args[0] if args else kwargs.get("f"), str | os.PathLike):
            with self._journal.guarding(str(file), needed=False):
                self._patches.shared(OnnxFiles).versions.find(file)
        return model

    def _save_unsaved(self) -> None:
        for program in list(self._unsaved):
            with self._journal.guarding(_LABEL), unobserved():
                (folder := self._journal.new_file("onnx", "")).mkdir()
                self.save_program(type(program).save, program, folder / "model.onnx")

    def _exported(self, started: Export, file: Any) -> None:
        with self._journal.guarding(started.record.build.label):
            files, is_path = self._patches.shared(OnnxFiles), isinstance(file, str | os.PathLike)
            files.versions.exported(started, file if is_path else _content(file)).is_used = not is_path
            files.settle_at_end()
            self._follow_files()

    def _written(self, file: Any) -> None:
        with self._journal.guarding(str(file)):
            (files := self._patches.shared(OnnxFiles)).versions.find(file, is_written=True)
            files.settle_at_end()

    def _follow_files(self) -> None:
        """A script that exports nothing keeps these libraries as they are."""
        if self._follows_files:
            return
        import onnx

        self._follows_files = True
        self._patches.wrap(onnx, "save_model", self.save_model)
        self._patches.wrap(onnx, "load_model", self.load_model)
        self._patches.after_import("onnxruntime", "onnx.runtime")
        for library in ("tensorrt", "tensorrt_rtx"):
            self._patches.after_import(library, "onnx.engines")

    @hushed()
    def _start(self, given: Mapping[str, Any]) -> Export | None:
        """None if the flags ask for another build, which is then judged in place of the script's file."""
        journal, settings = self._journal, self._journal.settings
        if not isinstance(given["model"], nn.Module | ExportedProgram):
            raise Inconclusive("it was given no module.")
        model = ExportedModel(given, widens=bool(settings.reference))
        backend, options = overrides.chosen(journal, default_backend(journal), {})
        options = _options(given) | options if registry.describe(backend).exports else options
        device = "cuda" if registry.describe(backend).needs_gpu else "cpu"
        if (
            settings.precision
            or settings.options.keys() & {"opset", *EXPORTER}
            or not registry.describe(backend).exports
        ):
            program = _as_program(model, given)
            device = "cuda" if device == "cuda" else next((x.type for x in homes(program)), "cpu")
            ahead.module_for(
                self._patches,
                ahead.start(self._patches, program, default_backend(journal), _options(given), device),
                None,
            )
            return None

        source = model.source
        label = label_of(source) if isinstance(source, ExportedProgram) else type(source).__name__
        record = Record(
            build := BuildRequest(label, "export", backend, options, device), environment=environment(build)
        )
        with journal.guarding(label, needed=journal.keeps_all):
            self._store(model, record)
        record.running, record.step = True, step_here("built_file", _FRESH_IS_RIGHT)
        journal.write(record)
        return Export(model, record, record.step)

    def _store(self, model: ExportedModel, record: Record) -> None:
        journal, source = self._journal, model.source
        if isinstance(source, ExportedProgram):
            with journal.storing(journal.new_file("graph", ".pt2")) as path:
                source.example_inputs = snapshot(model.example)
                torch.export.save(source, path)
        else:
            with journal.storing(journal.new_file("module", ".pt")) as path:
                saved_graph.save(source, path)
        (folder := journal.new_file("calls", "")).mkdir()
        with journal.storing(folder / "example.pt") as example:
            torch.save(snapshot(model.example), example)
        record.model, record.example = path.name, f"{folder.name}/{example.name}"


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those with which a fresh export is the script's."""
    options = {name: given[name] for name in EXPORTER if given.get(name) is not None}
    if options.get("dynamo") is False:
        options.pop("optimize", None)
        if not given.get("do_constant_folding", True):
            options["optimize"] = False
    return options


def _content(stream: Any) -> bytes:
    stream.flush()
    return stream.getvalue() if hasattr(stream, "getvalue") else Path(stream.name).read_bytes()


def _as_program(model: ExportedModel, given: Mapping[str, Any]) -> ExportedProgram:
    """It is exported by us, so that it takes no branch that the model keeps for ONNX."""
    if isinstance(model.source, ExportedProgram):
        return model.source
    if shapes := given.get("dynamic_shapes"):
        shapes = pytree.tree_map_only(str, lambda _: torch.export.Dim.AUTO, shapes)
        with keeping_helper_frames():
            return torch.export.export(model.source, *model.example, dynamic_shapes=shapes, strict=False)
    axes, names = given.get("dynamic_axes") or {}, iter(given.get("input_names") or ())
    dynamic = [
        axes.get(next(names, None), ()) if isinstance(x, Tensor) else () for x in pytree.tree_leaves(model.example)
    ]
    free: Any = (None, None, None)
    return export(model.source, model.example, [dict.fromkeys(dims, free) for dims in dynamic])
