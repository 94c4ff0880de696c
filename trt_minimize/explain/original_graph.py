"""The search of the graph as the user has it, for a failure that the functional graph may not have."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from trt_minimize.explain.investigation import GraphSearch, Investigation, Next
from trt_minimize.explain.scope import find_scope
from trt_minimize.search.driver import Search
from trt_minimize.search.findings import Findings
from trt_minimize.search.problem import NONE
from trt_minimize.trial.oracles import GraphOracle, OriginalOracle, RebuiltOracle, Searched
from trt_minimize.verdict.evidence import Finding


def search(investigation: Investigation) -> Next:
    """The culprits of the functional graph stay in PyTorch."""
    build, before = investigation.exported, next(iter(investigation.searched()), None)
    if not _is_needed(investigation, before):
        return Next.GO_ON
    investigation.step("searching the graph with its writes and layouts")
    try:
        oracle = _oracle(investigation, before.oracle, before.findings) if before else _oracle(investigation)
    except RuntimeError as error:
        return _cannot_run(investigation, str(error))
    if not (check := oracle.verify(oracle.everything).result()).status.right:
        return _cannot_run(
            investigation, f"{check.message or 'the exported graph does not give the results of the model'}."
        )

    leads, seen_outside = oracle.differences()
    topology = replace(oracle.topology(), leads=leads if before else NONE)
    scope = [
        node
        for node in find_scope(oracle.program, build.prepared.user_nodes, build.settings).nodes
        if node not in oracle.given
    ]
    started = Search(topology, oracle, scope, investigation.resources.progress, partial(investigation.tell_of, oracle))
    investigation.searches.append(GraphSearch(oracle, started))
    if before:
        known = (before.evidence.signatures(each.outcome) for each in before.findings.culprits)
        started.evidence.explained = frozenset[str]().union(*known)
    started.auto(seen_outside)
    whole = started.findings().whole
    if isinstance(oracle, RebuiltOracle) and whole and whole.status.right:  # so the causes before it are all
        investigation.causes[-1] = replace(investigation.causes[-1], explains_all=True)
    return Next.GO_ON


def start_verifying(investigation: Investigation, functional: GraphOracle, found: Findings) -> None:
    """Beside the functional graph's own verification."""
    if _may_be_searched(investigation) and _may_differ(investigation, functional, found):
        with suppress(RuntimeError):
            _oracle(investigation, functional, found).verify(NONE)


def _cannot_run(investigation: Investigation, why: str) -> Next:
    note = f"The search of the original graph could not run: {why}"
    investigation.evidence.findings.append(Finding(leaves_doubt=True, notes=[note]))
    return Next.GO_ON


def _may_be_searched(investigation: Investigation) -> bool:
    build = investigation.exported
    is_default = build.settings.strategy == "auto" and build.settings.level == "aten"
    return is_default and not build.case.random and build.prepared.quantization != "loss" and build.takes_any_graph


def _is_needed(investigation: Investigation, functional: Searched | None) -> bool:
    """Whether the user's build may fail for a reason that the functional graph does not have."""
    if not (_may_be_searched(investigation) and investigation.build.whole.result().status.failed):
        return False
    if functional is None:
        return True
    found = functional.findings
    if not (found.matched and found.whole and found.whole.status.failed):
        return False
    return found.alike is False or not found.culprits or _may_differ(investigation, functional.oracle, found)


def _may_differ(investigation: Investigation, functional: GraphOracle, found: Findings) -> bool:
    prepared = investigation.build.prepared
    if prepared.has_effects or found.alike:
        return prepared.has_effects
    # Outputs that only drift would have shown a wrong in-place op. A build error or a NaN hides it.
    is_seen = functional.is_users_graph or any(each.drift for each in found.culprits)
    return prepared.rewritten or (prepared.swapped and not is_seen)


def _oracle(
    investigation: Investigation, functional: GraphOracle | None = None, found: Findings | None = None
) -> OriginalOracle:
    """It keeps in PyTorch what was `found` in the functional graph. Raises `RuntimeError` if there is no such graph."""
    build = investigation.exported
    investigation.original = investigation.original or build.runner.on(build.prepared.original())
    if functional is None or found is None:
        never_built = any(cause.culprit.stage == "functionalization" for cause in investigation.causes)
        return (RebuiltOracle if never_built else OriginalOracle)(investigation.original, build.runner)
    oracle, origins = OriginalOracle(investigation.original, build.runner), functional.program.origins
    oracle.given = oracle.made_from({origins[name].name for name in functional.names(found.fallback)})
    return oracle
