"""Fixes of a model that is lowered as it is called. Each is verified on the whole model or task."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

from trt_minimize.explain.investigation import Investigation
from trt_minimize.explain.modules import ModulePlans
from trt_minimize.fix.candidate import Candidate, Candidates
from trt_minimize.fix.nodes import cannot_leave_to_pytorch
from trt_minimize.fix.recipes import compile_code, mixed_code, modelopt_code
from trt_minimize.graph.capture import DTYPES
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Changes, error_of
from trt_minimize.report.wording import describe_error, modules_in_words, options_in_words, short_op
from trt_minimize.verdict.decide import decide
from trt_minimize.verdict.evidence import Evidence, Graphs, Proof, site_of

_BY_GRAPH = "build each graph from an export of it, which has fixed integers and takes its inputs on one device"


def candidates(investigation: Investigation) -> Candidates:
    evidence, build, plans = investigation.evidence, investigation.compiled, investigation.plans
    if evidence.graphs_role is Graphs.JUDGE_ALONE:
        return "none can be tested on the whole model, since run_a takes one graph at a time."
    if evidence.graphs_role is not Graphs.NEED_PROOF and (
        plans := ModulePlans.if_pytorch_misses(investigation, build.unchanged)
    ):
        plans.search()

    # Each attempt that holds is smaller than any before it that does.
    for changes in reversed(investigation.attempts):
        if changes.pytorch_sites and build.settings.compiler.exports:
            return cannot_leave_to_pytorch(_site(*changes.pytorch_sites[0]))
        yield candidate_of(investigation, plans, changes, build.changed(changes).result())
    if evidence.graphs_role is Graphs.NEED_PROOF:
        return "no change met the limit."

    last = yield from _from_the_graphs(investigation)
    why = last.message or describe_error(error_of(last.gap))
    return f"the whole model did not match with any change tried. The last gave: {why}"


def best_in_pytorch(investigation: Investigation) -> Candidate | None:
    """The best plan of modules that was simulated, which no build has confirmed."""
    plans = investigation.plans
    best = plans.best() if plans else None
    return candidate_of(investigation, plans, *best) if best else None


def _from_the_graphs(investigation: Investigation) -> Generator[Candidate, None, Outcome]:
    """Compile options, if they fix the graphs. Then our own build of each graph, with its culprits in PyTorch."""
    build, evidence = investigation.compiled, investigation.evidence
    failing = [(graph, decision) for _, graph in evidence.graphs if (decision := decide(graph)).verdict == "fail"]
    options: dict[str, Any] = {}
    needed: dict[str, Any] = {}
    for graph, decision in failing:
        options |= _options_that_fix(graph)
        if any(culprit.stage in ("option", "runtime") for culprit in decision.culprits):
            needed |= _options_that_fix(graph)

    culprits = [culprit for _, decision in failing for culprit in decision.culprits + decision.latent]
    sites = sorted(map(list, {site_of(node) for culprit in culprits for node in culprit.nodes}))
    casts_graphs = bool(build.settings.precision)
    ladder = [
        replace(build.unchanged, options=needed, functional=not sites, pytorch_sites=sites, casts_graphs=casts_graphs)
    ]
    if options and all(_options_that_fix(graph) for graph, _ in failing if graph.fixes):
        ladder.insert(0, replace(build.unchanged, options=options))

    for changes, answer in zip(ladder, [build.changed(each) for each in ladder], strict=True):
        evidence.proofs.append(Proof((outcome := answer.result()).status.right))
        yield candidate_of(investigation, None, changes, outcome)
    return outcome


def _options_that_fix(graph: Evidence) -> dict[str, Any]:
    """Those of the graph's verified fix, if it needs nothing else."""
    changes = graph.fixes[-1].changes if graph.fixes and graph.fixes[-1].verified else Changes()
    return changes.options if changes == Changes(changes.options, following_casts=changes.following_casts) else {}


def candidate_of(
    investigation: Investigation, plans: ModulePlans | None, changes: Changes, outcome: Outcome
) -> Candidate:
    modules = changes.unquantized_modules or changes.fp32_modules
    return Candidate(
        changes=changes,
        description=_describe(changes),
        outcome=outcome,
        recipe=_recipe(investigation, plans, changes),
        is_tuned=bool(modules) or investigation.evidence.graphs_role is Graphs.NEED_PROOF,
        tries=len(investigation.attempts),
        timed=investigation.compiled.timed_with(changes),
        measures={"precise_share": plans.share(modules)} if plans and modules else {},
    )


def _describe(changes: Changes) -> str:
    words = options_in_words(changes.options)
    if changes.fp32_modules:
        words.append(f"keep {modules_in_words(changes.fp32_modules)} in fp32")
    if changes.unquantized_modules:
        words.append(f"leave {modules_in_words(changes.unquantized_modules)} unquantized")
    if changes.pytorch_sites:
        words.append(f"keep {', '.join(dict.fromkeys(_site(*each) for each in changes.pytorch_sites))} in PyTorch")
    elif changes.functional:
        words.append(_BY_GRAPH)
    return ", and ".join(words)


def _site(_module: str, op: str, source: str) -> str:
    return f"{short_op(op)} at {source}" if source else short_op(op)


def _recipe(investigation: Investigation, plans: ModulePlans | None, changes: Changes) -> str:
    """There is none for a change that needs our own build of each graph."""
    settings, lines = investigation.build.settings, []
    if changes.pytorch_sites or changes.functional:
        return ""
    if plans and changes.unquantized_modules:
        lines.append(modelopt_code(plans.quantizers_in(changes.unquantized_modules)))
    if changes.fp32_modules or (settings.precision and not changes.casts_graphs):
        lines.append(mixed_code(DTYPES[settings.precision or ""], changes))
    return "\n".join([*lines, *compile_code(settings, changes)])
