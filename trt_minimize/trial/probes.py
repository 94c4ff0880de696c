"""Lowering one cut of the functional graph, and running it on recorded inputs."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from torch import Tensor

from trt_minimize.compare import Rule, compare, lowest
from trt_minimize.errors import InvalidTrial
from trt_minimize.frontend.case import LATER_CALLS
from trt_minimize.graph import cuts
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.ir import preferring
from trt_minimize.graph.layout import identical
from trt_minimize.graph.program import Call, Reader
from trt_minimize.judge.excuses import widened_rules
from trt_minimize.judge.reference import Values
from trt_minimize.judge.rounding import in_double
from trt_minimize.judge.tally import Tally
from trt_minimize.outcome import Effect, Gap, Outcome, Status
from trt_minimize.runtime.engine import Engine
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.calls import make_calls
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.direct import MOST_KEPT, in_place


def probe(
    context: Context,
    nodes: Collection[str] | None,
    variant: Variant = PLAIN,
    also: Collection[str] = (),
    carry: bool = False,
) -> Outcome:
    """`nodes`, or with None the whole graph, lowered as one. The values `also` are compared too.

    With `carry`, the outputs of earlier such probes take the place of recorded inputs.
    """
    cut = context.cut(nodes, also)
    if not cut.graph.outputs:
        return Outcome(Status.MATCH)
    run = _Cuts(context, context.engine(cut, variant), [cut])

    def carrying(call: Call, recorded: Reader) -> Iterator[Values]:
        carried = context.program.store(f"carried-{call.values}")
        for name, value in (got := run.engine_on(preferring(carried, recorded))).items():
            if isinstance(value, Tensor):
                carried[name] = value
        yield got

    result = run.outcomes(carrying if carry else None)
    return result if isinstance(result, Outcome) else result[0]


def scan(context: Context, units: Sequence[Collection[str]]) -> list[Outcome] | Outcome:
    """Many units in one graph, each on its own recorded inputs. It gives an outcome for each, or one for all."""
    islands = [context.cut(unit) for unit in units]
    return _Cuts(context, context.engine(cuts.pack(islands, context.program)), islands).outcomes()


def verify(context: Context, fallback: Collection[str]) -> Outcome:
    """Every other node goes into one graph, so that nodes on both sides of a fallback one still meet in the backend.

    The fallback nodes' results are that graph's inputs. PyTorch computes them from its outputs, and it runs again,
    until each has passed through all the fallback nodes before it. The outputs of every run are judged.
    """
    return _verify(context, fallback, ())


def _verify(context: Context, fallback: Collection[str], unfolded: Collection[str]) -> Outcome:
    """A fallback node's constant is folded into the graph as it was recorded, unless it is among `unfolded`."""
    program = context.program
    cut = context.cut([name for name in program.nodes if name not in fallback and name not in program.helpers])
    folded = tuple(name for name in cut.graph.constants if name not in unfolded)
    cut = replace(cut, graph=replace(cut.graph, inputs=(*cut.graph.inputs, *unfolded), constants=folded))
    run = _Cuts(context, context.engine(cut), [context.cut(None)])
    reached = (node.name for node in cuts.downstream(program, cut.graph.outputs) if node.name in fallback)
    in_pytorch = cuts.nodes_to_run(program, {*reached, *program.helpers.intersection(program.graph.outputs)})
    results = [node.name for node in in_pytorch if node.name in program.values]
    fed = [name for name in cut.graph.inputs if name in results]
    rounds = sum(bool(stage.lowered) for stage in cuts.stages(program, fallback))

    constants = program.reader(program.calls[0])
    constants = cache(constants) if program.nbytes(program.graph.constants) < MOST_KEPT else constants
    baked = [name for name in folded if name in results]
    is_stale = False
    settled: dict[int, Values] = {}  # a repeated call starts where the last one ended, and so needs one run

    def hybrid(call: Call, recorded: Reader) -> Iterator[Values]:
        nonlocal is_stale
        values, own = settled.pop(call.values, {}), cache(recorded)
        recorded = lambda name: (constants if name in program.constants else own)(name)  # noqa: E731
        settled.clear()
        for _round in range(max(rounds, 1)):
            read = preferring(values, recorded)
            got = run.engine_on(read) if cut.graph.outputs else {}
            for name, value in got.items():
                if not isinstance(value, Tensor) or value.dtype != program.values[name].dtype:
                    raise Failed(Outcome(Status.MISMATCH, compare(recorded(name), value, Rule())))
            values = {**got, **context.carry_on(in_pytorch, results, preferring(got, recorded))}
            settled[call.values] = values
            is_stale |= not all(compare(recorded(name), values[name], context.rule).ok for name in baked)
            judged = (name for name in context.judged if name in values or context.settings.metrics)
            yield {name: preferring(values, recorded)(name) for name in judged}
            if all(identical(values[name], read(name)) for name in fed):
                break

    result = run.outcomes(hybrid)
    outcome, values = result if isinstance(result, Outcome) else result[0], map(program.values.get, fallback)
    # One graph is built again for each such value, which hides a fault that takes a second call to show.
    is_rebuilt = any(value and (value.number or value.data_dependent) for value in values)
    if outcome.status.right and is_stale:  # a lowered node has changed what a fallback one gives
        return _verify(context, fallback, baked)
    if outcome.status.right and context.is_whole_model and is_rebuilt:
        return in_place(context, frozenset(program.nodes).difference(fallback))
    return outcome


class _Cuts:
    """One engine over all the calls, judged as the cuts `parts`."""

    def __init__(self, context: Context, engine: Engine, parts: Sequence[Cut]) -> None:
        self._context, self._engine, self._parts = context, engine, parts
        self._program = program = context.program
        self._tallies = [Tally(program.calls, program.spared if part.whole else ()) for part in parts]
        self._last: tuple[int, Values, list[dict[str, Gap]]] = -1, {}, []
        self._returned: deque[tuple[int, str, Tensor, Tensor]] = deque()  # a model output: as it is, and as it was
        self._followed: set[Hashable] = set()  # the inputs and errors of the calls that were followed to the outputs
        self._index = 0

    def outcomes(self, step: Callable[[Call, Reader], Iterator[Values]] | None = None) -> list[Outcome] | Outcome:
        """An outcome for each part, or the one reason why there are none. `step` gives the values of one call."""
        engine, program = self._engine, self._program

        def make_call(index: int, call: Call) -> None:
            if not (program.cut_calls is None or index in program.cut_calls or self._parts[0].whole):
                return
            self._index, recorded = index, program.reader(call)
            for got in step(call, recorded) if step else [self.engine_on(recorded)]:
                self._judge(call, got)

        try:
            if broken := make_calls(program.calls, make_call):
                return replace(broken, static=engine.static)
        except InvalidTrial as error:
            return Outcome(Status.UNKNOWN, message=str(error))
        left, outcomes = engine.left(), []
        for part, totals in zip(self._parts, self._tallies, strict=True):
            names = frozenset(node.name for node in part.graph.nodes)
            # An op counts as left if any piece of it is, so for the whole model ask whether the backend took anything.
            lowered = bool(names) and engine.compiled if part.whole else not left.issuperset(program.listed(names))
            outcomes.append(replace(totals.outcome(lowered), static=engine.static, left=names & left))
        return outcomes

    def engine_on(self, read: Reader) -> Values:
        """Call the engine. It must leave alone the model's inputs, and the model's outputs from earlier calls."""
        cut, program = self._engine.cut, self._program
        inputs = {name: tensor.clone() for name, tensor in self._engine.inputs(read).items()}
        with self._context.lowered_side():
            live = self._engine(inputs)
        for name, tensor in inputs.items():
            if (source := cut.source(name)) in self._context.case.names and not identical(tensor, read(source)):
                self._damaged(self._index, name, read(source), tensor, f"It writes to the input {source}.")
        while self._returned and self._returned[0][0] < self._index - LATER_CALLS:
            self._returned.popleft()
        for index, name, tensor, before in self._returned:
            if not identical(tensor, before):
                self._damaged(index, name, before, tensor, "A later call overwrites its result.")
        got = {name: value.clone() if isinstance(value, Tensor) else value for name, value in live.items()}
        returned = (name for name in got if name in program.graph.outputs and isinstance(got[name], Tensor))
        self._returned.extend((self._index, name, live[name], got[name]) for name in returned)
        return got

    def _damaged(self, index: int, name: str, before: Tensor, after: Tensor, message: str) -> None:
        if not (gap := compare(before, after, Rule(lowest(before.dtype, self._program.precision)))).ok:
            at = int(name.rpartition("_of_")[2]) if name in self._engine.cut.renamed else None
            for number, (part, totals) in enumerate(zip(self._parts, self._tallies, strict=True)):
                if len(self._parts) == 1 or number == at or name in part.graph.outputs:
                    totals.add(index, [gap], message)
                    totals.follow(Effect())

    def _judge(self, call: Call, got: Values) -> None:
        values, before, known = self._last
        repeated = values == call.values and all(identical(got[name], before[name]) for name in got)
        context, all_gaps = self._context, []
        for at, (part, totals) in enumerate(zip(self._parts, self._tallies, strict=True)):
            shown = {name: got[name] for name in context.judged if name in got} if part.whole else got
            all_gaps.append(gaps := known[at] if repeated else context.gaps(part, call, shown))
            totals.add(self._index, gaps.values())
            wrong = {name for name, gap in gaps.items() if not gap.ok}
            errors = call.values, *(f"{name} {gaps[name].relative_l2 or 0:.3g}" for name in sorted(wrong))
            is_known = totals.is_visible and (len(self._parts) > 1 or errors in self._followed)
            if wrong and not (repeated or part.whole or is_known):
                self._followed.add(errors)
                wrong |= {copy for copy, original in part.copies.items() if original in wrong}
                totals.follow(_effect(context, call, {name: got[name] for name in wrong}))
        self._last = call.values, got, all_gaps


def _effect(context: Context, call: Call, wrong: Values) -> Effect:
    """What PyTorch makes of these values in place of its own. It costs no build."""
    program = context.program
    recorded, nodes = program.reader(call), cuts.downstream(program, wrong)
    readers = [
        node.name for node in nodes if node.name in program.values and not wrong.keys().isdisjoint(node.operands)
    ]
    reached = {*wrong, *(node.name for node in nodes)}
    outputs = [name for name in context.judged if name in reached or context.settings.metrics]
    try:
        got = context.carry_on(nodes, [*outputs, *readers], preferring(wrong, recorded))
    except Failed:
        return Effect()
    gaps = context.gaps(context.cut(None), call, {name: got[name] for name in outputs}).values()
    rule = Rule(lowest(context.case.rounding, program.precision))
    return Effect(
        on_readers=not all(compare(recorded(name), got[name], rule).ok for name in readers),
        on_outputs=not all(gap.ok for gap in gaps),
        size=sum(math.inf if gap.relative_l2 is None else gap.relative_l2 for gap in gaps),
    )


def only_rounds(context: Context, producers: Collection[str], consumer: Collection[str]) -> bool:
    """Whether lowering `consumer` together with `producers` adds no error of its own.

    That is so if the two give what PyTorch's consumer gives on the lowered producers' outputs, or what exact
    arithmetic gives: a fused kernel skips the rounding between its ops.
    """
    both, last, program = context.cut({*producers, *consumer}), context.cut(consumer), context.program
    together, before = context.engine(both), context.engine(context.cut(producers))
    outputs = set(both.graph.outputs)

    def matches(expected: Values, got: Values, rules: dict[str, Rule]) -> bool:
        return outputs <= expected.keys() and all(
            compare(expected[name].to(program.values[name].dtype), got[name], rules[name]).ok for name in outputs
        )

    try:
        for index, call in enumerate(program.calls):
            if program.cut_calls is not None and index not in program.cut_calls:
                continue
            recorded, reference = program.reader(call), context.recording.reference(both, call, outputs)
            got, fed = (context.run(engine, recorded) for engine in (together, before))
            read = preferring(fed, context.recording.reader(both, call))
            carried = context.carry_on(last.graph.nodes, last.graph.outputs, read)
            rules = widened_rules(reference, context.backend.traits.rules)
            if not (matches({**fed, **carried}, got, rules) or matches(reference.rerun(in_double), got, rules)):
                return False
    except (Failed, InvalidTrial):
        return False
    return True
