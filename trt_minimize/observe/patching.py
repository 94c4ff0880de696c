"""Putting our functions in the place of the libraries' own, as each library is imported. Imports no torch."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trt_minimize.observe.recorder import Recorder


def capturing(recorder: Recorder) -> ExitStack:
    """Capture every lowering until the result is closed."""
    stack = ExitStack()
    stack.callback(recorder.write)

    def patch_torch() -> None:
        from trt_minimize.observe.compile_route import patch_compile

        patch_compile(recorder, stack)

    def patch_tensorrt() -> None:
        from trt_minimize.observe.export_route import patch_entries

        patch_entries(recorder, stack)

    for name, patch in (("torch", patch_torch), ("torch_tensorrt", patch_tensorrt)):
        if name in sys.modules:
            patch()
        else:
            sys.meta_path.insert(0, finder := _AfterImport(name, patch))
            stack.callback(sys.meta_path.remove, finder)
    return stack


def rebind(original: Any, replacement: Any, stack: ExitStack) -> None:
    """Replace a function under every name that a module has for it, since `from x import y` copies the name."""
    _swap(original, replacement)
    stack.callback(_swap, replacement, original)


def _swap(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        names = vars(module) if isinstance(module, ModuleType) else {}
        names.update({name: new for name, value in names.items() if value is old})


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._finding = name, then, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:  # type: ignore[override]
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._then()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
