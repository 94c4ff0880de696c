"""The stage of compilation at which a fault enters, and the primitive inside the op that carries it."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Any

import torch

from trt_minimize.backends.base import Exporter
from trt_minimize.diagnose.faults import Facts, Fault, Inquiry
from trt_minimize.errors import Inconclusive
from trt_minimize.explain.levels import refine
from trt_minimize.graph.program import Call
from trt_minimize.outcome import Status
from trt_minimize.report.model import Descent, Stage
from trt_minimize.report.wording import short_op
from trt_minimize.search.driver import Search
from trt_minimize.search.problem import Progress
from trt_minimize.settings import Variant
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.oracles import FunctionalOracle
from trt_minimize.trial.probes import probe


@dataclass(frozen=True)
class _Origin:
    """The fields of `Culprit` that say where its fault enters."""

    stage: Stage
    explanation: str
    lowering_pass: str | None = None
    value_range: list[float] | None = None


def find_stages(inquiry: Inquiry) -> Facts:
    facts: Facts = {}
    for fault in (each for each in inquiry.faults() if each.entry.kind != "quantization"):  # those come explained
        cause = asdict(_find_cause(inquiry, fault)) if fault.entry.stage is None else {}
        oracle = fault.oracle if isinstance(fault.oracle, FunctionalOracle) and not fault.first.drift else None
        facts |= fault.facts(**cause, descent=oracle and _descend(oracle, fault))
    return facts


def _find_cause(inquiry: Inquiry, fault: Fault) -> _Origin:
    oracle, broke = fault.oracle, fault.first.outcome.status.broke
    names = oracle.names(fault.first.witness)
    tried = None if fault.first.drift else names  # drift shows only at the model's outputs
    if not oracle.program.original:
        in_pytorch = oracle.program.precision and oracle.submit(probe, tried, Variant(eager=True), lowers=tried)
        if in_pytorch and in_pytorch.result().status.failed:
            return _precision(fault, names, str(inquiry.settings.precision))
        exported = inquiry.settings.compiler.exports and tried and oracle.submit(_stage_of_export, tried, fault.call)
        if exported and isinstance(cause := exported.result(), _Origin):
            return cause
        other = inquiry.traits.other_runtime
        switched = other and oracle.submit(probe, tried, Variant(options=(other,)), lowers=tried)
        if isinstance(rewrite := oracle.submit(_rewrites, tried, fault.call, broke).result(), _Origin):
            return rewrite
        if switched and switched.result().status is Status.MATCH:
            return _Origin("runtime", f"Only the {inquiry.traits.environment['runtime']} runtime gets it wrong.")
    if broke:
        return _Origin("engine", "The backend cannot build or run this op.")
    return _Origin(
        "engine", "The graph that the backend is given is right, so the fault is in the code that it runs for it."
    )


def _precision(fault: Fault, names: Collection[str], precision: str) -> _Origin:
    program = fault.oracle.program
    assert program.precision
    limits, read = torch.finfo(program.precision), program.reader(fault.call)
    near = (each for name in program.nodes if name in names for each in (*program.nodes[name].operands, name))
    for name in near:
        if name in program.values and not program.values[name].representable:
            size = read(name).double().abs()
            size = size[size.isfinite() & (size > 0)]
            low, high = float(size.min()), float(size.max())
            lost = f"overflows above {limits.max:.5g}"
            if high <= limits.max:
                lost = f"loses digits below {limits.tiny:.2g} and vanishes below {limits.tiny * limits.eps:.2g}"
            text = f"PyTorch itself fails in {precision}, which {lost}: {name} ranges from {low:.3g} to {high:.3g}."
            return _Origin("precision", text, value_range=[low, high])
    return _Origin("precision", f"PyTorch itself fails in {precision}, although every value between nodes is in range.")


def _rewrites(context: Context, nodes: frozenset[str] | None, call: Call, breaks: bool) -> _Origin | None:
    """Finds the step of the backend after which the graph stays wrong in PyTorch, or if the fault `breaks`, raises."""
    engine = context.engine(context.cut(nodes))
    inputs = engine.inputs(context.program.reader(call))
    cause = None
    for rewrite in context.backend.rewrites(engine.source(inputs)):
        step = f"the lowering pass {rewrite.name}" if rewrite.name else "the backend's decompositions"
        stage: Any = rewrite.stage
        module = None
        try:
            with context.lowered_side():
                module = rewrite.apply()
                got = engine.named(module(*(tensor.clone() for tensor in engine.arguments(inputs))))
        except Failed:
            if breaks:
                cause = cause or _Origin(stage, f"The graph breaks in {step}.", rewrite.name)
            if module is None:
                break
        else:
            right = all(gap.ok for gap in context.gaps(engine.cut, call, got).values())
            text = f"After {step}, the graph is already wrong when PyTorch runs it."
            cause = None if right else cause or _Origin(stage, text, rewrite.name)
    return cause


def _stage_of_export(context: Context, nodes: frozenset[str], call: Call) -> _Origin:
    engine = context.engine(context.cut(nodes))
    inputs = engine.inputs(context.program.reader(call))

    def is_right(model: Callable[..., Any]) -> bool:
        got = engine.named([x.to(context.case.device) for x in model(*engine.arguments(inputs))])
        return all(gap.ok for gap in context.gaps(engine.cut, call, got).values())

    assert isinstance(context.backend, Exporter)
    return _Origin(*context.backend.stage_at_fault(engine.source(inputs), is_right))


def _descend(oracle: FunctionalOracle, fault: Fault) -> Descent:
    """Hunt inside the culprit, at the finest grain that the backend can run."""
    level: Any
    try:
        fine, level = refine(oracle, fault.first.witness, "prims", fault.first.outcome.status.broke)
    except Inconclusive as reason:
        return Descent("aten", "unknown", detail=str(reason))
    if level == "aten":
        return Descent(level, "indivisible", detail="It has no smaller pieces that the backend can run.")
    grain = "core ATen" if level == "core" else level
    search = Search(fine.topology(), fine, sorted(fine.everything), Progress())
    search.auto()
    found = search.findings()
    if found.whole and found.whole.status is Status.MATCH:
        detail = (
            f"Workaround: this op works when it is decomposed to {grain}, so the fault is in how the "
            "backend converts the whole op."
        )
        return Descent(level, "decomposed_form_is_right", detail=detail)
    guilty = fine.program.listed(name for suspect in found.culprits for name in fine.names(suspect.nodes))
    if ops := list(dict.fromkeys(fine.program.nodes[name].op for name in guilty)):
        where = f"is in {short_op(ops[0])}" if len(ops) == 1 else f"shows in {', '.join(map(short_op, ops))} together"
        return Descent(level, "primitive", ops, f"The op is made of smaller ones, and the fault {where}.")
    return Descent(level, "unknown", detail=f"The op was decomposed to {grain}, and no piece of it could be blamed.")
