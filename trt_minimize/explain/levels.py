"""The same nodes at a finer grain: core ATen, then prims."""

import tempfile
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from trt_minimize.backends.generic import Eager
from trt_minimize.errors import Inconclusive, InputError, InvalidTrial, summarize
from trt_minimize.graph.capture import capture
from trt_minimize.graph.functional import decompose, decompositions
from trt_minimize.graph.precision import Dtypes
from trt_minimize.graph.program import Call
from trt_minimize.graph.record import record, store_weights
from trt_minimize.graph.shapes import Symbols
from trt_minimize.judge.judge import Criteria, judge
from trt_minimize.judge.recorded import Recording
from trt_minimize.outcome import Status
from trt_minimize.runtime.engine import Engine, Lowering
from trt_minimize.search.log import Asker, SearchLog
from trt_minimize.search.problem import NodeSet
from trt_minimize.search.scan import scan
from trt_minimize.settings import LEVELS, RULES
from trt_minimize.store.tensors import TensorStore
from trt_minimize.trial.oracles import DecomposedOracle, FunctionalOracle
from trt_minimize.trial.runner import Runner


def refine(oracle: FunctionalOracle, nodes: NodeSet | None, level: str, breaks: bool) -> tuple[FunctionalOracle, str]:
    """An oracle for `nodes`, or the whole model, decomposed to `level`; and the finest level at which any op split.

    An op stays whole if the backend cannot run one of its pieces. When the fault hunted is one that `breaks` the
    build, a piece that breaks it is the very thing sought, and stays.
    """
    reached = "aten"
    for step in LEVELS[1 : LEVELS.index(level) + 1]:
        whole: set[str] = set()
        try:
            finer, parents = _decomposed(oracle, nodes, step, whole)
        except Inconclusive:
            whole = _indivisible(oracle, nodes, step)
            finer, parents = _decomposed(oracle, nodes, step, whole)
        units, keep = finer.program.units, set()
        new = [at for at, unit in enumerate(units) if unit[0] in parents]
        for at, outcome in scan(new, Asker(finer, SearchLog(finer.topology()))):
            cannot_run = outcome.status in (Status.NOT_LOWERED, Status.UNKNOWN) or (outcome.status.broke and not breaks)
            if cannot_run and units[at][0] not in finer.program.constants:
                keep.add(parents[units[at][0]])
        if keep:
            finer, parents = _decomposed(oracle, nodes, step, whole | keep)
        oracle, nodes, reached = finer, None, step if parents else reached
    return oracle, reached


def _indivisible(oracle: FunctionalOracle, nodes: NodeSet | None, level: str) -> set[str]:
    """The ops that torch fails to decompose, found by trying one node of each."""
    program, found = oracle.program, set()
    for op, unit in {program.nodes[program.units[at][0]].op: at for at in nodes or oracle.everything}.items():
        try:
            _decomposed(oracle, frozenset([unit]), level, keep=())
        except Inconclusive:
            found.add(op)
    return found


def _decomposed(
    oracle: FunctionalOracle, nodes: NodeSet | None, level: str, keep: Collection[str]
) -> tuple[FunctionalOracle, dict[str, str]]:
    """The new oracle, and for each new piece the op that it came from. The trace is checked by running it."""
    context, coarse = oracle.context, replace(oracle.program, precision=None)
    cut = context.cut(None if nodes is None else oracle.names(nodes))
    engine = Engine(Lowering(coarse, Eager()), cut)
    settings = replace(context.settings, profile={}, metrics=context.settings.metrics if nodes is None else {})
    folder = Path(tempfile.mkdtemp(dir=coarse.folder))
    calls = list({call.values: call for call in coarse.calls}.values())

    def inputs_of(call: Call) -> dict[str, Any]:
        return dict(zip(model.graph.inputs, engine.arguments(engine.inputs(coarse.reader(call))), strict=True))

    try:
        source = engine.source(engine.inputs(coarse.reader(calls[0])))
        model = capture(decompose(source.exported, decompositions(level, keep)), source.module.graph, settings)
        model, symbols = store_weights(model, folder, coarse.device), Symbols(model, {})
        for call in calls:
            symbols.admit(call.sample, inputs_of(call))
        weights = TensorStore(folder / "weights", coarse.device).__getitem__
        fine = record(model, inputs_of, weights, symbols, coarse.calls, settings, folder)
    except Inconclusive:
        raise
    except (InvalidTrial, InputError, RuntimeError, AssertionError, NotImplementedError, TypeError) as error:
        raise Inconclusive(f"torch cannot decompose this to {level}: {summarize(error, 200)}") from error

    by_the_rule = replace(settings, rtol=None, atol=None, metrics={})
    recording, criteria = Recording(coarse, Dtypes(coarse), by_the_rule), Criteria(excuses=RULES)
    for call in calls:
        got = engine.named([fine.reader(call)(name) for name in fine.graph.outputs])
        reference = recording.reference(replace(cut, whole=True), call, got)
        if not all(gap.ok for gap in judge(reference, got, criteria, call.varied).values()):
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
    fine = replace(fine, origins=origins, cut_calls=coarse.cut_calls)
    fine = fine.with_stored(call for call in fine.calls if call.values in coarse.stored)
    finer = replace(context, settings=settings, functional=fine, searched=fine, is_whole_model=False)
    runner = Runner(finer, oracle.runner.pool, oracle.runner.log)
    return DecomposedOracle(runner, runner), parents
