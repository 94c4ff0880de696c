"""Trials that call a lowered model as its user would, and compare what they would see with the reference."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.backends.built import open_built
from trt_minimize.compare import compare
from trt_minimize.executor.reply import tally
from trt_minimize.frontend.case import LATER_CALLS, observe, outputs_among
from trt_minimize.frontend.prepare import labelled_outputs
from trt_minimize.graph import cuts
from trt_minimize.graph.layout import identical
from trt_minimize.graph.program import Call
from trt_minimize.judge.caller import ask_compare_fn
from trt_minimize.judge.metrics import agreement, by_metrics, looks_like_scores
from trt_minimize.judge.varied import on_varied_call
from trt_minimize.outcome import Agreement, Gap, Outcome, Status
from trt_minimize.runtime.hybrid import Hybrid
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.store.log import digest
from trt_minimize.torch_private import specializing_integers
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.score import Score, make_calls

Results = dict[str, Tensor]  # of one call, by their labels
Recorded = Callable[[], Context]  # gives the context that has the graphs, and may wait for it
USERS, SHIPPED = "users", "shipped"  # the names under which the results of the user's own build and file are kept
_REPEATS, _REPEAT_SECONDS = 32, 1.0


@dataclass(frozen=True)
class Model:
    """A lowered model, with its state as it is before the first call."""

    call: Callable[..., Any]
    coverage: Callable[[], tuple[bool, frozenset[str]]]  # whether anything is lowered, and the nodes that are not
    hybrid: Hybrid | None = None
    casts: bool = True  # it takes its inputs in the hunt's precision, and not in the reference's


def whole(context: Context, variant: Variant = PLAIN, keep: bool = False) -> Outcome:
    """The user's own build, called as they call it. It gives the verdict."""
    return judged_build(context, variant, USERS if keep else None, lambda: context)


def judged_build(context: Context, variant: Variant, keep: str | None, recorded: Recorded) -> Outcome:
    outcome = run_model(context, partial(users_build, context, variant), keep, recorded)[0]
    if outcome.status is Status.MATCH and (program := recorded().searched) and not program.graph.nodes:
        outcome = replace(outcome, status=Status.NOT_LOWERED)
    return replace(outcome, basis="build")


def shipped(context: Context, path: Path, variant: Variant = PLAIN) -> Outcome:
    """A built file, called as the model is. Raises `InputError` if its inputs or outputs are not the model's."""
    case, file = context.case, open_built(path, context.backend, dict(variant.options))
    for call in case.calls:
        file.check(case.named(case.arguments(call)), len(outputs_among(case.labels[call.values])), call.sample)

    def build() -> Model:
        tally.builds += 1
        run = file.load()
        return Model(lambda *args, **kwargs: run(case.named((args, kwargs))), lambda: (True, frozenset()), casts=False)

    return replace(run_model(context, build, SHIPPED)[0], basis="build")


def in_place(context: Context, nodes: frozenset[str], variant: Variant = PLAIN, keep: bool = False) -> Outcome:
    """The model with only `nodes` lowered. Its results may be kept, under `name_of(nodes)`."""
    held = context.program.nodes.keys() - nodes - context.program.helpers
    name = name_of(context, nodes) if keep else None
    return run_model(context, partial(partly_lowered, context, held, variant), name)[0]


def rejudge(context: Context, files: Mapping[str, Path]) -> Outcome:
    """What a script's own build gave for some samples, judged with the named rules too. It costs no build."""
    case = context.case
    names = {f"input {at}": f"input {name}" for at, name in enumerate(case.names)}
    first = {call.sample: at for at, call in reversed(list(enumerate(case.calls)))}
    loaded = ((first[sample], torch.load(file, map_location=case.device)) for sample, file in files.items())
    return judge_results(context, ((at, {names.get(k, k): x for k, x in got.items()}) for at, got in loaded))


def name_of(context: Context, nodes: frozenset[str]) -> str:
    return digest([context.digest, nodes])


def users_build(context: Context, variant: Variant) -> Model:
    """The user's own program, built by the backend as they would build it."""
    if context.builds_our_graph:
        return partly_lowered(context, (), variant)
    tally.builds += 1
    cuda_graphs = None if variant.uncaptured else context.settings.cuda_graphs
    lowered = context.backend.build(context.case, dict(variant.options), cuda_graphs)
    run = specializing_integers(lowered.run) if context.case.specialized else lowered.run
    run = partial(_with_some_on_cpu, run, context.case.cpu_inputs) if context.case.cpu_inputs else run
    return Model(run, lambda: (lowered.compiled, lowered.left))


def _with_some_on_cpu(run: Callable[..., Any], places: Collection[int], *args: Any) -> Any:
    return run(*(x.cpu() if at in places else x for at, x in enumerate(args)))


def partly_lowered(context: Context, held: Collection[str], variant: Variant) -> Model:
    hybrid, origins = Hybrid(context.lowering, held, variant), context.program.origins
    return Model(
        call=lambda *args, **kwargs: hybrid(context.case.named((args, kwargs))),
        coverage=lambda: (hybrid.compiled, frozenset(origins[name].name for name in hybrid.in_pytorch())),
        hybrid=hybrid,
        casts=False,
    )


def run_model(
    context: Context, build: Callable[[], Model], keep: str | None = None, recorded: Recorded | None = None
) -> tuple[Outcome, Model | None]:
    """Build a model for each fresh state, and make the case's calls. Also gives the last model that was built.

    Where engines and PyTorch take turns, they may race. So the build of the verdict is then called for a while.
    """
    calls = _Calls(context, build, keep, recorded or (lambda: context))
    if broken := make_calls(context.case.calls, calls.make):
        return broken, None
    calls.look_back(0)
    assert calls.model
    compiled, left = calls.model.coverage()
    outcome = calls.score.outcome(compiled)
    if keep == USERS and left and outcome.status is Status.MATCH and not context.settings.metrics:
        outcome = calls.repeat() or outcome
    return replace(outcome, left=left, agreement=calls.agreement), calls.model


def judge_results(context: Context, results: Iterable[tuple[int, Results]]) -> Outcome:
    """Each is what a build gave in the call of that index."""
    score = Score(context.case.calls)
    for index, got in results:
        if got.keys() != (expected := context.case.reference(call := context.case.calls[index])).keys():
            return Outcome(Status.MISMATCH)
        score.add(index, _gaps(context, call, expected, context.widened(got, expected)).values())
    return score.outcome(lowered=True)


class _Calls:
    def __init__(self, context: Context, build: Callable[[], Model], keep: str | None, recorded: Recorded) -> None:
        self.model: Model | None = None
        self.agreement, self.score = Agreement(), Score(context.case.calls)
        self._context, self._case, self._build, self._keep = context, context.case, build, keep
        self._recorded = recorded
        self._recent: deque[tuple[int, Results, Results]] = deque()
        self._failed_build: Exception | None = None

    def make(self, index: int, call: Call) -> None:
        context, case, expected = self._context, self._case, self._case.reference(call)
        with context.lowered_side():
            model = self._model_for(call)
            arguments = case.arguments(call, cast=model.casts)
            live = observe(model.call, arguments, case.names)
            if (count := len(outputs_among(live))) != (wanted := len(outputs_among(expected))):
                raise RuntimeError(f"the lowered graph returned {count} outputs where {wanted} were expected")
        inputs = {f"input {name}": tensor for name, tensor in case.named(arguments).items()}
        for label in live.keys() - expected.keys():  # an input that only the lowered model writes to
            expected[label] = case.named(case.arguments(call))[label.removeprefix("input ")]
        got = context.widened(inputs | live, expected)
        for label in got if self._keep else ():
            case.kept(str(self._keep), index)[label] = got[label].clone()  # it may reach past its storage
        state = model.hybrid.state if model.hybrid and context.builds_our_graph and not context.program.original else {}
        for label, gap in _gaps(self._recorded(), call, expected, got, state).items():
            said = f"After call {index + 1}, {label} is not what PyTorch leaves in it." if label in inputs else ""
            self.score.add(index, [gap], said)
        if all(earlier.sample != call.sample for earlier in case.calls[:index]):
            self._measure({label: (expected[label], got[label]) for label in outputs_among(expected)})
        self._recent.append((index, live, {label: live[label].clone() for label in outputs_among(live)}))
        self.look_back(LATER_CALLS)

    def repeat(self) -> Outcome | None:
        """Make a call that was already a repeat again and again. Gives the failure, if one comes."""
        calls, deadline = self._case.calls, time.monotonic() + _REPEAT_SECONDS
        repeats = [at for at, call in enumerate(calls) if any(call.values == each.values for each in calls[:at])]
        for count in range(1, 1 + _REPEATS) if repeats else ():
            try:
                self.make(repeats[0], calls[repeats[0]])
            except Failed as failed:
                return replace(failed.outcome, calls=(repeats[0],), rate=(1, len(calls) + count))
            if (outcome := self.score.outcome(lowered=True)).status.failed:
                return replace(outcome, rate=(1, len(calls) + count))
            if time.monotonic() > deadline:
                break
        return None

    def look_back(self, keep: int) -> None:
        """Compare earlier outputs again: a later call may have overwritten them."""
        context = self._context
        while len(self._recent) > keep:
            index, live, before = self._recent.popleft()
            later, call = self._case.expected_later(index), self._case.calls[index]
            # In functional form no output is a view of the state, so it is not expected to follow the state.
            follows = not (self.model and self.model.hybrid and not context.program.original)
            for label in before:
                if (follows and label in later) or not identical(live[label], before[label]):
                    expected = (later if label in later else self._case.expected(call))[label]
                    gap = compare(expected, context.widened(live, {label: expected})[label], context.rule)
                    said = f"After later calls, {label} of call {index + 1} is not what it is in PyTorch."
                    self.score.add(index, [] if gap.ok else [gap], said)

    def _measure(self, pairs: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        program = self._recorded().functional
        names = labelled_outputs(program) if program else {}
        scores = [x for at, x in pairs.items() if program and at in names and looks_like_scores(program, names[at])]
        self.agreement = agreement(self.agreement, list(pairs.values()), scores)

    def _model_for(self, call: Call) -> Model:
        if self._failed_build:
            raise self._failed_build
        if call.fresh or self.model is None:
            self.look_back(0)
            try:
                self.model = None  # its memory is free for the next
                self.model = self._build()
            except Exception as error:
                self._failed_build = error
                raise
        return self.model


def _gaps(
    context: Context, call: Call, expected: Results, got: Results, state: Results | None = None
) -> dict[str, Gap]:
    """By the functional graph, where it tells what each value has been through; else by the model as a whole."""
    gaps, metrics = {}, context.settings.metrics
    if program := context.functional:
        got = {label: x.reshape(()) if _is_number(context, label) and x.numel() == 1 else x for label, x in got.items()}
        labels = {name: label for label, name in labelled_outputs(program).items() if label in got}
        values = {program.mutations[name]: x for name, x in (state or {}).items()}
        values |= {name: got[label] for name, label in labels.items()}
        reference = {name: expected[label] for name, label in labels.items()}
        judged = context.judge.gaps(cuts.whole(program), call, values, reference)
        gaps = {labels.get(name, name): gap for name, gap in judged.items()}
        got = {label: x for label, x in got.items() if not (metrics and label in labelled_outputs(program))}
    elif metrics:
        return by_metrics(metrics, [(expected[label], got[label]) for label in got], [], call.varied)
    elif context.hooks.compare:
        return {"outputs": ask_compare_fn(context.hooks.compare, list(got), list(got), expected, got)}
    for label in got.keys() - gaps.keys():
        gap = compare(expected[label], got[label], context.rule)
        gaps[label] = on_varied_call(gap, expected[label], got[label], context.rule) if call.varied else gap
    return gaps


def _is_number(context: Context, label: str) -> bool:
    """A size or a literal, which a backend may give as a tensor of one element."""
    assert context.functional
    name = labelled_outputs(context.functional).get(label)
    return label.startswith("output") and (name is None or context.functional.values[name].number)
