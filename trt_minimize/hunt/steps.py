"""A step in the life of a script's build as a culprit. It has no nodes: a fresh build of the same graph is right."""

from dataclasses import replace

from trt_minimize.observe.journal import Miss, Step
from trt_minimize.report.model import Culprit, culprit_at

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
    "built_file": "So the fault lies in how this file was exported or built.",
    "conversion": "Change that step's settings, or leave the sensitive nodes out of it.",
    "runtime": f"{_FRESH} Run it without that setting.",
}


def culprit_of(step: Step, miss: Miss) -> Culprit:
    advice = step.advice or _ADVICE[step.stage]
    if miss.proven:  # then no fresh build was made
        advice = advice.removeprefix(f"{_FRESH} ")
    culprit = culprit_at(step.stage, f"{step.detail} {advice}".strip(), miss.outcome)
    return replace(
        culprit, samples=[miss.sample_name], source=step.source or None, code=step.code, needs_options=[*step.options]
    )
