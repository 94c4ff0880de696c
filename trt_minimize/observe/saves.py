"""A stand-in is no engine, so a script must not save one. Loading the file that it meant to write gives it back."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trt_minimize.observe.patching import rebind
from trt_minimize.observe.recorder import Recorder
from trt_minimize.torch_private import pytree

_MARK = "trt_minimize_stand_in"  # a key in `node.meta["custom"]`, which survives export


def mark(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        node.meta["custom"] = {**node.meta.get("custom", {}), _MARK: True}


class Saves:
    def __init__(self, recorder: Recorder) -> None:
        self.traced = False  # TorchScript has traced a stand-in, and keeps no mark of it
        self._recorder, self._skipped = recorder, dict[str, Any]()

    def patch(self, trt: Any, stack: ExitStack) -> None:
        for save in (trt.save, torch.save, torch.export.save, torch.jit.save):
            rebind(save, self._skipping(save), stack)
        scripted: Any = torch.jit.ScriptModule
        stack.enter_context(patch.object(scripted, "save", self._skipping(scripted.save)))
        for load in (trt.load, torch.export.load):
            rebind(load, self._recalling(load, as_program=True), stack)
        for load in (torch.load, torch.jit.load):
            rebind(load, self._recalling(load, as_program=False), stack)

    def _skipping(self, save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def checked(*args: Any, **kwargs: Any) -> Any:
            value, file, *_ = (*args, *kwargs.values(), None)
            if not any(map(self._holds_stand_in, pytree.tree_leaves(value))):
                return save(*args, **kwargs)
            self._skipped[_key(file)] = value
            self._recorder.note(said := f"Saving to {file} was skipped: under capture the script holds no engine.")
            print(f"trt-minimize: {said}", file=sys.stderr)
            return None

        return checked

    def _recalling(self, load: Callable[..., Any], as_program: bool) -> Callable[..., Any]:
        @functools.wraps(load)
        def recalled(*args: Any, **kwargs: Any) -> Any:
            value = self._skipped.get(_key((*args, *kwargs.values(), None)[0]))
            if value is None:
                return load(*args, **kwargs)
            return SimpleNamespace(module=lambda **_: value) if as_program and isinstance(value, nn.Module) else value

        return recalled

    def _holds_stand_in(self, value: Any) -> bool:
        if isinstance(value, torch.jit.ScriptModule):
            return self.traced
        holders = [value, *getattr(value, "__dict__", {}).values()]
        roots = (each.graph_module if isinstance(each, ExportedProgram) else each for each in holders)
        modules = (part for root in roots if isinstance(root, nn.Module) for part in root.modules())
        graphs = (part.graph for part in modules if isinstance(part, fx.GraphModule))
        return any(_MARK in node.meta.get("custom", {}) for graph in graphs for node in graph.nodes)


def _key(file: Any) -> str:
    return os.path.realpath(file) if isinstance(file, str | os.PathLike) else repr(file)
