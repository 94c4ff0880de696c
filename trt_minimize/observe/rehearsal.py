"""Running the user's own code before its compiled form, and then taking back all that it did.

It runs under a profile function, which stops it before the first thing that cannot be undone, such as I/O.
"""

import gc
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import numpy
import torch
from torch import Tensor

from trt_minimize import torch_private
from trt_minimize.frontend.results import STRUCTURE, Results, with_structure
from trt_minimize.graph.layout import gpus_in_use, is_dense
from trt_minimize.observe.frames import frames_from, is_own_file, unobserved
from trt_minimize.observe.undo import NotUndoable, SavingWrites, Snapshot

# The modules whose built-in functions and types act only on their arguments, and the exceptions among those
_PURE = frozenset(
    {"builtins", "math", "cmath", "itertools", "collections", "functools", "operator", "abc", "re", "sre", "weakref"}
    | {"typing", "contextvars", "bisect", "heapq", "struct", "json", "string", "types", "numpy", "torch", "optree"}
    | {"sys", "thread", "codecs", "unicodedata"}
)
_IMPURE = frozenset(
    {"print", "input", "open", "breakpoint", "exit", "start_new_thread", "start_joinable_thread", "setprofile"}
    | {"settrace", "tofile", "run_backward", "retain_grad", "requires_grad_", "manual_seed", "share_memory_"}
)
_IMPURE_IN_TORCH = frozenset({"register_hook", "register_post_accumulate_grad_hook", "save", "compile"})
_DONE_ONCE = ("importlib", "warnings", "_py_warnings")  # what these do, the real call then need not do again


@dataclass(frozen=True)
class Rehearsal:
    """What the user's code gives, and what it leaves in the state that was there before."""

    results: Results
    snapshot: Snapshot
    changes: list[Callable[[], Any]]
    asked_if_compiling: bool

    def observed(self, value: Any) -> Results:
        """The same results for another call, which has just returned `value`."""
        return _results(value, self.snapshot.written, self.changes)


def rehearse(function: Callable[..., Any], args: Any, kwargs: Any, is_compiling: bool) -> Rehearsal | None:
    """None if the call raises, draws random numbers or cannot be undone.

    `is_compiling` is what `torch.compiler.is_compiling()` tells the code.
    """
    if sys.getprofile() or torch_private.is_in_dispatch_mode() or _other_threads_run_the_script():
        return None
    snapshot = Snapshot()
    guard = _Guard(snapshot, is_compiling)
    try:
        snapshot.add((function, args, kwargs))
        with _without_traces(), guard.profiling(), SavingWrites(snapshot):
            value = function(*args, **kwargs)
        changes = [read for read in snapshot.changes() if _numbers_in(read())]
        results = _results(value, snapshot.written, changes)
    except (NotUndoable, Exception):
        return None
    finally:
        snapshot.restore()
    return None if guard.is_void else Rehearsal(results, snapshot, changes, guard.asked_if_compiling)


@contextmanager
def _without_traces() -> Iterator[None]:
    """It runs in the script's grad mode. Raises `NotUndoable` afterwards if it has drawn random numbers."""

    def random_state() -> list[Any]:
        with torch_private.outside_dispatch_modes():
            states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_in_use())]
            return [pickle.dumps(numpy.random.get_state()), *(state.numpy().tobytes() for state in states)]

    before, numpys = random_state(), numpy.random.get_state()
    with unobserved(uncompiled=True), torch.random.fork_rng(gpus_in_use()):
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()), torch_private.saving_nothing_for_backward():
                yield
            if random_state() != before:
                raise NotUndoable
        finally:
            numpy.random.set_state(numpys)


def _results(value: Any, written: list[Tensor], changes: list[Callable[[], Any]]) -> Results:
    """Copies, since the state is about to change."""
    with torch_private.outside_dispatch_modes(), torch.no_grad():
        results = with_structure([value, written, [_numbers_in(read()) for read in changes]])
        return {label: x.detach().clone() if is_dense(x) or label == STRUCTURE else x for label, x in results.items()}


def _numbers_in(value: Any) -> list[Any]:
    return [leaf for leaf in torch_private.pytree.tree_leaves(value) if isinstance(leaf, Tensor | int | float)]


def _other_threads_run_the_script() -> bool:
    """They might see the state while it is changed, or lose what they write to it."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return any(is_own_file(frame.f_code.co_filename) for top in others for frame in frames_from(top))


class _Guard:
    def __init__(self, snapshot: Snapshot, is_compiling: bool) -> None:
        self.asked_if_compiling = False
        self.is_void = False  # the code may have gone another way than its compiled form does
        self._snapshot, self._is_compiling = snapshot, is_compiling
        self._entered: set[CodeType] = set()
        self._trusted: FrameType | None = None  # until it returns, nothing is checked

    @contextmanager
    def profiling(self) -> Iterator[None]:
        collects = gc.isenabled()
        try:
            gc.disable()  # or the finalizers of other objects would run under the guard
            sys.setprofile(self._on_event)
            yield
        finally:
            sys.setprofile(None)
            if collects:
                gc.enable()
            torch_private.set_is_compiling(False)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if event == "call":
                self._on_call(frame)
            elif event == "c_call" and self._trusted is None and not _is_pure(argument, frame):
                raise NotUndoable
            elif event == "return" and frame is self._trusted:
                self._trusted = None
            elif event == "return" and frame.f_code is torch.compiler.is_compiling.__code__:
                torch_private.set_is_compiling(False)
        except NotUndoable:
            self.is_void = True  # even if the code catches it
            raise

    def _on_call(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if self._trusted:
            if is_own_file(code.co_filename) and code.co_name == "<module>":
                raise NotUndoable
        elif module.startswith(_DONE_ONCE):
            self._trusted = frame
        elif code is torch.compiler.is_compiling.__code__:
            self._answer_is_compiling(frame)
        elif code is torch.compiler.is_dynamo_compiling.__code__:
            self.is_void |= not _caller(frame).startswith("torch.")
        elif module.partition(".")[0] == "torch":
            if code.co_name in _IMPURE_IN_TORCH or torch_private.runs_dynamo(code):
                raise NotUndoable
        elif module == "logging" and code.co_name == "handle":
            raise NotUndoable
        elif code not in self._entered and is_own_file(code.co_filename):
            self._entered.add(code)
            self._snapshot.add_globals(frame.f_globals, code.co_names)

    def _answer_is_compiling(self, frame: FrameType) -> None:
        """torch's own machinery would start to trace."""
        if not _caller(frame).startswith(("torch._", "torch.compiler", "torch.utils")):
            self.asked_if_compiling = True
            torch_private.set_is_compiling(self._is_compiling)


def _caller(frame: FrameType) -> str:
    return str(frame.f_back.f_globals.get("__name__")) if frame.f_back else ""


def _is_pure(function: Any, frame: FrameType) -> bool:
    """Whether a built-in function changes nothing but its arguments."""
    owner = getattr(function, "__self__", None)
    if frame.f_globals is globals():  # this ends the profiling
        return True
    if function.__name__ in _IMPURE:
        return False
    if isinstance(owner, Tensor | dict | list | tuple | set | str | type):
        return True
    module = getattr(function, "__module__", None) or type(owner).__module__
    return module.partition(".")[0].lstrip("_") in _PURE and "random" not in module
