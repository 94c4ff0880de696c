"""Following a build through the objects and the files that it becomes.

Nothing is put into those objects, so whatever the script saves is as it would be without us.
"""

import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trt_minimize.observe.frames import step_here, this_thread, unobserved
from trt_minimize.observe.journal import Step
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.program import ProgramWatch
from trt_minimize.torch_private import pytree


class Lives:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._watches: weakref.WeakKeyDictionary[Any, ProgramWatch] = weakref.WeakKeyDictionary()
        self._files: dict[str, dict[str, ProgramWatch]] = {}  # by content, and then by the path inside what was saved
        self._uncalled: dict[ProgramWatch, Callable[..., Any]] = {}
        self._loaded: weakref.WeakSet[ProgramWatch] = weakref.WeakSet()
        self._following: dict[int, tuple[nn.Module, Step]] = {}  # by thread

    def watch_of(self, value: Any) -> ProgramWatch | None:
        return self._watches.get(value) if hasattr(value, "__weakref__") or isinstance(value, nn.Module) else None

    def follow(self, value: Any, watch: ProgramWatch) -> None:
        if isinstance(value, fx.GraphModule) and value not in self._watches:
            self._intercept(type(value))
        self._watches[value] = watch

    def expect_call(self, watch: ProgramWatch, built: Callable[..., Any]) -> None:
        """A build that the script never calls is called when the script ends. Until then it is kept alive."""
        self._uncalled[watch] = built
        self._patches.at_end.append(functools.partial(self.settle, watch))

    @contextmanager
    def following(self, model: nn.Module, step: Step) -> Iterator[None]:
        """A build that is called in here must have the weights that `model` has then."""
        self._following[threading.get_ident()] = model, step
        try:
            yield
        finally:
            self._following.pop(threading.get_ident(), None)

    def _current(self, module: Any, watch: ProgramWatch) -> ProgramWatch:
        if following := self._following.get(threading.get_ident()):
            with self._patches.journal.guarding(watch.build.label), unobserved():
                weights = dict(following[0].named_parameters()) if watch.is_stateful else following[0].state_dict()
                if changed := watch.differing(weights):
                    self.follow(module, watch := watch.followed(following[1], watch.with_weights(changed)))
        return watch

    def settle(self, watch: ProgramWatch) -> None:
        if built := self._uncalled.pop(watch, None):
            watch.judge_on_examples(built)

    def judging(
        self, method: Callable[..., Any], built: Callable[[Any], Any] = lambda self: self
    ) -> Callable[..., Any]:
        """`method`, judged whenever `built` of its object is followed."""

        @functools.wraps(method)
        def judged(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or this_thread.unobserved or not self._patches.active:
                return method(instance, *args, **kwargs)
            if (watch := self.watch_of(module := built(instance))) is None:
                return method(instance, *args, **kwargs)
            watch = self._current(module, watch)
            results = watch.judged(functools.partial(method, instance), args, kwargs, module)
            if watch.record.judged:
                self._uncalled.pop(watch, None)
            return results

        return judged

    def saved(self, value: Any, file: Any) -> None:
        if inside := {path: watch for path, part in parts(value) if (watch := self.watch_of(part))}:
            self._files[_digest(file)] = {
                path: watch.followed(step_here("save_load")) for path, watch in inside.items()
            }

    def packaged(self, file: Any, watch: ProgramWatch) -> None:
        """The build is this file, and nothing else."""
        self._files[_digest(file)] = {"0": watch}

    def loaded(self, value: Any, file: Any) -> bool:
        """Returns whether the file is one that the script saved."""
        watches = self._files.get(_digest(file), {}) if self._files else {}
        for path, part in parts(value) if watches else ():
            if saved := watches.get(path):
                self.follow(part, saved.followed(None) if saved in self._loaded else saved)
                self._loaded.add(saved)
        return bool(watches)

    def _intercept(self, kind: Any) -> None:
        """Each `GraphModule` has a class of its own, which is not pickled."""
        recompile, deepcopy = kind.recompile, fx.GraphModule.__deepcopy__

        def recompiled(module: fx.GraphModule) -> Any:
            code = recompile(module)
            if type(module) is kind:
                kind.forward = self.judging(kind.forward)
            return code

        def copied(module: fx.GraphModule, memo: Any) -> fx.GraphModule:
            result = deepcopy(module, memo)
            if (watch := self.watch_of(module)) and not this_thread.unobserved:
                self.follow(result, watch.followed(step_here("copy")))
            return result

        kind.forward, kind.recompile, kind.__deepcopy__ = self.judging(kind.forward), recompiled, copied


def parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Whatever in `value` may be a build, with its path."""
    for at, leaf in enumerate(pytree.tree_leaves(value)):
        if isinstance(leaf, nn.Module):
            yield from ((f"{at}.{path}".rstrip("."), part) for path, part in leaf.named_modules())
        elif isinstance(leaf, ExportedProgram) or callable(leaf):
            yield str(at), leaf
        if isinstance(held := getattr(leaf, "__dict__", {}).get("gm"), nn.Module):  # of a mutable module
            yield f"{at}.gm", held


def _digest(file: Any) -> str:
    """A file is known by its content, since the script may move it."""
    if hasattr(file, "getbuffer"):
        return hashlib.sha256(file.getbuffer()).hexdigest()
    if not isinstance(file, str | os.PathLike):
        file.flush()
        file = file.name
    digest = hashlib.sha256()
    with Path(file).open("rb") as stream:
        while block := stream.read(2**24):
            digest.update(block)
    return digest.hexdigest()
