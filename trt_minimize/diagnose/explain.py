"""The stage of compilation at which a fault enters, and the primitive inside the op that carries it."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

import torch

from trt_minimize.diagnose.faults import Case, Fault
from trt_minimize.diagnose.levels import refine
from trt_minimize.errors import Inconclusive
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Descent, Stage
from trt_minimize.report.wording import short_op
from trt_minimize.search.auto import Search
from trt_minimize.search.problem import Progress
from trt_minimize.settings import Variant
from trt_minimize.trial import probes
from trt_minimize.trial.context import Context, Failed, lowered_side


@dataclass(frozen=True)
class _Cause:
    """The fields of `Culprit` that say where its fault enters."""

    stage: Stage
    explanation: str
    lowering_pass: str | None = None
    value_range: list[float] | None = None


def find_conditions(case: Case) -> None:
    """Whether each culprit needs the dynamic build, or the CUDA graph, to fail. Every hunt that has one asks."""
    program, trials = case.program, case.trials
    asked = []
    for culprit, finding in zip(case.report.culprits, case.findings, strict=True):
        if not finding.drift:
            static = program.is_dynamic and trials.probe(finding.witness, variant=Variant(static=True))
            plain = case.settings.cuda_graphs and trials.probe(finding.witness, variant=Variant(uncaptured=True))
            asked.append((culprit, static, plain))
    for culprit, static, plain in asked:
        if static:
            culprit.needs_dynamic = static.result().status.right
        if plain and plain.result().status.right:
            how = "stale on replay" if culprit.kind == "wrong_value" else "not capturable"
            culprit.stage, culprit.explanation = "cuda_graph", f"It is right without a CUDA graph, and {how}."


def explain(case: Case) -> None:
    for fault in case.faults():
        if fault.culprits[0].stage is None:
            cause = _find_cause(case, fault)
            for culprit in fault.culprits:
                for field in fields(cause):
                    setattr(culprit, field.name, getattr(cause, field.name))
        descent = None if fault.first.drift else _descend(case, fault)
        for culprit in fault.culprits:
            culprit.descent = descent


def _find_cause(case: Case, fault: Fault) -> _Cause:
    trials, finding = case.trials, fault.first
    names = trials.names(finding.witness)
    # Drift shows only at the model's outputs.
    tried = None if finding.drift else names
    if case.program.precision and trials.submit(probes.probe, tried, Variant(eager=True)).result().status.failed:
        return _precision(case, names, fault.sample)
    other = case.traits.other_runtime
    switched = other and trials.submit(probes.probe, tried, Variant(options=(other,)))
    rewrite = trials.submit(_first_wrong_rewrite, tried, fault.sample, finding.outcome.status.broke).result()
    if isinstance(rewrite, _Cause):
        return rewrite
    if switched and switched.result().status is Status.MATCH:
        return _Cause("runtime", f"Only the {case.traits.environment['runtime']} runtime gets it wrong.")
    if finding.outcome.status.broke:
        return _Cause("engine", f"The backend cannot build or run it: {finding.outcome.message}")
    return _Cause("engine", "The graph is still right when code generation starts; what is built from it is not.")


def _precision(case: Case, names: Collection[str], sample: int) -> _Cause:
    program, precision = case.program, case.settings.precision
    assert program.precision
    limits, read = torch.finfo(program.precision), program.reader(sample)
    near = (each for name in program.nodes if name in names for each in (*program.nodes[name].operands, name))
    for name in near:
        if name in program.values and not program.values[name].holdable:
            size = read(name).double().abs()
            size = size[size.isfinite() & (size > 0)]
            low, high = float(size.min()), float(size.max())
            lost = f"overflows above {limits.max:.5g}"
            if high <= limits.max:
                lost = f"loses digits below {limits.tiny:.2g} and vanishes below {limits.tiny * limits.eps:.2g}"
            text = f"PyTorch itself fails in {precision}, which {lost}: {name} ranges from {low:.3g} to {high:.3g}."
            return _Cause("precision", text, value_range=[low, high])
    return _Cause("precision", f"PyTorch itself fails in {precision}, although every value between nodes is in range.")


def _first_wrong_rewrite(context: Context, names: Collection[str] | None, sample: int, breaks: bool) -> _Cause | None:
    """In a worker: the step after which the graph stays wrong in PyTorch. An exception counts if the fault `breaks`."""
    engine = context.engine(context.cut(names))
    inputs = engine.inputs(context.program.reader(sample))
    cause = None
    for rewrite in context.backend.rewrites(engine.source(inputs)):
        step = f"the lowering pass {rewrite.name}" if rewrite.name else "the backend's decompositions"
        stage: Any = rewrite.stage
        module = None
        try:
            with lowered_side():
                module = rewrite.apply()
                got = engine.named(module(*(tensor.clone() for tensor in engine.arguments(inputs))))
                context.synchronize()
        except Failed as failed:
            if breaks:
                cause = cause or _Cause(stage, f"The graph breaks in {step}: {failed.outcome.message}", rewrite.name)
            if module is None:
                break
        else:
            right = all(gap.ok for gap in context.judge.gaps(engine.cut, sample, got).values())
            text = f"After {step}, the graph is already wrong when PyTorch runs it."
            cause = None if right else cause or _Cause(stage, text, rewrite.name)
    return cause


def _descend(case: Case, fault: Fault) -> Descent:
    """Hunt inside the culprit, at the finest grain that the backend can run."""
    level: Any
    try:
        fine, level = refine(case.trials, fault.first.witness, "prims", fault.first.outcome.status.broke)
    except Inconclusive as reason:
        return Descent("aten", "unknown", detail=str(reason))
    if level == "aten":
        return Descent(level, "indivisible", detail="It has no smaller pieces that the backend can run.")
    grain = "core ATen" if level == "core" else level
    search = Search(fine.topology(), fine, sorted(fine.everything), Progress())
    search.auto()
    whole = search.found.whole or Outcome(Status.UNKNOWN)
    if whole.status is Status.MATCH:
        return Descent(level, "decomposed_form_is_right", detail=f"Decomposed to {grain}, it is right.")
    guilty = fine.program.listed(name for finding in search.found.culprits for name in fine.names(finding.nodes))
    if ops := list(dict.fromkeys(fine.program.nodes[name].op for name in guilty)):
        return Descent(
            level, "primitive", ops, f"Decomposed to {grain}, the fault is in {', '.join(map(short_op, ops))}."
        )
    return Descent(level, "unknown", detail=f"Decomposed to {grain}, no piece could be blamed.")
