"""The cheapest change that makes the whole model match.

Remedies are tried on each fault alone, which is quick. Only a combination that has then run as the whole model, and
matched, is offered.
"""

import pprint
import statistics
import textwrap
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch

from trt_minimize import describe
from trt_minimize.diagnose.faults import Case, Fault
from trt_minimize.graph.functional import decompositions
from trt_minimize.graph.ir import GETITEM, op_name
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes, Fix
from trt_minimize.report.wording import plural, short_op
from trt_minimize.runtime.hybrid import Hybrid, variant_of
from trt_minimize.search.problem import NodeSet, first_where
from trt_minimize.search.shrink import shortest_prefix, shrink
from trt_minimize.settings import APPLIED
from trt_minimize.trial import probes
from trt_minimize.trial.context import Context, Failed, lowered_side
from trt_minimize.trial.stages import judge_outputs

_TIMED_RUNS = 10
_MOST_TO_SHRINK = 32  # dropping nodes one by one costs a few whole builds for each


@dataclass(frozen=True)
class _Assessment:
    outcome: Outcome
    in_pytorch: set[str]
    latency_ms: float
    unfixed_latency_ms: float | None


def find_fix(case: Case) -> Fix:
    faults, report = case.faults(), case.report
    ladders = [list(_remedies(case, fault)) for fault in faults]
    # What the last resort costs. Excluding an op by name must not cost more.
    most = {*report.coverage.in_pytorch, *(node.aten_name for each in report.culprits for node in each.nodes)}
    rungs = max(map(len, ladders))
    for rung in range(rungs):
        changes = _merged([ladder[min(rung, len(ladder) - 1)] for ladder in ladders])
        result = case.trials.submit(_assess, changes, report.error is not None, home="whole").result()
        if not isinstance(result, _Assessment) or result.outcome.status is not Status.MATCH:
            continue
        if len(result.in_pytorch) <= len(most) or rung == rungs - 1:
            return Fix(
                verified=True,
                description=_describe(changes),
                changes=changes,
                code=_code(case, changes),
                error_before=report.error,
                error_after=describe.error(result.outcome.gap),
                lowered_share=1 - len(result.in_pytorch) / report.coverage.nodes,
                latency_ms=result.latency_ms,
                unfixed_latency_ms=result.unfixed_latency_ms,
            )
    return Fix(False, "the model did not match with any change tried, even with the culprits in PyTorch.", Changes())


def _remedies(case: Case, fault: Fault) -> Iterator[Changes]:
    """What cures this fault, cheapest first: all nodes lowered and code unchanged, down to nodes left in PyTorch."""
    program, trials = case.program, case.trials
    names = program.listed(trials.names(fault.nodes))
    is_narrow = any(_is_half(case, each) for name in names for each in (name, *program.nodes[name].operands))
    candidates = [Changes(options={name: value}) for name, value in case.traits.remedies]
    if fault.first.drift:
        if is_narrow and (fewest := _fewest_in_fp32(case, fault)):
            yield Changes(fp32_nodes=fewest)
        yield from candidates
    else:
        splittable = set(map(op_name, decompositions("prims")))
        if ops := sorted(splittable.intersection(program.nodes[name].op for name in names)):
            candidates.append(Changes(decompose=ops))
        if is_narrow:
            candidates.append(Changes(fp32_nodes=names))
        answers = [trials.probe(fault.first.witness, variant=variant_of(program, each)) for each in candidates]
        option = case.traits.exclusion_option
        seen = option and trials.submit(_ops_after_rewrites, trials.names(fault.first.nodes), fault.sample)
        for changes, answer in zip(candidates, answers, strict=True):
            if answer.result().status is Status.MATCH and answer.result().left <= fault.first.outcome.left:
                yield changes
        if option and seen and isinstance(excluded := seen.result(), list) and excluded:
            changes = Changes(options={option: excluded})
            if trials.probe(fault.first.witness, variant=variant_of(program, changes)).result().status.right:
                yield changes
    yield Changes(pytorch_nodes=names)


def _is_half(case: Case, name: str) -> bool:
    return case.trials.context.plan.dtype(name) in (torch.float16, torch.bfloat16)


def _fewest_in_fp32(case: Case, fault: Fault) -> list[str]:
    program, trials = case.program, case.trials
    errors = {node.aten_name: node.error or 0.0 for node in case.report.graph}
    others = {name for other in case.findings if not other.drift for name in trials.names(other.nodes)}
    ranked = sorted(trials.everything, key=lambda at: (at not in fault.nodes, -errors.get(program.units[at][0], 0.0)))

    def changes(chosen: NodeSet) -> Changes:
        return Changes(fp32_nodes=program.listed(others | trials.names(frozenset(ranked[at] for at in chosen))))

    def first(sets: Sequence[NodeSet]) -> int | None:
        def ask(chosen: NodeSet) -> list[Any]:
            return [trials.submit(probes.probe, None, variant_of(program, changes(chosen)))]

        return first_where(sets, ask, lambda outcome: outcome.status is Status.MATCH)

    if first([frozenset(range(len(ranked)))]) is None:
        return []
    enough = range(shortest_prefix(range(len(ranked)), first))
    fewest = changes(shrink(enough, first) if len(enough) <= _MOST_TO_SHRINK else frozenset(enough))
    return [name for name in fewest.fp32_nodes if name not in others]


def _merged(remedies: Sequence[Changes]) -> Changes:
    merged = Changes()
    for remedy in remedies:
        for key, value in remedy.options.items():
            merged.options[key] = sorted({*merged.options.get(key, ()), *value}) if isinstance(value, list) else value
        merged.decompose += (op for op in remedy.decompose if op not in merged.decompose)
        merged.fp32_nodes += remedy.fp32_nodes
        merged.pytorch_nodes += remedy.pytorch_nodes
    return merged


def _describe(changes: Changes) -> str:
    parts = [f"compile with {key}={value!r}" for key, value in changes.options.items()]
    if changes.decompose:
        parts.append(f"decompose {', '.join(map(short_op, changes.decompose))}")
    for names, where in ((changes.fp32_nodes, "fp32"), (changes.pytorch_nodes, "PyTorch")):
        if names:
            parts.append(f"keep {', '.join(names) if len(names) <= 4 else plural(len(names), 'node')} in {where}")
    return ", and ".join(parts)


def _code(case: Case, changes: Changes) -> str:
    settings = {key: value for key, value in case.report.settings.items() if key in APPLIED}
    made = {key: value for key, value in asdict(changes).items() if value}
    model = repr(case.model_path) if case.model_path else "model"
    paths = case.input_paths
    inputs = repr(paths if len(paths) > 1 else paths[0]) if paths else "None" if case.model_path else "inputs"
    fix = pprint.pformat({"settings": settings, "fix": {"changes": made}}, width=100, compact=True, sort_dicts=False)
    arguments = textwrap.indent(",\n".join((model, inputs, fix)), "    ")
    code = f"import trt_minimize\n\nfixed = trt_minimize.apply_fix(\n{arguments},\n)"
    if made.keys() == {"options"} and case.settings.backend == "tensorrt":
        options = case.traits.environment["compile_options"] | changes.options
        arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
        code += f"\n# Or, in your own build:\n# torch_tensorrt.dynamo.compile(exported, inputs, {arguments})"
    return code


def _ops_after_rewrites(context: Context, names: Collection[str], sample: int) -> list[str]:
    """In a worker: the ops that these nodes have become by the time the backend decides what to leave to PyTorch."""
    engine = context.engine(context.cut(names))
    with suppress(Failed), lowered_side():
        source = engine.source(engine.inputs(context.program.reader(sample)))
        module = [source.module, *(rewrite.apply() for rewrite in context.backend.rewrites(source))][-1]
        ops = {op_name(node.target) for node in module.graph.nodes if node.op == "call_function"}
        return sorted(f"torch.ops.{op}" for op in ops - {GETITEM} if ":" not in op)
    return []


def _assess(context: Context, changes: Changes, unfixed_runs: bool) -> _Assessment | Outcome:
    """In a worker: run the fixed model on every sample and, if it matches, time it beside the unfixed one."""
    program, fixed = context.program, Hybrid(context, changes)

    def run(model: Hybrid, sample: int, twin: bool = False) -> Callable[[], dict[str, Any]]:
        inputs = {name: program.reader(sample, twin=twin)(name) for name in program.graph.inputs}

        def once() -> dict[str, Any]:
            with lowered_side():
                outputs = model(inputs)
                context.synchronize()
            return outputs

        return once

    def outputs(sample: int) -> dict[str, Any]:
        if context.settings.cuda_graphs:
            run(fixed, sample, twin=True)()
        return run(fixed, sample)()

    if (outcome := judge_outputs(context, outputs)).status is not Status.MATCH:
        return outcome
    try:
        unfixed = _milliseconds(run(Hybrid(context, Changes()), 0)) if unfixed_runs else None
        return _Assessment(outcome, fixed.in_pytorch(), _milliseconds(run(fixed, 0)), unfixed)
    except Failed as failed:
        return failed.outcome


def _milliseconds(run: Callable[[], object]) -> float:
    """The median time of a call, after one that warms up."""
    run()
    times = []
    for _ in range(_TIMED_RUNS):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times), 4)
