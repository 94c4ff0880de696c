"""Beginning the user's own build while the model is still being recorded. Only judging it needs the recording."""

import pickle
import threading
import time
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path

from trt_minimize.executor.memory import Memory
from trt_minimize.executor.pool import Pool
from trt_minimize.outcome import Outcome
from trt_minimize.settings import PLAIN
from trt_minimize.trial import budget, direct
from trt_minimize.trial.calls import USERS
from trt_minimize.trial.context import Context

_POLL_SECONDS = 0.02


class Ahead:
    """`early` is the hunt's context without its graphs."""

    def __init__(self, early: Context, pool: Pool, need: Memory) -> None:
        self._path, self._recorded = early.case.folder / "recorded.pickle", threading.Event()
        task = partial(_whole, early, self._path, need)
        self._answer = pool.submit(task, early.settings.timeout, need, timed_from=self._recorded)

    def judged_by(self, context: Context) -> Future[Outcome]:
        """What `direct.whole` gives in that context."""
        (draft := self._path.with_suffix(".draft")).write_bytes(pickle.dumps(context))
        draft.rename(self._path)
        self._recorded.set()
        return self._answer


def _whole(early: Context, path: Path, need: Memory) -> Outcome:
    @cache
    def recorded() -> Context:
        while not path.exists():
            time.sleep(_POLL_SECONDS)
        context: Context = pickle.loads(path.read_bytes())
        return context

    _ = early.backend
    outcome = direct.judged_build(early, PLAIN, USERS, recorded)
    budget.release(need)
    _ = recorded().backend  # an op that this worker does not know is no fault of the build
    return outcome
