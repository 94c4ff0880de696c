"""What a culprit needs in order to fail: a write, an input's layout, dynamic shapes, a CUDA graph or an option."""

from functools import partial
from typing import Any

from trt_minimize.diagnose.faults import Facts, Inquiry
from trt_minimize.graph.shapes import show
from trt_minimize.search.log import Suspect
from trt_minimize.settings import Variant
from trt_minimize.trial.options import needed_options
from trt_minimize.trial.oracles import GraphOracle


def find_conditions(inquiry: Inquiry) -> Facts:
    facts: Facts = {}
    asked = []
    for at, (oracle, suspect) in enumerate(inquiry.suspects):
        facts[at] = _effect_at_fault(oracle, suspect) if oracle.program.original else {}
        if not suspect.drift:
            static = oracle.program.is_dynamic and oracle.probe(suspect.witness, variant=Variant(static=True))
            plain = inquiry.settings.cuda_graphs and oracle.probe(suspect.witness, variant=Variant(uncaptured=True))
            asked.append((at, suspect, static, plain))
    for at, suspect, static, plain in asked:
        if static:
            facts[at]["needs_dynamic"] = static.result().status.right
        if plain and plain.result().status.right:
            how = "it cannot be captured" if suspect.outcome.status.broke else "a replay gives a stale result"
            facts[at] |= {"stage": "cuda_graph", "explanation": f"It is right without a CUDA graph. With one, {how}."}
    for fault in (each for each in inquiry.faults() if not (each.first.drift or each.first.outcome.rate)):
        build = partial(fault.oracle.probe, fault.first.witness, 0)
        needed = [name for name, _ in needed_options(inquiry.traits.defaults, build, fault.first.outcome)]
        for at in fault.indices:
            facts[at]["needs_options"] = needed
    return facts


def _effect_at_fault(oracle: GraphOracle, suspect: Suspect) -> dict[str, Any]:
    program, case = oracle.program, oracle.context.case
    for name in program.listed(oracle.names(suspect.nodes)):
        if program.is_layout(name):
            tensor = case.named(case.arguments(case.calls[0]))[source := program.origins[name].name]
            layout = f"shape {show(tensor.shape)}, strides {show(tensor.stride())}"
            return {"stage": "input", "explanation": f"The input {source} is not contiguous ({layout})."}
        for base in program.outside_writes(name) or program.writes.get(name, ()):
            sharing = [each for each in program.graph.inputs if program.bases.get(each) == base]
            if len(sharing) > 1:
                text = f"The inputs {' and '.join(sharing)} share their storage, and this node writes to it."
                return {"stage": "input", "explanation": text}
            target = f"the buffer {program.weights[base]}" if base in program.state else f"the input {base}"
            did = "cannot make" if suspect.outcome.status.broke else "loses or misplaces"
            return {"stage": "state", "explanation": f"The build {did} the write to {target if sharing else base}."}
    return {}
