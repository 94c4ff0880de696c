"""The user's own `torch.compile` of a model that cannot be exported. Its graphs, built alone, only imitate that."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trt_minimize.diagnose.fix import apply_code, options_in_words
from trt_minimize.errors import summarize
from trt_minimize.frontend.subject import NotExportable
from trt_minimize.hunt.loading import Loaded, Resources, loaded
from trt_minimize.hunt.task_report import how_to_compile, sites_in_words, sites_of
from trt_minimize.hunt.verdict import concluded
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.merge import as_one
from trt_minimize.report.model import Changes, Fix, Report, Suite, error_of
from trt_minimize.report.wording import describe_error
from trt_minimize.search.findings import without_search
from trt_minimize.settings import Settings, stored
from trt_minimize.task.lowering import lowered
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import Model, run_model

_ONLY_WHOLE = "Each graph is right when it is built by itself, but the whole model fails under torch.compile."
_ONLY_GRAPHS = "Each graph is right when it is built by itself."
_NO_WHOLE = "A lower_fn takes one graph at a time, so the graphs were not run together."
_EXCUSED = (
    "its outputs differ ({}). That may be a fault, or only what a named rule ({}) allowed in a graph. "
    "Say how much error you can bear with --rtol or --metric."
)
_NOT_COPIED = "a copy of the model in another process does not give the model's results, even in PyTorch."
_BY_GRAPH = "build each graph from an export of it, which has fixed integers and takes its inputs on one device"
_EXCUSING_NOTHING = {"parts", "predicate"}  # named rules that let no value of a graph differ
_ALL = [""]  # the parts that are compiled


class WholeModel:
    """Its build begins at once, so that it runs beside those of the graphs."""

    def __init__(self, refusal: NotExportable, settings: Settings, shared: Resources, stack: ExitStack) -> None:
        self._settings, self._has_lower_fn = settings, shared.hooks.lower is not None
        self._ready: Loaded | None = None
        self._build: Callable[[], Outcome]
        try:
            if not self._has_lower_fn:
                ready = stack.enter_context(loaded(refusal, None, settings.under_compile(), shared, build=False))
                is_users = settings.compiler.form_on("compile") == "module"  # other backends take only our graphs
                answer = ready.whole if is_users else ready.runner.submit(_changed, Changes(parts=_ALL))
                self._ready, self._build = ready, answer.result
        except Exception as error:
            lost = Outcome(Status.UNKNOWN, message=summarize(error, 300))
            self._build = lambda: lost

    def judged(self, graphs: Report) -> Report:
        """The report of graphs that all passed, with the verdict of the whole model."""
        if self._has_lower_fn:
            return replace(graphs, notes=[*graphs.notes, _NO_WHOLE])
        if (outcome := without_search(self._build())).status.right:
            return graphs
        rules = sorted(set(graphs.tolerance_rules) - _EXCUSING_NOTHING)
        if self._ready and outcome.status.failed and not self._ready.runner.submit(_uncompiled).result().status.right:
            outcome = Outcome(Status.UNKNOWN, message=_NOT_COPIED)
        elif outcome.status is Status.MISMATCH and rules:  # they need a graph to be applied
            said = _EXCUSED.format(describe_error(error_of(outcome.gap)), ", ".join(rules))
            outcome = Outcome(Status.UNKNOWN, message=said)
        notes = [*graphs.notes, _ONLY_WHOLE if outcome.status.failed else _ONLY_GRAPHS]
        calls = [call.sample for call in self._ready.prepared.case.calls] if self._ready else graphs.calls
        return replace(concluded(replace(graphs, notes=notes), outcome), calls=calls)

    def fix(self, graphs: Suite) -> Fix | None:
        """The first of the changes that the graphs suggest with which the whole model matches."""
        if (ready := self._ready) is None:
            return None
        ladder, found = _ladder(graphs), as_one(graphs)
        answers: list[Future[Outcome]] = [ready.runner.submit(_changed, changes) for changes in ladder]
        for changes, answer in zip(ladder, answers, strict=True):
            if (outcome := answer.result()).status.right:
                is_plain = not (changes.pytorch_sites or changes.functional)
                return Fix(
                    verified=True,
                    description=_describe(changes),
                    changes=changes,
                    code=apply_code(stored(self._settings), changes, "", "model", "None"),
                    recipe=how_to_compile(self._settings, changes).strip() if is_plain else "",
                    error_before=found.error,
                    error_after=error_of(outcome.gap),
                    samples_searched=len({call.sample for call in ready.prepared.case.calls}),
                )
        why = outcome.message or describe_error(error_of(outcome.gap))
        return Fix(False, f"the whole model did not match with any change tried. With the last: {why}", Changes())


def _ladder(graphs: Suite) -> list[Changes]:
    """Compile options, if they mend each graph that fails. Then our own build of each, with its culprits in PyTorch."""
    failing = [each.report for each in graphs.hunts if each.report and each.report.verdict == "fail"]
    mended = [each for each in failing if each.fix and each.fix.verified and _is_of_options(each.fix.changes)]

    def options_of(reports: list[Report]) -> dict[str, Any]:
        return {name: value for each in reports if each.fix for name, value in each.fix.changes.options.items()}

    sites = sites_of(culprit for each in failing for culprit in each.culprits + each.latent)
    needed = options_of([each for each in mended if any(c.stage in ("option", "runtime") for c in each.culprits)])
    last = Changes(needed, functional=not sites, parts=_ALL, pytorch_sites=sites)
    return [Changes(options_of(mended), parts=_ALL), last] if mended == failing else [last]


def _is_of_options(changes: Changes) -> bool:
    return bool(changes.options) and changes == Changes(changes.options, following_casts=changes.following_casts)


def _describe(changes: Changes) -> str:
    by_graph = sites_in_words(changes.pytorch_sites) if changes.pytorch_sites else changes.functional and _BY_GRAPH
    return ", and ".join(filter(None, [*options_in_words(changes.options), by_graph or ""]))


def _changed(context: Context, changes: Changes) -> Outcome:
    """The model as `apply_fix` returns it."""

    def build() -> Model:
        model, builds = lowered(context.case.saved.load_module(), context.settings, changes)
        return Model(model, lambda: (any(each.compiled for each in builds), frozenset()), casts=False)

    return run_model(context, build)[0]


def _uncompiled(context: Context) -> Outcome:
    """If this fails, the worker's copy of the model is at fault, and not the backend."""
    module = context.case.saved.load_module
    return run_model(context, lambda: Model(module(), lambda: (True, frozenset()), casts=False))[0]
