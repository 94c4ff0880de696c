"""Running the model with some nodes in PyTorch and the rest lowered, a stage at a time. Each task runs in a worker."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from trt_minimize.compare import worst
from trt_minimize.graph import cuts
from trt_minimize.graph.cuts import Stage
from trt_minimize.outcome import Outcome, Status
from trt_minimize.trials.bench import Bench, Failed, lowered_side
from trt_minimize.trials.engine import Engine
from trt_minimize.trials.judge import Values


def build_stage(bench: Bench, stage: Stage, attempt: int) -> Outcome | None:
    """Build ahead of `run_stage`. Returns the failure, if there is one."""
    engine = _stage_engine(bench, stage, attempt)
    inputs = engine.inputs(bench.program.reader(0))
    try:
        with lowered_side():
            engine.build(inputs)
    except Failed as failed:
        return failed.outcome
    return None


def run_stage(bench: Bench, stage: Stage, attempt: int, carry: str) -> Outcome:
    """Run one stage of a partly lowered model on what the earlier stages left on the shelf `carry`."""
    held = cuts.nodes_to_run(bench.program, stage.held)
    results = [name for name in stage.held if name in bench.program.values]
    for sample, sample_name in enumerate(bench.program.samples):
        read = bench.reader(sample, carry)
        try:
            if stage.lowered:
                got = bench.run_once(_stage_engine(bench, stage, attempt), sample, read)
                for name, value in got.items():
                    if not isinstance(value, Tensor) or value.dtype != bench.program.values[name].dtype:
                        return Outcome(Status.MISMATCH, samples=(sample_name,))
                bench.shelve(carry, sample, got)
            bench.shelve(carry, sample, bench.carry_on(held, results, read))
        except Failed as failed:
            return replace(failed.outcome, samples=(sample_name,))
    return Outcome(Status.MATCH)


def judge_carried(bench: Bench, carry: str) -> Outcome:
    """Compare the model's outputs, as the last stage left them, with the reference."""
    outputs = bench.program.graph.outputs
    sizes = cuts.returned_sizes(bench.program)
    return judge_outputs(bench, lambda sample: bench.carry_on(sizes, outputs, bench.reader(sample, carry)))


def judge_outputs(bench: Bench, outputs_for: Callable[[int], Values]) -> Outcome:
    try:
        samples = bench.program.samples
        gaps = [
            worst(list(bench.judge.gaps(bench.cut(None), at, outputs_for(at)).values())) for at in range(len(samples))
        ]
    except Failed as failed:
        return failed.outcome
    wrong = tuple(name for name, gap in zip(samples, gaps, strict=True) if not gap.ok)
    return Outcome(Status.MISMATCH if wrong else Status.MATCH, worst(gaps), samples=wrong)


def _stage_engine(bench: Bench, stage: Stage, attempt: int) -> Engine:
    return bench.engine(stage.cut(bench.program), keep_as=(stage.lowered, stage.constants, attempt))
