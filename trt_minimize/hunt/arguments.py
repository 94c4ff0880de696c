"""Arguments that `torch.compile` gives a graph and an export would not, as the cause of a build's error.

Such an error hides every other fault. So each experiment gives its cause, and the hunt without that argument.
"""

import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from trt_minimize.diagnose.fix import options_in_words
from trt_minimize.executor.reply import tally
from trt_minimize.graph import cuts
from trt_minimize.hunt.causes import Cause, fix_by_options
from trt_minimize.hunt.loading import Loaded
from trt_minimize.hunt.steps import culprit_at
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.wording import plural
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial import direct
from trt_minimize.trial.context import Context, Failed

Found = tuple[Cause, Loaded] | None

_SPECIALIZING = "torch._dynamo.config.specialize_int = True"


def start_experiments(ready: Loaded) -> None:
    """An input on the CPU is refused only in the first call, after a whole build. So its trials run beside that."""
    if ready.prepared.case.cpu_inputs:
        _ = ready.with_case(cpu_inputs=()).whole, _in_other_runtime(ready)


def experiments_on_arguments(ready: Loaded) -> list[Callable[[Loaded], Found]]:
    start_experiments(ready)
    case = ready.prepared.case
    kinds = (_integer_at_fault, case.varying_integers()), (_device_at_fault, case.cpu_inputs)
    return [experiment for experiment, given in kinds if given and ready.whole.result().status is Status.ERROR]


def _integer_at_fault(ready: Loaded) -> Found:
    """An integer argument that varies becomes an input, and a backend may take only tensors."""
    if not _loses_error(ready, specialized := ready.with_case(specialized=True), _add_integer):
        return None
    failure, after = ready.whole.result(), specialized.whole.result()
    said = f"This error goes away when each value of the integer gets a build of its own. Set {_SPECIALIZING}."
    fix = fix_by_options(ready, f"set {_SPECIALIZING}", {}, failure, after) if after.status.right else None
    cause = Cause(culprit_at("integer", said, failure), fix and replace(fix, recipe=_SPECIALIZING), _SPECIALIZING)
    return cause, specialized


def _device_at_fault(ready: Loaded) -> Found:
    """A tensor that is neither a parameter nor a buffer stays on the CPU when its model moves, and becomes an input."""
    cure, other = _in_other_runtime(ready), ready.traits.other_runtime
    if not _loses_error(ready, moved := ready.with_case(cpu_inputs=()), _add_cpu_tensor):
        return None
    failure, case, fix = ready.whole.result(), ready.prepared.case, None
    names = [case.names[at] for at in case.cpu_inputs]
    shown = re.sub(r"(?i)^[lg]_(self_)?|modules_|_+$", "", names[0])
    shown += f" and {plural(len(names) - 1, 'other tensor')}" if names[1:] else ""
    said = f"This error goes away when the graph is given {shown} on the GPU."
    if other and cure and (after := cure.result()).status is Status.MATCH:
        (words,) = options_in_words(options := dict([other]))
        said, fix = f"{said} It also does if you {words}.", fix_by_options(ready, words, options, failure, after)
    culprit = culprit_at("device", said, failure)
    if program := ready.prepared.functional:
        readers = (program.origins[node.name] for node in cuts.downstream(program, names))
        if first := next((each for each in readers if each.source), None):
            culprit = replace(culprit, source=first.source, code=first.code)
    return Cause(culprit, fix, f"# First have the model keep {shown} on the GPU."), moved


def _in_other_runtime(ready: Loaded) -> Future[Outcome] | None:
    other = ready.traits.other_runtime
    return ready.runner.submit(direct.whole, Variant((other,))) if other else None


def _loses_error(ready: Loaded, changed: Loaded, trivial: Callable[[Context], Outcome]) -> bool:
    """The error must also come again: from a `trivial` graph with such an argument, or else from a second build.

    Only the first shows that another error in its place is not the same one in other words.
    """
    if (failure := ready.whole.result()).status is not Status.ERROR:
        return False
    answer = changed.whole
    is_trivial = ready.runner.submit(trivial, lowers=()).result().signature == failure.signature
    again = None if is_trivial else ready.runner.submit(direct.whole, PLAIN, attempt=1)
    if (after := answer.result()).status is Status.UNKNOWN or after.signature == failure.signature:
        return False
    return again is None or (after.status.right and again.result().signature == failure.signature)


def _add_integer(context: Context) -> Outcome:
    return _build_and_call(context, lambda x, count: x + count, [3, 5])


def _add_cpu_tensor(context: Context) -> Outcome:
    return _build_and_call(context, lambda x, other: x + (other * 2).to(x.device), [torch.ones(4)])


def _build_and_call(context: Context, function: Callable[..., Any], seconds: list[Any]) -> Outcome:
    try:
        with context.lowered_side():
            if build := context.backend.just_in_time(function):
                tally.builds += 1
                for second in seconds:
                    build.run(torch.ones(4, device=context.case.device), second)
    except Failed as failed:
        return failed.outcome
    return Outcome(Status.MATCH)
