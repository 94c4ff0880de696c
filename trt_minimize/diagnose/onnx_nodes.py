"""Culprits and plans in the names of the ONNX file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trt_minimize.backends.base import Exporter
from trt_minimize.diagnose.faults import Facts, Inquiry
from trt_minimize.frontend.case import SavedModel
from trt_minimize.graph.program import Call
from trt_minimize.report.model import Changes, OnnxNode
from trt_minimize.trial.context import Context, Failed


def find_onnx_nodes(inquiry: Inquiry) -> Facts:
    """From the user's own export. Where that does not tell, the fault is exported alone, which gives only op types."""
    made, facts = inquiry.searches[0].oracle.context.case.onnx_nodes(), Facts()
    for at, culprit in enumerate(inquiry.culprits):
        names = dict.fromkeys(node.name for node in culprit.nodes)
        facts[at] = {"onnx_nodes": [each for name in names for each in made.get(name, ())]}
    unknown = [each for each in inquiry.faults() if not (facts[each.indices[0]]["onnx_nodes"] or each.first.drift)]
    unknown = [each for each in unknown if not each.oracle.program.original]  # a lost write became no node
    answers = [each.oracle.submit(_op_types, each.oracle.names(each.first.nodes), each.call) for each in unknown]
    for fault, answer in zip(unknown, answers, strict=True):
        if isinstance(answer.result(), list):
            facts |= fault.facts(onnx_nodes=answer.result())
    return facts


def _op_types(context: Context, nodes: frozenset[str], call: Call) -> list[OnnxNode]:
    engine = context.engine(context.cut(nodes))
    with suppress(Failed), context.lowered_side():
        if isinstance(context.backend, Exporter):
            return context.backend.op_types(engine.source(engine.inputs(context.program.reader(call))))
    return []


def start_exclusions(inquiry: Inquiry, changes: Changes) -> Callable[[], list[str]]:
    """Start an export in fp32. The result gives the nodes of the plan in it, as AutoCast takes them."""
    if not (changes.fp32_nodes and inquiry.settings.compiler.exports):
        return list
    oracle = inquiry.searches[0].oracle
    names = frozenset(oracle.program.origins[name].name for name in changes.fp32_nodes)
    answer = oracle.verdict.submit(_in_fp32_export, names, inquiry.files.model)
    return lambda: patterns(answer.result()) if isinstance(answer.result(), list) else []


def _in_fp32_export(context: Context, names: frozenset[str], file: str | None) -> list[str]:
    saved = context.case.saved
    if saved.already_cast is not None:  # the user has no model in fp32
        return []
    saved = replace(saved, cast=None) if saved.has_module else SavedModel(program=Path(file or ""))
    with suppress(Failed), context.lowered_side():
        if isinstance(context.backend, Exporter):
            made = context.backend.onnx_nodes(replace(context.case, saved=saved).load_program())
            return [node.name for name in made if name in names for node in made[name]]
    return []


def patterns(names: Iterable[str]) -> list[str]:
    """Regular expressions that match just these names, with one for all that differ only in their last number."""
    endings = defaultdict(list)
    for name in names:
        stem = re.sub(r"_\d+$", "", name)
        endings[re.escape(stem)].append(name.removeprefix(stem))
    return [f"{stem}({'|'.join(each)})$" if len(each) > 1 else f"{stem}{each[0]}$" for stem, each in endings.items()]
