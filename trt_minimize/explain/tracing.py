"""What an ONNX exporter froze, as the cause of a failure: a Python value that it read from a tensor or a size."""

import linecache
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trt_minimize import torch_private
from trt_minimize.compare import compare
from trt_minimize.explain.investigation import Cause, Investigation, Next
from trt_minimize.frontend.case import Case
from trt_minimize.frontend.results import Results
from trt_minimize.graph.program import Call
from trt_minimize.observe.frames import frames_from, stack
from trt_minimize.outcome import Status
from trt_minimize.report.model import culprit_at
from trt_minimize.trial import direct
from trt_minimize.trial.context import Context

_NUMBER = "Keep it a tensor or a size, with no int(), float() or .item() around it, or use an op that needs no number."
_ADVICE = {
    "__bool__": "Only the example's branch is in the file. Use torch.where or torch.cond, or drop the branch.",
    "__len__": "Write x.shape[0] in place of len(x).",
    "__iter__": "The file has the example's number of turns. Write the loop as ops on the whole tensor.",
    **dict.fromkeys(("__int__", "__float__", "__index__", "item", "tolist", "numpy"), _NUMBER),
}
_FOR_EXPORT = (
    "This line takes another path while the model is being exported, and PyTorch gives other results on that path. "
    "Make both paths compute the same."
)
_SHOWN = 30  # characters of a value


@dataclass(frozen=True)
class _Reading:
    """Python code has read a value out of a tensor, or has asked whether it is being exported."""

    file: str
    line: int
    how: str = ""
    value: str = ""


def name_the_line(investigation: Investigation) -> Next:
    build = investigation.build
    if (
        not (build.settings.compiler.exports and build.case.saved.has_module)
        or build.case.task
        or build.case.onnx_outputs
    ):
        return Next.GO_ON
    if build.prepared.quantization == "loss":  # that question is about the quantizers, and not about the export
        return Next.GO_ON
    if investigation.is_fresh:
        investigation.wait_for_verdict()
    observed = investigation.evidence.observed
    if observed is None or not observed.outcome.status.failed or observed.outcome.rate or observed.outcome.varies:
        return Next.GO_ON

    calls = build.case.calls
    wrong = [calls[at] for at in observed.outcome.calls] or [each for each in calls if each.sample == observed.sample]
    failing = next(iter(wrong), calls[0])
    example = (
        calls[0] if not investigation.target.shipped else next((each for each in calls if each not in wrong), failing)
    )
    if found := _frozen(investigation, example, failing) or _path_for_export(investigation, failing):
        reading, said = found
        culprit = replace(
            culprit_at("tracing", said, observed.outcome),
            source=f"{Path(reading.file).name}:{reading.line}",
            code=linecache.getline(reading.file, reading.line).strip(),
            samples=[failing.sample],
        )
        investigation.causes.append(Cause(culprit, explains_all=True))
        return Next.STOP
    return Next.GO_ON


def _frozen(investigation: Investigation, example: Call, failing: Call) -> tuple[_Reading, str] | None:
    """It counts only if an export whose example is the failing call gets that call right."""
    runner = investigation.build.runner
    found = example.values != failing.values and runner.submit(_first_difference, example, failing, lowers=()).result()
    if not isinstance(found, tuple):
        return None
    alone = runner.with_case(calls=(replace(failing, fresh=True),), dynamic={})
    if alone.submit(direct.whole).result().status is not Status.MATCH:
        return None
    was, now = found
    said = f"The export froze what this line reads, which is {was.value} for its example and {now.value} in this call."
    return was, f"{said} {_ADVICE[was.how]}"


def _path_for_export(investigation: Investigation, failing: Call) -> tuple[_Reading, str] | None:
    found = investigation.build.runner.submit(_question_that_matters, failing, lowers=()).result()
    return (found, _FOR_EXPORT) if isinstance(found, _Reading) else None


def _first_difference(context: Context, example: Call, failing: Call) -> tuple[_Reading, _Reading] | None:
    pairs = zip(_readings(context.case, example), _readings(context.case, failing), strict=False)
    differing = ((was, now) for was, now in pairs if was != now)
    was, now = next(differing, (None, None))
    return (was, now) if was and now and replace(was, value=now.value) == now else None


def _readings(case: Case, call: Call) -> list[_Reading]:
    """Under the tracer, sizes are tensors too. It notes each reading before it fails, if it does."""
    found: list[_Reading] = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            if (how := getattr(function, "__name__", "")) in _ADVICE:
                value = args[0].shape[0] if how == "__iter__" else result
                found.append(_Reading(*_line_in(stack()), how, str(int(value) if isinstance(value, Tensor) else value)))
            return result

    leaves, layout = torch_private.pytree.tree_flatten(case.arguments(call))
    places = [at for at, x in enumerate(leaves) if isinstance(x, Tensor)]

    class Traced(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = case.load_reference()

        def forward(self, *tensors: Tensor) -> Tensor:
            given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
            args, kwargs = torch_private.pytree.tree_unflatten(given.values(), layout)
            with Noting():
                self.model(*args, **kwargs)
            return tensors[0]

    with suppress(Exception), torch.no_grad():
        torch_private.trace_once(Traced(), tuple(leaves[at] for at in places))
    return [
        replace(each, value=each.value if len(each.value) <= _SHOWN else f"{each.value[:_SHOWN]}...") for each in found
    ]


def _question_that_matters(context: Context, call: Call) -> _Reading | None:
    """The first call of `is_in_onnx_export()` for which the answer yes changes PyTorch's results."""
    case, asked = context.case, list[_Reading]()

    def results(says_yes: Callable[[_Reading], bool]) -> Results:
        def answer(frame: FrameType) -> bool:
            asked.append(reading := _Reading(*_line_in(frames_from(frame))))
            return says_yes(reading)

        with torch.no_grad(), torch_private.answering_is_in_onnx_export(answer):
            return case.call(case.load_reference(), case.arguments(call), call.sample)[0]

    usual = results(lambda _: False)
    for question in dict.fromkeys(asked) if not case.random else ():
        with suppress(Exception):
            changed = results(question.__eq__)
            if not all(compare(x, changed.get(label), context.rule).ok for label, x in usual.items()):
                return question
    return None


def _line_in(frames: Iterator[FrameType]) -> tuple[str, int]:
    """The innermost one of the model's code."""
    theirs = (
        each for each in frames if not str(each.f_globals.get("__name__")).startswith(("torch.", "trt_minimize."))
    )
    frame = next(theirs)
    return frame.f_code.co_filename, frame.f_lineno
