"""Observing the functions that save and load a build, or turn it into another kind of object.

A module that stands in for a build is not what the script asked for. Saving it is skipped, and loading the file that
the script meant to write gives it back.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trt_minimize.executor.reply import failure
from trt_minimize.observe.frames import step_here
from trt_minimize.observe.journal import Id, Miss, Record
from trt_minimize.observe.lives import Lives, parts
from trt_minimize.observe.patching import Patches

_ENGINE = "execute_engine"


def patch(patches: Patches, _: ModuleType) -> None:
    files, scripted = patches.shared(SavedFiles), torch.jit.RecursiveScriptModule
    for owner in (torch, torch.export):
        patches.wrap(owner, "save", files.saving)
        patches.wrap(owner, "load", files.loading)
    patches.wrap(torch.export, "export", files.converting)
    patches.wrap(ExportedProgram, "module", files.converting)
    for name, wrapper in (("save", files.saving), ("load", files.loading), ("trace", files.converting)):
        if hasattr(torch.jit, name):  # up to torch 2.15
            patches.wrap(torch.jit, name, wrapper)
    patches.wrap(scripted, "save", files.saving)
    patches.replace(torch.jit.ScriptModule, "__call__", patches.shared(Lives).judging(_call))


class SavedFiles:
    def __init__(self, patches: Patches) -> None:
        self._lives, self._journal = patches.shared(Lives), patches.journal
        self._skipped: dict[str, Any] = {}
        self._unsaved: dict[Id, Record] = {}  # by build

    def saving(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        value = next(iter((*args, *kwargs.values())))
        file = _file(args, kwargs)
        if any((watch := self._lives.watch_of(part)) and watch.stands_in for _, part in parts(value)):
            return self.skip(value, file)
        result = save(*args, **kwargs)
        with self._journal.guarding(str(file)):
            self._lives.saved(value, file)
        return result

    def saving_build(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The compiler's own way to save. If that breaks, the build cannot be shipped, unless another try works."""
        watch = self._lives.watch_of(next(iter((*args, *kwargs.values()))))
        try:
            result = self.saving(save, *args, **kwargs)
        except (OSError, TypeError, ValueError):  # a wrong path or argument
            raise
        except Exception as error:
            if watch and watch.build.id not in self._unsaved and Path(_key(_file(args, kwargs))).parent.is_dir():
                with self._journal.guarding(watch.build.label):
                    self._unsaved[watch.build.id] = record = watch.record.sibling(step := step_here("save_load"))
                    record.misses.append(Miss(0, failure(error), step=step, proven=True))
                    self._journal.write(record)
            raise
        if watch and (repaired := self._unsaved.pop(watch.build.id, None)):
            repaired.misses.clear()
            self._journal.write(repaired)
        return result

    def skip(self, value: Any, file: Any) -> None:
        self._skipped[_key(file)] = value
        self._journal.note(said := f"Saving to {file} was skipped, since the script did not get its own build.")
        print(f"trt-minimize: {said}", file=sys.stderr)

    def loading(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        file = next(iter((*args, *kwargs.values())), None)
        if (value := self._skipped.get(_key(file))) is not None:
            if load.__module__.startswith(("torch.export", "torch_tensorrt")) and isinstance(value, nn.Module):
                return SimpleNamespace(module=lambda **_: value)  # in place of an exported program
            return value
        value = load(*args, **kwargs)
        with self._journal.guarding(str(file)):
            if any(_is_built(part) for _, part in parts(value)) and not self._lives.loaded(value, file):
                self._journal.unjudged(f"The script loads a build from {file}, with no model to compare it with.")
        return value

    def converting(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, given = convert(*args, **kwargs), next(iter((*args, *kwargs.values())))
        if watch := self._lives.watch_of(given):
            step = None if isinstance(given, ExportedProgram) else step_here("save_load")
            self._lives.follow(result, watch.followed(step))
        return result


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return nn.Module.__call__(module, *args, **kwargs)  # a tracer may have replaced it


def _is_built(value: Any) -> bool:
    if isinstance(value, torch.jit.ScriptModule):
        return _ENGINE in str(getattr(value, "graph", ""))
    if isinstance(value, ExportedProgram):
        return _ENGINE in value.graph_module.code
    return type(value).__name__.endswith(("TorchTensorRTModule", "AOTICompiledModel"))


def _file(args: Any, kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("file_path"))


def _key(file: Any) -> str:
    return os.path.realpath(file) if isinstance(file, str | os.PathLike) else str(id(file))
