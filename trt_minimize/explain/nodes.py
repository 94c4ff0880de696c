"""The search of the functional graph, in which any set of nodes can be cut out and built alone."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from trt_minimize.backends import versions
from trt_minimize.errors import Inconclusive
from trt_minimize.explain import original_graph
from trt_minimize.explain.investigation import GraphSearch, Investigation, Next
from trt_minimize.explain.levels import refine
from trt_minimize.explain.scope import find_scope
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.classic import traverse
from trt_minimize.search.driver import Search
from trt_minimize.search.findings import standing, without_search
from trt_minimize.search.log import nodes_of
from trt_minimize.search.problem import NodeSet
from trt_minimize.store.log import digest
from trt_minimize.target.builds import ExportBuild
from trt_minimize.trial.oracles import FunctionalOracle, GraphOracle
from trt_minimize.trial.quantization import QuantizationOracle
from trt_minimize.verdict.evidence import Finding

_FIRST_SAMPLES, _WORST_SAMPLES = 2, 6  # of many, those on which cuts are tried
_MOST_SCANS = 4
_FAILS_IN_HALF = "The model fails in {} without its quantizers too, so those nodes were searched first."
_MISSES_HELD_OUT = (
    "With these culprits in PyTorch, the model matches on the samples of the search, but not on those held out."
)


def functional_oracle(build: ExportBuild) -> FunctionalOracle | None:
    kind = QuantizationOracle if build.prepared.quantization == "loss" else FunctionalOracle
    program = build.runner.context.functional
    return kind(build.runner.on(program), build.runner) if program else None


def scan(investigation: Investigation) -> Next:
    """Try each node by itself, beside the user's own build."""
    build = investigation.exported
    if build.runner.context.functional is None:
        if not investigation.causes:
            investigation.evidence.notes.append(
                f"The search of the functional graph could not run: {build.prepared.problem}."
            )
        return Next.GO_ON
    if build.settings.level != "aten":
        status = without_search(build.whole.result()).status
        if not (status.failed or status is Status.MATCH):
            return Next.STOP
    investigation.go_on_with(_with_calls_chosen(build))
    _begin(investigation)
    for _ in range(_MOST_SCANS - 1):
        if not (more := _unscanned_failures(investigation)):
            break
        investigation.go_on_with(_with_cuts_on(investigation.exported, more))
        _begin(investigation)
    return Next.GO_ON


def search(investigation: Investigation) -> Next:
    """Verify the suspects of the scan, and look for more until the model matches."""
    if not investigation.searches:
        return Next.GO_ON
    build, current = investigation.exported, investigation.searches[-1]
    oracle, settings = current.oracle, build.settings
    scope = find_scope(oracle.program, build.prepared.user_nodes, settings)
    if isinstance(oracle, QuantizationOracle):
        _attribute_loss(investigation, current.search, oracle)
    elif settings.strategy == "auto":
        current.search.finish(current.first, scan_rest=True)
        if investigation.resources.cache.is_lasting:
            investigation.evidence.setup.stats.cached = len(set(scope.nodes) - current.search.evidence.scanned.keys())
    else:
        investigation.step(f"{settings.strategy} traversal")
        current.search.check(traverse(settings, scope.steps, scope.skipped, oracle))

    found = current.search.findings()
    if oracle.program.spared and found.verified_by and not oracle.verify_on_all(found.fallback).result().status.right:
        investigation.evidence.findings.append(Finding(leaves_doubt=True, notes=[_MISSES_HELD_OUT]))
    if settings.level != "aten" and found.whole and found.whole.status.failed != build.whole.result().status.failed:
        state = "wrong" if found.whole.status.failed else "right"
        investigation.evidence.notes.append(
            f"Decomposed to {settings.level}, the model is {state}. Hunt it with --level aten."
        )
    return Next.GO_ON


def _attribute_loss(investigation: Investigation, search: Search, oracle: QuantizationOracle) -> None:
    """A plan has three levels. What fails in half precision even without quantizers is found first, and is no loss."""
    precision, plain = investigation.build.settings.precision, oracle.without_quantizers()
    fails_in_half = precision and oracle.whole().result().status.failed and plain.whole().result().status.failed
    if fails_in_half:
        tell = partial(investigation.tell_of, plain)
        half = Search(plain.topology(), plain, sorted(plain.everything), investigation.resources.progress, tell)
        investigation.searches.append(GraphSearch(plain, half))
        investigation.evidence.notes.append(_FAILS_IN_HALF.format(precision))
        half.auto()
        oracle.in_pytorch = plain.names(half.findings().fallback) - oracle.quantizers(oracle.everything)
    search.attribute_loss(oracle, wants_room=bool(oracle.program.spared))
    if fails_in_half and not oracle.verify(search.findings().fallback).result().status.right:
        investigation.evidence.findings.append(Finding(leaves_doubt=True))


def _begin(investigation: Investigation) -> None:
    build, cache = investigation.exported, investigation.resources.cache
    oracle = functional_oracle(build)
    assert oracle
    oracle = oracle if build.settings.level == "aten" else _decomposed(investigation, oracle)
    scope = find_scope(oracle.program, build.prepared.user_nodes, build.settings).nodes
    keys = _cache_keys(investigation, oracle)

    def on_tried(nodes: NodeSet, outcome: Outcome) -> None:
        for node in nodes & keys.keys():
            cache.note(keys[node], outcome.status.right)
        investigation.tell_of(oracle, nodes, outcome)

    on_hidden = partial(original_graph.start_verifying, investigation, oracle)
    started = Search(oracle.topology(), oracle, scope, investigation.resources.progress, on_tried, on_hidden)
    first = frozenset(node for node in scope if not (node in keys and cache.was_right(keys[node])))
    investigation.searches.append(GraphSearch(oracle, started, first))
    if build.settings.strategy == "auto" and not isinstance(oracle, QuantizationOracle):
        started.begin(first)


def _with_calls_chosen(build: ExportBuild) -> ExportBuild:
    """Among many or large samples, cuts are tried on the first and the worst. No plan is tuned to those held out."""
    program, settings, calls = build.runner.context.functional, build.settings, build.case.calls
    assert program
    is_tuned = settings.fix and (settings.precision or settings.reference or settings.holdout) and not settings.thorough
    held_out = frozenset(at for at, call in enumerate(calls) if call.held_out)
    if is_tuned and held_out and (searched := build.whole.result().searched) and not searched.ok:
        program = replace(program, spared=held_out)
    if len({call.values for call in calls}) <= program.room:
        return build.with_program(program.with_stored(calls))
    failures = _worst_failures(build.whole.result())
    chosen = dict.fromkeys([*failures[:1], *range(_FIRST_SAMPLES), *failures])
    return _with_cuts_on(build.with_program(program), list(chosen)[: program.room])


def _worst_failures(outcome: Outcome) -> list[int]:
    """The first call that went wrong, and the worst ones. In a match, those that needed quantization as an excuse."""
    if outcome.status is Status.MATCH and outcome.gap and outcome.gap.unexcused:
        return list(outcome.worst_calls[:_WORST_SAMPLES])
    return [*outcome.calls[:1], *[at for at in outcome.worst_calls if at in outcome.calls][:_WORST_SAMPLES]]


def _with_cuts_on(build: ExportBuild, indices: Collection[int]) -> ExportBuild:
    program, calls = build.runner.context.functional, build.case.calls
    assert program
    wanted = {calls[at].values for at in indices} | {call.values for call in calls if call.varied}
    chosen = frozenset(at for at, call in enumerate(calls) if call.values in wanted)
    program = program.with_stored(calls[at] for at in chosen)
    return build.with_program(replace(program, cut_calls=chosen | (program.cut_calls or frozenset())))


def _unscanned_failures(investigation: Investigation) -> list[int]:
    """The worst calls that still fail without the scan's suspects, if no cut was tried on any that does."""
    current = investigation.searches[-1]
    tried = current.oracle.program.cut_calls
    suspects = nodes_of(each for each in standing(current.search.evidence) if each.outcome.visible)
    if tried is None or not suspects or not investigation.exported.whole.result().status.failed:
        return []
    rest = current.oracle.verify(suspects).result()
    is_unscanned = rest.calls and tried.isdisjoint(rest.calls)
    return _worst_failures(rest)[: current.oracle.program.room] if is_unscanned else []


def _decomposed(investigation: Investigation, oracle: FunctionalOracle) -> FunctionalOracle:
    build = investigation.exported
    investigation.step(f"decomposing to {build.settings.level}")
    try:
        return refine(oracle, None, build.settings.level, build.whole.result().status.broke)[0]
    except Inconclusive as reason:
        investigation.evidence.notes.append(f"It was hunted at the ATen level: {reason}")
        return oracle


def _cache_keys(investigation: Investigation, oracle: GraphOracle) -> dict[int, str]:
    """A script's graph that is compiled again for other shapes likely has the same culprits."""
    program, build, is_lasting = oracle.program, investigation.build, investigation.resources.cache.is_lasting
    if not (is_lasting or build.settings.route):
        return {}
    settings = build.settings.for_trials() | {"backend": None}  # a script's own has a new file for each state
    set_up = digest([settings, build.traits.environment, versions(program.device)])
    ops = digest([node.op for node in program.graph.nodes])

    def key(at: int, name: str) -> str:
        node, origin = program.nodes[name], program.origins[name]
        shapes = [program.values.get(each) for each in node.operands]
        return digest([set_up, (node.op, origin.module, origin.occurrence, shapes) if is_lasting else (ops, at)])

    return {at: key(at, unit[0]) for at, unit in enumerate(program.units)}
