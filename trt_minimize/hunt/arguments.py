"""Arguments that `torch.compile` gives a graph and an export would not, as the cause of a build's error.

Such an error hides every other fault. So each experiment gives its cause, and the hunt without that argument.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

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


def experiments_on_arguments(ready: Loaded) -> list[Callable[[Loaded], Found]]:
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
    case, other = ready.prepared.case, ready.prepared.settings.fix and ready.traits.other_runtime
    cure = other and ready.runner.submit(direct.whole, Variant((other,)))
    if not _loses_error(ready, moved := ready.with_case(cpu_inputs=()), _add_cpu_tensor):
        return None
    failure, names, fix = ready.whole.result(), [case.names[at] for at in case.cpu_inputs], None
    shown = re.sub(r"(?i)^[lg]_(self_)?|modules_|_+$", "", names[0])
    shown += f" and {plural(len(names) - 1, 'other tensor')}" if names[1:] else ""
    if other and cure and (after := cure.result()).status is Status.MATCH:
        fix = fix_by_options(ready, "compile with {}={!r}".format(*other), dict([other]), failure, after)
    culprit = culprit_at("device", f"This error goes away when the graph is given {shown} on the GPU.", failure)
    if program := ready.prepared.functional:
        readers = (program.origins[node.name] for node in cuts.downstream(program, names))
        if first := next((each for each in readers if each.source), None):
            culprit = replace(culprit, source=first.source, code=first.code)
    return Cause(culprit, fix, f"# First have the model keep {shown} on the GPU."), moved


def _loses_error(ready: Loaded, changed: Loaded, trivial: Callable[[Context], Outcome]) -> bool:
    """Another error in its place may only be the same one in other words, unless a `trivial` graph has the first."""
    if (failure := ready.whole.result()).status is not Status.ERROR:
        return False
    again, small = ready.runner.submit(direct.whole, PLAIN, attempt=1), ready.runner.submit(trivial, lowers=())
    if (after := changed.whole.result()).status is Status.UNKNOWN or after.signature == failure.signature:
        return False
    return bool((again if after.status.right else small).result().signature == failure.signature)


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
