"""A runner that takes outcomes from `--cache` where it can, and puts new ones there."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from trt_minimize.executor.task import FROM_OUTSIDE
from trt_minimize.frontend.reads import files_read
from trt_minimize.outcome import Outcome, Status
from trt_minimize.store.cache import TrialCache
from trt_minimize.trial.context import Context
from trt_minimize.trial.keys import Keys, file_digest
from trt_minimize.trial.runner import Runner, on_result
from trt_minimize.trial.specs import Probe, Scan, Trial, Whole

_SAME_ERROR = 0.1  # two builds of one model may differ by this share of their error


@dataclass(frozen=True)
class _Generation:
    """A part of every key. It stands for what is not known before the trials run, and is replaced when that changes."""

    name: str
    files: dict[str, str] = field(default_factory=dict)  # the digest of each data file that its trials have read


class _Cache:
    """The entries of one generation of one set-up."""

    def __init__(self, verdict: Runner, store: TrialCache) -> None:
        self._store, self._folder, self._set_up = store, verdict.pool.folder, Keys(verdict.context).set_up
        known = store.get(self._set_up, _Generation)
        self.generation: _Generation = known or _Generation(uuid4().hex)
        if any(file_digest(Path(file)) != had for file, had in self.generation.files.items()):
            self.renew()
        store.put(self._set_up, self.generation)  # now, so that a hunt which starts beside this one joins it
        self.get, self._lock = store.get, threading.Lock()

    def renew(self) -> None:
        self.generation = _Generation(uuid4().hex, {file: file_digest(Path(file)) for file in self.generation.files})

    def put(self, entries: dict[str, Any]) -> None:
        """The entries of one trial, after the files that it may have read."""
        with self._lock:
            files = self.generation.files
            files |= {str(file): file_digest(file) for file in files_read(self._folder) if str(file) not in files}
            self._store.put(self._set_up, self.generation)
        for key, value in entries.items():
            self._store.put(key, value)


def with_cache(verdict: Runner, store: TrialCache) -> Runner:
    """A runner of the same hunt, whose verdict has been started.

    No key covers everything: the driver may have changed, or a file inside the backend's package. So if the user's
    build no longer does what it did when the model was last hunted, no earlier outcome is used.
    """
    whole, cache = verdict.submit(Whole()), _Cache(verdict, store)
    runner = _CachingRunner(verdict, verdict.context, cache)
    earlier = cache.get(runner.keys.in_model(Whole()), Outcome)
    if earlier and _is_lasting(whole.result()) and not _alike(earlier, whole.result()):
        cache.renew()
        runner = _CachingRunner(verdict, verdict.context, cache)
    key = runner.keys.in_model(Whole())
    on_result(whole, lambda outcome: cache.put({key: outcome}) if _is_lasting(outcome) else None)
    return runner


def _alike(first: Outcome, second: Outcome) -> bool:
    errors = [(each.status.failed and each.gap and each.gap.value) or 0.0 for each in (first, second)]
    return first.signature == second.signature and math.isclose(*errors, rel_tol=_SAME_ERROR)


class _CachingRunner(Runner):
    def __init__(self, like: Runner, context: Context, cache: _Cache) -> None:
        super().__init__(context, like.pool, like.log)
        self.futures = like.futures if context is like.context else {}
        self.keys, self._cache = Keys(context, cache.generation.name), cache

    def with_context(self, context: Context) -> Runner:
        return _CachingRunner(self, context, self._cache)

    def start(self, key: str, trial: Trial) -> Future[Any]:
        """From the cache, as far as it goes. A cut that was right stays right when other layers change."""
        if not trial.cached_as:
            return super().start(key, trial)
        cache, in_model, cuts = self._cache, self.keys.in_model(trial), self._cut_keys(trial)
        known = [cache.get(each, Outcome) for each in cuts]
        if (result := cache.get(in_model, trial.cached_as)) is None and cuts and all(known):
            result = known if isinstance(trial, Scan) else known[0]
        if result is not None:
            self.log.append(key, trial, result, None)
            (done := Future[Any]()).set_result(result)
            return done

        def keep(result: Any) -> None:
            outcomes = result if isinstance(result, list) else [result]
            by_cut = zip(cuts, outcomes, strict=True) if len(cuts) == len(outcomes) else ()
            entries = {cut: outcome for cut, outcome in by_cut if outcome.status.right}
            if result is not None and all(_is_lasting(each) for each in outcomes if isinstance(each, Outcome)):
                entries[in_model] = result
            cache.put(entries)

        if not isinstance(trial, Scan):
            on_result(future := super().start(key, trial), keep)
            return future

        def merged(result: list[Outcome] | Outcome) -> list[Outcome] | Outcome:
            fresh = iter(result) if isinstance(result, list) else None
            return [each or next(fresh) for each in known] if fresh else result

        rest = super().start(
            key, replace(trial, units=tuple(u for u, had in zip(trial.units, known, strict=True) if not had))
        )
        on_result(rest, lambda result: keep(merged(result)))
        return _Mapped(rest, merged)

    def _cut_keys(self, trial: Trial) -> list[str]:
        if isinstance(trial, Scan):
            return [self.keys.alone(unit, "scan") for unit in trial.units]
        if isinstance(trial, Probe) and trial.nodes is not None and not trial.also:
            return [self.keys.alone(trial.nodes, [trial.attempt, trial.variant])]
        return []


class _Mapped(Future[Any]):
    def __init__(self, source: Future[Any], change: Callable[[Any], Any]) -> None:
        super().__init__()
        self._source, self._change = source, change

    def result(self, timeout: float | None = None) -> Any:
        return self._change(self._source.result())


def _is_lasting(outcome: Outcome) -> bool:
    """Whether it says something of the trial, and not of the machine's load."""
    killed = outcome.status is Status.CRASH and any(sign in outcome.message for sign in FROM_OUTSIDE)
    return outcome.status not in (Status.UNKNOWN, Status.TIMEOUT) and not killed
