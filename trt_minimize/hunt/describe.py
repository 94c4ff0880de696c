"""A search's findings, which are node ids and outcomes -> a report's entries, in the user's own terms."""

from collections.abc import Callable, Sequence

from trt_minimize.graph.ir import dtype_name
from trt_minimize.graph.program import Call, Program
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report import model
from trt_minimize.report.merge import NOTHING_LOWERED
from trt_minimize.search.classify import Findings
from trt_minimize.search.evidence import Evidence, Suspect
from trt_minimize.search.problem import NodeSet
from trt_minimize.settings import Settings
from trt_minimize.trial.oracles import Searched

_MOST_RANKED = 32


def fill(report: model.Report, searches: Sequence[Searched], asked: Settings) -> None:
    if not searches:
        return

    def listed(select: Callable[[Findings], list[Suspect]]) -> list[model.Culprit]:
        return [culprit(each.oracle.program, suspect) for each in searches for suspect in select(each.findings)]

    first, last, classic = searches[0], searches[-1], asked.strategy != "auto"
    if first.findings.whole and asked.level == "aten":
        give_verdict(report, first.oracle.program, first.findings.whole)
    report.culprits, report.latent = listed(lambda found: found.culprits), listed(lambda found: found.latent)
    report.suspects = listed(lambda found: found.undecided + found.cleared * classic)
    report.unscanned = [
        model.Unscanned(nodes(each.oracle.program, suspect.nodes), suspect.outcome.message or _AT_AN_EDGE)
        for each in searches
        for suspect in (*each.findings.unscanned, *each.findings.obstacles)
    ]
    report.region = [] if last.evidence.finished else nodes(last.oracle.program, last.evidence.region)
    ranked = (nodes(first.oracle.program, frozenset([unit])) for unit in first.evidence.ranking[:_MOST_RANKED])
    in_layers = report.quantization == "loss"
    names = ([each[-1].module or each[-1].name] if in_layers else [node.name for node in each] for each in ranked)
    report.ranking = list(dict.fromkeys(name for each in names for name in each))
    report.complete = last.findings.complete and not first.findings.obstacles
    report.notes += dict.fromkeys(note for each in searches for note in (*each.findings.notes, *each.oracle.notes))
    report.graph = _graph(first.oracle.program, first.evidence)
    gaps = (outcome.gap for outcome in first.evidence.scanned.values() if outcome.gap)
    report.tolerance_rules = sorted({*report.tolerance_rules, *(rule for gap in gaps for rule in gap.rules)})

    if report.failure == "build_error" and (asked.backend, asked.route) == ("tensorrt", "compile"):
        report.notes.append("Under torch.compile, Torch-TensorRT may hide this failure and run the graph in PyTorch.")
    whole = first.findings.whole
    if asked.level != "aten" and whole and whole.status.failed != (report.verdict == "fail"):
        report.suspects, report.culprits = report.suspects + report.culprits, []
        report.complete, state = report.verdict == "pass", "right" if report.verdict == "fail" else "wrong"
        report.notes.append(f"Decomposed to {asked.level}, the model is {state}. Hunt it with --level aten.")
    elif report.verdict == "fail" and not report.complete and last.evidence.finished:
        report.notes += _why_incomplete(report, last.findings, asked)


_NOT_QUANTIZATION = (
    "Quantization loss does not explain this failure, so the build is at fault. "
    "Hunt again without --reference float to compare it with the quantized model."
)
_ONLY_OWN_BUILD = (
    "Your own build fails, but the exported graph in which culprits are sought is right when it is built. "
    "Export must have lost the difference. Export the model just as you build it, and hunt that file."
)
_AT_AN_EDGE = "it goes wrong only when the culprit beside it runs in PyTorch"


def _why_incomplete(report: model.Report, found: Findings, asked: Settings) -> list[str]:
    if report.quantization == "loss":
        return [] if report.culprits else [_NOT_QUANTIZATION]
    notes = []
    if asked.strategy != "auto":
        did = "did not explain all of the failure" if report.culprits else "found nothing, yet the model fails"
        notes.append(f"The {asked.strategy} traversal {did}. Try --strategy auto.")
    if asked.start or asked.end or asked.skip:
        notes.append("There may be a fault outside the nodes that were searched.")
    if notes or found.notes:
        return notes
    if found.matched and not report.culprits:
        return [_ONLY_OWN_BUILD]
    return []


def give_verdict(report: model.Report, program: Program | None, whole: Outcome) -> None:
    report.error, report.message = model.error_of(whole.gap), whole.message
    alike = whole.agreement
    report.cosine, report.top1 = alike.cosine, model.Top1(alike.top1, alike.rows) if alike.rows else None
    report.tolerance_rules = list(whole.gap.rules if whole.gap else ())
    if whole.status is Status.NOT_LOWERED:
        report.message = NOTHING_LOWERED
    elif whole.status is Status.UNKNOWN:
        report.message = f"The whole model's build gave no verdict: {whole.message}"
    else:
        report.verdict = "fail" if whole.status.failed else "pass"
        report.failure = whole.status.value if whole.status.failed else None  # type: ignore[assignment]
        report.first_call = _first_call(whole)
    if (
        whole.rate
        and (note := f"The whole model is flaky: it failed in {whole.rate[0]} of {whole.rate[1]} tries.")
        not in report.notes
    ):
        report.notes.append(note)
    if program:
        listed = program.listed(program.nodes)
        left = [name for name in listed if program.origins[name].name in whole.left]
        added = sorted(whole.left - {origin.name for origin in program.origins.values()})
        ran = whole.status in (Status.MATCH, Status.MISMATCH)
        report.coverage = model.Coverage(
            len(listed), max(0, len(listed) - len(left + added)) if ran else 0, left + added
        )


def culprit(program: Program, suspect: Suspect) -> model.Culprit:
    outcome = suspect.outcome
    exposing = [program.calls[index] for index in outcome.calls] or program.calls
    return model.Culprit(
        kind=suspect.source if suspect.drift else outcome.status.value,  # type: ignore[arg-type]
        nodes=nodes(program, _rounding(program, suspect.nodes) if suspect.source == "drift" else suspect.nodes),
        error=model.error_of(outcome.gap),
        message=outcome.message,
        samples=list(dict.fromkeys(call.sample for call in exposing)),
        first_call=_first_call(outcome),
        flaky=outcome.rate is not None,
        failure_rate=outcome.rate and outcome.rate[0] / outcome.rate[1],
        static_cut=outcome.static,
    )


def _rounding(program: Program, units: NodeSet) -> NodeSet:
    """A view or a dropout is held only so that a wide value can pass through it."""
    return (
        frozenset(at for at in units if not all(program.nodes[name].only_moves for name in program.units[at])) or units
    )


def _first_call(outcome: Outcome) -> int | None:
    return min(outcome.calls) + 1 if outcome.calls else None


def calls(made: Sequence[Call]) -> list[str]:
    return [f"{call.sample} (varied)" if call.varied else call.sample for call in made]


def nodes(program: Program, units: NodeSet) -> list[model.Node]:
    found = []
    for name in program.listed(name for unit in units for name in program.units[unit]):
        origin, op = program.origins[name], "input" if program.is_layout(name) else program.nodes[name].op
        node = model.Node(origin.name, op, origin.module, origin.source, name, origin.occurrence, code=origin.code)
        if value := next((program.values[n] for n in (name, *program.users[name]) if n in program.values), None):
            node.shape, node.dtype = list(value.shape), dtype_name(value.dtype)
        found.append(node)
    return found


def _graph(program: Program, evidence: Evidence) -> list[model.GraphNode]:
    alone = {unit: evidence.outcome("probe", frozenset([unit])) or seen for unit, seen in evidence.scanned.items()}
    gaps = {name: outcome.gap for unit, outcome in alone.items() for name in program.units[unit]}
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
        origin = program.origins[name]
        graph.append(model.GraphNode(name, origin.name, program.nodes[name].op, inputs, module=origin.module))
        if gap := gaps.get(name):
            graph[-1].error = gap.relative_l2 if gap.value is None else gap.value
            graph[-1].allowed = gap.allowed
    return graph
