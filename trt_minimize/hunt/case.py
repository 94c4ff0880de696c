"""The hunt of one case that is loaded: observe, search, classify, diagnose."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trt_minimize.backends import versions
from trt_minimize.diagnose import diagnose
from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.diagnose.fix import find_fix
from trt_minimize.diagnose.levels import refine
from trt_minimize.errors import Inconclusive
from trt_minimize.graph.ir import dtype_name
from trt_minimize.hunt import describe
from trt_minimize.hunt.arguments import experiments_on_arguments
from trt_minimize.hunt.causes import (
    MANY_OPS,
    Cause,
    Intermittent,
    functionalization_at_fault,
    option_at_fault,
)
from trt_minimize.hunt.loading import Loaded, Resources
from trt_minimize.hunt.original import OriginalGraph
from trt_minimize.hunt.scope import find_scope
from trt_minimize.hunt.steps import culprit_of_file
from trt_minimize.hunt.verdict import concluded
from trt_minimize.outcome import Observed, Outcome, Status
from trt_minimize.report import wording
from trt_minimize.report.model import Fix, Report, Stats
from trt_minimize.search.classic import traverse
from trt_minimize.search.classify import classify
from trt_minimize.search.driver import Search
from trt_minimize.search.findings import standing, without_search
from trt_minimize.search.problem import NONE, NodeSet
from trt_minimize.settings import stored
from trt_minimize.store.log import digest
from trt_minimize.trial import direct
from trt_minimize.trial.likeness import file_resembles
from trt_minimize.trial.oracles import FunctionalOracle, GraphOracle, Searched
from trt_minimize.trial.quantization import QuantizationOracle

_UNLIKE_FILE = (
    "A fresh build fails too, but not as the built file does. So the file may also be stale, or made with other "
    "settings."
)


def functional_oracle(ready: Loaded) -> FunctionalOracle | None:
    kind = QuantizationOracle if ready.prepared.quantization == "loss" else FunctionalOracle
    program = ready.runner.context.functional
    return kind(ready.runner.on(program), ready.runner) if program else None


class CaseHunt:
    """It gathers evidence. `report` says what that shows, whenever it is asked."""

    def __init__(self, ready: Loaded, shared: Resources, observed: Observed | None, started: float) -> None:
        self._ready, self._prepared, self._settings = ready, ready.prepared, ready.prepared.settings
        self._shared, self._progress, self._script, self._started = shared, shared.progress, observed, started
        self._observed: Outcome | None = None  # unless the first search tells it
        self._searches: list[tuple[GraphOracle, Search]] = []
        self._original = OriginalGraph(ready)
        self._notes: list[str] = []
        self._fresh_build: Any = None
        self._cause: Cause | None = None  # one that lies in no node, and explains it all
        self._first_causes: list[Cause] = []  # those that end the build before it comes to the nodes
        self._stats, self._has_ended, self._is_unlike_file, self._has_rate = Stats(), False, False, False

    @property
    def _may_look_elsewhere(self) -> bool:
        """Whether every node is searched for a fault of the backend, and a script's own build was not right."""
        settings, is_right = self._settings, self._observed and not self._observed.status.failed
        is_narrowed = settings.start or settings.end or settings.skip or settings.strategy != "auto"
        return not (is_narrowed or is_right or settings.level != "aten" or self._prepared.quantization == "loss")

    def search(self) -> None:
        settings = self._settings
        if (settings.built and not self._judge_file(settings.built)) or (
            self._script and not self._rebuild(self._script)
        ):
            self._has_ended = True
            return
        if self._may_look_elsewhere and not settings.verdict_only:
            self._find_first_causes()
        oracle = functional_oracle(self._ready)
        if (settings.verdict_only or settings.level != "aten" or oracle is None) and not self._observed:
            self._progress.step("compiling the whole model")
            self._observed = without_search(self._ready.whole.result())
        if oracle is None and not (self._first_causes or self._cause or settings.verdict_only):
            self._notes.append(f"The search of the functional graph could not run: {self._prepared.problem}.")
        if settings.verdict_only or (settings.level != "aten" and classify(self._observed).verdict == "inconclusive"):
            self._has_ended = True
            return
        if not (self._observed or settings.route):
            self._ready.whole.add_done_callback(self._announce)
        if oracle and not self._cause:
            self._search_functional(oracle if settings.level == "aten" else self._refined(oracle))
        before = next(iter(self._found()), None)
        if why_not := self._search_original(before) if not self._cause and self._original.is_needed(before) else "":
            self._notes.append(f"The search of the original graph could not run: {why_not}")
        is_explained = self._cause or self._first_causes or any(each.findings.culprits for each in self._found())
        if self._may_look_elsewhere and not is_explained:
            self._blame_option([])
        self._has_ended = not why_not

    def report(self, blank: Report) -> Report:
        prepared, traits, settings, found = self._prepared, self._ready.traits, self._settings, self._found()
        observed = self._observed or (found[0].findings.whole if found else None)
        by_step = self._script is not None and self._script.has_step and self._fresh_build == "right"
        found = [] if self._cause else found
        behind = found[0].findings.whole if found and self._first_causes else None
        conclusion = classify(
            observed,
            [each.findings for each in found],
            cut_short=not self._has_ended or self._is_unlike_file,
            by_step=by_step or self._cause is not None or bool(behind and behind.status.right),
        )
        report = replace(
            blank,
            environment=blank.environment | traits.environment,
            samples=list(dict.fromkeys(call.sample for call in prepared.case.calls)),
            calls=describe.calls(prepared.case.calls),
            reference=dtype_name(prepared.reference) if prepared.reference else None,
            quantization=prepared.quantization,
            fresh_build=self._fresh_build,
            notes=[*prepared.notes, *traits.notes, *self._notes],
            stats=self._stats,
        )
        report = concluded(describe.with_findings(report, found, settings), observed, conclusion)
        if by_step and observed and settings.built:
            report.culprits.append(culprit_of_file(settings, observed))
        if self._cause:
            report.culprits, report.fix = [self._cause.culprit], self._behind_first_causes(self._cause.fix)
        report.culprits += (each.culprit for each in self._first_causes)
        program = found[0].oracle.program if found and settings.level == "aten" else prepared.functional
        if observed and program and (found or not settings.built):
            report.coverage = describe.coverage(program, observed)
        if program and settings.route and not found:  # a baseline compares all the graphs of a model
            report.graph = describe.graph(program, {})
        if report.failure == "build_error" and traits.on_build_error:
            report.notes.append(traits.on_build_error)
        if not conclusion.blames and settings.level != "aten":
            state = "right" if report.verdict == "fail" else "wrong"
            report.notes.append(f"Decomposed to {settings.level}, the model is {state}. Hunt it with --level aten.")
        elif report.verdict == "fail" and not report.complete and found and found[-1].evidence.finished:
            report.notes += describe.why_incomplete(report, found[-1].findings, settings)
        return report

    def diagnose(self, report: Report, model: str | None, inputs: list[str]) -> Iterator[Report]:
        found = self._found()
        suspects = [(each.oracle, suspect) for each in found for suspect in each.findings.culprits]
        of_nodes, others = replace(report, culprits=report.culprits[: len(suspects)]), report.culprits[len(suspects) :]
        inquiry = Inquiry(
            found, suspects, self._ready.traits, of_nodes, model, inputs, self._progress, self._shared.guard
        )
        if report.verdict == "fail" and any(each.nodes for each in report.culprits):
            for each in diagnose(inquiry):
                yield replace(each, culprits=each.culprits + others, fix=self._behind_first_causes(each.fix))
        elif self._first_causes and not self._cause and report.complete and self._settings.fix:
            self._progress.step("looking for a fix")
            yield replace(report, fix=find_fix(inquiry))

    def _found(self) -> list[Searched]:
        return [Searched(oracle, search.evidence, search.findings()) for oracle, search in self._searches]

    def _find_first_causes(self) -> None:
        for experiment in experiments_on_arguments(self._ready):
            self._observed = self._observed or self._ready.whole.result()
            if found := experiment(self._ready):
                self._first_causes.append(found[0])
                self._go_on_with(found[1])
        if self._first_causes and self._ready.whole.result().status.right:
            self._cause = self._first_causes.pop()
        elif cause := functionalization_at_fault(self._ready):
            self._first_causes.append(cause)

    def _behind_first_causes(self, fix: Fix | None) -> Fix | None:
        """The fix was tested without them, so its code must remove them too."""
        settings = [each.setting for each in self._first_causes if each.setting]
        return replace(fix, recipe="\n".join([*settings, fix.recipe])) if fix and fix.recipe else fix

    def _go_on_with(self, ready: Loaded) -> None:
        self._ready, self._prepared, self._original, self._searches = ready, ready.prepared, OriginalGraph(ready), []

    def _judge_file(self, path: Path) -> bool:
        """A built file gives the verdict. Returns whether a fresh build can add to that."""
        self._progress.step(f"running {path.name}")
        self._observed = outcome = without_search(self._ready.runner.submit(direct.shipped, path).result())
        if outcome.status.failed and not self._settings.verdict_only:
            self._script = Observed(outcome, has_step=True)
        return self._script is not None

    def _rebuild(self, script: Observed) -> bool:
        """A script's own build gives the verdict. Returns whether a search can add to that."""
        self._observed = outcome = script.outcome
        if script.results and outcome.status is Status.MISMATCH:
            again = self._ready.runner.submit(direct.rejudge, dict(script.results), lowers=()).result()
            if without_search(again).status is Status.MATCH:
                self._observed = again
                return False
        if outcome.status.failed:
            self._progress.step("building the graph afresh")
            if (fresh := self._ready.whole.result().status) is not Status.UNKNOWN:
                is_same = fresh.broke == outcome.status.broke
                self._fresh_build = "right" if fresh.right else "same" if is_same else "different"
        if self._settings.built and self._fresh_build == "same" and outcome.status is Status.MISMATCH:
            alike = self._ready.runner.submit(file_resembles, outcome.calls, lowers=()).result()
            self._is_unlike_file = alike is not True
        if self._settings.built and (self._is_unlike_file or self._fresh_build == "different"):
            self._notes.append(_UNLIKE_FILE)
        return outcome.status.right or self._fresh_build == "same"

    def _refined(self, oracle: FunctionalOracle) -> FunctionalOracle:
        self._progress.step(f"decomposing to {self._settings.level}")
        try:
            return refine(oracle, None, self._settings.level, self._ready.whole.result().status.broke)[0]
        except Inconclusive as reason:
            self._notes.append(f"It was hunted at the ATen level: {reason}")
            return oracle

    def _search_functional(self, oracle: FunctionalOracle) -> None:
        settings, scope = self._settings, find_scope(oracle.program, self._prepared.user_nodes, self._settings)
        keys = self._cache_keys(oracle)
        known_right = {node for node, key in keys.items() if self._shared.cache.was_right(key)}
        on_tried, on_hidden = partial(self._on_tried, oracle, keys), partial(self._original.start_verifying, oracle)
        search = Search(oracle.topology(), oracle, scope.nodes, self._progress, on_tried, on_hidden)
        self._searches.append((oracle, search))
        if isinstance(oracle, QuantizationOracle):
            search.attribute_loss(oracle)
        elif settings.strategy == "auto":
            search.begin(first := set(scope.nodes) - known_right)
            if self._may_look_elsewhere and self._looks_elsewhere(search):
                return
            search.finish(first, scan_rest=True)
            self._stats.cached = (
                len(known_right - search.evidence.scanned.keys()) if self._shared.cache.is_lasting else 0
            )
        else:
            self._progress.step(f"{settings.strategy} traversal")
            search.check(traverse(settings, scope.steps, scope.skipped, oracle))

    def _looks_elsewhere(self, search: Search) -> bool:
        """After the scan: whether the cause lies in no node, or another search has taken this one's place."""
        whole, evidence = self._ready.whole.result(), search.evidence
        visible = [each for each in standing(evidence) if each.outcome.visible]
        ops = [
            wording.short_op(evidence.topology.families[min(each.nodes)])
            for each in visible
            if each.outcome.status.broke
        ]
        if len(ops := list(dict.fromkeys(filter(None, ops)))) >= MANY_OPS:
            self._blame_option(ops)
        if visible or self._has_rate or not Intermittent.shows_in(whole, self._prepared.case.calls):
            return self._cause is not None
        self._progress.step("measuring how often it fails")
        self._observed, self._has_rate = self._observed or whole, True
        if isinstance(found := (intermittent := Intermittent(self._ready, whole)).cause(), Cause):
            self._cause = found
            return True
        self._notes.append(found)
        if not ((longer := intermittent.for_search()) and (oracle := functional_oracle(longer))):
            return False
        self._go_on_with(longer)
        self._search_functional(oracle)
        return True

    def _blame_option(self, ops: list[str]) -> None:
        if (whole := self._ready.whole.result()).status.failed and not (whole.rate or whole.status is Status.TIMEOUT):
            self._observed = self._observed or whole
            self._cause = option_at_fault(self._ready, whole, ops)

    def _announce(self, whole: Future[Outcome]) -> None:
        if not (whole.cancelled() or whole.exception()):
            report = Report(settings=stored(self._settings), quantization=self._prepared.quantization)
            if (report := concluded(report, without_search(whole.result()))).verdict != "inconclusive":
                self._progress.verdict(wording.verdict(report))

    def _cache_keys(self, oracle: GraphOracle) -> dict[int, str]:
        """A script's graph that is compiled again for other shapes likely has the same culprits."""
        program, is_lasting = oracle.program, self._shared.cache.is_lasting
        if not (is_lasting or self._settings.route):
            return {}
        settings = self._settings.for_trials() | {"backend": None}  # a script's own has a new file for each state
        set_up = digest([settings, self._ready.traits.environment, versions(program.device)])
        ops = digest([node.op for node in program.graph.nodes])

        def key(at: int, name: str) -> str:
            node, origin = program.nodes[name], program.origins[name]
            shapes = [program.values.get(each) for each in node.operands]
            return digest([set_up, (node.op, origin.module, origin.occurrence, shapes) if is_lasting else (ops, at)])

        return {at: key(at, unit[0]) for at, unit in enumerate(program.units)}

    def _search_original(self, before: Searched | None) -> str:
        """Search on in the graph as the user has it, with the known culprits in PyTorch. Returns why it cannot."""
        self._progress.step("searching the graph with its writes and layouts")
        try:
            if before:
                oracle = self._original.oracle(before.oracle, before.findings)
            elif any(each.culprit.stage == "functionalization" for each in self._first_causes):
                oracle = self._original.rebuilt()
            else:
                oracle = self._original.oracle()
        except RuntimeError as error:
            return str(error)
        if not (check := oracle.verify(oracle.everything).result()).status.right:
            return f"{check.message or 'the exported graph does not give the results of the model'}."
        leads, seen_outside = oracle.differences()
        topology = replace(oracle.topology(), leads=leads if before else NONE)
        scope = find_scope(oracle.program, self._prepared.user_nodes, self._settings).nodes
        on_tried = partial(self._on_tried, oracle, {})
        search = Search(topology, oracle, [n for n in scope if n not in oracle.given], self._progress, on_tried)
        self._searches.append((oracle, search))
        if before:
            known = (before.evidence.signatures(each.outcome) for each in before.findings.culprits)
            search.evidence.explained = frozenset[str]().union(*known)
        search.auto(seen_outside)
        return ""

    def _on_tried(self, oracle: GraphOracle, keys: dict[int, str], nodes: NodeSet, outcome: Outcome) -> None:
        for node in nodes & keys.keys():
            self._shared.cache.note(keys[node], outcome.status.right)
        if outcome.status.failed:
            first = self._stats.first_suspect_seconds
            self._stats.first_suspect_seconds = first or round(time.monotonic() - self._started, 2)
            names = dict.fromkeys(node.name for node in describe.nodes(oracle.program, nodes))
            self._progress.suspect(", ".join(list(names)[:4]))
