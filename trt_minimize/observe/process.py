"""A process of the script, from its start to its end, and the command's handle on it. Imports no torch.

A fault may need passes, converters or settings that only the script's process has. So if a call went wrong, that
process waits when the script has ended, and runs the tasks that the command leaves in the journal.
"""

import atexit
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import wrapt

from trt_minimize.observe.frames import stack
from trt_minimize.observe.journal import VARIABLE, Journal
from trt_minimize.observe.patching import Patches, observing

T = TypeVar("T")

_STARTUP = str(Path(__file__).with_name("startup"))
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 1.0, 10.0  # for a script to end by itself, and then after it is signalled


def child_environment(journal: Journal) -> dict[str, str]:
    """The variables with which a new Python process writes to `journal`."""
    import cloudpickle

    (journal.folder / "journal.entry").write_bytes(cloudpickle.dumps(journal))
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, VARIABLE: str(journal.folder)}


def observe_this_process(folder: Path) -> None:
    patches = observing(pickle.loads((folder / "journal.entry").read_bytes()))
    sys.addaudithook(lambda event, given: _check_child(patches, *given[1::2]) if event == "subprocess.Popen" else None)
    # Handlers run last first. Ours must follow the script's, and precede torch's, which unregister its ops.
    wrapt.register_post_import_hook(lambda _: atexit.register(_end, patches), "torch")


def _check_child(patches: Patches, command: Any, environment: Mapping[str, str] | None) -> None:
    words = [os.fsdecode(word) for word in command[:2]] if isinstance(command, list | tuple) else [""]
    variables = os.environ if environment is None else environment
    is_python = Path(words[0]).name.startswith("python")
    loses_us = VARIABLE not in variables or _STARTUP not in variables.get("PYTHONPATH", "")
    runs_unseen = is_python and (loses_us or words[-1] in ("-E", "-I", "-S"))
    is_torchs_own = any(str(frame.f_globals.get("__name__")).startswith("torch._inductor") for frame in stack())
    if patches.active and runs_unseen and not is_torchs_own:
        patches.journal.unjudged(
            "The script started Python without its own environment, so whatever that process compiled was not judged."
        )


def _end(patches: Patches) -> None:
    journal = patches.journal
    patches.end()
    patches.close()
    if os.getppid() != journal.owner or not any(record.failed for record in journal.records()):
        return
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    with suppress(OSError):  # on a full disk, the command goes on without this process
        journal.put("ended", True)
        while os.getppid() == journal.owner and not journal.take("release"):
            if task := journal.take("task"):
                journal.put("reply", [task()])
            time.sleep(_POLL_SECONDS)


class ScriptProcess:
    def __init__(self, command: Sequence[str], journal: Journal, output: tuple[int, int]) -> None:
        self._journal, self._waits, self._lost = journal, False, False
        environment = os.environ | child_environment(replace(journal, owner=os.getpid()))
        self._process = subprocess.Popen(
            [sys.executable, *command], env=environment, stdout=output[0], stderr=output[1]
        )

    def wait(self, on_miss: Callable[[], None]) -> None:
        """Until the script's own code has ended."""
        while self._process.poll() is None and not self._waits:
            if self._journal.take("missed"):
                on_miss()
            time.sleep(_POLL_SECONDS)
            self._waits = bool(self._journal.take("ended"))

    def run(self, task: Callable[[], T]) -> T | None:
        """In the script's process. None if that is gone."""
        if self._waits and self._process.poll() is None:
            try:
                self._journal.put("task", task)
            except OSError:  # the disk is full
                return None
            self._lost = True
            while self._process.poll() is None:
                if reply := self._journal.take("reply"):
                    self._lost = False
                    return reply[0]  # type: ignore[no-any-return]
                time.sleep(_POLL_SECONDS)
        return None

    def close(self) -> int:
        """End the process. Returns its exit code, or 0 if a task of ours ended it."""
        with suppress(OSError):
            self._journal.put("release", True)
        grace = _GRACE_SECONDS[1 if self._waits and not self._lost else 0]
        for seconds, stop in ((grace, self._process.terminate), (_GRACE_SECONDS[1], self._process.kill)):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            stop()
        code = self._process.wait()
        return 0 if self._lost else code
