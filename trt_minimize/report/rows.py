"""Each fault as a row of a table, with its headline and its details. Every view lays these out in its own way."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from trt_minimize.report.model import Culprit, Node, Report, Repro, count_of, faults, worst_of
from trt_minimize.report.wording import (
    EXACT_TIE,
    describe_call,
    describe_error,
    folded,
    in_one_line,
    plural,
    short_op,
    span,
)

HEADINGS = ("Nodes", "Ops", "Module, source", "Kind", "Error")
_MOST_OPS, _MOST_LINES, _MOST_LOSSES = 6, 3, 12
_KINDS = {
    "wrong_value": ("give", "a wrong result"),
    "build_error": ("make", "the build fail"),
    "crash": ("make", "the process crash"),
    "timeout": ("make", "the build hang"),
    "drift": ("need", "more precision"),
    "quantization": ("lose", "too much to quantization"),
}
_STEPS = {
    "tracing": "The export does not compute what the model does",
    "export": "The model cannot be exported",
    "conversion": "The file goes wrong when it is converted",
    "refit": "The build goes wrong when it is refitted",
    "engine_cache": "The build goes wrong when it comes from the cache",
    "save_load": "The build goes wrong when it is saved and loaded",
    "copy": "The build goes wrong when it is copied",
    "weights": "The build does not follow a change of the weights",
    "guard": "torch.compile runs a graph that is not what the code does",
    "overwritten_output": "A later call overwrites an earlier result",
    "input": "The build is not given its inputs as the model is",
    "cuda_graph": "The build goes wrong under CUDA graphs",
    "runtime": "The build goes wrong under a setting of the runtime",
    "built_file": "The built file is not what the model builds to",
    "output_order": "The file has the model's outputs in each other's places",
    "option": "A compile option makes the build go wrong",
    "integer": "The backend cannot take an integer argument that varies",
    "device": "The backend cannot take a tensor that the model keeps on the CPU",
    "functionalization": "torch cannot bring the exported model to functional form",
}
_STATUSES = {
    "new": " It is new since the baseline.",
    "known": " The baseline has it too.",
    "worse": " It is worse than in the baseline.",
}
_SUSPECTS = "Suspects: these nodes fail alone, and are not known to fail in the model"
_RANKED = "Ranked modules: the error at the model's outputs when only this one is in low precision"


@dataclass(frozen=True)
class Row:
    """One fault, with its repeats folded in."""

    culprits: list[Culprit]
    cells: tuple[str, ...]  # under HEADINGS
    headline: str  # what goes wrong, and where in the user's code
    code: list[str]  # the lines of source there
    details: list[str]

    @property
    def status(self) -> str:
        return _status(self.culprits[0])


def _status(culprit: Culprit) -> str:
    return "worse" if culprit.worse else culprit.status or ""


def sections(
    report: Report, grouped: Callable[[list[Culprit]], list[list[Culprit]]] = faults
) -> list[tuple[str, list[Row]]]:
    is_ranking = bool(report.parts and report.ranking)
    titled = (
        ("Culprits", grouped(report.culprits)),
        ("Latent faults: these nodes are wrong, but the model's outputs do not show it", grouped(report.latent)),
        (_RANKED, [[each] for each in report.suspects]) if is_ranking else (_SUSPECTS, grouped(report.suspects)),
        ("Fixed since the baseline", grouped(report.fixed or [])),
    )
    return [(title, [_row(group, report) for group in groups]) for title, groups in titled if groups]


def _row(group: list[Culprit], report: Report) -> Row:
    first = group[0]
    if not first.nodes:
        return _step_row(group, report)
    nodes = [node for culprit in group for node in culprit.nodes]
    names, modules = span(first.nodes), folded([_module(node) for node in nodes])
    most = max(Counter(culprit.graph for culprit in group).values())  # graphs repeat each other's nodes
    if first.is_of_modules:
        names, modules = modules, ""
    elif most > 1:
        names += f"\nand {most - 1} more like it"
    ops = list(dict.fromkeys(short_op(node.op) for node in nodes))
    if len(ops) > _MOST_OPS:
        ops[_MOST_OPS:] = ["..."]
    error = worst_of(group).error
    if error and first.kind == "quantization":  # the limit is for all the layers together
        error = replace(error, allowed=None)
    cells = (
        names,
        "\n".join(ops),
        _stacked(modules, folded([node.source or "" for node in nodes], wildcards=False)),
        _stacked(first.kind, "flaky" if first.flaky else "", _status(first)),
        describe_error(error, "\n"),
    )
    return Row(group, cells, _headline(group, nodes, report), _code(first, nodes), list(_details(group, report)))


def _step_row(group: list[Culprit], report: Report) -> Row:
    """A fault that lies in what the script did with a build, and in no node."""
    first, places = group[0], folded([each.source or "" for each in group], wildcards=False)
    status = _status(first)
    cells = "none", "", places, _stacked(first.stage, status), describe_error(first.error, "\n")
    what = _STEPS.get(first.stage or "", "The build goes wrong")
    blame = ", which is no node's fault" if any(each.nodes for each in report.culprits) else ", and no node is at fault"
    headline = f"{what}{'' if first.stage in ('conversion', 'output_order') else blame}.{_STATUSES.get(status, '')}"
    code = list(dict.fromkeys(f"{each.source}: {each.code}" for each in group if each.source and each.code))
    return Row(group, cells, headline, code[:_MOST_LINES], list(_details(group, report)))


def _stacked(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))


def _headline(group: list[Culprit], nodes: list[Node], report: Report) -> str:
    first, status = group[0], _STATUSES.get(_status(group[0]), "")
    if first.kind == "quantization" and first in report.culprits:
        return (
            f"{plural(len(group), 'layer')} must stay unquantized for the outputs to match.{status} "
            "The table shows what the worst one costs when no other is quantized."
        )
    if first.is_of_modules:
        subject = plural(len(nodes), "module") if len(nodes) > 1 else nodes[0].name
        return f"{subject} {_does(first, len(nodes))}.{status}"
    if len({each.fault_in_any_graph for each in group}) > 1 and (others := count_of(group) - 1):
        return f"{span(first.nodes)} and {plural(others, 'other culprit')} {_does(first, 2)} alike.{status}"
    modules = list(filter(None, map(_module, nodes)))
    listed = folded(modules).split("\n")
    where = f" in {', '.join(listed)}" if modules else ""
    if "..." in listed:
        where = f" from {modules[0]} to {modules[-1]}"
    return f"{span(first.nodes)}{where} {_does(first, len({node.name for node in first.nodes}))}.{status}"


def _code(first: Culprit, nodes: list[Node]) -> list[str]:
    """The line of a node that departs from PyTorch comes first."""
    nodes = sorted(nodes, key=lambda node: not (first.departure and node.name == first.departure.node))
    lines = list(dict.fromkeys(f"{n.source}: {n.code}" if n.code else n.source for n in nodes if n.source))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {plural(len(lines) - _MOST_LINES, 'more line')}"]
    callers = list(dict.fromkeys(f"called from {n.caller}: {n.caller_code}" for n in nodes if n.caller))
    return lines + callers[:_MOST_LINES]


def _module(node: Node) -> str:
    return re.sub(r"\.\w+_quantizer$", "", node.module)


def _layer(node: Node, report: Report) -> str:
    return node.name if report.onnx_file else _module(node) or node.name


def _does(culprit: Culprit, count: int) -> str:
    if culprit.status == "fixed":
        return "failed in the baseline"
    verb, rest = _KINDS[culprit.kind]
    if EXACT_TIE in culprit.message:
        verb, rest = "break", "an exact tie in another way than PyTorch, which no precision can fix"
    return f"{verb}{'' if count > 1 else 's'} {rest}"


def _details(group: list[Culprit], report: Report) -> Iterator[str]:
    first = group[0]
    if made := list(dict.fromkeys(f"{each.op_type} {each.name}".strip() for each in first.onnx_nodes)):
        more = f" and {len(made) - _MOST_OPS} more" if len(made) > _MOST_OPS else ""
        yield f"In ONNX: {', '.join(made[:_MOST_OPS])}{more}"
    if first.fused_layers:
        yield f"In the engine: {', '.join(first.fused_layers[:_MOST_LINES])}"
    if first.kind == "quantization":
        losses = [f"{_layer(each.nodes[-1], report)}: {each.message}" for each in group if each.message]
        yield from losses[:_MOST_LOSSES]
        if len(losses) > _MOST_LOSSES:
            yield f"The JSON report has the other {len(losses) - _MOST_LOSSES}."
    elif first.message:
        yield first.message
    elif first.kind == "drift" and first.stage != "built_file" and first not in report.suspects:
        yield "No node is wrong by itself, but the model magnifies the rounding here until the outputs miss."
    yield from dict.fromkeys(line for repeats in faults(group) for line in _diagnosis(repeats[0]))
    if first.added_copy:
        yield "This is more of a known fault: the model has gained a copy of a layer that was already wrong."
    if first.failure_rate is not None and first.nodes:
        yield f"It is flaky: it failed in {first.failure_rate:.0%} of the tries."
    if len(report.samples) > 1 and first.samples and first.kind != "quantization":
        exposing = list(dict.fromkeys(name for each in group for name in each.samples))
        yield f"It shows with {'every sample' if exposing == report.samples else ', '.join(exposing)}."
    if graphs := in_one_line(each.graph for each in group):
        yield f"It is in {graphs}."
    call = min((each.first_call or 1 for each in group), default=1)
    if call > 1 and report.calls and not report.smallest_failing_shape:
        yield f"It first goes wrong in {describe_call(report, call)}."
    if all(each.needs_dynamic for each in group):
        yield "It goes wrong only with dynamic shapes. With fixed shapes it is right."
    if first.static_cut:
        yield "It was tested with fixed shapes only, since it cannot be exported alone with dynamic ones."
    for repro in filter(None, (repeats[0].repro for repeats in faults(group))):
        yield _reproducer(repro)


def _reproducer(repro: Repro) -> str:
    shows = "shows the fault when it is run by itself" if repro.verified else "did NOT show the fault when it was run"
    copies = f"copies of your code ({', '.join(repro.copied)}), and " if repro.copied else ""
    said = f"The reproducer in {repro.folder} {shows}. It holds {copies}none of your data."
    if repro.real_data and not repro.private_folder:  # a report of release 0.1
        said = f"The reproducer in {repro.folder} {shows}. It holds real data ({', '.join(repro.real_data)})."
    if repro.private_folder:
        said += f" It needs real data ({', '.join(repro.real_data)}), which is in {repro.private_folder}."
    if repro.needs:
        said += f" Your code reads {', '.join(repro.needs)}, which was not copied."
    return said


def _diagnosis(culprit: Culprit) -> Iterator[str]:
    if it := culprit.departure:
        differs = f"gives the {it.of} {it.got} where PyTorch gives {it.expected}"
        yield f"{it.node} {differs}, and {it.rejected_by} then fails."
    if culprit.stage:
        yield f"Cause: {culprit.explanation}"
    if culprit.descent and culprit.descent.result in ("primitive", "decomposed_form_is_right"):
        yield culprit.descent.detail
    if culprit.needs_options and culprit.nodes:
        yield f"It needs your setting of {' and '.join(culprit.needs_options)}, and is right with the defaults."
