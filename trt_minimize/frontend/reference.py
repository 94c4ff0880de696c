"""The reference: the user's model, called in PyTorch. Running it settles the calls that every build will get."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare, lowest
from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.frontend.binding import Arguments, describe
from trt_minimize.frontend.case import LATER_CALLS, Case, observe, outputs_among
from trt_minimize.frontend.indices import CheckedIndices
from trt_minimize.frontend.inputs import Sample
from trt_minimize.frontend.tracing import failing_line
from trt_minimize.graph.layout import copied, identical
from trt_minimize.graph.program import Call
from trt_minimize.graph.record import exactly, random_reference
from trt_minimize.report.merge import NOTHING_LOWERED
from trt_minimize.torch_private import pytree

LEAST_CALLS = 4
_CLEAR_CHANGE = 0.1  # the relative change in the outputs that makes a varied call worth having


class CannotRun(InputError):
    """PyTorch refuses one of the user's samples, even from a fresh state."""


def run_reference(
    case: Case,
    new_model: Callable[[], Any],
    samples: Sequence[Sample],
    stateful: bool,
    repeat: bool,
    invent: Callable[[Case], Mapping[str, Arguments]] = lambda _: {},
) -> tuple[Case, list[str]]:
    """`case` with its calls, and notes on them. Each sample reads as arguments on the case's device.

    With `repeat`, the samples are called at least twice over. If no two have the same shapes, a varied call ends it.
    What `invent` makes of the samples is called last, if PyTorch takes it.
    """
    run = _Reference(case, new_model, stateful)
    for sample in samples:
        run.call(sample)
    for sample in list(samples) * (max(2, math.ceil(LEAST_CALLS / len(samples))) - 1) if repeat else ():
        if not run.call_again(sample):
            break
    if repeat and len(run.shapes) == len(samples):
        run.call_varied(samples[-1])
    for name, arguments in invent(replace(case, calls=tuple(run.calls))).items():
        run.call_invented(name, arguments)
    run.look_back(0)
    case = replace(case, calls=tuple(run.calls), labels=run.labels)
    return case, run.notes + _weaknesses(case)


class _Reference:
    def __init__(self, case: Case, new_model: Callable[[], Any], stateful: bool) -> None:
        self.calls: list[Call] = []
        self.labels: dict[int, tuple[str, ...]] = {}
        self.notes: list[str] = []
        self.shapes: set[object] = set()
        self._case, self._new_model, self._stateful = case, new_model, stateful
        self._model: Any = None  # None when the next call must start from a fresh state
        self._fresh = True
        self._first: dict[str, Call] = {}
        self._recent: deque[tuple[int, dict[str, Tensor]]] = deque()

    def call(self, sample: Sample) -> None:
        arguments, random_state = sample.read(), self._random_state()
        self.shapes.add(tuple(getattr(leaf, "shape", None) for leaf in pytree.tree_leaves(arguments)))
        if isinstance(results := self._try(arguments), Exception) and not self._fresh:
            self._cannot_go_on(sample, results, "The calls go on from a fresh state, with a new build.")
            results = self._try(arguments)
        if isinstance(results, Exception):
            given = ", ".join(map(describe, pytree.tree_leaves(arguments)))
            raise CannotRun(
                f"{sample.name}: PyTorch itself cannot run the model on these inputs: {summarize(results)}\n"
                f"given {given}{failing_line(results)}"
            ) from results
        if self._fresh and not all(map(torch.equal, random_state, self._random_state())):
            with exactly():
                again = observe(self._new_model(), copied(arguments), self._case.names)
            if _change(results, again) > Rule(lowest(self._case.rounding)).allowance:
                raise random_reference("the model")
        self._first[sample.name] = self._keep(sample.name, arguments, results)

    def call_again(self, sample: Sample) -> bool:
        arguments = self._case.arguments(first := self._first[sample.name])
        if isinstance(results := self._try(arguments), Exception):
            self._cannot_go_on(sample, results, "No more calls were repeated.")
            return False
        stored = self._case.expected(first)
        same = tuple(results) == self.labels[first.values] and all(identical(stored[k], results[k]) for k in results)
        self._stateful |= not same  # a model that cannot be exported shows its state in no other way
        self._keep(sample.name, arguments, results, None if self._stateful else first.values)
        return True

    def call_varied(self, sample: Sample) -> None:
        """Take the first variation that PyTorch accepts and that changes the outputs, as far as that can be tried."""
        given = self._case.arguments(first := self._first[sample.name])
        before = replace(self._case, labels=self.labels).reference(first)
        tensors = [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)]
        for vary in (_inverted,) if all(map(_is_structure, tensors)) else _VARIATIONS:
            arguments = copied(given, partial(_varied, vary))
            if all(map(identical, pytree.tree_leaves(given), pytree.tree_leaves(arguments))):
                continue
            if isinstance(results := self._try(arguments, risky=True), Exception):
                self._model = None if self._stateful else self._model
            elif self._stateful or _change(before, results) > _CLEAR_CHANGE:
                self._keep(sample.name, arguments, results, varied=True)
                return

    def call_invented(self, name: str, arguments: Arguments) -> None:
        if not isinstance(results := self._try(arguments, risky=True), Exception):
            self._keep(name, arguments, results)

    def look_back(self, keep: int) -> None:
        while len(self._recent) > keep:
            index, results = self._recent.popleft()
            for label in outputs_among(results):
                if not identical(results[label], self._case.expected(self.calls[index])[label]):
                    self._case.expected_later(index)[label] = results[label]

    def _try(self, arguments: Arguments, risky: bool = False) -> dict[str, Tensor] | Exception:
        if self._model is None:
            self._model, self._fresh = self._new_model(), True
        checked = self._case.device.type == "cuda" and (risky or (self._stateful and not self._fresh))
        try:
            with exactly(), CheckedIndices() if checked else nullcontext():
                return observe(self._model, copied(arguments), self._case.names)
        except torch.OutOfMemoryError as error:
            raise Inconclusive("PyTorch itself ran out of memory in the model.") from error
        except Exception as error:
            return error

    def _keep(
        self,
        sample: str,
        arguments: Arguments,
        results: dict[str, Tensor],
        values: int | None = None,
        varied: bool = False,
    ) -> Call:
        call = Call(sample, len(self.labels) if values is None else values, self._fresh, varied)
        if values is None:
            self.labels[call.values] = tuple(results)
            self._case.save_arguments(call, arguments)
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


def _varied(vary: Callable[[Tensor], Tensor], flat: Tensor) -> Tensor:
    """There is next to no arithmetic in 8-bit floats."""
    return vary(flat.float() if flat.is_floating_point() and flat.itemsize == 1 else flat).to(flat.dtype)


def _scaled(flat: Tensor) -> Tensor:
    return flat * 0.75 if flat.is_floating_point() or flat.is_complex() else flat.clone()


def _is_structure(tensor: Tensor) -> bool:
    """Whether it looks like a mask, positions or offsets. A build may rely on their order, or on no row being empty."""
    if tensor.is_floating_point() or tensor.is_complex():
        return False
    steps = (flat := tensor.long().flatten()).diff()
    return not len(flat) or bool(flat.max() <= 1 or (steps == 1).all() or ((steps >= 0).all() and flat.min() == 0))


def _rotated(flat: Tensor) -> Tensor:
    return _scaled(flat) if flat.is_floating_point() or flat.is_complex() or _is_structure(flat) else flat.roll(1)


def _shuffled(flat: Tensor) -> Tensor:
    return _scaled(flat).roll(1) if flat.is_floating_point() else flat.clone()


def _shifted(flat: Tensor) -> Tensor:
    if _is_structure(flat):
        return flat.clone()
    return flat + 0.5 if flat.is_floating_point() or flat.is_complex() else flat // 2


def _inverted(flat: Tensor) -> Tensor:
    """For a model that has no other inputs."""
    return ~flat if flat.dtype is torch.bool else flat // 2


_VARIATIONS = (_rotated, _scaled, _shuffled, _shifted)  # the least disturbing first


def _change(before: dict[str, Tensor], after: dict[str, Tensor]) -> float:
    gaps = [compare(before[label], after.get(label), Rule()) for label in before]
    return max((math.inf if gap.value is None else max(gap.value, gap.relative_l2 or 0) for gap in gaps), default=0.0)


def _weaknesses(case: Case) -> list[str]:
    """Notes on weak reference outputs. Raises `Inconclusive` if a match with them would show nothing."""
    flaws: dict[str, set[str | None]] = {}
    for call in {call.values: call for call in case.calls if not call.varied}.values():
        for label in case.labels[call.values]:
            flaws.setdefault(label, set()).add(_flaw(case.expected(call)[label]))
    if case.part and not flaws:  # it only does what Python would
        raise Inconclusive(NOTHING_LOWERED)
    weak = {label: found for label, found in flaws.items() if None not in found}
    notes = [f"PyTorch's own {label} is {' or '.join(sorted(map(str, found)))}." for label, found in weak.items()]
    usable = {None, "partly NaN", *(("all zeros", "empty") if case.part else ())}
    if not any(found & usable for found in flaws.values()):
        said = " ".join(notes) or "The model returns no tensor."
        raise Inconclusive(f"{said} There is no reference to compare with: check the weights and the inputs.")
    return notes


def _flaw(output: Tensor) -> str | None:
    if output.numel() == 0:
        return "empty"
    if not output.is_floating_point():
        return None
    if not output.float().isfinite().any():
        return "all NaN or inf"
    if not output.double().nan_to_num().any():
        return "all zeros"
    return "partly NaN" if output.isnan().any() else None
