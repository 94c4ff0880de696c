"""The user's own `torch.compile` of a model that cannot be exported. Its graphs, built alone, only imitate that."""

from contextlib import ExitStack, suppress
from dataclasses import replace

from trt_minimize.frontend.subject import NotExportable
from trt_minimize.hunt.loading import Loaded, Resources, loaded
from trt_minimize.hunt.verdict import concluded
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Report, error_of
from trt_minimize.report.wording import describe_error
from trt_minimize.search.findings import without_search
from trt_minimize.settings import Settings
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import Model, run_model

_NOT_BUILT = "Each graph was built by itself. The whole model could not be built in a worker, so that was not tested."
_ONLY_WHOLE = "Each graph is right when it is built by itself, but the whole model fails under torch.compile."
_EXCUSED = (
    "The whole model differs by more than its graphs do ({}), which the named rules that they needed can explain."
)


def begin_whole(refusal: NotExportable, settings: Settings, shared: Resources, stack: ExitStack) -> Loaded | None:
    """None for a plug-in, which takes only our graphs, and for a model that cannot be sent to a worker."""
    options = {**settings.compiler.small_graphs, **settings.options}
    with suppress(Exception):
        return stack.enter_context(loaded(refusal, None, replace(settings, route="compile", options=options), shared))
    return None


def judged_whole(graphs: Report, ready: Loaded | None) -> Report:
    """The report of graphs that all passed, with the verdict of the whole model."""
    outcome = without_search(ready.whole.result()) if ready else Outcome(Status.UNKNOWN)
    if outcome.status.right:
        return graphs
    if not (ready and outcome.status.failed and ready.runner.submit(_uncompiled).result().status.right):
        return replace(graphs, notes=[*graphs.notes, _NOT_BUILT])
    if outcome.status is Status.MISMATCH and graphs.tolerance_rules:  # those need a graph to be applied
        return replace(graphs, notes=[*graphs.notes, _EXCUSED.format(describe_error(error_of(outcome.gap)))])
    report = concluded(replace(graphs, notes=[*graphs.notes, _ONLY_WHOLE]), outcome)
    return replace(report, calls=[call.sample for call in ready.prepared.case.calls])


def _uncompiled(context: Context) -> Outcome:
    """If this fails, the worker's copy of the model is at fault, and not the backend."""
    return run_model(context, lambda: Model(context.case.load_module(), lambda: (True, frozenset())))[0]
