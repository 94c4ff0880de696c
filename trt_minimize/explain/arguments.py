"""Arguments that `torch.compile` gives a graph and an export would not, as the cause of a build's error.

Such an error hides every other fault. So each experiment gives its cause, and the hunt without that argument.
"""

import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from trt_minimize.executor.reply import counters
from trt_minimize.explain.investigation import Cause, Investigation, Next, Workaround
from trt_minimize.explain.options import with_options
from trt_minimize.graph import cuts
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes, culprit_at
from trt_minimize.report.wording import options_in_words, plural
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.target.builds import ExportBuild
from trt_minimize.trial import direct
from trt_minimize.trial.context import Context, Failed

Found = tuple[Cause, ExportBuild] | None
_SPECIALIZING = "torch._dynamo.config.specialize_int = True"


def find_refused(investigation: Investigation) -> Next:
    """The nodes are then searched in a build without the causes that this finds."""
    if not investigation.may_blame_more_than_nodes:
        return Next.GO_ON
    start_experiments(build := investigation.exported)
    for experiment, given in (
        (_integer_at_fault, build.case.varying_integers()),
        (_device_at_fault, build.case.cpu_inputs),
    ):
        if given and (found := experiment(investigation.exported)):
            investigation.causes.append(found[0])
            investigation.go_on_with(found[1])
            if found[0].explains_all:
                return Next.STOP
    if cause := _functionalization_at_fault(investigation.exported):
        investigation.causes.append(cause)
    return Next.GO_ON


def start_experiments(build: ExportBuild) -> None:
    """An input on the CPU is refused only in the first call, after a whole build. So its trials run beside that."""
    if build.case.cpu_inputs:
        _ = build.with_case(cpu_inputs=()).whole, _in_other_runtime(build)


def _integer_at_fault(build: ExportBuild) -> Found:
    """An integer argument that varies becomes an input, and a backend may take only tensors."""
    if not _loses_error(build, specialized := build.with_case(specialized=True), _add_integer):
        return None
    said = f"This error goes away when each value of the integer gets a build of its own. Set {_SPECIALIZING}."
    culprit, is_right = culprit_at("integer", said, build.whole.result()), specialized.whole.result().status.right
    workaround = Workaround(f"set {_SPECIALIZING}", Changes(), specialized.whole, _SPECIALIZING)
    return Cause(culprit, is_right, workaround, _SPECIALIZING), specialized


def _device_at_fault(build: ExportBuild) -> Found:
    """A tensor that is neither a parameter nor a buffer stays on the CPU when its model moves, and becomes an input."""
    switched, other = _in_other_runtime(build), build.traits.other_runtime
    if not _loses_error(build, moved := build.with_case(cpu_inputs=()), _add_cpu_tensor):
        return None
    names, workaround = [build.case.names[at] for at in build.case.cpu_inputs], None
    shown = re.sub(r"(?i)^[lg]_(self_)?|modules_|_+$", "", names[0])
    shown += f" and {plural(len(names) - 1, 'other tensor')}" if names[1:] else ""
    said = f"This error goes away when the graph is given {shown} on the GPU."
    if other and switched and switched.result().status is Status.MATCH:
        (words,) = options_in_words(dict([other]))
        said, workaround = f"{said} It also does if you {words}.", with_options(build, words, (other,))
    culprit = culprit_at("device", said, build.whole.result())
    if program := build.prepared.functional:
        readers = (program.origins[node.name] for node in cuts.downstream(program, names))
        if first := next((each for each in readers if each.source), None):
            culprit = replace(culprit, source=first.source, code=first.code)
    setting = f"# First have the model keep {shown} on the GPU."
    return Cause(culprit, moved.whole.result().status.right, workaround, setting), moved


def _functionalization_at_fault(build: ExportBuild) -> Cause | None:
    """A backend that takes an export begins with torch's functionalization, which has then failed here too."""
    if not (error := build.prepared.functionalization_error):
        return None
    if error.partition("\n")[0].removesuffix("...") not in (failure := build.whole.result()).message:
        return None
    said = (
        "ExportedProgram.run_decompositions raises the same error with no backend. It can when the model writes to a "
        "tensor that it holds under two names."
    )
    return Cause(culprit_at("functionalization", said, failure), explains_all=False)


def _in_other_runtime(build: ExportBuild) -> Future[Outcome] | None:
    other = build.traits.other_runtime
    return build.runner.submit(direct.whole, Variant((other,))) if other else None


def _loses_error(build: ExportBuild, changed: ExportBuild, trivial: Callable[[Context], Outcome]) -> bool:
    """The error must also come again: from a `trivial` graph with such an argument, or else from a second build.

    Only the first shows that another error in its place is not the same one in other words.
    """
    if (failure := build.whole.result()).status is not Status.ERROR:
        return False
    answer = changed.whole
    is_trivial = build.runner.submit(trivial, lowers=()).result().signature == failure.signature
    again = None if is_trivial else build.runner.submit(direct.whole, PLAIN, attempt=1)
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
                counters.builds += 1
                for second in seconds:
                    build.run(torch.ones(4, device=context.case.device), second)
    except Failed as failed:
        return failed.outcome
    return Outcome(Status.MATCH)
