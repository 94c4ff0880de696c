"""Putting our functions around the libraries' own, as each library is imported. Imports no torch."""

import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import wrapt

from trt_minimize.errors import summarize
from trt_minimize.observe.frames import this_thread, unobserved
from trt_minimize.observe.journal import VARIABLE, Journal, Record, Step

T = TypeVar("T")
Around = Callable[..., Any]  # it takes the library's function, and then that function's arguments
_open: list["Patches | None"] = []  # only the last one observes; None is a pause


@dataclass
class Facts:
    """What the patches inside a compiler find out about a build."""

    record: Record
    step: Step | None = None
    rounding: Any = None  # a dtype to which it lowers floats


class Patches(ExitStack):
    """One observation. Closing it undoes every patch."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self.journal = journal
        self.enter_context(_innermost(self))
        self.at_end: list[Callable[[], None]] = []  # what must still be judged when the script has ended
        self._shared: dict[Any, Any] = {}
        self._building: dict[int, Facts] = {}  # by thread

    @property
    def active(self) -> bool:
        return _open[-1:] == [self]

    def shared(self, kind: Callable[["Patches"], T]) -> T:
        """The one object of that kind in this observation."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return self._shared[kind]  # type: ignore[no-any-return]

    @property
    def facts(self) -> Facts | None:
        """Those of the build that this thread is making."""
        return self._building.get(threading.get_ident())

    @contextmanager
    def building(self, record: Record) -> Iterator[Facts]:
        from trt_minimize.observe.values import environment

        record.environment = environment(record.build)
        try:
            yield self._building.setdefault(threading.get_ident(), Facts(record))
        finally:
            del self._building[threading.get_ident()]

    def after_import(self, library: str, ours: str) -> None:
        """Call `patch(self, library)` in the module `ours`, which is imported only then."""

        def patch(module: ModuleType) -> None:
            if self in _open:
                with self.journal.guarding(library):
                    importlib.import_module(f"trt_minimize.observe.{ours}").patch(self, module)

        wrapt.register_post_import_hook(patch, library)

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        """What the function itself calls is part of it, and is not observed again.

        An error of our own rules out a pass. If the function has not yet run, the script still gets its result.
        """
        original = inspect.getattr_static(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if this_thread.unobserved or not self.active:
                return original(*args, **kwargs)
            raised: list[Exception | None] = []

            @functools.wraps(original)
            def theirs(*args: Any, **kwargs: Any) -> Any:
                raised.append(None)
                try:
                    return original(*args, **kwargs)
                except Exception as error:
                    raised.append(error)
                    raise

            with unobserved():
                try:
                    return around(theirs, *args, **kwargs)
                except Exception as error:
                    if error not in raised:
                        self.journal.unjudged(f"A call of {name} was not judged: {summarize(error, 200)}")
                    if raised:
                        raise
                return original(*args, **kwargs)

        self.replace(owner, name, wrapper)

    def replace(self, owner: Any, name: str, new: Any) -> None:
        """A module's function is replaced under every name that it has, since `from x import y` copies the name."""
        old = inspect.getattr_static(owner, name)
        if isinstance(owner, ModuleType):
            _rebind(old, new)
            self.callback(_rebind, new, old)
        else:
            self.callback(*((setattr, owner, name, old) if name in vars(owner) else (delattr, owner, name)))  # type: ignore[arg-type]
            setattr(owner, name, new)

    def cannot_judge(self, owner: Any, name: str, what: str) -> None:
        def noted(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.journal.unjudged(f"The script compiled {what}, which was not judged.")
            return original(*args, **kwargs)

        self.wrap(owner, name, noted)

    def end(self) -> None:
        while self.at_end:
            self.at_end.pop(0)()


def observing(journal: Journal) -> Patches:
    patches = Patches(journal)
    patches.after_import("torch", "files")
    if journal.chose_backend:
        patches.after_import("torch", "overrides")
    patches.after_import("torch._dynamo", "dynamo")
    patches.after_import("torch._inductor", "aot_inductor")
    patches.after_import("torch.onnx", "onnx.export")
    patches.after_import("torch_tensorrt", "tensorrt")
    return patches


@contextmanager
def paused() -> Iterator[None]:
    """Nothing that is compiled meanwhile is observed, in any thread or new process. A hunt builds wrong graphs."""
    folder = os.environ.pop(VARIABLE, None)
    try:
        with _innermost(None):
            yield
    finally:
        os.environ.update({VARIABLE: folder} if folder else {})


@contextmanager
def _innermost(patches: Patches | None) -> Iterator[None]:
    _open.append(patches)
    try:
        yield
    finally:
        _open.remove(patches)
        if any(_open) and "torch._dynamo" in sys.modules:  # a graph that was compiled meanwhile would run unseen
            sys.modules["torch"].compiler.reset()


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        names = vars(module) if isinstance(module, ModuleType) else {}
        names.update({name: new for name, value in list(names.items()) if value is old})
