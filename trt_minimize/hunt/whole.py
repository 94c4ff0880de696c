"""The user's own `torch.compile` of a model that cannot be exported. Its graphs, built alone, only imitate that."""

from collections.abc import Sequence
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
from trt_minimize.report.merge import NOTHING_LOWERED
from trt_minimize.report.model import Changes, Coverage, Report, error_of
from trt_minimize.report.wording import describe_error, in_one_line
from trt_minimize.search.findings import without_search
from trt_minimize.settings import Settings
from trt_minimize.task.lowering import lowered
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import Model, run_model

ALL_PARTS = [""]
_ONLY_WHOLE = "Each graph is right when it is built by itself, but the whole model fails under torch.compile."
_ONLY_GRAPHS = "The graphs alone gave the verdict."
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

    def passes(self) -> bool:
        """Whether it matches, on a reference with no weakness. Then the graphs have nothing to add."""
        is_telling = self.ready and not self.ready.prepared.notes
        return bool(is_telling and self._build and self._build.result().status is Status.MATCH)

    def has_passed(self) -> bool:
        return bool(self._build and self._build.done()) and self.passes()

    def passed(self, nodes: Sequence[int]) -> Report:
        """`nodes` has the size of each graph."""
        assert self._build
        report, left = self._report(outcome := self._build.result()), sorted(outcome.left)
        if left and len(nodes) > 1:  # graphs share names, so these cannot be counted
            return replace(report, notes=[*report.notes, f"PyTorch still ran these nodes: {in_one_line(left)}."])
        return replace(report, coverage=Coverage(sum(nodes), max(0, sum(nodes) - len(left)), left))

    def failure_so_far(self) -> Report | None:
        outcome = self._build and self._build.done() and without_search(self._build.result())
        return self._report(outcome) if outcome and outcome.status.failed else None

    def judged(self, graphs: Report) -> Report:
        """The report of all the graphs, with the verdict of the whole model where that tells more."""
        if self._build is None:
            return replace(graphs, notes=[*graphs.notes, f"{self.why_not} {_ONLY_GRAPHS}"])
        outcome, notes = without_search(self._build.result()), [*graphs.notes]
        if outcome.status.failed and graphs.verdict != "fail":
            outcome = self._trusted(outcome, graphs)
        if outcome.status.right and graphs.verdict == "fail":
            notes.append(f"The model's outputs match, but they do not show all that its graphs do. {_ONLY_GRAPHS}")
        elif outcome.status is Status.UNKNOWN and graphs.verdict == "fail":
            notes.append(f"The whole model's build gave no result: {outcome.message} {_ONLY_GRAPHS}")
        elif outcome.status.failed or (outcome.status is Status.UNKNOWN and graphs.verdict == "pass"):
            said = {"pass": _ONLY_WHOLE if outcome.status.failed else "", "inconclusive": graphs.message}
            notes += filter(None, [said.get(graphs.verdict)])
            calls = describe.calls(self.ready.prepared.case.calls) if self.ready else graphs.calls
            return concluded_by_graphs(replace(graphs, notes=notes, calls=calls), outcome)
        return replace(graphs, notes=notes)

    def _trusted(self, failure: Outcome, graphs: Report) -> Outcome:
        """A failure that no graph has, unless it may be no fault of the backend."""
        assert self.ready
        if not self.ready.runner.submit(_uncompiled).result().status.right:
            return Outcome(Status.UNKNOWN, message=_UNSTEADY)
        if failure.status is Status.MISMATCH and (rules := sorted(set(graphs.tolerance_rules) - _EXCUSING_NOTHING)):
            said = _EXCUSED.format(describe_error(error_of(failure.gap)), ", ".join(rules))
            return failure if self.settings.metrics else Outcome(Status.UNKNOWN, message=said)
        return failure

    def _report(self, outcome: Outcome) -> Report:
        assert self.ready
        case, traits = self.ready.prepared.case, self.ready.traits
        report = Report(
            environment=versions(case.device) | traits.environment,
            samples=list(dict.fromkeys(call.sample for call in case.calls)),
            calls=describe.calls(case.calls),
            notes=list(traits.notes),
        )
        return concluded(report, outcome)


def changed(context: Context, changes: Changes) -> Outcome:
    """The model as `apply_fix` returns it."""

    def build() -> Model:
        model, builds = lowered(context.case.saved.load_module(), context.settings, changes)
        return Model(model, lambda: (any(each.compiled for each in builds), frozenset()), casts=False)

    return run_model(context, build)[0]


def _uncompiled(context: Context) -> Outcome:
    module = context.case.saved.load_module
    return run_model(context, lambda: Model(module(), lambda: (True, frozenset()), casts=False))[0]
