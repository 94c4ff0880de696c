"""The ways a hunt ends without a verdict."""

import difflib
import errno
import os
import traceback
from collections.abc import Iterable

from trt_minimize.outcome import Line


class InputError(ValueError):
    """A file, an input or a setting is wrong. The message names the cause and the way out."""


class Inconclusive(RuntimeError):
    """Nothing could be shown about the model, so nobody is blamed."""


class NothingToCompile(Inconclusive):
    """A graph of `torch.compile` gives no tensor, so it only does what Python would."""


class InvalidTrial(Exception):
    """Our own part of a trial failed, as when PyTorch cannot trace a cut. That says nothing about the backend."""


class ExportError(RuntimeError):
    """The ONNX exporter failed. Its own errors begin with a page of advice that is the same for every cause."""

    def __init__(self, cause: str, line: Line | None = None) -> None:
        super().__init__(cause)
        self.line = line


class Stopped(KeyboardInterrupt):
    """A signal or the time limit ended the hunt. Not an `Exception`, so that library code lets it through."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest right one."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return InputError(f"unknown {what} {name!r}. Did you mean {nearest[0]!r}?")
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return InputError(f"unknown {what} {name!r}." + (f"\nKnown: {listed}" if names else ""))


def summarize(error: BaseException, limit: int = 600) -> str:
    """The type and first paragraph of an exception. torch appends pages of context after that."""
    text = f"{type(error).__name__}: {error}".strip().split("\n\n")[0]
    return text if len(text) <= limit else text[:limit] + "..."


def no_room(error: BaseException) -> str:
    """What to tell the user if a full disk caused `error`, however many libraries have wrapped it; else ""."""
    told = "".join(traceback.format_exception(error))
    causes = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    cause = next((each for each in causes if f"] {each}" in told or f": {each}" in told), None)
    return f"The hunt's files cannot be stored: {cause}. Set TMPDIR to a disk with room." if cause else ""
