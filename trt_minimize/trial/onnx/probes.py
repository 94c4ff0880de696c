"""Building cuts of an ONNX file, and running them on the reference's recorded values."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from trt_minimize.backends.base import Exporter
from trt_minimize.compare import QUANTIZED, Rule, lowest
from trt_minimize.errors import InvalidTrial
from trt_minimize.executor.reply import counters
from trt_minimize.graph.layout import identical
from trt_minimize.graph.onnx.assemble import UNEDITED, Edits, cuts, in_part, reference_cut
from trt_minimize.graph.onnx.draft import Draft, wide
from trt_minimize.graph.onnx.evaluate import Evaluate, Values
from trt_minimize.graph.onnx.rounding import Rounded
from trt_minimize.graph.onnx.units import Pair
from trt_minimize.graph.program import Call
from trt_minimize.judge.judge import Criteria, judge
from trt_minimize.judge.reference import OnnxReference
from trt_minimize.judge.tally import Tally
from trt_minimize.outcome import Effect, Gap, Outcome, Status
from trt_minimize.scratch import Scratch
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.calls import make_calls
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.onnx.pairing import ours, pair_in
from trt_minimize.trial.shipped import ShippedFile

Units = frozenset[int]
_UNRECORDED = "{} has a size in this call that it had in none of those that were recorded"


def probe(context: Context, folder: Path, units: Units, edits: Edits = UNEDITED, variant: Variant = PLAIN) -> Outcome:
    """These units, built as one file."""
    result = _outcomes(context, pair_in(folder), [units], edits, variant)
    return result if isinstance(result, Outcome) else result[0]


def side_by_side(context: Context, folder: Path, parts: Sequence[Units]) -> list[Outcome] | Outcome:
    """Many parts in one file, each on its own inputs. It gives an outcome for each, or one for all."""
    return _outcomes(context, pair_in(folder), parts, UNEDITED, PLAIN)


def without_nodes(context: Context, folder: Path) -> Outcome:
    """A file that has the opsets and the IR version of the user's, and only passes its input on."""
    assert isinstance(context.backend, Exporter)
    draft = Draft(pair_in(folder).file)
    draft.input("x", torch.float32, [1])
    draft.output(draft.op("Identity", ["x"], "y"), torch.float32, [1])
    path = draft.save(folder / "empty.onnx")
    counters.builds += 1
    try:
        with context.lowered_side():
            context.backend.open(path, {}).run({"x": torch.ones(1)})
    except Failed as failed:
        return failed.outcome
    return Outcome(Status.MATCH)


def fused_layers(context: Context, folder: Path, units: Units) -> list[list[str]]:
    """The layers that the backend makes of these units, each as the names of the nodes that it holds."""
    pair = pair_in(folder)
    with suppress(Failed), context.lowered_side():
        built = BuiltCuts(context, pair, [units])
        built.run(Recorded(pair, next(call for call in context.case.calls if call.values in pair.recorded)))
        return [nodes for nodes in built.runtime.fused_layers() if nodes]
    return []


def only_rounds(context: Context, folder: Path, producers: Units, consumer: int) -> bool:
    """Whether `consumer`, built with `producers`, gives what the reference makes of their results."""
    pair, last = pair_in(folder), Cut(context, pair_in(folder), frozenset([consumer]))
    try:
        with context.lowered_side():
            together, before = (BuiltCuts(context, pair, [each]) for each in (producers | {consumer}, producers))
            for call in (call for call in context.case.calls if call.values in pair.recorded):
                recorded = Recorded(pair, call)
                (got,), (fed,) = together.run(recorded), before.run(recorded)
                values = {name: fed[name] if name in fed else recorded[name] for name in last.reads}
                if not all(gap.ok for gap in last.gaps(call, values, got).values()):
                    return False
    except Failed:
        return False
    return True


class Recorded(dict[str, Tensor]):
    """The reference's values in one call, by the file's names. Each is read when it is first needed."""

    def __init__(self, pair: Pair, call: Call) -> None:
        self._pair, self._store = pair, pair.values(call.values)

    def __missing__(self, name: str) -> Tensor:
        self[name] = self._store[self._pair.partners[name]]
        return self[name]


class BuiltCuts:
    """Some parts of the file, side by side in one build of the backend."""

    def __init__(
        self, context: Context, pair: Pair, parts: Sequence[Units], edits: Edits = UNEDITED, variant: Variant = PLAIN
    ) -> None:
        assert isinstance(context.backend, Exporter)
        self._pair, self._folder = pair, Scratch(pair.folder)
        with ours():
            draft = cuts(pair, parts, edits)
            inputs, outputs = draft.inputs, draft.outputs
            path = draft.save(self._folder.path / "cut.onnx")
        given = ((at, name) for at, units in enumerate(parts) for name in pair.touched(units))
        places = {in_part(at)(name): (at, name) for at, name in given}
        self._inputs = {name: places[name][1] for name in inputs}
        self._outputs, self._parts = [places[name] for name in outputs], len(parts)
        read = {name for units in parts for name in pair.edges(units)[0]}
        self._steady = [name for name in read - pair.folded if pair.extents[name].is_steady]
        counters.builds += 1
        profile = {name: found for name, own in self._inputs.items() if (found := pair.extents[own].profile)}
        self.runtime = context.backend.open(path, dict(variant.options), profile)

    def run(self, values: Values) -> list[dict[str, Tensor]]:
        """What each part gives, on the CPU."""
        feed = {name: values[own].to(self._pair.dtypes[own]) for name, own in self._inputs.items()}
        self._check_fit(values, feed)
        results: list[dict[str, Tensor]] = [{} for _ in range(self._parts)]
        for (part, name), value in zip(self._outputs, self.runtime.run(feed), strict=True):
            is_double = self._pair.dtypes[name] is torch.float64  # TensorRT gives it in fp32
            results[part][name] = value.cpu().double() if is_double else value.cpu()
        return results

    def _check_fit(self, values: Values, feed: Values) -> None:
        """A call that was not recorded may have a size that the cut has fixed, or has tied to another."""
        pair, named = self._pair, dict[str, int]()
        for name, own in self._inputs.items():
            for declared, size in zip(pair.shape_of(own) or (), feed[name].shape, strict=False):
                expected = named.setdefault(declared, size) if isinstance(declared, str) else declared
                if expected not in (None, size):
                    raise InvalidTrial(_UNRECORDED.format(own))
        for own in self._steady:
            if tuple(values[own].flatten().tolist()) != pair.extents[own].sizes[0]:
                raise InvalidTrial(_UNRECORDED.format(own))


class Cut:
    """What the reference makes of some units."""

    def __init__(self, context: Context, pair: Pair, units: Units) -> None:
        self._context, self._pair, self.units = context, pair, units
        self.reads, self.gives = pair.edges(units, of_reference=True)
        self._is_quantized = not pair.quantized.isdisjoint(units)

    def gaps(self, call: Call, values: Values, got: Values) -> dict[str, Gap]:
        """The reference is given `values` as the build was, rounded to the dtypes of the file."""
        pair, settings = self._pair, self._context.settings
        given = {name: values[name].to(pair.dtypes[name]) for name in self.reads}
        with ours():
            expected = {name: x for name, x in self._evaluate(given).items() if name not in pair.file.random}
        rule = Rule(self._rounding, one_node=len(self.units) == 1, rtol=settings.rtol, atol=settings.atol)
        has_steps = self._is_quantized and not pair.is_converted
        reference = OnnxReference(
            expected, rule, lambda *noise: self._rounded(given, *noise), has_steps, is_whole=False
        )
        low = (torch.float16, torch.bfloat16, *([QUANTIZED] if self._is_quantized else ()))
        criteria = Criteria(excuses=self._context.backend.traits.rules, low_dtypes=low)
        return judge(reference, {name: got[name] for name in expected}, criteria, call.varied)

    @property
    def limit(self) -> float:
        return Rule(self._rounding).allowance

    @cached_property
    def _rounding(self) -> torch.dtype:
        pair, file = self._pair, self._pair.file
        if self._is_quantized and pair.is_converted:
            return QUANTIZED
        nodes = (at for unit in self.units for at in pair.units[unit].nodes)
        names = (name for at in nodes for name in (*file.operands[at], *file.results[at]))
        return lowest(torch.float32, *(pair.dtypes.get(name) for name in names))

    @cached_property
    def _evaluate(self) -> Evaluate:
        return self._pair.evaluator.open(reference_cut(self._pair, self.units, self.gives))

    @cached_property
    def _rounded(self) -> Rounded:
        return Rounded(self._pair.file, {name: self._pair.dtypes[name] for name in self.reads}, self.gives)


def _outcomes(
    context: Context, pair: Pair, parts: Sequence[Units], edits: Edits, variant: Variant
) -> list[Outcome] | Outcome:
    calls, judged = context.case.calls, [Cut(context, pair, units) for units in parts]
    if not any(cut.gives for cut in judged):
        return [Outcome(Status.MATCH) for _ in parts]
    tallies = [Tally(calls) for _ in parts]
    last: dict[tuple[int, int], tuple[Values, dict[str, Gap]]] = {}  # by part and `Call.values`

    def make_call(index: int, call: Call) -> None:
        is_settled = call.is_extra and all(totals.is_visible for totals in tallies)
        if is_settled or call.values not in pair.recorded:
            return
        with context.lowered_side():
            results = built.run(recorded := Recorded(pair, call))
        for at, (cut, totals, got) in enumerate(zip(judged, tallies, results, strict=True)):
            before, gaps = last.get((at, call.values), ({}, {}))
            if not (before and all(identical(got[name], before[name]) for name in got)):
                last[at, call.values] = got, (gaps := cut.gaps(call, recorded, got))
                if (wrong := {name: got[name] for name in gaps if not gaps[name].ok}) and not totals.is_visible:
                    totals.follow(_effect(context, pair, index, wrong))
            totals.add(index, gaps.values())

    try:
        with context.lowered_side():
            built = BuiltCuts(context, pair, parts, edits, variant)
        broken = make_calls(calls, make_call)
    except Failed as failed:
        return failed.outcome
    except InvalidTrial as error:
        return Outcome(Status.UNKNOWN, message=str(error))
    return broken or [without_rate(totals.outcome(lowered=True)) for totals in tallies]


def without_rate(outcome: Outcome) -> Outcome:
    """A trial makes enough calls to show a fault that comes and goes, so the search need not repeat its builds."""
    return replace(outcome, rate=None)


def _effect(context: Context, pair: Pair, index: int, wrong: Mapping[str, Tensor]) -> Effect:
    """What the reference makes of these values in place of its own. It costs no build."""
    file, units = ShippedFile(context, pair.path), pair.downstream(wrong) - {pair.unit_of[name] for name in wrong}
    values, outputs = Recorded(pair, context.case.calls[index]), file.file.outputs or ()
    values.update({name: x.to(wide(x.dtype)) for name, x in wrong.items()})
    try:
        if reached := [name for name in outputs if pair.unit_of.get(name) in units]:
            values.update(pair.evaluator.open(reference_cut(pair, units, reached))(values))
        outcome = file.judge(index, [values[name] for name in outputs])
    except Exception:  # the wrong value has another shape, or is an index out of range
        return Effect()
    size = outcome.gap.relative_l2 if outcome.gap else None
    return Effect(on_outputs=outcome.status.failed, size=math.inf if size is None else size)
