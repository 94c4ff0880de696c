"""The user's own `torch.compile` of a model that cannot be exported. Its graphs, built alone, only imitate that."""

from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace

from trt_minimize.backends import versions
from trt_minimize.errors import summarize
from trt_minimize.frontend.subject import NotExportable
from trt_minimize.hunt import describe
from trt_minimize.hunt.loading import Loaded, Resources, loaded
from trt_minimize.hunt.verdict import concluded, concluded_by_graphs
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.merge import NO_VERDICT, NOTHING_LOWERED
from trt_minimize.report.model import Changes, Report, error_of
from trt_minimize.report.wording import describe_error
from trt_minimize.search.findings import without_search
from trt_minimize.settings import Settings
from trt_minimize.task.lowering import lowered
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import Model, run_model

ALL_PARTS = [""]
_ONLY_WHOLE = "Each graph is right when it is built by itself, but the whole model fails under torch.compile."
_ONLY_GRAPHS = "The graphs alone gave the verdict."
_ONLY_INSIDE = (
    "That is the failure of one graph. The tensors that the model returns match on these inputs, but it may keep or "
    "use that graph's results in other ways. With a --metric, only what it returns is judged."
)
_WITHIN_METRICS = "A graph inside the model fails by itself, but the model's outputs meet your metric."
_EXCUSED = (
    "its outputs differ ({}), though each graph matches. That may be a fault, or only what a named rule ({}) allowed "
    "in a graph. Say how much error you can bear with --rtol or --metric."
)
_UNSTEADY = "a second copy of the model gives other results than the first, even in PyTorch. It may be random."
_EXCUSING_NOTHING = {"parts", "predicate"}  # named rules that let no value of a graph differ


class WholeModel:
    """Its build begins at once. It is `ready` unless there is no such build, or that could not begin."""

    def __init__(self, refusal: NotExportable, settings: Settings, shared: Resources, stack: ExitStack) -> None:
        self.settings, self.why_not = settings, ""
        self.ready: Loaded | None = None
        self._build: Future[Outcome] | None = None
        if shared.hooks.lower or shared.hooks.reference:
            self.why_not = "A lower_fn or a reference_fn takes one graph at a time."
            return
        try:
            self.ready = ready = stack.enter_context(loaded(refusal, None, settings.under_compile(), shared, False))
        except Exception as error:
            if str(error) == NOTHING_LOWERED:
                self.why_not = "The model returns no tensor."
            else:
                self._build, self.why_not = Future(), summarize(error, 300)
                self._build.set_result(Outcome(Status.UNKNOWN, message=self.why_not))
        else:
            is_users = settings.compiler.form_on("compile") == "module"  # other backends take only our graphs
            self._build = ready.whole if is_users else ready.runner.submit(changed, Changes(parts=ALL_PARTS))

    def meets_metrics(self) -> bool:
        """The user has then said what matters, and the values inside the model may differ."""
        return bool(self.settings.metrics and self._build and self._build.result().status is Status.MATCH)

    def failure_so_far(self) -> Report | None:
        outcome = self._build and self._build.done() and without_search(self._build.result())
        if not (outcome and outcome.status.failed and self.ready):
            return None
        case = self.ready.prepared.case
        environment = versions(case.device) | self.ready.traits.environment
        return concluded(Report(environment=environment, calls=describe.calls(case.calls)), outcome)

    def judged(self, graphs: Report) -> Report:
        """The report of all the graphs, with the verdict of the whole model.

        Matching outputs clear no graph, since a model may also keep a result, or turn it into text or a choice.
        """
        if self._build is None:
            return _noted(graphs, f"{self.why_not} {_ONLY_GRAPHS}")
        outcome = without_search(self._build.result())
        if outcome.status.failed and graphs.verdict != "fail":
            outcome = self._trusted(outcome, graphs)
            if outcome.status.failed:
                graphs = _noted(graphs, graphs.message.removesuffix(f" {NO_VERDICT}") or _ONLY_WHOLE)
        elif graphs.verdict == "fail" and outcome.status is Status.UNKNOWN:
            return _noted(graphs, f"The whole model's build gave no result: {outcome.message} {_ONLY_GRAPHS}")
        elif graphs.verdict == "fail" and self.meets_metrics():
            graphs = _noted(replace(graphs, culprits=[], latent=graphs.latent + graphs.culprits), _WITHIN_METRICS)
        elif graphs.verdict == "fail" and not outcome.status.failed:
            return _noted(graphs, _ONLY_INSIDE)
        elif graphs.verdict == "inconclusive" or outcome.status is Status.NOT_LOWERED:
            return graphs
        calls = describe.calls(self.ready.prepared.case.calls) if self.ready else graphs.calls
        return concluded_by_graphs(replace(graphs, calls=calls), outcome)

    def _trusted(self, failure: Outcome, graphs: Report) -> Outcome:
        """A failure that no graph has, unless it may be no fault of the backend."""
        assert self.ready
        if not self.ready.runner.submit(_uncompiled).result().status.right:
            return Outcome(Status.UNKNOWN, message=_UNSTEADY)
        if failure.status is Status.MISMATCH and (rules := sorted(set(graphs.tolerance_rules) - _EXCUSING_NOTHING)):
            said = _EXCUSED.format(describe_error(error_of(failure.gap)), ", ".join(rules))
            return failure if self.settings.metrics else Outcome(Status.UNKNOWN, message=said)
        return failure


def _noted(report: Report, note: str) -> Report:
    return replace(report, notes=[*report.notes, note])


def changed(context: Context, changes: Changes) -> Outcome:
    """The model as `apply_fix` returns it."""

    def build() -> Model:
        model, builds = lowered(context.case.saved.load_module(), context.settings, changes)
        return Model(model, lambda: (any(each.compiled for each in builds), frozenset()), casts=False)

    return run_model(context, build)[0]


def _uncompiled(context: Context) -> Outcome:
    module = context.case.saved.load_module
    return run_model(context, lambda: Model(module(), lambda: (True, frozenset()), casts=False))[0]
