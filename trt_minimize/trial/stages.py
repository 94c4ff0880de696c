"""Running the model with some nodes in PyTorch and the rest lowered, a stage at a time. Each task runs in a worker."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from trt_minimize.compare import worst
from trt_minimize.graph import cuts
from trt_minimize.graph.cuts import Stage
from trt_minimize.judge.judge import Values
from trt_minimize.outcome import Outcome, Status
from trt_minimize.runtime.engine import Engine
from trt_minimize.trial.context import Context, Failed, lowered_side


def build_stage(context: Context, stage: Stage, attempt: int) -> Outcome | None:
    """Build ahead of `run_stage`. Returns the failure, if there is one."""
    engine = _stage_engine(context, stage, attempt)
    inputs = engine.inputs(context.program.reader(0))
    try:
        with lowered_side():
            engine.build(inputs)
    except Failed as failed:
        return failed.outcome
    return None


def run_stage(context: Context, stage: Stage, attempt: int, carry: str) -> Outcome:
    """Run one stage of a partly lowered model on what the earlier stages left on the shelf `carry`."""
    held = cuts.nodes_to_run(context.program, stage.held)
    results = [name for name in stage.held if name in context.program.values]
    for sample, sample_name in enumerate(context.program.samples):
        read = context.reader(sample, carry)
        try:
            if stage.lowered:
                got = context.run_once(_stage_engine(context, stage, attempt), sample, read)
                for name, value in got.items():
                    if not isinstance(value, Tensor) or value.dtype != context.program.values[name].dtype:
                        return Outcome(Status.MISMATCH, samples=(sample_name,))
                context.shelve(carry, sample, got)
            context.shelve(carry, sample, context.carry_on(held, results, read))
        except Failed as failed:
            return replace(failed.outcome, samples=(sample_name,))
    return Outcome(Status.MATCH)


def judge_carried(context: Context, carry: str) -> Outcome:
    """Compare the model's outputs, as the last stage left them, with the reference."""
    outputs = context.program.graph.outputs
    sizes = cuts.returned_sizes(context.program)
    return judge_outputs(context, lambda sample: context.carry_on(sizes, outputs, context.reader(sample, carry)))


def judge_outputs(context: Context, outputs_for: Callable[[int], Values]) -> Outcome:
    try:
        samples = context.program.samples
        gaps = [
            worst(list(context.judge.gaps(context.cut(None), at, outputs_for(at)).values()))
            for at in range(len(samples))
        ]
    except Failed as failed:
        return failed.outcome
    wrong = tuple(name for name, gap in zip(samples, gaps, strict=True) if not gap.ok)
    return Outcome(Status.MISMATCH if wrong else Status.MATCH, worst(gaps), samples=wrong)


def _stage_engine(context: Context, stage: Stage, attempt: int) -> Engine:
    return context.engine(stage.cut(context.program), keep_as=(stage.lowered, stage.constants, attempt))
