"""Fixes of an exported model: one workaround for each fault, built together as the whole model."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.diagnose.onnx_nodes import start_exclusions
from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix.assess import Assessment, assess, changed_model
from trt_minimize.fix.candidate import Candidate, Candidates
from trt_minimize.fix.recipes import modules_of, start_recipe
from trt_minimize.fix.workarounds import Curve, workarounds_for
from trt_minimize.graph.program import Program
from trt_minimize.report.model import Changes
from trt_minimize.report.wording import folded, modules_in_words, options_in_words, plural, short_op
from trt_minimize.search.log import nodes_of
from trt_minimize.trial.oracles import GraphOracle
from trt_minimize.trial.timing import Timed
from trt_minimize.verdict.decide import decide


def candidates(inquiry: Inquiry, investigation: Investigation) -> Candidates:
    """The first workaround of each fault, then the second of each, and so on. All are built side by side."""
    failure = decide(investigation.evidence).outcome
    gap = failure.gap if failure else None
    curve: Curve = [[0.0, gap.value]] if gap and gap.value is not None else []
    ladders = []
    for fault in inquiry.faults():
        ladders.append([each for each in workarounds_for(inquiry, fault, curve) if _can_ship(inquiry, each)])
        if not ladders[-1]:
            return cannot_leave_to_pytorch(fault.entry.nodes[0].name)

    # What the last resort costs. Excluding an op by name must not cost more.
    in_pytorch = investigation.evidence.setup.coverage.in_pytorch
    most = {*in_pytorch, *(node.aten_name for each in inquiry.culprits for node in each.nodes)}
    ladders = ladders or [[Changes(original=True)]]  # no node is at fault, and our own copy of the graph is right
    rungs = max(map(len, ladders))
    plans = [_plan(inquiry, [ladder[min(rung, len(ladder) - 1)] for ladder in ladders]) for rung in range(rungs)]
    answers = [oracle.submit(assess, changes) for changes, oracle in plans]

    for rung, ((changes, oracle), answer) in enumerate(zip(plans, answers, strict=True)):
        if answer.done() and not isinstance(answer.result(), Assessment):
            continue
        recipe, excluded = start_recipe(inquiry, changes), start_exclusions(inquiry, changes)
        result, program = answer.result(), oracle.program
        if not isinstance(result, Assessment) or (len(result.in_pytorch) > len(most) and rung < rungs - 1):
            continue
        candidate = Candidate(
            changes=replace(changes, following_casts=sorted(program.follows)),
            description=_describe(changes, inquiry, program),
            outcome=result.outcome,
            graph=program.digest,
            is_tuned=bool(program.spared),
            tries=rung + 1,
            timed=Timed(oracle.runner, partial(changed_model, changes=changes)),
        )
        if candidate.holds:
            for later in answers:
                later.cancel()
            measures = _measures(result, changes, program)
            measures |= {"tried_in_fp32": sorted(curve) if len(curve) > 1 else [], "nodes_to_exclude": excluded()}
            candidate = replace(candidate, recipe=recipe(), measures=measures)
        yield candidate
    even = "" if inquiry.settings.compiler.exports else ", even with the culprits in PyTorch"
    return f"the model did not match with any change tried{even}."


def _measures(result: Assessment, changes: Changes, program: Program) -> dict[str, Any]:
    nodes = len(program.listed(program.nodes))
    return {"lowered_share": 1 - len(result.in_pytorch) / nodes, "fp32_share": len(changes.fp32_nodes) / nodes}


def _plan(inquiry: Inquiry, workarounds: Sequence[Changes]) -> tuple[Changes, GraphOracle]:
    """One workaround for each fault, as changes of the graph that can hold them all."""
    changes, first, last = _merged(workarounds), inquiry.searches[0], inquiry.searches[-1].oracle
    if changes.original_nodes:
        return Changes(original_nodes=changes.original_nodes + last.program.listed(last.names(last.given))), last
    if changes.pytorch_nodes:
        changes.pytorch_nodes += first.oracle.program.listed(first.oracle.names(nodes_of(first.findings.obstacles)))
    return changes, first.oracle


def cannot_leave_to_pytorch(node: str) -> str:
    return (
        f"an ONNX graph cannot leave {node} to PyTorch, and no change tried fixes it. Write that line in another way."
    )


def _can_ship(inquiry: Inquiry, changes: Changes) -> bool:
    needs_pytorch = changes.pytorch_nodes or changes.original_nodes or changes.functional
    return not (needs_pytorch and inquiry.settings.compiler.exports)


def _merged(workarounds: Sequence[Changes]) -> Changes:
    merged = Changes()
    for workaround in workarounds:
        for key, value in workaround.options.items():
            merged.options[key] = sorted({*merged.options.get(key, ()), *value}) if isinstance(value, list) else value
        merged.decompose += (op for op in workaround.decompose if op not in merged.decompose)
        merged.fp32_nodes += workaround.fp32_nodes
        merged.unquantized_nodes += workaround.unquantized_nodes
        merged.pytorch_nodes += workaround.pytorch_nodes
        merged.original_nodes += workaround.original_nodes
        merged.functional |= workaround.functional
        merged.original |= workaround.original
    return merged


def _describe(changes: Changes, inquiry: Inquiry, program: Program) -> str:
    parts = options_in_words(changes.options)
    if changes.decompose:
        parts.append(f"decompose {', '.join(map(short_op, changes.decompose))}")
    if changes.unquantized_nodes:
        layers = (path.rpartition(".")[0] for path in modules_of(program, changes.unquantized_nodes))
        listed = modules_in_words(list(layers)) or ", ".join(changes.unquantized_nodes)
        parts.append(f"leave {listed} unquantized")
    if changes.original:
        parts.append("compile a copy of the exported graph that holds each tensor once")
    if changes.functional:
        stages = {culprit.stage for culprit in inquiry.culprits}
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
