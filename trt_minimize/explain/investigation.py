"""What the explainers of one target share: its build, and the searches that are under way."""

import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING

from trt_minimize.explain import describe
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report import wording
from trt_minimize.report.model import Changes, Culprit
from trt_minimize.search.driver import Search
from trt_minimize.search.problem import NodeSet
from trt_minimize.target.builds import Build, CompileBuild, ExportBuild, Target
from trt_minimize.target.resources import Resources
from trt_minimize.trial import budget, direct
from trt_minimize.trial.oracles import GraphOracle, Searched
from trt_minimize.trial.runner import Runner
from trt_minimize.trial.shipped import shipped
from trt_minimize.trial.shipped_parts import shipped_parts
from trt_minimize.verdict.evidence import Evidence, Finding, Graphs, Observation
from trt_minimize.verdict.report import report_of

if TYPE_CHECKING:
    from trt_minimize.explain.modules import ModulePlans
    from trt_minimize.explain.onnx.search import FileSearch

_UNSTEADY = "a second copy of the model gives other results than the first, even in PyTorch. It may be random."


class Next(Enum):
    GO_ON = "go on"
    STOP = "stop"  # later explainers have nothing to add


@dataclass(frozen=True)
class Workaround:
    """Options with which the user's own build is to be right."""

    description: str
    changes: Changes
    outcome: Future[Outcome]
    recipe: str


@dataclass(frozen=True)
class Cause:
    """A culprit that lies in no node."""

    culprit: Culprit
    explains_all: bool  # the build is right without it
    workaround: Workaround | None = None
    setting: str = ""  # a line of code that removes it


@dataclass(frozen=True)
class GraphSearch:
    oracle: GraphOracle
    search: Search
    first: frozenset[int] | None = None  # the nodes that are scanned first

    def result(self) -> Searched:
        return Searched(self.oracle, self.search.evidence, self.search.findings())


@dataclass
class Investigation:
    target: Target
    evidence: Evidence
    resources: Resources
    stack: ExitStack
    build: Build  # the target's, or a change of it in which a cause no longer hides the nodes
    is_fresh: bool  # the verdict comes from that build, and not from a file or from a script's calls
    causes: list[Cause] = field(default_factory=list)
    searches: list[GraphSearch] = field(default_factory=list)
    original: Runner | None = None  # of trials on the graph as the user has it, once that is needed
    modules: list["ModulePlans"] = field(default_factory=list)  # for half precision, and then for quantization
    onnx: "FileSearch | None" = None
    graphs: dict[str, "Investigation"] = field(default_factory=dict)
    attempts: list[Changes] = field(default_factory=list)  # with which a model of several graphs was built whole
    _is_recorded: bool = False

    @property
    def plans(self) -> "ModulePlans | None":
        return self.modules[-1] if self.modules else None

    @property
    def exported(self) -> ExportBuild:
        assert isinstance(self.build, ExportBuild)
        return self.build

    @property
    def compiled(self) -> CompileBuild:
        assert isinstance(self.build, CompileBuild)
        return self.build

    @property
    def may_blame_more_than_nodes(self) -> bool:
        """Whether every node is searched for a fault of the backend, in a build that may have one."""
        settings, observed = self.build.settings, self.evidence.observed
        is_narrowed = settings.start or settings.end or settings.skip or settings.strategy != "auto"
        is_right = not self.is_fresh and observed is not None and not observed.outcome.status.failed
        return not (is_narrowed or is_right or settings.level != "aten" or self.build.prepared.quantization == "loss")

    def step(self, doing: str) -> None:
        self.resources.progress.step(doing)

    def tell_of(self, oracle: GraphOracle, nodes: NodeSet, outcome: Outcome) -> None:
        if outcome.status.failed:
            self.tell_of_suspect([node.name for node in describe.nodes(oracle.program, nodes)])

    def tell_of_suspect(self, names: list[str]) -> None:
        """Show the user a suspect as soon as it is found."""
        stats, seconds = self.evidence.setup.stats, round(time.monotonic() - self.evidence.started, 2)
        stats.first_suspect_seconds = stats.first_suspect_seconds or seconds
        self.resources.progress.suspect(", ".join(list(dict.fromkeys(names))[:4]))

    def go_on_with(self, build: ExportBuild) -> None:
        self.build, self.searches, self.original = build, [], None

    def searched(self) -> list[Searched]:
        """There are none if a cause explains it all."""
        return [] if any(cause.explains_all for cause in self.causes) else [each.result() for each in self.searches]

    def wait_for_verdict(self) -> None:
        """A failure of the model in our own copy counts only if PyTorch gets that copy right."""
        if self.evidence.observations or self.evidence.graphs_role is Graphs.JUDGE_ALONE:
            return
        self.step("compiling the whole model")
        outcome = self.target.build.whole.result()
        may_be_ours = outcome.status.failed and isinstance(self.build, CompileBuild)
        if may_be_ours and not self.build.runner.submit(direct.uncompiled).result().status.right:
            outcome = Outcome(Status.UNKNOWN, message=_UNSTEADY)
        self._observe(outcome)

    def finish(self) -> None:
        self.wait_for_verdict()
        for graph in self.graphs.values():
            if graph.evidence.end is None:
                graph.finish()
        self.evidence.is_explained = True

    def record(self) -> None:
        """Add to the evidence what is known now. It waits for nothing, and does so only once."""
        if self._is_recorded:
            return
        self._is_recorded, evidence = True, self.evidence
        if not evidence.observations and evidence.graphs_role is not Graphs.JUDGE_ALONE:
            whole = self.target.build.whole
            if whole.done() and not (whole.cancelled() or whole.exception()):
                self._observe(whole.result())
        searched = self.searched()
        if searched and (whole_outcome := searched[0].findings.whole) and self._search_has_the_verdict():
            evidence.observations.append(Observation(whole_outcome, searched=True))
        evidence.findings += (Finding([cause.culprit]) for cause in self.causes if not cause.explains_all)
        evidence.findings += (describe.finding(each, self.build.prepared, each is searched[-1]) for each in searched)
        evidence.findings += (Finding([cause.culprit], "build") for cause in self.causes if cause.explains_all)
        if self.onnx:
            evidence.observations += self.onnx.observations(evidence.observed)
            evidence.findings.append(self.onnx.finding())
        evidence.findings += (plans.finding() for plans in self.modules)
        if not searched and self.build.settings.route and (program := self.build.prepared.functional):
            evidence.setup.graph = describe.graph(program, {})  # a baseline compares all the graphs of a model
        for graph in self.graphs.values():
            graph.record()

    def _search_has_the_verdict(self) -> bool:
        """Whether the search has built just what was observed, or must settle what the observation left in doubt."""
        observed, build = self.evidence.observed, self.build
        if build.settings.level != "aten" or build.case is not self.target.build.case:
            return False
        gap = observed.outcome.gap if observed and observed.outcome.status is Status.MATCH else None
        return self.is_fresh or bool(gap and gap.unexcused)

    def _observe(self, outcome: Outcome) -> None:
        self.evidence.observations.append(Observation(outcome))
        if program := self.build.prepared.functional:
            self.evidence.setup.coverage = describe.coverage(program, outcome)
        if outcome.status is Status.ERROR and self.build.traits.on_build_error:
            self.evidence.notes.append(self.build.traits.on_build_error)


def observe(target: Target, evidence: Evidence, resources: Resources, stack: ExitStack) -> Investigation:
    """Start the user's own build, or run their file. A script's own calls are among the `evidence` already."""
    build, is_fresh = target.build, not (evidence.observations or target.shipped or target.shipped_parts)
    investigation = Investigation(target, evidence, resources, stack, build, is_fresh)
    evidence.graphs_role = _role_of_graphs(target, resources)
    budget.allot(resources.pool, budget.need(build.runner.context, None), build.case.device)
    # The longest trial need not wait for the smoke build.
    whole = build.whole if is_fresh and evidence.graphs_role is not Graphs.JUDGE_ALONE else None
    investigation.step("checking the backend")
    describe.add_setup(evidence, build)
    if target.shipped:
        investigation.step(f"running {target.shipped.name}")
        evidence.observations.append(Observation(build.runner.submit(shipped, target.shipped).result()))
    elif parts := target.shipped_parts:
        investigation.step("running the model with its files")
        evidence.observations.append(Observation(build.runner.submit(shipped_parts, parts).result()))
    elif whole and not build.settings.route:
        whole.add_done_callback(lambda done: _announce(done, investigation))
    return investigation


def _role_of_graphs(target: Target, resources: Resources) -> Graphs:
    build, settings = target.build, target.build.settings
    if not isinstance(build, CompileBuild) or target.shipped_parts:
        return Graphs.EXPLAIN
    if build.case.task or build.prepared.quantization == "loss":
        return Graphs.NEED_PROOF
    if settings.route or target.shipped or settings.compiler.exports:
        return Graphs.EXPLAIN
    if resources.hooks.reference:
        return Graphs.JUDGE_ALONE
    return Graphs.EXPLAIN if settings.metrics else Graphs.JUDGE


def _announce(whole: Future[Outcome], investigation: Investigation) -> None:
    """Tell the user of the verdict while the search goes on, unless that may still change it."""
    if whole.cancelled() or whole.exception():
        return
    outcome = whole.result()
    if not isinstance(investigation.build, CompileBuild) or outcome.status.broke:
        report = report_of(Evidence(replace(investigation.evidence.setup), [Observation(outcome)]))
        if report.verdict != "inconclusive":
            investigation.resources.progress.verdict(wording.verdict(report))
