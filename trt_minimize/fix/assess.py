"""Running a fixed model on every call."""

from dataclasses import dataclass
from functools import partial

from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes
from trt_minimize.runtime.hybrid import variant_of, with_elements
from trt_minimize.trial.calls import Model, run_model
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import partly_lowered


@dataclass(frozen=True)
class Assessment:
    outcome: Outcome
    in_pytorch: set[str]


def assess(context: Context, changes: Changes) -> Assessment | Outcome:
    """Gives an `Assessment` if the model matches with these changes, and otherwise how it fails."""
    outcome, model = run_model(context, partial(changed_model, context, changes))
    if outcome.status not in (Status.MATCH, Status.NOT_LOWERED) or not (model and model.hybrid):
        return outcome
    return Assessment(outcome, model.hybrid.in_pytorch())


def changed_model(context: Context, changes: Changes) -> Model:
    fallback = with_elements(context.program, [*changes.pytorch_nodes, *changes.original_nodes])
    return partly_lowered(context, fallback, variant_of(context.program, changes))
