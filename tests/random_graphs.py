"""Seeded random models with planted faults, and what a hunt must and must not say of each.

`python tests/random_graphs.py COUNT` hunts that many of each kind, and prints the totals.
"""

import collections
import itertools
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from torch import nn

import random_traps
import ways
from support import hunt
from trt_minimize import TensorRTMinimizer

# Every step keeps its values near 1 and passes an error on, so that a planted fault reaches the outputs.
STEPS = {
    "tanh": lambda m, a, b: a.tanh(),
    "atan": lambda m, a, b: a.atan(),
    "asinh": lambda m, a, b: a.asinh(),
    "neg": lambda m, a, b: a.neg(),
    "branches": lambda m, a, b: torch.lerp(a, b.flip(1), 0.25),
    "linear": lambda m, a, b: m.linear(a),
    "views": lambda m, a, b: a.contiguous().view(8, 4).t().reshape(4, 8),
    "in place": lambda m, a, b: a.asinh().mul_(1.25),
    "multi-output": lambda m, a, b: torch.cat(a.chunk(2, 1)[::-1], 1),
    "state": lambda m, a, b: a + m.state.mul_(0.5).add_(b, alpha=0.25),
}
KINDS = (
    "single",
    "build",
    "pair",
    "far pair",
    "triple",
    "pair build",
    "value",
    "second call",
    "pair from the second call",
    "flaky",
    "edge",
    "memory",
)
REAL = set(KINDS) - {"edge", "memory"}


class RandomModel(nn.Module):
    def __init__(self, rng, with_state=True):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        nn.init.orthogonal_(self.linear.weight)
        self.register_buffer("state", torch.randn(4, 8))
        steps = [name for name in STEPS if with_state or name != "state"]
        names = rng.sample(steps, rng.randint(2, len(steps)))  # few kinds of step make many like nodes
        self.steps = [
            (rng.choice(names), rng.randint(max(0, at - 2), at), rng.randint(0, at)) for at in range(rng.randint(6, 16))
        ]

    def forward(self, x):
        values = [x]
        for name, first, second in self.steps:
            values.append(STEPS[name](self, values[first], values[second]))
        read = {first for _, first, _ in self.steps}
        return [value for at, value in enumerate(values) if at not in read]


@dataclass(frozen=True)
class Fault:
    kind: str
    nodes: tuple[str, ...]  # it shows at the last, in a graph that holds them all


class Backend:
    """A `lower_fn` that runs PyTorch's interpreter with planted faults."""

    def __init__(self, faults):
        self.faults, self.turns = faults, collections.Counter()

    def __call__(self, gm, *_):
        nodes = {node.name: node for node in gm.graph.nodes if node.op == "call_function"}
        active = {fault.nodes[-1]: fault.kind for fault in self.faults if set(fault.nodes) <= nodes.keys()}
        for name, kind in active.items():
            if "build" in kind:
                raise RuntimeError(f"planted: cannot convert {nodes[name].target.__name__.partition('.')[0]}")
            self.turns[name] += 1
            if kind == "memory" and self.turns[name] % 3 == 1:
                raise torch.OutOfMemoryError("planted: out of memory")
        returned, calls = {node.name for node in gm.graph.output_node().all_input_nodes}, itertools.count()

        class Faulty(torch.fx.Interpreter):
            def run(self, *inputs):
                self.call = next(calls)
                return super().run(*inputs)

            def run_node(self, node):
                result, kind = super().run_node(node), active.get(node.name, "memory")
                shows = {
                    "memory": False,
                    "edge": node.name in returned,
                    "second call": self.call > 0,
                    "pair from the second call": self.call > 0,
                    "flaky": self.call % 2 == 1,
                    "value": kind == "value" and bool((result > 0).any()),
                }
                return result * 1.5 + 0.5 if shows.get(kind, True) else result

        return Faulty(gm).run


def plant(rng, graph):
    """Faults on nodes that the hunt of the healthy model lists. No two share a node."""
    readers = {name for node in graph for name in node.inputs}
    free = [node.aten_name for node in graph if "chunk" not in node.op and "split" not in node.op]
    order, faults = list(free), []
    for kind in rng.choices(KINDS, k=rng.choice([0, 1, 1, 1, 2, 2, 3])):
        width = 3 if kind == "triple" else 2 if "pair" in kind else 1
        start = rng.randrange(max(1, len(free) - width + 1))
        near = free[start : start + width]
        nodes = (
            sorted(rng.sample(free, width), key=order.index)
            if len(free) >= width and kind in ("far pair", "triple")
            else near
        )
        if len(nodes) == width and (kind != "edge" or nodes[0] in readers):
            faults.append(Fault(kind, tuple(nodes)))
            free = [name for name in free if name not in nodes]
    return faults


def is_wrong(gm, inputs, faults):
    """Whether the whole graph is wrong with these faults, seen by calling it directly."""
    try:
        lowered = Backend(faults)(gm)
    except RuntimeError:
        return True
    pairs = [pair for _ in range(2) for pair in zip(gm(*inputs), lowered(*inputs), strict=True)]
    return any((a - b).norm() > 0.02 * a.norm() for a, b in pairs)


def objections(seed):
    """What is wrong with the hunt of the model and faults that `seed` makes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, x = RandomModel(rng).eval(), torch.randn(4, 8)
    program, graphs = torch.export.export(model, (x,)), []
    healthy = TensorRTMinimizer(program, x, lower_fn=lambda gm, inputs, *_: graphs.append((gm, inputs)) or gm).report()
    whole = next(each for each in graphs if len(each[1]) <= 2 and len(each[0].graph.nodes) > len(healthy.graph))
    faults = plant(rng, healthy.graph)
    report = TensorRTMinimizer(program, x, lower_fn=Backend(faults)).report()

    real = [fault for fault in faults if fault.kind != "memory" and is_wrong(*whole, [fault])]
    blamed = [{node.aten_name for node in culprit.nodes} for culprit in report.culprits]
    allowed = [set(fault.nodes) for fault in faults if fault.kind in REAL or fault in real]
    # A node that is wrong only at an edge is really wrong there if the node that reads it cannot be built.
    unbuildable = {name for fault in faults if "build" in fault.kind for name in fault.nodes}
    beside = {name for node in healthy.graph if node.aten_name in unbuildable for name in node.inputs}
    allowed += [set(fault.nodes) for fault in faults if fault.kind == "edge" and fault.nodes[0] in beside]
    found = {
        "false pass": real and report.verdict == "pass",
        "false fail": not allowed and report.verdict == "fail",
        "innocent node": any(nodes not in allowed for nodes in blamed),
        "miss called complete": report.complete and any(set(fault.nodes) not in blamed for fault in real),
        # A build that runs out of memory or is wrong at an edge may leave a question open. Nothing else may.
        "incomplete": not report.complete and all(fault.kind in REAL for fault in faults),
    }
    return {name: f"seed {seed}: {faults} gave {blamed}" for name, holds in found.items() if holds}


BY_OP = [
    {"at": "tanh"},
    {"at": "atan"},
    {"at": "neg", "how": "raise"},
    {"at": "mul_", "how": "skip"},  # the functional graph has neither this op nor the next
    {"at": "add_", "how": "skip"},
]
ALONE = {"tanh", "atan", "neg", "lerp", "linear"}  # ops that no other step uses
HANG = {"at": "lerp", "how": "hang"}


def objections_when_registered(seed):
    """The same for a backend of torch.compile, which gets the user's own module. Every 25th may hang."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, x = RandomModel(rng).eval(), torch.randn(4, 8)
    faults, flags = rng.sample(BY_OP, rng.choice([1, 2, 2])), ["--backend", "planted_compiler", "--import", "planted"]
    if seed % 25 == 24:
        faults, flags = [faults[0], HANG], [*flags, "--jobs", 2, "--timeout", 15]
    calls = [node for node in torch.export.export(model, (x,)).graph.nodes if node.op == "call_function"]
    faulty = {node.name for node in calls if node.target.__name__.partition(".")[0] in {f["at"] for f in faults}}
    report = (result := hunt(model, *flags, f"--option=faults={faults}", inputs=[x])).report
    if report is None:
        return {"no report": f"seed {seed}: {result.err}"}
    blamed = {name for names in result.names() for name in names}
    found = {
        "false pass": faulty and report["verdict"] == "pass",
        "false fail": not faulty and report["verdict"] != "pass",
        "innocent node": blamed - faulty,
        "miss called complete": report["complete"] and faulty - blamed,
        "incomplete": not report["complete"],
    }
    return {name: f"seed {seed}: {faults} gave {blamed} of {faulty}" for name, holds in found.items() if holds}


def objections_by_any_way(seed):
    """The same model and faults, handed over in the way that `seed` picks."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    way, model = ways.WAYS[seed % len(ways.WAYS)], RandomModel(rng, with_state=False).eval()
    samples = [(torch.randn(4, 8),) for _ in range(rng.choice([1, 3, 9]))]
    calls = torch.export.export(model, samples[0]).graph.nodes
    ops = sorted({node.target.__name__.partition(".")[0] for node in calls if node.op == "call_function"} & ALONE)
    faulty = rng.sample(ops, min(len(ops), rng.choice([0, 1, 1, 2])))
    kinds = [{}] if way is ways.built_file else [{}, {}, {"from_call": 2}, {"how": "raise"}]
    faults = [{"at": op} | rng.choice(kinds) for op in faulty]
    answer = way(model, samples, backend="planted:backend", options={"faults": faults}, fix=rng.random() < 0.3)
    found = {
        "false pass": faulty and answer.verdict == "pass",
        "false fail": not faulty and answer.verdict != "pass",
        "innocent node": answer.ops - set(faulty),
        "miss called complete": answer.complete and set(faulty) - answer.ops,
        "incomplete": not answer.complete,
    }
    return {name: f"seed {seed}: {faults} by {way.__name__} gave {answer}" for name, holds in found.items() if holds}


def _in_own_folder(check, seed):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        return check(seed)


if __name__ == "__main__":
    count, totals = int(sys.argv[1]), collections.Counter()
    with ProcessPoolExecutor() as pool:
        for check in (objections, objections_when_registered, objections_by_any_way, random_traps.passed_faults):
            for result in pool.map(_in_own_folder, [check] * count, range(count)):
                totals.update(result.keys())
                for name, detail in result.items():
                    print(f"{name}: {detail}", flush=True)
            print(f"{check.__name__}, {count} hunts. So far: {dict(totals) or 'no objection'}", flush=True)
    sys.exit(bool(totals))
