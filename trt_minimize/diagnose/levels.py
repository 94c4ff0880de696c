"""The same nodes at a finer grain: core ATen, then prims."""

import tempfile
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from trt_minimize.backends.base import InvalidCut
from trt_minimize.backends.generic import Eager
from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.graph.capture import capture
from trt_minimize.graph.functional import decompose, decompositions
from trt_minimize.graph.precision import Plan
from trt_minimize.graph.record import record
from trt_minimize.hooks import Hooks
from trt_minimize.judge.judge import Judge
from trt_minimize.outcome import Status
from trt_minimize.runtime.engine import Engine
from trt_minimize.search.problem import NodeSet
from trt_minimize.search.scan import scan
from trt_minimize.settings import LEVELS, PLAIN
from trt_minimize.trial.context import Context
from trt_minimize.trial.oracle import Trials


def refine(trials: Trials, nodes: NodeSet | None, level: str, breaks: bool) -> tuple[Trials, str]:
    """Trials for `nodes`, or the whole model, decomposed to `level`; and the finest level at which any op split.

    An op stays whole if the backend cannot run one of its pieces. When the fault hunted is one that `breaks` the
    build, a piece that breaks it is the very thing sought, and stays.
    """
    reached = "aten"
    for step in LEVELS[1 : LEVELS.index(level) + 1]:
        whole: set[str] = set()
        try:
            finer, parents = _decomposed(trials, nodes, step, whole)
        except Inconclusive:
            whole = _indivisible(trials, nodes, step)
            finer, parents = _decomposed(trials, nodes, step, whole)
        new = [at for at, unit in enumerate(finer.program.units) if unit[0] in parents]
        keep = {
            parents[finer.program.units[at][0]]
            for at, outcome in scan(new, finer.topology(), finer)
            if finer.program.units[at][0] not in finer.program.constants
            and (outcome.status in (Status.NOT_LOWERED, Status.UNKNOWN) or (outcome.status.broke and not breaks))
        }
        if keep:
            finer, parents = _decomposed(trials, nodes, step, whole | keep)
        trials, nodes, reached = finer, None, step if parents else reached
    return trials, reached


def _indivisible(trials: Trials, nodes: NodeSet | None, level: str) -> set[str]:
    """The ops that torch fails to decompose, found by trying one node of each."""
    program, found = trials.program, set()
    for op, unit in {program.nodes[program.units[at][0]].op: at for at in nodes or trials.everything}.items():
        try:
            _decomposed(trials, frozenset([unit]), level, keep=())
        except Inconclusive:
            found.add(op)
    return found


def _decomposed(
    trials: Trials, nodes: NodeSet | None, level: str, keep: Collection[str]
) -> tuple[Trials, dict[str, str]]:
    """The new trials, and for each new piece the op that it came from. The trace is checked by running it."""
    context, coarse = trials.context, replace(trials.program, precision=None)
    cut = context.cut(None if nodes is None else trials.names(nodes))
    engine = Engine(coarse, cut, Eager(), Plan(coarse), PLAIN, None)
    settings = replace(context.settings, profile={})
    samples = range(len(coarse.samples))
    try:
        source = engine.source(engine.inputs(coarse.reader(0)))
        model = capture(decompose(source.exported, decompositions(level, keep)), source.module.graph, settings)
        inputs = (engine.arguments(engine.inputs(coarse.reader(sample))) for sample in samples)
        bound = (dict(zip(model.graph.inputs, each, strict=True)) for each in inputs)
        folder = Path(tempfile.mkdtemp(dir=coarse.folder))
        fine = record(model, zip(coarse.samples, bound, strict=True), settings, folder)
    except Inconclusive:
        raise
    except (InvalidCut, InputError, RuntimeError, AssertionError, NotImplementedError, TypeError) as error:
        raise Inconclusive(f"torch cannot decompose this to {level}: {summarize(error, 200)}") from error

    judge = Judge(coarse, Plan(coarse), replace(settings, rtol=None, atol=None), Hooks(), None, lambda *_: {})
    for sample in samples:
        got = engine.named([fine.reader(sample)(name) for name in fine.graph.outputs])
        if not all(gap.ok for gap in judge.gaps(replace(cut, whole=True), sample, got).values()):
            raise Inconclusive(f"torch's own decomposition to {level} does not give PyTorch's result.")

    pieces = defaultdict(list)
    for name, origin in fine.origins.items():
        pieces[origin.name].append(name)
    origins, parents = dict(fine.origins), {}
    for parent in pieces.keys() & coarse.nodes.keys():
        op = coarse.nodes[parent].op
        for index, name in enumerate(pieces[parent]):
            origin = coarse.origins[parent]
            origins[name] = replace(origin, occurrence=origin.occurrence * len(pieces[parent]) + index)
            if fine.nodes[name].op != op:
                parents[name] = op
    return Trials(Context(replace(fine, origins=origins), settings, context.hooks), trials.pool), parents
