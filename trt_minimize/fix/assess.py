"""Running a fixed model on every call, and timing it beside the user's own build."""

import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes
from trt_minimize.runtime.hybrid import variant_of, with_elements
from trt_minimize.settings import PLAIN
from trt_minimize.trial.calls import Model, run_model
from trt_minimize.trial.context import Context, Failed
from trt_minimize.trial.direct import partly_lowered, users_build

_TIMED_RUNS = 10
_LEAST_MS = 2.0  # under this, the time is mostly that of Python
_MOST_SPREAD = 1.1  # the second slowest call over the fastest


@dataclass(frozen=True)
class Latency:
    ms: float
    is_steady: bool  # other trials run meanwhile, and may have disturbed it


@dataclass(frozen=True)
class Assessment:
    outcome: Outcome
    in_pytorch: set[str]
    latency: Latency | None


def assess(context: Context, changes: Changes) -> Assessment | Outcome:
    """Gives an `Assessment` if the model matches with these changes, and otherwise how it fails."""
    program = context.program
    fallback = with_elements(program, [*changes.pytorch_nodes, *changes.original_nodes])
    outcome, model = run_model(context, partial(partly_lowered, context, fallback, variant_of(program, changes)))
    if outcome.status not in (Status.MATCH, Status.NOT_LOWERED) or not (model and model.hybrid):
        return outcome
    return Assessment(outcome, model.hybrid.in_pytorch(), _latency(context, model))


def unfixed_latency(context: Context) -> Latency | None:
    with suppress(Failed), context.lowered_side():
        return _latency(context, users_build(context, PLAIN))
    return None


def _latency(context: Context, model: Model) -> Latency | None:
    """The median time of the first call, after one that warms up. None if the state cannot be set back for each."""
    case, times = context.case, []
    if not model.hybrid and (context.functional is None or context.functional.state):
        return None
    with suppress(Failed):
        for _ in range(1 + _TIMED_RUNS):
            args, kwargs = case.arguments(case.calls[0], cast=model.casts)
            with context.lowered_side():
                for name, tensor in model.hybrid.state.items() if model.hybrid else ():
                    tensor.copy_(context.program.weight(name))
            started = time.perf_counter()
            with context.lowered_side():
                model.call(*args, **kwargs)
            times.append(1000 * (time.perf_counter() - started))
        times = sorted(times[1:])
        return Latency(round(statistics.median(times), 4), times[0] >= max(_LEAST_MS, times[-2] / _MOST_SPREAD))
    return None
