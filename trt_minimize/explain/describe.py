"""A search's findings, which are node ids and outcomes -> a report's entries, in the user's own terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from trt_minimize.frontend.prepare import Prepared
from trt_minimize.graph.ir import dtype_name
from trt_minimize.graph.program import Call, Program
from trt_minimize.graph.resizing import Axis
from trt_minimize.judge.spread import names_random
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report import model
from trt_minimize.search.findings import Findings
from trt_minimize.search.log import SearchLog, Suspect
from trt_minimize.search.problem import NodeSet
from trt_minimize.target.builds import Build, CompileBuild, OnnxBuild
from trt_minimize.trial.oracles import Searched
from trt_minimize.verdict.evidence import Evidence, Finding

_MOST_RANKED = 32


def add_setup(evidence: Evidence, build: Build) -> None:
    """Enter what is hunted. It waits for the backend's smoke build."""
    prepared, setup, made = build.prepared, evidence.setup, build.case.calls
    setup.samples = list(dict.fromkeys(call.sample for call in made if not call.resized))
    setup.calls = [f"{call.sample} (varied)" if call.varied and not call.resized else call.sample for call in made]
    setup.reference = dtype_name(prepared.reference) if prepared.reference else None
    setup.quantization = prepared.quantization
    if isinstance(build, OnnxBuild):
        setup.onnx_reference = "stored_outputs" if build.has_stored_outputs else "onnxruntime"
    if prepared.settings.sweep:
        setup.swept = [*prepared.resized, *(call.sample for call in made if call.resized)]
    tried = [*prepared.right_sizes, *prepared.resized.values()]
    setup.sizes = [_sizes(axis, [*axis.seen, *(point[at] for point in tried)]) for at, axis in enumerate(prepared.axes)]
    if (
        isinstance(build, CompileBuild)
        and not build.settings.built_parts
        and (build.case.task or prepared.quantization == "loss")
    ):
        setup.parts = build.unchanged.parts
    setup.environment = setup.environment | build.traits.environment
    evidence.notes += [*prepared.notes, *build.traits.notes]
    if build.case.random:
        evidence.notes.append(names_random(build.case.random))


def _sizes(axis: Axis, tried: list[int]) -> model.Sizes:
    name, dim, factor, number = axis.dims[0]
    low, high, *sizes = (factor * size + number for size in (axis.low, axis.high, *sorted(set(tried))))
    return model.Sizes(name, dim, low, high if axis.is_bounded else None, sizes)


@dataclass(frozen=True)
class Naming:
    """How the units of one graph are shown to the user."""

    nodes: Callable[[NodeSet], list[model.Node]]
    culprit: Callable[[Suspect], model.Culprit]
    graph: Callable[[Mapping[int, Outcome]], list[model.GraphNode]]  # given each unit's outcome alone


def finding(searched: Searched, prepared: Prepared, is_last: bool) -> Finding:
    """What one graph's search shows. A later search holds its culprits in PyTorch, and so has the last word."""
    program = searched.oracle.program
    naming = Naming(partial(nodes, program), partial(culprit, program), partial(graph, program))
    return finding_of(searched.evidence, searched.findings, naming, prepared, is_last)


def finding_of(evidence: SearchLog, found: Findings, naming: Naming, prepared: Prepared, is_last: bool) -> Finding:
    settings = prepared.settings

    def listed(suspects: list[Suspect]) -> list[model.Culprit]:
        return list(map(naming.culprit, suspects))

    ranking = []
    for unit in evidence.ranking[:_MOST_RANKED]:
        ranked = naming.nodes(frozenset([unit]))
        ranking += (
            [ranked[-1].module or ranked[-1].name]
            if prepared.quantization == "loss"
            else [each.name for each in ranked]
        )
    alone = {unit: evidence.outcome("probe", frozenset([unit])) or seen for unit, seen in evidence.scanned.items()}
    failed = found.whole.status.failed if found.whole else None
    notes = list(found.notes)
    if failed and is_last and evidence.finished and not found.is_settled:
        notes += _why_incomplete(found, prepared)
    return Finding(
        culprits=listed(found.culprits),
        verified_by=found.verified_by if found.alike is not False else None,
        leaves_doubt=bool(found.obstacles or found.undecided),
        failed=failed,
        latent=listed(found.latent),
        suspects=listed(found.undecided + (found.cleared if settings.strategy != "auto" else [])),
        unscanned=[
            model.Unscanned(naming.nodes(each.nodes), each.outcome.message or _AT_AN_EDGE)
            for each in (*found.unscanned, *found.obstacles)
        ],
        region=[] if evidence.finished else naming.nodes(evidence.region),
        ranking=list(dict.fromkeys(ranking)),
        graph=naming.graph(alone),
        rules=sorted({rule for each in evidence.scanned.values() if each.gap for rule in each.gap.rules}),
        notes=notes,
    )


_UNLIKE = (
    "The graph in which the culprits were found does not give the wrong outputs of your own build, "
    "so that build has another fault too."
)
_NOT_QUANTIZATION = (
    "Quantization loss does not explain this failure, so the build is at fault. "
    "Hunt again without --reference float to compare it with the quantized model."
)
_ONLY_OWN_BUILD = (
    "Your own build fails, but the exported graph in which culprits are sought is right when it is built. "
    "Export may have lost the difference. Export the model just as you build it, and hunt that file."
)
_NOT_REPEATED = "Your own build fails only now and then, and no build of the graph in which culprits are sought did."
_AT_AN_EDGE = "it goes wrong only when the culprit beside it runs in PyTorch"


def _why_incomplete(found: Findings, prepared: Prepared) -> list[str]:
    asked = prepared.settings
    if prepared.quantization == "loss":
        return [] if found.culprits else [_NOT_QUANTIZATION]
    notes = []
    if asked.strategy != "auto":
        did = "did not explain all of the failure" if found.culprits else "found nothing, yet the model fails"
        notes.append(f"The {asked.strategy} traversal {did}. Try --strategy auto.")
    if asked.start or asked.end or asked.skip:
        notes.append("There may be a fault outside the nodes that were searched.")
    if notes or found.notes:
        return notes
    if found.matched and not found.culprits:
        return [_NOT_REPEATED if found.whole and found.whole.rate else _ONLY_OWN_BUILD]
    return [_UNLIKE] if found.alike is False else []


def coverage(program: Program, whole: Outcome) -> model.Coverage:
    listed = program.listed(program.nodes)
    left = [name for name in listed if program.origins[name].name in whole.left]
    left += sorted(whole.left - {origin.name for origin in program.origins.values()})
    ran = whole.status in (Status.MATCH, Status.MISMATCH)
    return model.Coverage(len(listed), max(0, len(listed) - len(left)) if ran else 0, left)


def culprit(program: Program, suspect: Suspect) -> model.Culprit:
    units = _rounding(program, suspect.nodes) if suspect.source == "drift" else suspect.nodes
    return culprit_of(suspect, nodes(program, units), program.calls)


def culprit_of(suspect: Suspect, listed: list[model.Node], calls: Sequence[Call]) -> model.Culprit:
    outcome = suspect.outcome
    exposing = [calls[index] for index in outcome.calls] or calls
    return model.Culprit(
        kind=suspect.source if suspect.drift else outcome.status.value,  # type: ignore[arg-type]
        nodes=listed,
        error=model.error_of(outcome.gap),
        message=outcome.message,
        samples=list(dict.fromkeys(call.sample for call in exposing)),
        first_call=min(outcome.calls) + 1 if outcome.calls else None,
        flaky=outcome.rate is not None,
        failure_rate=outcome.rate and outcome.rate[0] / outcome.rate[1],
        static_cut=outcome.static,
    )


def _rounding(program: Program, units: NodeSet) -> NodeSet:
    """A view or a dropout runs in PyTorch only so that an fp32 value can pass through it."""
    return (
        frozenset(at for at in units if not all(program.nodes[name].only_moves for name in program.units[at])) or units
    )


def nodes(program: Program, units: NodeSet) -> list[model.Node]:
    found = []
    for name in program.listed(name for unit in units for name in program.units[unit]):
        origin, op = program.origins[name], "input" if program.is_layout(name) else program.nodes[name].op
        node = model.Node(origin.name, op, origin.module, origin.source, name, origin.occurrence, code=origin.code)
        node.caller, node.caller_code = origin.caller, origin.caller_code
        if value := next((program.values[n] for n in (name, *program.users[name]) if n in program.values), None):
            node.shape, node.dtype = list(value.shape), dtype_name(value.dtype)
        found.append(node)
    return found


def graph(program: Program, alone: Mapping[int, Outcome]) -> list[model.GraphNode]:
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
