"""The cheapest change that makes the whole model match.

Remedies are tried on each fault alone, which is quick. Only a combination that has then run as the whole model, and
matched, is offered.
"""

import itertools
import pprint
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from trt_minimize.diagnose.assess import Assessment, Latency, assess, unfixed_latency
from trt_minimize.diagnose.faults import Fault, Inquiry
from trt_minimize.diagnose.onnx_nodes import start_exclusions
from trt_minimize.diagnose.recipes import in_fp32, modules_of, start_recipe
from trt_minimize.graph.functional import decompositions
from trt_minimize.graph.ir import GETITEM, op_name
from trt_minimize.graph.precision import Dtypes
from trt_minimize.graph.program import Call, Program
from trt_minimize.outcome import TRIES, Status, merge_tries
from trt_minimize.report.model import Changes, Fix, error_of
from trt_minimize.report.wording import folded, in_one_line, modules_in_words, plural, short_op
from trt_minimize.runtime.hybrid import variant_of
from trt_minimize.search.evidence import nodes_of
from trt_minimize.settings import APPLIED
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.oracles import GraphOracle

_PLANS = (0, 0.2, 0.5, 1)  # from the culprit's own nodes to all of them, on a log scale
_MOST_OF_LIMIT = 0.8  # a plan should leave room for samples that the hunt has not seen
Curve = list[list[float]]  # the share of the nodes in fp32 and the model's error, for each build that was tried


def find_fix(inquiry: Inquiry) -> Fix:
    report, first = inquiry.report, inquiry.searches[0]
    unfixed = first.oracle.verdict.submit(unfixed_latency) if report.error else None
    curve: Curve = [[0.0, report.error.value]] if report.error and report.error.value is not None else []
    ladders = [
        [each for each in _remedies(inquiry, fault, curve) if _can_ship(inquiry, each)] for fault in inquiry.faults()
    ]
    for fault in (fault for fault, ladder in zip(inquiry.faults(), ladders, strict=True) if not ladder):
        return Fix(False, no_remedy(fault.entry.nodes[0].name), Changes())
    # What the last resort costs. Excluding an op by name must not cost more.
    most = {*report.coverage.in_pytorch, *(node.aten_name for each in report.culprits for node in each.nodes)}
    ladders = ladders or [[Changes(original=True)]]  # no node is at fault, and our own copy of the graph is right
    rungs = max(map(len, ladders))
    plans = [_plan(inquiry, [ladder[min(rung, len(ladder) - 1)] for ladder in ladders]) for rung in range(rungs)]
    answers = [oracle.submit(assess, changes) for changes, oracle in plans]
    for rung, ((changes, oracle), answer) in enumerate(zip(plans, answers, strict=True)):
        if answer.done() and not isinstance(answer.result(), Assessment):
            continue
        recipe, excluded = start_recipe(inquiry, changes), start_exclusions(inquiry, changes)
        result = answer.result()
        changes = replace(changes, following_casts=sorted(oracle.program.follows))
        if isinstance(result, Assessment) and (len(result.in_pytorch) <= len(most) or rung == rungs - 1):
            for later in answers:
                later.cancel()
            before = timed if isinstance(timed := unfixed and unfixed.result(), Latency) else None
            return Fix(
                verified=True,
                description=_describe(changes, inquiry, oracle.program),
                changes=changes,
                code=_code(inquiry, changes, oracle.program.digest),
                recipe=recipe(),
                graph=oracle.program.digest,
                error_before=report.error,
                error_after=error_of(result.outcome.gap),
                lowered_share=1 - len(result.in_pytorch) / len(oracle.program.listed(oracle.program.nodes)),
                fp32_share=len(changes.fp32_nodes) / len(oracle.program.listed(oracle.program.nodes)),
                samples_searched=len(report.samples),
                tried_in_fp32=sorted(curve) if len(curve) > 1 else [],
                latency_ms=result.latency.ms if result.latency else None,
                unfixed_latency_ms=before.ms if before else None,
                latency_is_steady=all(each and each.is_steady for each in (before, result.latency)),
                nodes_to_exclude=excluded(),
            )
    even = "" if inquiry.settings.compiler.exports else ", even with the culprits in PyTorch"
    return Fix(False, f"the model did not match with any change tried{even}.", Changes())


def _plan(inquiry: Inquiry, remedies: Sequence[Changes]) -> tuple[Changes, GraphOracle]:
    """One remedy for each fault, as changes of the graph that can hold them all."""
    changes, first, last = _merged(remedies), inquiry.searches[0], inquiry.searches[-1].oracle
    if changes.original_nodes:
        return Changes(original_nodes=changes.original_nodes + last.program.listed(last.names(last.given))), last
    if changes.pytorch_nodes:
        changes.pytorch_nodes += first.oracle.program.listed(first.oracle.names(nodes_of(first.findings.obstacles)))
    return changes, first.oracle


def no_remedy(node: str) -> str:
    return (
        f"an ONNX graph cannot leave {node} to PyTorch, and no change tried cures it. Write that line in another way."
    )


def _can_ship(inquiry: Inquiry, changes: Changes) -> bool:
    needs_pytorch = changes.pytorch_nodes or changes.original_nodes or changes.functional
    return not (needs_pytorch and inquiry.settings.compiler.exports)


def _remedies(inquiry: Inquiry, fault: Fault, curve: Curve) -> Iterator[Changes]:
    """What cures this fault, cheapest first: all nodes lowered and code unchanged, down to nodes left in PyTorch."""
    oracle, program, first = fault.oracle, fault.oracle.program, fault.first
    names = program.listed(oracle.names(fault.nodes))
    if first.source == "quantization":
        yield Changes(unquantized_nodes=[name for name in names if program.nodes[name].quantizes])
        return
    if program.original:
        if oracle is not inquiry.searches[0].oracle:
            yield Changes(functional=True)
        yield Changes(original_nodes=names)
        return
    plan = Dtypes(program)
    touched = (each for name in names for each in (name, *program.nodes[name].operands))
    is_narrow = any(plan.dtype(each) in (torch.float16, torch.bfloat16) for each in touched)
    remedies = (
        each for each in inquiry.traits.remedies if not first.drift or each[0] in inquiry.traits.rounding_remedies
    )
    candidates = [Changes(options={name: value}) for name, value in remedies]
    if option := inquiry.traits.fp32_option:
        patterns = {f"{re.escape(path)}$" for path in modules_of(program, names)}
        candidates.insert(0, Changes(options={option: sorted(patterns)}))
    if first.drift:
        # Only the whole model shows drift. If it is the only fault, the next remedies are built beside the plans.
        for each in (*candidates, Changes(pytorch_nodes=names)) if len(inquiry.suspects) == 1 else ():
            oracle.submit(assess, each)
        if is_narrow and (fewest := _fewest_in_fp32(inquiry, fault, curve)):
            yield fewest
        yield from candidates
    else:
        splittable = set(map(op_name, decompositions("prims")))
        if ops := sorted(splittable.intersection(program.nodes[name].op for name in names)):
            candidates.append(Changes(decompose=ops))
        if is_narrow:
            candidates.append(Changes(fp32_nodes=program.listed(in_fp32(program, oracle.names(fault.nodes)))))
        tries = 1
        if first.outcome.rate:  # any change would cure it in some build
            candidates, tries = [Changes(options={name: value}) for name, value in inquiry.traits.for_races], 2 * TRIES
        variants = [variant_of(program, each) for each in candidates]
        answers = [oracle.probe(first.witness, 0, variant) for variant in variants]
        option = inquiry.traits.exclusion_option
        seen = option and oracle.submit(_ops_after_rewrites, oracle.names(first.nodes), fault.call)
        for changes, variant, answer in zip(candidates, variants, answers, strict=True):
            again = range(tries) if answer.result().status is Status.MATCH else range(1)
            outcome = merge_tries(
                [each.result() for each in [oracle.probe(first.witness, at, variant) for at in again]]
            )
            if outcome.status is Status.MATCH and outcome.left <= first.outcome.left:
                yield changes
        if option and seen and isinstance(excluded := seen.result(), list) and excluded:
            changes = Changes(options={option: excluded})
            if oracle.probe(first.witness, variant=variant_of(program, changes)).result().status.right:
                yield changes
    yield Changes(pytorch_nodes=names)


def _fewest_in_fp32(inquiry: Inquiry, fault: Fault, curve: Curve) -> Changes | None:
    """The culprit's own nodes if they are enough, or else more, in the order in which their rounding matters.

    All the plans are built side by side, so the search takes the time of one build.
    """
    oracle, program = fault.oracle, fault.oracle.program
    others = oracle.names(nodes_of(each for its, each in inquiry.suspects if its is oracle and not each.drift))
    ranked = list(
        dict.fromkeys([*sorted(fault.nodes), *inquiry.searches[0].evidence.ranking, *sorted(oracle.everything)])
    )
    growth = len(ranked) / len(fault.nodes)
    lengths = sorted({round(len(fault.nodes) * growth**share) for share in _PLANS})
    options = {name: value for name, value in inquiry.traits.remedies if name in inquiry.traits.for_fp32}
    chosen = (in_fp32(program, oracle.names(frozenset(ranked[:length]))) for length in lengths)
    plans = [Changes(options, fp32_nodes=program.listed(others | names)) for names in dict.fromkeys(chosen)]
    answers, matching = [oracle.submit(assess, plan) for plan in plans], []
    for plan, answer in zip(plans, answers, strict=True):
        outcome = result.outcome if isinstance(result := answer.result(), Assessment) else result
        if outcome.gap and outcome.gap.value is not None:
            curve.append([len(plan.fp32_nodes) / len(program.listed(program.nodes)), outcome.gap.value])
        if isinstance(result, Assessment):
            matching.append(replace(plan, fp32_nodes=[name for name in plan.fp32_nodes if name not in others]))
            if not outcome.gap or outcome.gap.severity[1] <= _MOST_OF_LIMIT:
                for later in answers:
                    later.cancel()
                return matching[-1]
    return matching[0] if matching else None


def _merged(remedies: Sequence[Changes]) -> Changes:
    merged = Changes()
    for remedy in remedies:
        for key, value in remedy.options.items():
            merged.options[key] = sorted({*merged.options.get(key, ()), *value}) if isinstance(value, list) else value
        merged.decompose += (op for op in remedy.decompose if op not in merged.decompose)
        merged.fp32_nodes += remedy.fp32_nodes
        merged.unquantized_nodes += remedy.unquantized_nodes
        merged.pytorch_nodes += remedy.pytorch_nodes
        merged.original_nodes += remedy.original_nodes
        merged.functional |= remedy.functional
        merged.original |= remedy.original
    return merged


def options_in_words(options: Mapping[str, Any]) -> list[str]:
    return [f"compile with {key}={value!r}" for key, value in options.items()]


def _describe(changes: Changes, inquiry: Inquiry, program: Program) -> str:
    parts = options_in_words(changes.options)
    if changes.decompose:
        parts.append(f"decompose {', '.join(map(short_op, changes.decompose))}")
    if changes.unquantized_nodes:
        layers = (path.rpartition(".")[0] for path in modules_of(program, changes.unquantized_nodes))
        listed = in_one_line(layers) or ", ".join(changes.unquantized_nodes)
        parts.append(f"leave {listed} unquantized")
    if changes.original:
        parts.append("compile a copy of the exported graph that holds each tensor once")
    if changes.functional:
        stages = {culprit.stage for culprit in inquiry.report.culprits}
        parts.append("compile the model in functional form")
        if "state" in stages:
            parts.append("let PyTorch make its writes")
        if "input" in stages:
            parts.append("pass contiguous inputs")
    for names, where in ((changes.fp32_nodes, "fp32"), (changes.pytorch_nodes + changes.original_nodes, "PyTorch")):
        if names:
            parts.append(f"keep {_where(program, names)} in {where}")
    return ", and ".join(parts)


def _where(program: Program, names: Sequence[str]) -> str:
    """The outermost modules that hold only these nodes, and then the other nodes, by name if they are few."""
    computing = [name for name in names if not program.nodes[name].only_moves]
    counted = (name for name in program.listed(program.nodes) if not (computing and program.nodes[name].only_moves))
    names, paths = computing or names, {name: program.origins[name].module for name in counted}

    def enclosing(path: str) -> list[str]:
        return list(itertools.accumulate(path.split("."), "{}.{}".format)) if path else []

    mixed = {module for name, path in paths.items() if name not in names for module in enclosing(path)}
    whole = {name: next((each for each in enclosing(paths[name]) if each not in mixed), "") for name in names}
    rest = [name for name, module in whole.items() if not module]
    inside = folded([paths[name] for name in rest]).replace("\n", ", ")
    others = ", ".join(rest) if len(rest) <= 4 else plural(len(rest), "node") + (inside and f" of {inside}")
    return " and ".join(filter(None, [modules_in_words(list(whole.values())), others]))


def _code(inquiry: Inquiry, changes: Changes, graph: str) -> str:
    model = repr(inquiry.model_path) if inquiry.model_path else "model"
    paths = inquiry.input_paths
    inputs = repr(paths if len(paths) > 1 else paths[0]) if paths else "None" if inquiry.model_path else "inputs"
    return apply_code(inquiry.report.settings, changes, graph, model, inputs)


def apply_code(stored: Mapping[str, Any], changes: Changes, graph: str, model: str, inputs: str) -> str:
    """The call of `apply_fix`. `model` and `inputs` are code."""
    settings = {key: value for key, value in stored.items() if key in APPLIED}
    made = {key: value for key, value in asdict(changes).items() if value}
    fix = pprint.pformat(
        {"settings": settings, "fix": {"changes": made, "graph": graph}}, width=100, compact=True, sort_dicts=False
    )
    arguments = textwrap.indent(",\n".join((model, inputs, fix)), "    ")
    return f"import trt_minimize\n\nfixed = trt_minimize.apply_fix(\n{arguments},\n)"


def _ops_after_rewrites(context: Context, nodes: frozenset[str], call: Call) -> list[str]:
    """The ops that these nodes have become by the time the backend decides what to leave to PyTorch."""
    engine = context.engine(context.cut(nodes))
    with suppress(Failed), context.lowered_side():
        source = engine.source(engine.inputs(context.program.reader(call)))
        module = [source.module, *(rewrite.apply() for rewrite in context.backend.rewrites(source))][-1]
        ops = {op_name(node.target) for node in module.graph.nodes if node.op == "call_function"}
        return sorted(f"torch.ops.{op}" for op in ops - {GETITEM} if ":" not in op)
    return []
