"""A step in the life of a build as a culprit. It has no nodes: a fresh build of the same graph is right."""

from dataclasses import replace
from typing import Any

from trt_minimize.observe.journal import Miss, Step
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Culprit, Stage, error_of
from trt_minimize.settings import Settings

_FRESH = "A fresh build with the same weights is right on the same inputs."
_ADVICE = {
    "refit": f"{_FRESH} Build the model again instead of refitting it.",
    "engine_cache": f"This build came from the compiler's cache. {_FRESH} Clear that cache, or turn it off.",
    "save_load": f"{_FRESH} Build the model where it runs, or save it in another format.",
    "copy": f"{_FRESH} Build a second module instead of copying this one.",
    "weights": f"The weights are no longer those that it was built with. {_FRESH} Compile it again when they change.",
    "guard": "Call torch.compiler.reset() after such a change, or leave this part uncompiled.",
    "overwritten_output": "Clone each result before the next call, or let the build allocate new outputs.",
    "input": "The same build is right for a contiguous copy. Call .contiguous() on that input.",
    "cuda_graph": f"{_FRESH} Run it without CUDA graphs.",
    "built_file": "So the file is stale, was changed afterwards, or was made with other settings. Build it again.",
    "runtime": f"{_FRESH} Run it without that setting.",
}


def culprit_of(step: Step, miss: Miss, sample: str, first_call: int) -> Culprit:
    advice = _ADVICE[step.stage]
    if miss.proven:  # then no fresh build was made
        advice = advice.removeprefix(f"{_FRESH} ")
    culprit = culprit_at(step.stage, f"{step.detail} {advice}".strip(), miss.outcome)
    return replace(culprit, samples=[sample], first_call=first_call, source=step.source or None, code=step.code)


def culprit_of_file(settings: Settings, outcome: Outcome) -> Culprit:
    said = f"A fresh build with {settings.backend} is right on the same inputs. {_ADVICE['built_file']}"
    return replace(culprit_at("built_file", said, outcome), source=str(settings.built))


def culprit_at(stage: Stage, explanation: str, failure: Outcome) -> Culprit:
    kind: Any = failure.status.value
    return Culprit(kind, [], error_of(failure.gap), failure.message, stage=stage, explanation=explanation)
