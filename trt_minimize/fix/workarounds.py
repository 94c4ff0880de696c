"""The changes that may fix one fault. Most are first tried on that fault alone, which is quick."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from trt_minimize.diagnose.faults import Fault, Inquiry
from trt_minimize.fix.assess import Assessment, assess
from trt_minimize.fix.recipes import in_fp32, modules_of
from trt_minimize.graph.functional import decompositions
from trt_minimize.graph.ir import GETITEM, op_name
from trt_minimize.graph.precision import Dtypes
from trt_minimize.graph.program import Call
from trt_minimize.outcome import TRIES, Status, merge_tries
from trt_minimize.report.model import Changes
from trt_minimize.runtime.hybrid import variant_of
from trt_minimize.search.log import nodes_of
from trt_minimize.search.planner import Planner
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.quantization import QuantizationOracle

_WIDER_PLANS = 5

Curve = list[list[float]]  # the share of the nodes in fp32 and the model's error, for each build that was tried


def workarounds_for(inquiry: Inquiry, fault: Fault, curve: Curve) -> Iterator[Changes]:
    """What fixes this fault, cheapest first: all nodes lowered and code unchanged, down to nodes left in PyTorch."""
    oracle, program, first, names = fault.oracle, fault.oracle.program, fault.first, fault.names
    if isinstance(oracle, QuantizationOracle):
        for plan in _planner(inquiry, fault).plans() if first.drift and program.spared else [tuple(fault.nodes)]:
            chosen = program.listed(oracle.names(frozenset(plan)))
            yield Changes(unquantized_nodes=[name for name in chosen if program.nodes[name].quantizes])
        return
    if program.original:
        if oracle is not inquiry.searches[0].oracle:
            yield Changes(functional=True)
        yield Changes(original_nodes=names)
        return
    if first.drift:
        yield from _against_drift(inquiry, fault, curve)
    elif first.outcome.rate:  # any other change would fix it in some build
        yield from _that_fix_it(fault, [Changes(options=dict([each])) for each in inquiry.traits.for_races], 2 * TRIES)
        yield from _excluding_its_ops(inquiry, fault)
    else:
        yield from _that_fix_it(fault, _candidates(inquiry, fault), tries=1)
        yield from _excluding_its_ops(inquiry, fault)
    yield Changes(pytorch_nodes=names)


def _against_drift(inquiry: Inquiry, fault: Fault, curve: Curve) -> Iterator[Changes]:
    """Only the whole model shows drift. If it is the only fault, the next workarounds are built beside the plans."""
    candidates = _options(inquiry, fault, inquiry.traits.rounding_workarounds)
    for each in (*candidates, Changes(pytorch_nodes=fault.names)) if len(inquiry.suspects) == 1 else ():
        fault.oracle.submit(assess, each)
    if _is_in_low_precision(fault):
        yield from _fewest_in_fp32(inquiry, fault, curve)
    yield from candidates


def _candidates(inquiry: Inquiry, fault: Fault) -> list[Changes]:
    program, candidates = fault.oracle.program, _options(inquiry, fault, dict(inquiry.traits.workarounds))
    splittable = set(map(op_name, decompositions("prims")))
    if ops := sorted(splittable.intersection(program.nodes[name].op for name in fault.names)):
        candidates.append(Changes(decompose=ops))
    if _is_in_low_precision(fault):
        candidates.append(Changes(fp32_nodes=program.listed(in_fp32(program, fault.oracle.names(fault.nodes)))))
    return candidates


def _options(inquiry: Inquiry, fault: Fault, names: Collection[str]) -> list[Changes]:
    """The one that keeps its modules out of the backend's autocast, and the backend's workarounds of these `names`."""
    candidates = [Changes(options={name: value}) for name, value in inquiry.traits.workarounds if name in names]
    if option := inquiry.traits.fp32_option:
        patterns = {f"{re.escape(path)}$" for path in modules_of(fault.oracle.program, fault.names)}
        candidates.insert(0, Changes(options={option: sorted(patterns)}))
    return candidates


def _is_in_low_precision(fault: Fault) -> bool:
    plan = Dtypes(program := fault.oracle.program)
    touched = (each for name in fault.names for each in (name, *program.nodes[name].operands))
    return any(plan.dtype(each) in (torch.float16, torch.bfloat16) for each in touched)


def _that_fix_it(fault: Fault, candidates: Sequence[Changes], tries: int) -> Iterator[Changes]:
    """Those with which the fault's nodes are right in so many builds, and no more of them are left to PyTorch."""
    oracle, first = fault.oracle, fault.first
    variants = [variant_of(oracle.program, each) for each in candidates]
    answers = [oracle.probe(first.witness, 0, variant) for variant in variants]
    for changes, variant, answer in zip(candidates, variants, answers, strict=True):
        again = range(tries if answer.result().status is Status.MATCH else 1)
        outcome = merge_tries([each.result() for each in [oracle.probe(first.witness, at, variant) for at in again]])
        if outcome.status is Status.MATCH and outcome.left <= first.outcome.left:
            yield changes


def _excluding_its_ops(inquiry: Inquiry, fault: Fault) -> Iterator[Changes]:
    oracle, first, option = fault.oracle, fault.first, inquiry.traits.exclusion_option
    ops = option and oracle.submit(_ops_after_rewrites, oracle.names(first.nodes), fault.call).result()
    if option and ops and isinstance(ops, list):
        changes = Changes(options={option: ops})
        if oracle.probe(first.witness, variant=variant_of(oracle.program, changes)).result().status.right:
            yield changes


def _planner(inquiry: Inquiry, fault: Fault) -> Planner[int]:
    """Its ladder begins with the culprit's own nodes, and adds the others in the order in which they matter."""
    others = [] if fault.first.source == "quantization" else sorted(fault.oracle.everything)
    ranking = next(each.evidence.ranking for each in inquiry.searches if each.oracle is fault.oracle)
    ranked = tuple(dict.fromkeys([*sorted(fault.nodes), *ranking, *others]))
    return Planner([ranked[:length] for length in range(len(fault.nodes), len(ranked) + 1)], None, _WIDER_PLANS)


def _fewest_in_fp32(inquiry: Inquiry, fault: Fault, curve: Curve) -> list[Changes]:
    """The smallest plan that leaves room for other samples, or else one that just holds.

    All the plans are built side by side, so the search takes the time of one build. If samples are held out, the wider
    plans follow, for the case that it misses on those.
    """
    oracle, program = fault.oracle, fault.oracle.program
    others = oracle.names(nodes_of(each for its, each in inquiry.suspects if its is oracle and not each.drift))
    options = {name: value for name, value in inquiry.traits.workarounds if name in inquiry.traits.for_fp32}
    chosen = (in_fp32(program, oracle.names(frozenset(plan))) for plan in _planner(inquiry, fault).plans())
    plans = [Changes(options, fp32_nodes=program.listed(others | names)) for names in dict.fromkeys(chosen)]
    answers = [oracle.submit(assess, plan) for plan in plans]

    with_room, just_holding = list[Changes](), list[Changes]()
    for plan, answer in zip(plans, answers, strict=True):
        outcome = result.outcome if isinstance(result := answer.result(), Assessment) else result
        if outcome.gap and outcome.gap.value is not None:
            curve.append([len(plan.fp32_nodes) / len(program.listed(program.nodes)), outcome.gap.value])
        if outcome.holds_when_searched if program.spared else outcome.status.right:
            own = replace(plan, fp32_nodes=[name for name in plan.fp32_nodes if name not in others])
            (with_room if outcome.has_room else just_holding).append(own)
        if with_room and not program.spared:
            break
    for later in answers:
        later.cancel()
    return with_room or just_holding[: None if program.spared else 1]


def _ops_after_rewrites(context: Context, nodes: frozenset[str], call: Call) -> list[str]:
    """The ops that these nodes have become by the time the backend decides what to leave to PyTorch."""
    engine = context.engine(context.cut(nodes))
    with suppress(Failed), context.lowered_side():
        source = engine.source(engine.inputs(context.program.reader(call)))
        module = [source.module, *(rewrite.apply() for rewrite in context.backend.rewrites(source))][-1]
        ops = {op_name(node.target) for node in module.graph.nodes if node.op == "call_function"}
        return sorted(f"torch.ops.{op}" for op in ops - {GETITEM} if ":" not in op)
    return []
