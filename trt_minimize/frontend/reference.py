"""The reference: the user's model, called in PyTorch. Running it settles the calls that every build will get."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare, lowest
from trt_minimize.errors import Inconclusive, InputError, NothingToCompile, summarize
from trt_minimize.frontend.binding import Arguments, describe
from trt_minimize.frontend.case import LATER_CALLS, Case
from trt_minimize.frontend.indices import CheckedIndices
from trt_minimize.frontend.inputs import Sample
from trt_minimize.frontend.results import (
    STRUCTURE,
    Results,
    flaw,
    outputs_among,
    shows_something,
    structure_in,
    texts_in,
)
from trt_minimize.frontend.tracing import failing_line
from trt_minimize.frontend.variations import variations
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.layout import copied, identical
from trt_minimize.graph.program import Call
from trt_minimize.graph.record import random_reference
from trt_minimize.torch_private import TorchDispatchMode, pytree

_LEAST_CALLS, _MOST_REPEATED = 4, 8
_CLEAR_CHANGE = 0.1  # the relative change in the outputs that makes a varied call worth having
_Called = tuple[Results, Any]


class CannotRun(InputError):
    """PyTorch refuses one of the user's samples, even from a fresh state."""


def run_reference(
    case: Case,
    new_model: Callable[[], Any],
    samples: Sequence[Sample],
    repeat: bool,
    invent: Callable[[Case], Iterable[Iterable[Sample]]] = lambda _: (),
) -> tuple[Case, list[str]]:
    """`case` with its calls, and notes on them. Each sample reads as arguments on the case's device.

    With `repeat`, the first samples are called at least twice over. If no two have the same shapes, a varied call
    ends it. `invent` makes groups of more samples, and the first of each that PyTorch takes is called last.
    """
    run, started = _Reference(case, new_model), time.monotonic()
    samples, resized = [each for each in samples if not each.resized], [each for each in samples if each.resized]
    for sample in samples:
        run.call(sample)
    rounds = max(2, math.ceil(_LEAST_CALLS / len(samples))) if repeat else 1
    for sample in list(samples[:_MOST_REPEATED]) * (rounds - 1):
        if not run.call_again(sample):
            break
    if repeat and len(run.shapes) == len(samples):
        run.call_varied(samples[-1])
    for sample in resized:
        run.call_invented([sample])
    for alternatives in invent(replace(case, calls=tuple(run.calls), is_stateful=run.is_stateful)):
        run.call_invented(alternatives)
    run.look_back(0)
    seconds = time.monotonic() - started
    case = replace(
        case, calls=tuple(run.calls), labels=run.labels, is_stateful=run.is_stateful, random=run.random, seconds=seconds
    )
    return case, run.notes + _weaknesses(case)


class _Reference:
    def __init__(self, case: Case, new_model: Callable[[], Any]) -> None:
        self.calls: list[Call] = []
        self.labels: dict[int, tuple[str, ...]] = {}
        self.notes: list[str] = []
        self.random = case.random
        self.shapes: set[object] = set()
        self.is_stateful = case.is_stateful
        self._case, self._new_model = case, new_model
        self._model: Any = None  # None when the next call must start from a fresh state
        self._fresh = True
        self._first: dict[str, Call] = {}
        self._recent: deque[tuple[int, Results]] = deque()

    def call(self, sample: Sample) -> None:
        arguments, random_state = sample.read(), self._random_state()
        self.shapes.add(tuple(getattr(leaf, "shape", None) for leaf in pytree.tree_leaves(arguments)))
        called = self._try(sample, arguments)
        if isinstance(called, Exception) and not self._fresh:
            self._cannot_go_on(sample, called, "The calls go on from a fresh state, with a new build.")
            called = self._try(sample, arguments)
        if isinstance(called, Exception):
            given = ", ".join(map(describe, pytree.tree_leaves(arguments)))
            what = "task" if self._case.task else "model"
            who = "ONNX Runtime" if self._case.onnx_outputs else "PyTorch itself"
            raise CannotRun(
                f"{sample.name}: {who} cannot run the {what} on these inputs: {summarize(called)}\n"
                f"given {given}{failing_line(called)}"
            ) from called
        if self._fresh and not all(map(torch.equal, random_state, self._random_state())):
            self._refuse_if_random(sample, arguments)
        self._first[sample.name] = self._keep(sample, arguments, called)

    def call_again(self, sample: Sample) -> bool:
        """Returns whether PyTorch could. A result that differs from the first shows that calls carry a state."""
        arguments = self._case.arguments(first := self._first[sample.name])
        if isinstance(called := self._try(sample, arguments), Exception):
            self._cannot_go_on(sample, called, "No more calls were repeated.")
            return False
        stored, results = self._case.expected(first), called[0]
        is_same = tuple(results) == self.labels[first.values] and all(
            identical(stored[label], results[label]) for label in results.keys() - self.random
        )
        if not (is_same or self.is_stateful):
            self._refuse_if_random(sample, arguments)
            self.is_stateful = True
        self._keep(sample, arguments, called, None if self.is_stateful else first.values)
        return True

    def call_varied(self, sample: Sample) -> None:
        """Take the first variation that PyTorch accepts and that changes the outputs, as far as that can be tried."""
        before = replace(self._case, labels=self.labels).reference(first := self._first[sample.name])
        if self._case.task and not all(before[label].is_floating_point() for label in outputs_among(before)):
            return  # one choice that rounding flips may change all the later ones
        for arguments in variations(self._case.arguments(first)):
            if isinstance(called := self._try(sample, arguments, risky=True), Exception):
                self._model = None if self.is_stateful else self._model
            elif (
                self.is_stateful
                or _change({k: x for k, x in before.items() if k not in self.random}, called[0]) > _CLEAR_CHANGE
            ):
                self._keep(sample, arguments, called, varied=True)
                return

    def call_invented(self, alternatives: Iterable[Sample]) -> None:
        """Keep the first that PyTorch takes."""
        for sample in alternatives:
            if not isinstance(called := self._try(sample, arguments := sample.read(), risky=True), Exception):
                self._keep(sample, arguments, called)
                return

    def look_back(self, keep: int) -> None:
        while len(self._recent) > keep:
            index, results = self._recent.popleft()
            for label in outputs_among(results):
                if not identical(results[label], self._case.expected(self.calls[index])[label]):
                    self._case.expected_later(index)[label] = results[label]

    def _refuse_if_random(self, sample: Sample, arguments: Arguments) -> None:
        """Raises `Inconclusive` if every output differs between new copies of the model. Notes those that do."""

        def from_a_new_model() -> Results:
            model, given = self._new_model(), copied(arguments)
            with exactly(), _ZeroingEmptyTensors():
                return self._case.call(model, given, sample.name)[0]

        first, limit = from_a_new_model(), Rule(lowest(self._case.rounding)).allowance
        for _ in range(2):  # a choice may come out the same by chance
            again = from_a_new_model()
            self.random |= {label for label in first if _change({label: first[label]}, again) > limit}
        if self.random and (self._case.task or self.random.issuperset(outputs_among(first))):
            raise random_reference("the task" if self._case.task else "the model")

    def _try(self, sample: Sample, arguments: Arguments, risky: bool = False) -> _Called | Exception:
        if self._model is None:
            self._model, self._fresh = self._new_model(), True
        checked = self._case.device.type == "cuda" and (risky or (self.is_stateful and not self._fresh))
        try:
            with exactly(), CheckedIndices() if checked else nullcontext():
                return self._case.call(self._model, copied(arguments), sample.name)
        except torch.OutOfMemoryError as error:
            raise Inconclusive("PyTorch itself ran out of memory in the model.") from error
        except Exception as error:
            return error

    def _keep(
        self, sample: Sample, arguments: Arguments, called: _Called, values: int | None = None, varied: bool = False
    ) -> Call:
        results, returned = called
        call = Call(
            sample.name,
            len(self.labels) if values is None else values,
            self._fresh,
            varied or sample.resized,
            sample.held_out,
            sample.resized,
        )
        if values is None:
            self.labels[call.values] = tuple(results)
            self._case.save_arguments(call, arguments)
            self._case.save_returned(call, sample.truth(), returned)
            for label, tensor in results.items():
                self._case.expected(call)[label] = tensor
        self._recent.append((len(self.calls), results))
        self.calls.append(call)
        self._fresh = False
        self.look_back(LATER_CALLS)
        return call

    def _cannot_go_on(self, sample: Sample, error: Exception, then: str) -> None:
        self.look_back(0)
        self._model = None
        where = f"call {len(self.calls) + 1} ({sample.name})"
        self.notes.append(
            f"PyTorch itself cannot go on to {where} from the state before: {summarize(error, 160)}. {then}"
        )

    def _random_state(self) -> list[Tensor]:
        device = self._case.device
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


class _ZeroingEmptyTensors(TorchDispatchMode):
    """What nothing writes to is no part of a result."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        return result.zero_() if str(op).startswith(("aten.empty", "aten.new_empty")) else result


def _change(before: Results, after: Results) -> float:
    gaps = [compare(before[label], after.get(label), Rule()) for label in before]
    return max((math.inf if gap.value is None else max(gap.value, gap.relative_l2 or 0) for gap in gaps), default=0.0)


def _weaknesses(case: Case) -> list[str]:
    """Notes on weak reference outputs. Raises `Inconclusive` if a match with them would show nothing."""
    flaws: dict[str, set[str | None]] = {}
    for call in {call.values: call for call in case.calls if not call.varied}.values():
        for label, result in (results := case.reference(call)).items():
            if label != STRUCTURE:
                flaws.setdefault(label, set()).add(flaw(result))
            elif any(texts_in(structure_in(results))):
                flaws[label] = {None}
    if not flaws and case.task:
        raise InputError("the task returns nothing to compare.\nReturn tensors, arrays, numbers or text.")
    if not flaws and case.part:
        raise NothingToCompile
    if not flaws and case.is_structured:  # its graphs are still judged
        return ["The model returns no tensor."]
    weak = {label: found for label, found in flaws.items() if None not in found}
    whose = "The reference's" if case.onnx_outputs else "PyTorch's own"
    notes = [f"{whose} {label} is {' or '.join(sorted(map(str, found)))}." for label, found in weak.items()]
    if not any(shows_something(found, case.part) for found in flaws.values()):
        said = " ".join(notes) or "The model returns no tensor."
        raise Inconclusive(f"{said} There is no reference to compare with: check the weights and the inputs.")
    return notes
