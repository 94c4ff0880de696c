"""The cheapest change that makes the whole model match.

Only a combination of remedies that has run as the whole model, and matched, is offered.
"""

import itertools
import pprint
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from trt_minimize.diagnose.assess import Assessment, Latency, assess, unfixed_latency
from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.diagnose.onnx_nodes import start_exclusions
from trt_minimize.diagnose.recipes import modules_of, start_recipe
from trt_minimize.diagnose.remedies import Curve, remedies_for
from trt_minimize.graph.program import Program
from trt_minimize.report.model import Changes, Fix, error_of
from trt_minimize.report.wording import folded, in_one_line, modules_in_words, plural, short_op
from trt_minimize.search.evidence import nodes_of
from trt_minimize.settings import APPLIED
from trt_minimize.trial.oracles import GraphOracle


def find_fix(inquiry: Inquiry) -> Fix:
    report, first = inquiry.report, inquiry.searches[0]
    unfixed = first.oracle.verdict.submit(unfixed_latency) if report.error else None
    curve: Curve = [[0.0, report.error.value]] if report.error and report.error.value is not None else []
    ladders = [
        [each for each in remedies_for(inquiry, fault, curve) if _can_ship(inquiry, each)] for fault in inquiry.faults()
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
