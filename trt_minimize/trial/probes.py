"""Trials that lower one graph on recorded inputs. Each runs in a worker."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from trt_minimize.backends.base import InvalidCut
from trt_minimize.compare import compare, worst
from trt_minimize.executor.health import tally
from trt_minimize.graph import cuts
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.ir import preferring
from trt_minimize.graph.program import Reader
from trt_minimize.judge.judge import Values
from trt_minimize.outcome import Gap, Outcome, Status
from trt_minimize.runtime.engine import Engine
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.context import Context, Failed


@dataclass
class _Score:
    """One cut's results over all samples and runs."""

    gaps: list[Gap] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    rate: tuple[int, int] | None = None
    spoils: bool = False


def probe(
    context: Context,
    names: Collection[str] | None,
    variant: Variant = PLAIN,
    also: Collection[str] = (),
    carry: str = "",
) -> Outcome:
    """Lower `names`, or with None the whole model, as one graph on recorded inputs, and compare all its outputs.

    `carry` names a shelf of lowered values, which take the place of recorded inputs and gain these outputs.
    """
    cut = context.cut(names, also)
    if not cut.graph.outputs:
        return Outcome(Status.MATCH)
    engine = context.engine(cut, variant, "whole" if cut.whole and context.settings.fix and variant == PLAIN else None)
    result = _observe(context, engine, [cut], follow=not cut.whole, carry=carry)
    result = result if isinstance(result, Outcome) else result[0]
    return replace(result, spoils=True) if cut.whole and result.status.failed else result


def scan(context: Context, units: Sequence[Collection[str]]) -> list[Outcome] | Outcome:
    """Lower many islands in one graph. Gives an outcome for each, or the one reason why there are none."""
    islands = [context.cut(unit) for unit in units]
    return _observe(context, context.engine(cuts.pack(islands, context.program)), islands, follow=False)


def _observe(
    context: Context, engine: Engine, parts: Sequence[Cut], follow: bool, carry: str = ""
) -> list[Outcome] | Outcome:
    scores = [_Score() for _ in parts]
    broken: list[Outcome] = []
    for sample, name in enumerate(context.program.samples):
        try:
            runs = context.runs(engine, sample, context.reader(sample, carry))
            for part, score in zip(parts, scores, strict=True):
                _score(context, part, sample, runs, score, follow)
        except Failed as failed:
            broken.append(replace(failed.outcome, samples=(name,)))
        except InvalidCut as error:
            return Outcome(Status.UNKNOWN, message=str(error))
        else:
            context.shelve(carry, sample, runs[0][0])
        if tally.spoiled:
            break
    if broken:
        return replace(broken[0], samples=tuple(each.samples[0] for each in broken), static=engine.static)
    left = engine.left()
    return [_outcome(context, engine, left, part, score) for part, score in zip(parts, scores, strict=True)]


def _score(
    context: Context, part: Cut, sample: int, runs: list[tuple[Values, int]], score: _Score, follow: bool
) -> None:
    failures = 0
    for got, times in runs:
        gaps = context.judge.gaps(part, sample, got)
        score.gaps += gaps.values()
        if wrong := {name for name, gap in gaps.items() if not gap.ok}:
            failures += times
            wrong |= {copy for copy, original in part.copies.items() if original in wrong}
            score.spoils = score.spoils or (follow and _spoils(context, sample, {name: got[name] for name in wrong}))
    if failures:
        score.samples.append(context.program.samples[sample])
        if failures < (tries := sum(times for _, times in runs)):
            score.rate = failures, tries


def _outcome(context: Context, engine: Engine, all_left: set[str], part: Cut, score: _Score) -> Outcome:
    names = frozenset(node.name for node in part.graph.nodes)
    left = names & all_left
    # An op counts as left if any piece of it is, so for the whole model ask whether the backend took anything.
    lowered = bool(names) and engine.compiled if part.whole else not left.issuperset(context.program.listed(names))
    status = Status.MISMATCH if score.samples else Status.MATCH if lowered else Status.NOT_LOWERED
    gap = worst(score.gaps) if score.gaps else None
    return Outcome(status, gap, "", tuple(score.samples), score.spoils, score.rate, engine.static, left)


def _spoils(context: Context, sample: int, wrong: Values) -> bool:
    """Whether PyTorch, given these values in place of its own, ends with wrong outputs. It costs no build."""
    recorded, nodes = context.program.reader(sample), cuts.downstream(context.program, wrong)
    reached = {*wrong, *(node.name for node in nodes)}
    outputs = [name for name in context.program.graph.outputs if name in reached]
    try:
        got = context.carry_on(nodes, outputs, preferring(wrong, recorded))
    except Failed:
        return True
    return not all(gap.ok for gap in context.judge.gaps(context.cut(None), sample, got).values())


def only_rounds(context: Context, producers: Collection[str], consumer: Collection[str]) -> bool:
    """Whether lowering `consumer` together with `producers` adds no error of its own.

    That is so if the two give what PyTorch's consumer gives on the lowered producers' outputs, or what exact
    arithmetic gives: a fused kernel skips the rounding between its ops.
    """
    both, last = context.cut({*producers, *consumer}), context.cut(consumer)
    together, before = context.engine(both), context.engine(context.cut(producers))
    outputs = set(both.graph.outputs)

    def matches(expected: Values, got: Values, read: Reader) -> bool:
        if not outputs <= expected.keys():
            return False
        same = {name: expected[name].to(context.program.values[name].dtype) for name in outputs}
        rules = context.judge.allowing_for_sums(both, read, same)
        return all(compare(same[name], got[name], rules[name]).ok for name in same)

    try:
        for sample in range(len(context.program.samples)):
            recorded, read = context.program.reader(sample), context.judge.reader(both, sample)
            got, fed = (context.run_once(engine, sample, recorded) for engine in (together, before))
            carried = context.carry_on(last.graph.nodes, last.graph.outputs, preferring(fed, read))
            if not matches({**fed, **carried}, got, read) and not matches(
                context.judge.in_double(both, read), got, read
            ):
                return False
    except Failed:
        return False
    return True
