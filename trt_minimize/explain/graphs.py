"""The graphs of `torch.compile`. All are judged before any is searched, and a shared fault is searched once."""

import tempfile
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trt_minimize import torch_private
from trt_minimize.config.suite_file import SuiteHunt
from trt_minimize.errors import InputError, summarize, unknown
from trt_minimize.executor.memory import UNLIMITED
from trt_minimize.explain.arguments import start_experiments
from trt_minimize.explain.investigation import Investigation, Next, observe
from trt_minimize.frontend.workload import load_workload
from trt_minimize.observe.graphs import CapturedGraphs
from trt_minimize.observe.journal import Journal
from trt_minimize.observe.patching import observing
from trt_minimize.report.model import Changes, Culprit, faults
from trt_minimize.runtime.hybrid import with_elements
from trt_minimize.runtime.parts import compiling_parts, for_graphs, in_low_precision
from trt_minimize.search.findings import without_search
from trt_minimize.settings import MAX_CALLS, Settings
from trt_minimize.target.builds import ExportBuild, Target
from trt_minimize.target.choose import Workspace, choose_target
from trt_minimize.trial import probes
from trt_minimize.verdict.decide import decide
from trt_minimize.verdict.evidence import Evidence, Finding, Graphs, Proof, site_of

Explain = Callable[[Investigation], None]
_WORST = 2  # samples of a task, whose graphs are searched
_NOT_JUDGED = "Its graphs were not judged."
_NO_NODE = (
    "The task is right in PyTorch, and running the nodes that are wrong by themselves in PyTorch did not fix it. If "
    "the error is small, the backend's rounding may be adding up. Then say how much the task can bear with --metric."
)


def observe_graphs(investigation: Investigation) -> None:
    """Where a pass needs each graph to match too, build them all beside the whole model."""
    evidence = investigation.evidence
    if evidence.graphs_role in (Graphs.JUDGE, Graphs.JUDGE_ALONE):
        try:
            _judge_graphs(investigation, _with_graphs_cast(investigation), range(len(evidence.setup.samples)))
        except BaseException:
            evidence.unjudged.append(_NOT_JUDGED)
            investigation.record()
            raise


def search(investigation: Investigation, explain: Explain) -> Next:
    """`explain` searches one graph, as it would any exported model."""
    role, build = investigation.evidence.graphs_role, investigation.compiled
    if role is Graphs.NEED_PROOF:
        _search_for_task(investigation, explain)
        return Next.STOP
    if role is Graphs.EXPLAIN:
        has_no_graphs = build.settings.route or build.settings.compiler.exports or investigation.target.shipped
        if has_no_graphs:
            why = build.prepared.problem.rstrip(".")
            investigation.evidence.notes.append(f"The search of the functional graph could not run: {why}.")
            return Next.STOP
        if not (build.settings.thorough or _needs_explaining(investigation)):
            return Next.STOP
        _judge_graphs(investigation, _with_graphs_cast(investigation), range(len(investigation.evidence.setup.samples)))
    failing = [name for name, graph in investigation.graphs.items() if decide(graph.evidence, True).verdict != "pass"]
    _search_each(investigation, list(investigation.graphs) if build.settings.thorough else failing, explain)
    return Next.STOP


def _needs_explaining(investigation: Investigation) -> bool:
    """Whether the whole model fails, or matches only as far as a search of its graphs can confirm."""
    investigation.wait_for_verdict()
    observed = investigation.evidence.observed
    assert observed
    return observed.outcome.status.failed or without_search(observed.outcome) is not observed.outcome


def _with_graphs_cast(investigation: Investigation) -> Changes:
    build = investigation.compiled
    return replace(build.unchanged, casts_graphs=bool(build.settings.precision), low_precision_results=False)


def _search_for_task(investigation: Investigation, explain: Explain) -> None:
    """The graphs that match are searched too, since a task may show what one call does not."""
    build, plans = investigation.compiled, investigation.plans
    if not _needs_explaining(investigation):
        return
    changes = build.unchanged
    if plans:
        holding = (each for each in investigation.attempts if plans.in_pytorch(each).holds)
        changes = next(holding, _with_graphs_cast(investigation))
        if build.prepared.quantization == "loss" and not changes.unquantized_modules:
            return
    if not (build.settings.compiler.compiles or changes.casts_graphs):
        return
    failure = build.whole.result() if changes.casts_graphs else build.changed(changes).result()
    worst = sorted(failure.worst_calls[:_WORST]) or [0]
    leading_up = range(min(failure.calls, default=0) + 1)  # they make the state that the first wrong call has
    _judge_graphs(investigation, changes, leading_up if build.case.is_stateful else worst)
    _search_each(investigation, list(investigation.graphs), explain)
    if failure.status.failed:
        _prove(investigation, changes)


def _prove(investigation: Investigation, base: Changes) -> None:
    """Find the fewest faults whose nodes must run in PyTorch for the task to hold."""
    decisions = [decide(graph.evidence) for graph in investigation.graphs.values()]
    groups = [
        group for group in faults([c for each in decisions for c in each.culprits + each.latent]) if group[0].nodes
    ]

    def holds(chosen: Sequence[list[Culprit]]) -> bool:
        investigation.step("verifying")
        sites = frozenset(site_of(node) for group in chosen for culprit in group for node in culprit.nodes)
        investigation.attempts.append(changes := replace(base, pytorch_sites=sorted(map(list, sites))))
        investigation.evidence.proofs.append(
            proof := Proof(investigation.compiled.changed(changes).result().holds, sites)
        )
        return proof.holds

    if not (groups and holds(groups)):
        if not base.casts_graphs and all(each.verdict != "inconclusive" for each in decisions):
            investigation.evidence.notes.append(_NO_NODE)
        return
    for group in list(groups):
        if (fewer := [each for each in groups if each is not group]) and holds(fewer):
            groups = fewer


def _judge_graphs(investigation: Investigation, changes: Changes, indices: Sequence[int]) -> None:
    """Capture the graphs of these calls, start the build of each, and wait for their verdicts."""
    resources, stack, opened = investigation.resources, investigation.stack, investigation.graphs
    for hunt in _capture(investigation, changes, indices):
        investigation.evidence.graphs.append((hunt.name, evidence := Evidence.of(hunt.model, hunt.settings)))
        with evidence.keeping_errors():
            workspace = Workspace.open(replace(hunt.settings, start=None, end=None, skip=()), resources, stack)
            target = choose_target(
                load_workload(hunt.model, list(hunt.inputs), workspace.settings, workspace.device), workspace
            )
            opened[hunt.name] = graph = observe(_with_scope(target, hunt.settings), evidence, resources, stack)
            if resources.pool.cap != UNLIMITED:  # loading the next one takes memory too
                graph.build.whole.result()
            if isinstance(graph.build, ExportBuild) and not hunt.settings.verdict_only:
                start_experiments(graph.build)
    known = {name for graph in opened.values() for name in graph.build.prepared.user_nodes}
    settings = investigation.build.settings
    for name in (name for name in (settings.start, settings.end, *settings.skip) if name and name not in known):
        raise unknown("node", name, known)
    for graph in opened.values():
        with graph.evidence.keeping_errors():
            graph.wait_for_verdict()


def _with_scope(target: Target, asked: Settings) -> Target:
    """--start, --end and --skip apply to each graph that has such a node."""
    prepared = target.build.prepared
    start, end = (name if name in prepared.user_nodes else None for name in (asked.start, asked.end))
    settings = replace(prepared.settings, start=start, end=end, skip=asked.skip)
    return replace(target, build=replace(target.build, prepared=replace(prepared, settings=settings)))


def _capture(investigation: Investigation, changes: Changes, indices: Sequence[int]) -> list[SuiteHunt]:
    investigation.step("capturing the model with torch.compile")
    build = investigation.compiled
    case, settings = build.case, for_graphs(build.settings, changes)
    model: Any = in_low_precision(case.saved.load_module(), build.settings, changes)
    folder, most = Path(tempfile.mkdtemp(dir=case.folder)), max(len(indices), MAX_CALLS)
    journal = Journal(folder, Settings(), keeps_all=True, max_calls=most, judges_functions=False)
    torch_private.reset_dynamo()
    with observing(journal), torch.no_grad():
        compile_ = partial(torch_private.compile_always, backend="eager")
        model = compiling_parts(model, changes.parts, compile_) if case.task else compile_(model)
        try:
            for index, call in ((index, case.calls[index]) for index in indices):
                if call.fresh and index and not case.task:  # PyTorch cannot go on from the state before
                    model = compile_(in_low_precision(case.saved.load_module(), build.settings, changes))
                case.call(model, case.arguments(call, cast=changes.low_precision_results), call.sample)
        except Exception as error:
            raise InputError(
                f"{build.prepared.problem}\ntorch.compile cannot run it: {summarize(error, 200)}".strip()
            ) from error
    unjudged, notes = journal.notes()
    investigation.evidence.unjudged += unjudged
    investigation.evidence.notes += notes

    graphs = CapturedGraphs(journal)
    hunts = map(graphs.hunt, graphs.records)
    return [
        replace(each, settings=replace(settings, imports=(*settings.imports, *each.settings.imports))) for each in hunts
    ]


def _search_each(investigation: Investigation, names: list[str], explain: Explain) -> None:
    left = [name for name in names if investigation.graphs[name].evidence.end is None]
    while left:
        first = investigation.graphs[name := left.pop(0)]
        with first.evidence.keeping_errors():
            explain(first)
        kind = _kind(first)
        alike = {
            other: investigation.graphs[other] for other in left if kind and _kind(investigation.graphs[other]) == kind
        }
        for other in _explained_by(first, name, alike):
            left.remove(other)


def _kind(graph: Investigation) -> Hashable:
    """Equal for graphs with the same nodes and the same error. None if the functional graph may not stand for it."""
    build = graph.target.build
    if (program := build.runner.context.functional) is None:
        return None
    differs = build.prepared.has_effects or build.prepared.rewritten or build.prepared.swapped
    failure = build.whole.result()
    return (program.digest, failure.signature) if failure.status.broke and not differs else None


def _explained_by(searched: Investigation, name: str, alike: dict[str, Investigation]) -> list[str]:
    """Those of the `alike` graphs that match with the searched one's culprits in PyTorch. They get those culprits."""
    found = decide(searched.evidence)
    if not (found.verified_by and (nodes := [node.aten_name for each in found.culprits for node in each.nodes])):
        return []
    runners = {other: graph.build.runner for other, graph in alike.items()}
    answers = {
        other: each.submit(probes.verify, with_elements(each.context.program, nodes)) for other, each in runners.items()
    }
    explained = [other for other, answer in answers.items() if answer.result().status.right]
    culprits = [replace(each, samples=[], first_call=None) for each in found.culprits]
    note = f"It fails as {name} does, and matches with the same nodes in PyTorch."
    for other in explained:
        alike[other].evidence.findings.append(Finding(culprits, "rebuilt_graph", notes=[note]))
        alike[other].finish()
    return explained
