"""Running a task on its samples: with the reference, with the narrow model in PyTorch, and with a build."""

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.compare import Rule, compare
from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.executor.pool import InlinePool, Pool
from trt_minimize.executor.reply import failure
from trt_minimize.frontend import saved_graph
from trt_minimize.frontend.case import SavedModel
from trt_minimize.frontend.moving import moved_module
from trt_minimize.frontend.tracing import failing_line
from trt_minimize.graph.record import exactly
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes
from trt_minimize.settings import Settings
from trt_minimize.task.census import Called, floats_in, take_census
from trt_minimize.task.data import LABELS_HINT, Data
from trt_minimize.task.lowering import lowered, narrowed
from trt_minimize.task.narrowing import Narrowing
from trt_minimize.task.scoring import Score, overall, score
from trt_minimize.torch_private import pytree, reset_dynamo

Scores = dict[int, Score] | Outcome  # by sample; or why there are none
_SLOWDOWN = 20  # a build may take --timeout, and its calls this many times as long as the reference's


class Unrepeatable(Inconclusive):
    """A result depends on the samples before it."""


@dataclass(frozen=True)
class Judge:
    data: Data
    settings: Settings
    rounding: torch.dtype

    def scores(self, model: Callable[..., Any], indices: Iterable[int], until_miss: bool = False) -> Scores:
        found = {}
        for index in indices:
            try:
                got = self.data.run(model, index)
            except (InputError, Inconclusive):
                raise
            except Exception as error:
                return replace(failure(error), calls=(index,))
            found[index] = self.score(index, got)
            if until_miss and not all(gap.ok or gap.weight for gap in found[index].gaps.values()):
                break
        return found

    def score(self, index: int, got: Any) -> Score:
        return score(self.data.expected(index), got, self.data.labels(index), self.settings, self.rounding)


def outcome_of(scores: Scores, indices: Iterable[int]) -> Outcome:
    if isinstance(scores, Outcome):
        return replace(scores, basis="build")
    chosen = {index: scores[index] for index in sorted(indices) if index in scores}
    if (gap := overall(list(chosen.values()))).ok:
        return Outcome(Status.MATCH, gap, basis="build")
    wrong = tuple(at for at, each in chosen.items() if not overall([each]).ok)
    return Outcome(Status.MISMATCH, gap, calls=wrong, basis="build")


class Evaluator:
    """PyTorch runs in this process. A build runs in a worker, which may crash or hang."""

    def __init__(self, model: nn.Module, reference: nn.Module, judge: Judge, pool: Pool, code: Sequence[str]) -> None:
        self.model, self.judge, self._reference, self._pool, self._code = model, judge, reference, pool, code
        self.called: dict[str, Called] = {}
        self.shapes: dict[Any, Path] = {}  # a sample for each set of input shapes
        self._known: dict[str, dict[int, Score]] = {}
        self._first_results: dict[int, list[Tensor]] = {}
        self._seconds = 0.0

    @property
    def timeout(self) -> float:
        return self.judge.settings.timeout + _SLOWDOWN * self._seconds

    def run_reference(self, names: Iterable[str]) -> list[str]:
        """Stores the expected result of each sample as it comes, and takes the census. Returns the samples' names."""
        data, settings, seen, own = self.judge.data, self.judge.settings, list[str](), []
        model = moved_module(self._reference, data.device, share_parameters=True)
        self.called = take_census(model, seen.__len__)
        for index, name in enumerate(names):
            started = time.monotonic()
            data.expect(index, result := self._expected(model, index, name))
            self._seconds += time.monotonic() - started
            shapes = tuple(getattr(leaf, "shape", None) for leaf in pytree.tree_leaves(data.arguments(index)))
            self.shapes.setdefault(shapes, data.inputs_file(index))
            own.append(self.judge.score(index, result))
            seen.append(name)
        if not seen:
            raise InputError("the inputs hold no sample.")
        if not self.called:
            raise InputError("the task never calls the model that it is given, or any module of it.")
        if not (gap := overall(own)).ok:
            raise InputError(
                f"the metric {gap.metric} gives an error of {gap.value} for the reference against itself, and its "
                f"limit is {gap.allowed}.\nA metric is an error, for which 0 is best."
            )
        if not any(map(_says_something, (data.expected(index) for index in range(len(seen))))):
            raise Inconclusive("The reference gives only NaN or zeros, so there is nothing to compare with.")
        plain = replace(self.judge, settings=replace(settings, metrics={}), rounding=torch.float32)
        if not overall([plain.score(0, self._expected(model, 0, seen[0]))]).ok:
            raise Unrepeatable(
                f"PyTorch gives another result for {seen[0]} when it is run again, so samples cannot be judged one by "
                "one. Have the task reset the model's state first."
            )
        return seen

    def in_pytorch(self, changes: Changes, indices: Sequence[int], until_miss: bool = False) -> Scores:
        """No sample is run twice with the same changes."""
        known = self._known.setdefault(repr(changes), {})
        if new := [index for index in indices if index not in known]:
            with exactly():
                found = self.judge.scores(narrowed(self.model, self.judge.settings, changes), new, until_miss)
            if isinstance(found, Outcome):
                return found
            known |= found
        return {index: known[index] for index in indices if index in known}

    def built(self, changes: Changes, indices: Sequence[int]) -> Scores:
        if not self.judge.settings.compiler.compiles:
            return self.in_pytorch(changes, indices)
        trial = partial(_build, self._saved or self.model, self.judge, changes, indices)
        if self._saved:
            return self._pool.submit(trial, self.timeout).result()
        with InlinePool() as pool:
            try:
                return pool.submit(trial, self.timeout).result()
            finally:
                self._pool.builds += pool.builds

    def alone(self, narrowing: Narrowing, path: str, indices: Sequence[int]) -> float:
        """The relative error of the model's first results, with only the module at `path` narrow."""
        for index in (index for index in indices if index not in self._first_results):
            self._first_results[index] = self._first(self._reference, index)
        with narrowing.only(self._reference, path) as model:
            try:
                got = [x for index in indices for x in self._first(model, index)]
            except Exception as error:
                failure(error)  # raises if memory has run out
                return 1.0
        expected = (x for index in indices for x in self._first_results[index])
        errors = [compare(a, b, Rule()).relative_l2 for a, b in zip(expected, got, strict=False)]
        return float(torch.tensor([1.0 if each is None else each for each in errors or [0.0]]).square().mean().sqrt())

    def _first(self, model: nn.Module, index: int) -> list[Tensor]:
        """What each part gives in its first call. The task is cut short once all have been called."""
        parts, results = [path for path, each in self.called.items() if each.is_part], dict[str, list[Tensor]]()

        def keep(path: str, _module: nn.Module, _args: Any, result: Any) -> None:
            results.setdefault(path, [x.float() for x in floats_in(result)])
            if len(results) == len(parts):
                raise _Enough

        hooks = [model.get_submodule(path).register_forward_hook(partial(keep, path)) for path in parts]
        try:
            with suppress(_Enough), exactly():
                results["the task"] = floats_in(self.judge.data.run(model, index))
        finally:
            for hook in hooks:
                hook.remove()
        return list(itertools.chain(*results.values()))

    def _expected(self, model: nn.Module, index: int, name: str) -> Any:
        try:
            with exactly():
                return self.judge.data.run(model, index)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            what = "task" if self.judge.settings.task else "model"
            is_one_list = [type(each) for each in self.judge.data.arguments(index)[0]] in ([list], [tuple])
            hint = LABELS_HINT if is_one_list else ""
            raise InputError(
                f"{name}: PyTorch itself cannot run the {what}: {summarize(error)}{failing_line(error)}{hint}"
            ) from error

    @cached_property
    def _saved(self) -> "SavedModel | None":
        """None if the model must stay in this process."""
        with suppress(Exception):
            if self._pool.size:
                saved_graph.save(self.model, path := self.judge.data.folder / "module.pt")
                return SavedModel(module=path, code=tuple(self._code), search_path=tuple(sys.path))
        return None


class _Enough(BaseException):
    """Not an `Exception`, so that the task lets it through."""


def _build(model: nn.Module | SavedModel, judge: Judge, changes: Changes, indices: Sequence[int]) -> Scores:
    model = model.load_module() if isinstance(model, SavedModel) else model
    reset_dynamo()
    try:
        model, builds = lowered(model, judge.settings, changes)
    except (InputError, Inconclusive):
        raise
    except Exception as error:
        return failure(error)
    found = judge.scores(model, indices)
    is_tested = isinstance(found, Outcome) or changes.pytorch_sites or any(each.compiled for each in builds)
    return found if is_tested else Outcome(Status.NOT_LOWERED)


def _says_something(result: Any) -> bool:
    leaves = pytree.tree_leaves(result)
    return any(not (isinstance(x, Tensor) and x.is_floating_point()) or bool(x.nan_to_num().any()) for x in leaves)
