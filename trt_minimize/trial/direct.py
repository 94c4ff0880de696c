"""Calling a lowered model as its user would, and comparing what they would see with the reference."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import Rule, compare, lowest
from trt_minimize.executor.reply import tally
from trt_minimize.frontend.case import LATER_CALLS, observe, outputs_among
from trt_minimize.frontend.prepare import labelled_outputs
from trt_minimize.graph import cuts
from trt_minimize.graph.capture import DTYPES
from trt_minimize.graph.layout import identical
from trt_minimize.graph.program import Call
from trt_minimize.judge.caller import ask_compare_fn
from trt_minimize.judge.judge import on_varied_call
from trt_minimize.judge.metrics import by_metrics, cosine_error, looks_like_scores, top1_error
from trt_minimize.outcome import Agreement, Gap, Outcome, Status
from trt_minimize.runtime.hybrid import Hybrid
from trt_minimize.settings import Variant
from trt_minimize.trial.context import Context
from trt_minimize.trial.score import Score, make_calls

Results = dict[str, Tensor]  # of one call, by their labels
Judged = Callable[[int, Results, Results], Results]  # (a call's index, PyTorch's, the model's) -> what is to be judged


@dataclass(frozen=True)
class Model:
    """A lowered model, with its state as it is before the first call."""

    call: Callable[..., Any]
    coverage: Callable[
        [], tuple[bool, frozenset[str]]
    ]  # whether anything is lowered, and the user's nodes that are not
    cast: bool = False  # it takes its inputs in the hunt's precision
    hybrid: Hybrid | None = None


def users_build(context: Context, variant: Variant) -> Model:
    """The user's own program, built by the backend as they would build it."""
    if context.builds_our_graph:
        return partly_lowered(context, (), variant)
    tally.builds += 1
    cuda_graphs = None if variant.uncaptured else context.settings.cuda_graphs
    lowered = context.backend.build(context.case, dict(variant.options), cuda_graphs)
    has_nodes = context.searched is None or bool(context.searched.graph.nodes)
    return Model(lowered.run, lambda: (lowered.compiled and has_nodes, lowered.left), cast=True)


def partly_lowered(context: Context, held: Collection[str], variant: Variant) -> Model:
    hybrid, origins = Hybrid(context.lowering, held, variant), context.program.origins
    return Model(
        call=lambda *args, **kwargs: hybrid(context.case.named((args, kwargs))),
        coverage=lambda: (hybrid.compiled, frozenset(origins[name].name for name in hybrid.in_pytorch())),
        hybrid=hybrid,
    )


def only_lowered(context: Context, nodes: frozenset[str], variant: Variant) -> Model:
    return partly_lowered(context, context.program.nodes.keys() - nodes - context.program.helpers, variant)


def run_model(
    context: Context, build: Callable[[], Model], judged: Judged | None = None
) -> tuple[Outcome, Model | None]:
    """Build a model for each fresh state, and make the case's calls. Also gives the last model that was built."""
    _ = context.backend  # its errors are the user's set-up, and no failure of a build
    run = _Run(context, build, judged)
    if broken := make_calls(context.case.calls, run.call):
        return broken, None
    run.look_back(0)
    assert run.model
    compiled, left = run.model.coverage()
    return replace(run.score.outcome(compiled), left=left, agreement=run.agreement), run.model


def judge_saved(context: Context, files: Mapping[str, Path]) -> Outcome:
    """Each file has the results of a sample's first call, with the inputs labelled by their places."""
    case, run = context.case, _Run(context, lambda: Model(list, lambda: (True, frozenset())), None)
    names = {f"input {at}": f"input {name}" for at, name in enumerate(case.names)}
    for sample, file in files.items():
        index, call = next((at, call) for at, call in enumerate(case.calls) if call.sample == sample)
        got = {names.get(label, label): x for label, x in torch.load(file, map_location=case.device).items()}
        expected = {label: case.expected(call)[label] for label in case.labels[call.values]}
        if got.keys() != expected.keys():
            return Outcome(Status.MISMATCH)
        got = {label: run._widened(got[label], expected[label]) for label in got}
        run.score.add(index, run._gaps(call, expected, got).values())
    return run.score.outcome(lowered=True)


class _Run:
    def __init__(self, context: Context, build: Callable[[], Model], judged: Judged | None) -> None:
        self.model: Model | None = None
        self.agreement = Agreement()
        self._measured: set[str] = set()
        self.score = Score(context.case.calls)
        self._context, self._case, self._build, self._judged = context, context.case, build, judged
        self._recent: deque[tuple[int, dict[str, Tensor], dict[str, Tensor]]] = deque()
        self._failed_build: Exception | None = None
        settings, floor = context.settings, context.backend.traits.rounding
        self._narrow = DTYPES.get(settings.precision or ""), floor
        self._rule = Rule(lowest(self._case.rounding, *self._narrow), rtol=settings.rtol, atol=settings.atol)

    def call(self, index: int, call: Call) -> None:
        case = self._case
        with self._context.lowered_side():
            model = self._model_for(call)
            arguments = case.arguments(call, model.cast)
            live = observe(model.call, arguments, case.names)
            expected = {label: case.expected(call)[label] for label in case.labels[call.values]}
            if (count := len(outputs_among(live))) != (wanted := len(outputs_among(expected))):
                raise RuntimeError(f"the lowered graph returned {count} outputs where {wanted} were expected")
        inputs = {f"input {name}": tensor for name, tensor in case.named(arguments).items()}
        for label in live.keys() - expected.keys():  # an input that only the lowered model writes to
            expected[label] = case.named(case.arguments(call))[label.removeprefix("input ")]
        got = {label: self._widened((inputs | live)[label], expected[label]) for label in expected}
        got = self._judged(index, expected, got) if self._judged else got
        for label, gap in self._gaps(call, expected, got).items():
            said = f"After call {index + 1}, {label} is not what PyTorch leaves in it." if label in inputs else ""
            self.score.add(index, [gap], said)
        if call.sample not in self._measured:
            self._measured.add(call.sample)
            self._measure(expected, got)
        self._recent.append((index, live, {label: live[label].clone() for label in outputs_among(live)}))
        self.look_back(LATER_CALLS)

    def look_back(self, keep: int) -> None:
        """Compare earlier outputs again: a later call may have overwritten them."""
        while len(self._recent) > keep:
            index, live, before = self._recent.popleft()
            later, call = self._case.expected_later(index), self._case.calls[index]
            # In functional form no output is a view of the state, so it is not expected to follow the state.
            follows = not (self.model and self.model.hybrid and not self._context.program.original)
            for label in before:
                if (follows and label in later) or not identical(live[label], before[label]):
                    expected = (later if label in later else self._case.expected(call))[label]
                    gap = compare(expected, self._widened(live[label], expected), self._rule)
                    said = f"After later calls, {label} of call {index + 1} is not what it is in PyTorch."
                    self.score.add(index, [] if gap.ok else [gap], said)

    def _measure(self, expected: Mapping[str, Tensor], got: Mapping[str, Tensor]) -> None:
        alike = (label for label in outputs_among(expected) if got[label].shape == expected[label].shape)
        pairs = {label: (expected[label], got[label].to(expected[label].device)) for label in alike}
        program, before = self._context.functional, self.agreement
        names = labelled_outputs(program) if program else {}
        scores = [
            pair for at, pair in pairs.items() if program and at in names and looks_like_scores(program, names[at])
        ]
        if any(a.is_floating_point() for a, _ in pairs.values()):
            cosine, (wrong, rows) = 1 - cosine_error(list(pairs.values()))[0], top1_error(scores)
            least = cosine if before.cosine is None else min(cosine, before.cosine)
            self.agreement = Agreement(least, before.top1 + round((1 - wrong) * rows), before.rows + rows)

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

    def _widened(self, got: Tensor, expected: Tensor) -> Tensor:
        return got.to(expected.dtype) if got.dtype in self._narrow and expected.is_floating_point() else got

    def _gaps(self, call: Call, expected: Mapping[str, Tensor], got: Mapping[str, Tensor]) -> dict[str, Gap]:
        """By the functional graph, where it tells what each value has been through; else by the model as a whole."""
        context, gaps = self._context, {}
        if program := context.functional:
            labels = {name: label for label, name in labelled_outputs(program).items() if label in got}
            values = {name: got[label] for name, label in labels.items()}
            values |= {
                name: x.reshape(()) for name, x in values.items() if program.values[name].number and x.numel() == 1
            }
            if context.builds_our_graph and self.model and self.model.hybrid and not context.program.original:
                values = {program.mutations[name]: x for name, x in self.model.hybrid.state.items()} | values
            reference = {name: expected[label] for name, label in labels.items()}
            judged = context.judge.gaps(cuts.whole(program), call, values, reference)
            gaps = {labels.get(name, name): gap for name, gap in judged.items()}
            if context.settings.metrics:
                got = {label: value for label, value in got.items() if label not in labelled_outputs(program)}
        elif context.settings.metrics:
            pairs = [(expected[label], got[label]) for label in got]
            return by_metrics(context.settings.metrics, pairs, [], call.varied)
        rest = [label for label in got if label not in gaps]
        if context.hooks.compare and not program:
            return {"outputs": ask_compare_fn(context.hooks.compare, rest, rest, expected, got)}
        for label in rest:
            value = (
                got[label].reshape(())
                if got[label].numel() == 1 and not expected[label].dim() and program
                else got[label]
            )
            gap = compare(expected[label], value, self._rule)
            gaps[label] = on_varied_call(gap, expected[label], value, self._rule) if call.varied else gap
        return gaps
