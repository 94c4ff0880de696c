"""A search's findings, which are node ids and outcomes -> a report's entries, in the user's own terms."""

import dataclasses
import platform
from typing import Any

import torch

from trt_minimize import __version__
from trt_minimize.graph.ir import dtype_name
from trt_minimize.graph.program import Program
from trt_minimize.outcome import Gap, Outcome, Status
from trt_minimize.report import model
from trt_minimize.search.problem import Finding, Findings, in_order
from trt_minimize.settings import Settings

_NOT_STORED = ("timeout", "trust_inputs")  # they change no result


def fill(report: model.Report, program: Program, found: Findings) -> None:
    report.culprits, report.latent = (
        [culprit(program, finding) for finding in in_order(findings)] for findings in (found.culprits, found.latent)
    )
    report.unscanned = [
        model.Unscanned(nodes(program, finding), finding.outcome.message) for finding in in_order(found.unscanned)
    ]
    report.complete = found.complete
    report.notes += found.notes
    report.graph = _graph(program, found)


def give_verdict(report: model.Report, program: Program, whole: Outcome) -> None:
    report.error, report.message = error(whole.gap), whole.message
    if whole.status is Status.NOT_LOWERED:
        report.message = "Nothing was lowered: the backend left every node to PyTorch, so nothing was tested."
    elif whole.status is Status.UNKNOWN:
        report.message = f"The whole model could not be tried: {whole.message}"
    else:
        report.verdict = "fail" if whole.status.failed else "pass"
    if whole.rate:
        report.notes.append(f"The whole model is flaky: it failed in {whole.rate[0]} of {whole.rate[1]} tries.")
    listed = program.listed(program.nodes)
    left = [name for name in listed if name in whole.left]
    ran = whole.status in (Status.MATCH, Status.MISMATCH)
    report.coverage = model.Coverage(len(listed), len(listed) - len(left) if ran else 0, left)


def culprit(program: Program, finding: Finding) -> model.Culprit:
    outcome = finding.outcome
    return model.Culprit(
        kind="drift" if finding.drift else outcome.status.value,  # type: ignore[arg-type]
        nodes=nodes(program, finding),
        error=error(outcome.gap),
        message=outcome.message,
        samples=list(outcome.samples or program.samples),
        flaky=outcome.rate is not None,
        failure_rate=outcome.rate and outcome.rate[0] / outcome.rate[1],
        static_cut=outcome.static,
    )


def nodes(program: Program, finding: Finding) -> list[model.Node]:
    found = []
    for name in program.listed(name for unit in finding.nodes for name in program.units[unit]):
        origin = program.origins[name]
        node = model.Node(origin.name, program.nodes[name].op, origin.module, origin.source, name, origin.occurrence)
        if value := program.values.get(name) or program.values.get(program.users[name][0]):
            node.shape, node.dtype = list(value.shape), dtype_name(value.dtype)
        found.append(node)
    return found


def error(gap: Gap | None) -> model.Error | None:
    if gap is None:
        return None
    return model.Error(gap.metric, gap.value, gap.allowed, gap.relative_l2, gap.max_abs, gap.detail)


def _graph(program: Program, found: Findings) -> list[model.GraphNode]:
    gaps = {name: outcome.gap for unit, outcome in found.scanned.items() for name in program.units[unit]}
    listed = dict.fromkeys(program.listed(program.nodes))

    def visible(name: str) -> list[str]:
        """The listed nodes and model inputs that stand for an operand."""
        if name in listed or name in program.graph.inputs:
            return [name]
        is_element = name in program.nodes and name not in program.helpers
        return visible(program.nodes[name].operands[0]) if is_element else []

    graph = []
    for name in listed:
        inputs = list(dict.fromkeys(each for operand in program.nodes[name].operands for each in visible(operand)))
        graph.append(model.GraphNode(name, program.origins[name].name, program.nodes[name].op, inputs))
        if gap := gaps.get(name):
            graph[-1].error = gap.relative_l2 if gap.value is None else gap.value
            graph[-1].allowed = gap.allowed
    return graph


def settings(given: Settings) -> dict[str, Any]:
    """The backend, and each setting that is not at its default."""
    default = Settings(backend="")
    names = (field.name for field in dataclasses.fields(given) if field.name not in _NOT_STORED)
    return {name: _json(getattr(given, name)) for name in names if getattr(given, name) != getattr(default, name)}


def _json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_json(item) for item in (value if isinstance(value, list | tuple) else sorted(value, key=str))]
    is_plain = isinstance(value, bool | int | str | None) or (isinstance(value, float) and abs(value) < float("inf"))
    return value if is_plain else str(value)


def environment(device: torch.device) -> dict[str, Any]:
    found = {"trt_minimize": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return found | {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}
