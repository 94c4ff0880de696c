"""Calling a lowered model as its user would, and judging all that they would see of it."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from trt_minimize.backends.tensorrt.launches import on_a_busy_gpu
from trt_minimize.compare import Rule, compare, lowest
from trt_minimize.executor.reply import counters
from trt_minimize.frontend.case import LATER_CALLS, on_cpu
from trt_minimize.frontend.prepare import labelled_outputs
from trt_minimize.frontend.results import Results, labelled, outputs_among
from trt_minimize.graph import cuts
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.layout import identical
from trt_minimize.graph.program import Call
from trt_minimize.judge.judge import Criteria, judge
from trt_minimize.judge.measures import agreement
from trt_minimize.judge.metrics import Returned, looks_like_scores
from trt_minimize.judge.recorded import CutReference
from trt_minimize.judge.reference import CallReference, OnnxReference, Reference
from trt_minimize.judge.spread import compare_spread
from trt_minimize.judge.structure import with_sequences
from trt_minimize.judge.tally import Tally
from trt_minimize.outcome import Agreement, Gap, Outcome, Sequences, Status
from trt_minimize.report.wording import plural
from trt_minimize.runtime.hybrid import Hybrid
from trt_minimize.torch_private import pytree
from trt_minimize.trial.context import Context, Failed

Recorded = Callable[[], Context]  # gives the context that has the graphs, and may wait for it
USERS, SHIPPED = "users", "shipped"  # the names under which the results of the user's own build and file are kept
_REPEATS, _REPEAT_SECONDS = 32, 1.0


@dataclass(frozen=True)
class Model:
    """A lowered model, with its state as it is before the first call."""

    call: Callable[..., Any]
    coverage: Callable[[], tuple[bool, frozenset[str]]] = lambda: (
        True,
        frozenset(),
    )  # is any node lowered; which are not
    hybrid: Hybrid | None = None
    casts: bool = False  # it takes its inputs in the hunt's precision, and not in the reference's


def run_model(
    context: Context, build: Callable[[], Model], keep: str | None = None, recorded: Recorded | None = None
) -> tuple[Outcome, Model | None]:
    """Build a model for each fresh state, and make the case's calls. Also gives the last model that was built.

    Where engines and PyTorch take turns they may race, and so may the kernels of an engine from ONNX. So the build of
    the verdict is then called for a while.
    """
    calls = _Calls(context, build, keep, recorded or (lambda: context))
    if broken := make_calls(context.case.calls, calls.make):
        return broken, None
    outcome = calls.outcome()
    may_race = outcome.left or context.settings.compiler.exports
    if keep in (USERS, SHIPPED) and may_race and outcome.status is Status.MATCH and not context.settings.metrics:
        outcome = calls.repeat(outcome)
    return outcome, calls.model


def simulate(context: Context, model: Model, indices: Sequence[int], until_miss: bool) -> Outcome:
    """Make only these calls of a model that PyTorch runs. It only steers a search, so a miss gets no second step."""
    calls = _Calls(context, lambda: model, None, lambda: context, with_excuses=False)
    try:
        for index in indices:
            calls.make(index, context.case.calls[index])
            if until_miss and calls.tally.has_missed():
                break
    except Failed as failed:
        return replace(failed.outcome, calls=(index,), worst_calls=(index,))
    return calls.outcome()


def make_calls(calls: Sequence[Call], make_call: Callable[[int, Call], None]) -> Outcome | None:
    """Make each call, and every second one on a busy GPU.

    Returns the failure if one raised. Its sample is not called again.
    """
    broken: dict[int, Outcome] = {}
    samples = set()
    for index, call in enumerate(calls):
        if call.sample in samples or counters.corrupted:
            continue
        try:
            with on_a_busy_gpu(index % 2 == 1):
                make_call(index, call)
        except Failed as failed:
            if call.resized or not call.varied:  # the user never gave those inputs
                broken[index] = failed.outcome
                samples.add(call.sample)
    if not broken:
        return None
    return replace(next(iter(broken.values())), calls=tuple(broken), worst_calls=tuple(broken))


def judge_results(context: Context, results: Iterable[tuple[int, Results]]) -> Outcome:
    """Each is what a build gave in the call of that index."""
    totals = Tally(context.case.calls)
    for index, got in results:
        if got.keys() != (expected := context.case.reference(context.case.calls[index])).keys():
            return Outcome(Status.MISMATCH)
        totals.add(index, _judged(context, index, expected, got, context.criteria)[1].values())
    return totals.outcome(lowered=True)


class _Calls:
    def __init__(
        self,
        context: Context,
        build: Callable[[], Model],
        keep: str | None,
        recorded: Recorded,
        with_excuses: bool = True,
    ) -> None:
        self.model: Model | None = None
        self.tally = Tally(context.case.calls)
        self._context, self._case, self._build, self._keep = context, context.case, build, keep
        self._recorded, self._with_excuses = recorded, with_excuses
        self._agreement, self._sequences, self._measured = Agreement(), Sequences(), set[str]()
        self._recent: deque[tuple[int, Results, Results]] = deque()
        self._failed_build: Exception | None = None

    def make(self, index: int, call: Call) -> None:
        if call.is_extra and self.tally.has_missed():
            return
        context, case, expected = self._context, self._case, self._case.reference(call)
        with context.lowered_side():
            model = self._model_for(call)
            arguments = case.arguments(call, cast=model.casts)
            live, returned = case.call(model.call, arguments, call.sample)
            count, wanted = len(outputs_among(live)), len(outputs_among(expected))
            if count != wanted and not case.is_structured:
                raise RuntimeError(f"the lowered graph returned {count} outputs where {wanted} were expected")

        inputs = {f"input {name}": tensor for name, tensor in case.named(arguments).items()}
        got = {label: tensor for label, tensor in inputs.items() if label in expected} | live
        for label in got if self._keep else ():
            value = context.widened(got, {label: expected[label]})[label] if label in expected else got[label]
            case.kept(str(self._keep), index)[label] = value.clone()  # it may reach past its storage
        context = self._recorded()
        # Without a graph, a second step runs the whole model several times. One miss that stands is enough.
        is_settled = context.functional is None and self.tally.has_missed()
        criteria = (
            context.criteria if self._with_excuses and not is_settled else replace(context.criteria, excuses=None)
        )
        state = model.hybrid.state if model.hybrid and context.builds_our_graph and not context.program.original else {}
        reference, gaps = _judged(context, index, expected, got, criteria, returned, state)
        for label, gap in gaps.items():
            said = f"After call {index + 1}, {label} is not what PyTorch leaves in it." if label in inputs else ""
            self.tally.add(index, [gap], said)

        if call.sample not in self._measured:
            self._measured.add(call.sample)
            self._measure(call, reference, expected, got)
        outputs = [label for label in outputs_among(live) if label in expected.keys() - case.random]
        self._recent.append((index, live, {label: live[label].clone() for label in outputs}))
        self._look_back(LATER_CALLS)

    def outcome(self) -> Outcome:
        self._look_back(0)
        assert self.model
        compiled, left = self.model.coverage()
        outcome, sequences = self.tally.outcome(compiled), self._sequences
        gap = outcome.gap
        if gap and not gap.weight and sequences.total and (sequences.changed or gap.metric == "exact"):
            gap = replace(gap, detail=f"{sequences.changed} of {plural(sequences.total, 'sequence')} changed")
        return replace(outcome, gap=gap, left=left, agreement=self._agreement, sequences=sequences)

    def repeat(self, before: Outcome) -> Outcome:
        """Make a call that was already a repeat again and again. Gives the failure if one comes, or else `before`."""
        calls, deadline = self._case.calls, time.monotonic() + _REPEAT_SECONDS
        first = {call.values: at for at, call in reversed(list(enumerate(calls)))}
        index = next((at for at, call in enumerate(calls) if first[call.values] != at), None)
        if index is None:
            return before
        for count in range(1, 1 + _REPEATS):
            try:
                with on_a_busy_gpu(count % 2 == 1):
                    self.make(index, calls[index])
            except Failed as failed:
                return replace(failed.outcome, calls=(index,), rate=(1, len(calls) + count), left=before.left)
            if self.tally.has_missed():
                return replace(self.outcome(), rate=(1, len(calls) + count))
            if time.monotonic() > deadline:
                break
        return before

    def _look_back(self, keep: int) -> None:
        """Compare earlier outputs again: a later call may have overwritten them."""
        context = self._context
        # In functional form no output is a view of the state, so it is not expected to follow the state.
        follows = not (self.model and self.model.hybrid and not context.program.original)
        while len(self._recent) > keep:
            index, live, before = self._recent.popleft()
            later, call = self._case.expected_later(index), self._case.calls[index]
            for label in before:
                if (follows and label in later) or not identical(live[label], before[label]):
                    expected = (later if label in later else self._case.expected(call))[label]
                    gap = compare(expected, context.widened(live, {label: expected})[label], context.rule)
                    said = f"After later calls, {label} of call {index + 1} is not what it is in PyTorch."
                    self.tally.add(index, [] if gap.ok else [gap], said)

    def _measure(self, call: Call, reference: Reference, expected: Results, got: Results) -> None:
        """Figures for the report, which decide nothing."""
        if self._case.task:
            self._sequences = with_sequences(self._sequences, call.sample, expected, got)
            return
        pairs = {
            label: (expected[label], got[label])
            for label in outputs_among(expected)
            if label in got.keys() - self._case.random
        }
        has_graph = isinstance(reference, CutReference)
        scores = [
            x for k, x in pairs.items() if has_graph and k in reference.results and looks_like_scores(reference, k)
        ]
        self._agreement = agreement(self._agreement, list(pairs.values()), scores)

    def _model_for(self, call: Call) -> Model:
        if self._failed_build:
            raise self._failed_build
        if call.fresh or self.model is None:
            self._look_back(0)
            try:
                self.model = None  # its memory is free for the next
                self.model = self._build()
            except Exception as error:
                self._failed_build = error
                raise
        return self.model


def _judged(
    context: Context,
    index: int,
    expected: Results,
    got: Results,
    criteria: Criteria,
    returned: Any = None,
    state: Mapping[str, Tensor] | None = None,
) -> tuple[Reference, dict[str, Gap]]:
    """The gaps of one call, and its reference: the functional graph if there is one, or else the model itself."""
    case, program = context.case, context.functional
    call = case.calls[index]
    truth, value = case.returned(call)
    spreads = {label: compare_spread(expected[label], got.get(label)) for label in case.random & expected.keys()}
    expected, got = ({k: x for k, x in each.items() if k not in spreads} for each in (expected, got))
    reference: Reference
    if program:
        names = {label: name for label, name in labelled_outputs(program).items() if label in expected}
        numbers = (label for label in outputs_among(got) if label not in names or program.values[names[label]].number)
        got = got | {label: got[label].reshape(()) for label in numbers if got[label].numel() == 1}
        for name, tensor in (state or {}).items() if not (criteria.metrics or criteria.compare_fn) else ():
            names[f"state {name}"], got[f"state {name}"] = program.mutations[name], tensor
        reference = CutReference(context.recording, cuts.whole(program), call, names, expected)
    else:
        reference = _by_the_model(context, index, expected)

    # Literals, which no graph computes, and inputs that only the lowered model writes to
    others = {label: expected[label] for label in expected.keys() - reference.results.keys()}
    if written := [label for label in got if label.startswith("input ") and label not in expected]:
        given = case.named(case.arguments(call))
        others |= {label: given[label.removeprefix("input ")] for label in written}
    own = {label: tensor for label, tensor in got.items() if label not in others}
    gaps = judge(
        reference, own, criteria, call.varied, Returned(truth, (value, on_cpu(returned)) if case.task else None)
    )
    if others:
        plain = CallReference(others, context.rule, list, None)
        gaps |= judge(
            plain, {label: got[label] for label in others}, Criteria(low_dtypes=criteria.low_dtypes), call.varied
        )
    for finer, labels in context.finer:
        wanted, given = ({label: each[label] for label in labels if label in each} for each in (expected, got))
        gaps |= _judged(finer, index, wanted, given, replace(criteria, low_dtypes=finer.criteria.low_dtypes))[1]
    return reference, gaps | spreads


def _by_the_model(context: Context, index: int, expected: Results) -> CallReference:
    case, settings = context.case, context.settings
    call = case.calls[index]

    def again() -> Callable[[], Results]:
        model = case.load_reference() if case.is_stateful else context.reference_model
        start = max(at for at in range(index + 1) if case.calls[at].fresh) if case.is_stateful else index
        with exactly():
            for earlier in case.calls[start:index]:
                case.call(model, case.arguments(earlier), earlier.sample)
        arguments = case.arguments(call)
        return exactly()(lambda: case.call(model, arguments, call.sample)[0])

    def inputs() -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(case.arguments(call)) if isinstance(leaf, Tensor)]

    rule = Rule(lowest(*context.criteria.low_dtypes), rtol=settings.rtol, atol=settings.atol)
    if case.onnx_outputs:

        def rounded(seed: int, sign: int) -> Results:
            model: Any = context.reference_model
            return labelled(model.rounded(inputs(), seed, sign))

        return OnnxReference(expected, rule, rounded, case.is_quantized_onnx, is_whole=True)
    return CallReference(expected, rule, inputs, None if context.builds_our_graph else again)
