"""One hunt from start to finish: prepare, canary, search, diagnose, report."""

import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from trt_minimize.backends import preferred_form, versions
from trt_minimize.backends.base import Traits
from trt_minimize.diagnose import diagnose
from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.diagnose.levels import refine
from trt_minimize.errors import Inconclusive, Stopped, no_room
from trt_minimize.executor.pool import Pool
from trt_minimize.frontend.prepare import Prepared, lowered_precision, prepare, prepare_unexported
from trt_minimize.frontend.subject import NotExportable, choose_device, input_paths, load_subject
from trt_minimize.frontend.widening import weights_of
from trt_minimize.graph.functional import calls_of
from trt_minimize.graph.ir import dtype_name
from trt_minimize.graph.precision import Plan
from trt_minimize.graph.program import Program
from trt_minimize.hunt import describe
from trt_minimize.hunt.scope import between, find_scope
from trt_minimize.judge.hooks import Hooks
from trt_minimize.outcome import Observed, Outcome, Status
from trt_minimize.report.model import Report, Stats
from trt_minimize.search.classic import traverse
from trt_minimize.search.classify import without_search
from trt_minimize.search.driver import Search
from trt_minimize.search.evidence import Suspect, nodes_of
from trt_minimize.search.problem import Progress
from trt_minimize.settings import Settings, stored
from trt_minimize.store.log import TrialLog
from trt_minimize.trial import budget
from trt_minimize.trial.cached import with_cache
from trt_minimize.trial.canary import Canary
from trt_minimize.trial.context import Context
from trt_minimize.trial.large import LargeOracle
from trt_minimize.trial.oracles import FunctionalOracle, GraphOracle, OriginalOracle, Searched
from trt_minimize.trial.quantization import QuantizationOracle
from trt_minimize.trial.runner import Runner
from trt_minimize.trial.specs import Probe, Rejudge, Whole

_QUANTIZED_COSINE = 0.99
# The ops of a script's graph -> its culprits. A recompile for other shapes likely has the same.
Hints = dict[tuple[str, ...], frozenset[int]]


class Hunt:
    def __init__(
        self,
        model: Any,
        inputs: Any,
        settings: Settings,
        hooks: Hooks,
        pool: Pool,
        progress: Progress,
        log: TrialLog,
        hints: Hints,
        observed: Observed | None,
    ) -> None:
        self._observed = observed
        self._model, self._inputs, self._settings, self._hooks = model, inputs, settings, hooks
        self._pool, self._progress, self._log, self._hints = pool, progress, log, hints
        self._path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._report = Report(model=self._path or type(model).__name__, settings=stored(settings))
        self._started = time.monotonic()
        self._user_names: list[str] = []
        self._traits = Traits()
        self._searches: list[tuple[GraphOracle, Search]] = []

    def run(self) -> Report:
        """Raises `InputError`. Every other end gives a report, with what was found by then."""
        builds, recalled, ended = self._pool.builds, self._log.recalled, ""
        try:
            with self._preparing() as (prepared, verdict):
                self._hunt(prepared, verdict)
        except (Inconclusive, Stopped) as reason:
            self._progress.stopped |= isinstance(reason, Stopped)
            undecided = isinstance(reason, Stopped) and self._report.verdict == "inconclusive"
            ended = str(reason) + " There is no verdict yet." * undecided
        except Exception as error:
            if not (ended := no_room(error)):
                raise
        report = self._report
        if ended and report.verdict == "inconclusive":
            report.message = ended
        elif ended:
            report.notes.append(ended)
            report.complete = False
        if self._settings.save_fix and report.fix is None:
            report.notes.append(f"{self._settings.save_fix} was not written, since no fault was found to fix.")
        if self._settings.repro and report.verdict == "fail" and not report.culprits:
            report.notes.append("No reproducer was written, since no culprit was found.")
        report.finished = not ended
        report.notes += self._pool.notes
        self._pool.notes.clear()
        seconds = round(time.monotonic() - self._started, 2)
        report.stats = Stats(self._pool.builds - builds, seconds, self._pool.size, report.stats.first_suspect_seconds)
        report.stats.cached = self._log.recalled - recalled
        return report

    def run_range(self, every_value: bool) -> Outcome:
        """Only lower the nodes in scope as one graph and compare its outputs or, with `every_value`, all its nodes'."""
        with self._preparing(start_whole=False) as (prepared, verdict):
            if (oracle := self._functional_oracle(prepared, verdict)) is None:
                raise Inconclusive(f"The nodes cannot be cut out: {prepared.problem}.")
            names = oracle.names(frozenset(find_scope(oracle.program, self._user_names, self._settings).nodes))
            outcome: Outcome = oracle.submit(Probe(names, also=names if every_value else frozenset())).result()
            return outcome

    @contextmanager
    def _preparing(self, start_whole: bool = True) -> Iterator[tuple[Prepared, Runner]]:
        """Gives what was loaded, and the runner of the user's own build."""
        device = choose_device(self._settings)
        settings = self._settings = replace(self._settings, device=str(device))
        if settings.cuda_graphs and device.type != "cuda":
            raise Inconclusive("CUDA graphs need a CUDA GPU, and this hunt would run on the CPU.")
        canary = Canary(settings, self._hooks, self._pool)  # the workers start while the model loads
        budget.limit_workers(self._pool, device)
        folder = Path(tempfile.mkdtemp(dir=self._pool.folder))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.callback(self._pool.abandon)
            if device.type == "cuda":  # as it is in a worker, since trials may run here
                stack.enter_context(torch.cuda.device(device))
            self._report.environment = versions(device)
            prepared = self._load(device, folder)
            verdict = self._verdict_runner(prepared)
            budget.allot(self._pool, budget.need(verdict.context.searched, None, self._settings), device)
            if start_whole:  # the longest trial need not wait for the canary
                verdict.submit(Whole())
            self._progress.step("checking the backend")
            self._traits = canary.traits()
            self._report.environment |= self._traits.environment
            self._report.notes += self._traits.notes
            if start_whole and self._log.cache and verdict.context.searched:
                verdict = with_cache(verdict, self._log.cache)
            yield prepared, verdict

    def _load(self, device: torch.device, folder: Path) -> Prepared:
        """When this returns, nothing in this process holds the weights of a model that came from a file."""
        settings, report = self._settings, self._report
        self._progress.step("loading the model")
        form, repeat = None if self._hooks.lower else preferred_form(settings), not self._hooks.builds_on_each_run
        try:
            subject = load_subject(self._model, self._inputs, settings, device)
        except NotExportable as refusal:
            if not settings.route:
                raise
            if form != "module":
                raise Inconclusive(f"This backend takes only exported graphs, and {refusal}") from refusal
            report.samples = [sample.name for sample in refusal.samples]
            prepared = prepare_unexported(refusal, settings, repeat, folder)
        else:
            budget.check_weights(self._pool, weights_of(subject.exported), settings)
            self._user_names = list(calls_of(subject.graph))
            between(self._user_names, settings.start, settings.end, settings.skip)
            report.samples = [sample.name for sample in subject.samples]
            report.notes += subject.notes
            self._progress.step("running the model in PyTorch")
            settings = lowered_precision(subject, settings)
            report.reference = dtype_name(torch.float32 if subject.given else subject.dtype)
            prepared = prepare(subject, settings, form, repeat, folder)
        self._settings = replace(settings, imports=tuple(dict.fromkeys((*settings.imports, *prepared.imports))))
        report.quantization = prepared.quantization
        if prepared.quantization == "loss" and not settings.metrics:
            self._settings = replace(self._settings, metrics={"cosine": _QUANTIZED_COSINE})
            report.notes.append(f"No --metric says how much loss is too much, so cosine={_QUANTIZED_COSINE} was used.")
        report.calls = describe.calls(prepared.case.calls)
        report.notes += prepared.notes
        if prepared.functional and not prepared.case.saved.cast:
            report.notes += Plan(prepared.functional).notes()
        return prepared

    def _verdict_runner(self, prepared: Prepared) -> Runner:
        agreeing = None if prepared.problem else prepared.functional
        context = Context(prepared.case, self._settings, self._hooks, agreeing, prepared.functional)
        if context.builds_our_graph and self._takes_any_graph and prepared.has_effects:
            context = context.with_program(prepared.original())
        if context.builds_our_graph and context.searched is None:
            raise Inconclusive(f"A plug-in takes functional graphs, and {prepared.problem}")
        return Runner(context, self._pool, self._log)

    @cached_property
    def _takes_any_graph(self) -> bool:
        return not self._hooks.lower and preferred_form(self._settings) is not None

    def _functional_oracle(self, prepared: Prepared, verdict: Runner) -> FunctionalOracle | None:
        if (program := verdict.context.functional) is None:
            return None
        runner = (
            verdict
            if verdict.context.searched is program
            else verdict.with_context(verdict.context.with_program(program))
        )
        faithful = not (prepared.rewritten or prepared.has_effects or prepared.case.saved.cast)
        if prepared.quantization == "loss":
            return QuantizationOracle(runner, verdict, faithful)
        kind = LargeOracle if runner.context.is_large else FunctionalOracle
        return kind(runner, verdict, faithful, self._traits.partitions)

    def _hunt(self, prepared: Prepared, verdict: Runner) -> None:
        settings, report = self._settings, self._report
        oracle, whole = self._functional_oracle(prepared, verdict), verdict.submit(Whole())
        if self._observed and not self._is_reproduced(self._observed, verdict):
            return
        if settings.verdict_only or settings.level != "aten" or oracle is None:
            self._progress.step("compiling the whole model")
            describe.give_verdict(report, prepared.functional, without_search(whole.result()))
            report.complete = report.verdict == "pass"
        if oracle is None:
            report.notes.append(f"The search of the functional graph could not run: {prepared.problem}.")
        if settings.verdict_only or (settings.level != "aten" and report.verdict == "inconclusive"):
            return
        try:
            if oracle:
                self._search_functional(oracle if settings.level == "aten" else self._refined(oracle, whole.result()))
            if self._has_lead(prepared, whole.result()):
                self._search_original(prepared, verdict)
        finally:
            found = [Searched(oracle, search.evidence, search.findings()) for oracle, search in self._searches]
            describe.fill(report, found, settings)
            if self._observed and self._observed.outcome.status.right:
                describe.give_verdict(report, prepared.functional, self._observed.outcome)
                report.suspects, report.culprits, report.complete = report.suspects + report.culprits, [], True
        if report.verdict == "fail" and report.culprits:
            paths = [str(path) for path in input_paths(self._inputs)]
            suspects = [(each.oracle, suspect) for each in found for suspect in each.findings.culprits]
            inquiry = Inquiry(found, suspects, self._traits, report, self._path, paths, self._progress)
            for diagnosed in diagnose(inquiry):
                self._report = diagnosed

    def _is_reproduced(self, observed: Observed, verdict: Runner) -> bool:
        """Give the verdict on what a script's own build did. Returns whether a search can add to it."""
        report, outcome = self._report, observed.outcome
        if observed.results and outcome.status is Status.MISMATCH:
            again = verdict.submit(Rejudge(tuple(observed.results.items()))).result()
            outcome = again if again.status is Status.MATCH and not (again.gap and again.gap.unexcused) else outcome
        describe.give_verdict(report, verdict.context.functional, outcome)
        report.complete = outcome.status.right
        if outcome.status.right:
            return observed.outcome.status.right
        self._progress.step("building the graph afresh")
        fresh = verdict.submit(Whole()).result().status
        if fresh is not Status.UNKNOWN:
            report.fresh_build = (
                "right" if fresh.right else "same" if fresh.broke == outcome.status.broke else "different"
            )
        return report.fresh_build == "same"

    def _refined(self, oracle: FunctionalOracle, whole: Outcome) -> FunctionalOracle:
        self._progress.step(f"decomposing to {self._settings.level}")
        try:
            return refine(oracle, None, self._settings.level, whole.status.broke)[0]
        except Inconclusive as reason:
            self._report.notes.append(f"It was hunted at the ATen level: {reason}")
            return oracle

    def _search_functional(self, oracle: FunctionalOracle) -> None:
        settings, scope = self._settings, find_scope(oracle.program, self._user_names, self._settings)
        search = self._start(oracle, scope.nodes)
        if isinstance(oracle, QuantizationOracle):
            search.attribute_loss(oracle)
        elif settings.strategy == "auto":
            ops = tuple(node.op for node in oracle.program.graph.nodes)
            search.auto(self._hints.get(ops) if settings.route else None, scan_rest=True)
            self._hints[ops] = nodes_of(search.findings().culprits) | self._hints.get(ops, frozenset())
        else:
            self._progress.step(f"{settings.strategy} traversal")
            search.check(traverse(settings, scope.steps, scope.skipped, oracle))

    def _has_lead(self, prepared: Prepared, whole: Outcome) -> bool:
        """Whether the user's build may fail for a reason that the functional graph does not have."""
        settings = self._settings
        if prepared.quantization == "loss" or not (
            self._takes_any_graph and whole.status.failed and (settings.strategy, settings.level) == ("auto", "aten")
        ):
            return False
        if not self._searches:
            return True
        found = self._searches[0][1].findings()
        unexplained = whole.status.broke and whole.signature not in {each.outcome.signature for each in found.culprits}
        in_doubt = prepared.has_effects or not found.culprits or (unexplained and prepared.rewritten)
        return found.matched and in_doubt and bool(found.whole and found.whole.status.failed)

    def _search_original(self, prepared: Prepared, verdict: Runner) -> None:
        """Search on in the graph as the user has it, with the culprits that are known in PyTorch."""
        self._progress.step("searching the graph with its writes and layouts")
        try:
            program = prepared.original()
        except RuntimeError as error:
            self._report.notes.append(f"The search of the original graph could not run: {error}")
            return
        oracle = OriginalOracle(verdict.with_context(verdict.context.with_program(program)), verdict)
        if not (check := oracle.verify(oracle.everything).result()).status.right:
            reason = check.message or "the exported graph does not give the model's own results"
            self._report.notes.append(f"The search of the original graph could not run: {reason}.")
            return
        explained: frozenset[str] = frozenset()
        for functional, search in self._searches:
            found = search.findings()
            origins = functional.program.origins
            oracle.given = oracle.made_from({origins[name].name for name in functional.names(found.held)})
            explained = frozenset(each.outcome.signature for each in found.culprits)
        leads, seen_outside = oracle.differences()
        scope = [
            node for node in find_scope(program, self._user_names, self._settings).nodes if node not in oracle.given
        ]
        search = self._start(oracle, scope, leads if self._searches else ())
        search.evidence.explained = explained
        search.auto(seen_outside)

    def _start(self, oracle: GraphOracle, scope: list[int], leads: Collection[int] = ()) -> Search:
        topology = replace(oracle.topology(), leads=frozenset(leads))
        search = Search(topology, oracle, scope, self._progress, partial(self._announce, oracle.program))
        self._searches.append((oracle, search))
        return search

    def _announce(self, program: Program, suspect: Suspect) -> None:
        stats = self._report.stats
        if stats.first_suspect_seconds is None:
            stats.first_suspect_seconds = round(time.monotonic() - self._started, 2)
        names = dict.fromkeys(node.name for node in describe.nodes(program, suspect.nodes))
        self._progress.suspect(", ".join(list(names)[:4]))
