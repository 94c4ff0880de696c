"""ONNX Runtime with planted faults, for the search of an ONNX file.

A fault is a dict. `at` or `op` names a node whose result becomes half as large again. With `after`, that happens only
if it reads the node of that name directly and nothing else sees the value between them, as in a wrong fusion. With
`past_barriers`, a Max between them does not help. With `every`, only so many calls apart are wrong. With `needs`, only
a file that has those nodes too is wrong. With `told`, the runtime says that it fuses the two nodes, as TensorRT's
inspector would. With `how="raise"`, a file with that node does not build.
"""

import functools
import itertools
import json
import os
import tempfile

import onnx
from onnx import helper

VARIABLE = "PLANTED_ONNX_FAULTS"  # for the workers of a hunt that imports this module


@functools.cache
def _real():
    """It imports torch, which `spoil` does not need."""
    from trt_minimize.backends.onnx.session import RuntimeSession

    return RuntimeSession, RuntimeSession.__init__, RuntimeSession.run


def plant(faults, setattr=setattr):
    session, real_open, real_run = _real()

    def open_session(self, path, **options):
        model = onnx.load(path)
        wrong = [fault for fault in faults if spoil(model.graph, fault)]
        self.every, self.calls = max((fault.get("every", 0) for fault in wrong), default=0), itertools.count(1)
        self.fused = [[fault["after"], fault["at"]] for fault in wrong if fault.get("told")]
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, spoiled := f"{folder}/model.onnx")
            real_open(self, spoiled, **options)
        if self.every:
            self.right = session.__new__(session)
            self.right.every = 0
            real_open(self.right, path, **options)

    def run(self, inputs):
        return real_run(self.right if self.every and next(self.calls) % self.every else self, inputs)

    setattr(session, "__init__", open_session)
    setattr(session, "run", run)
    setattr(session, "fused_layers", lambda self: self.fused)


def spoil(graph, fault):
    """Returns whether the graph has the fault."""
    nodes = {node.name: node for node in graph.node}
    node = nodes.get(fault["at"]) if "at" in fault else next((x for x in graph.node if x.op_type == fault["op"]), None)
    if node is None or node.op_type != fault.get("op", node.op_type):
        return False
    if not nodes.keys() >= set(fault.get("needs", ())):
        return False
    if "after" in fault:
        between = nodes[fault["after"]].output[0] if fault["after"] in nodes else None
        readers = [each for each in graph.node if between in each.input]
        if fault.get("past_barriers") and [each.op_type for each in readers] == ["Max"]:
            between = readers[0].output[0]
            readers = [each for each in graph.node if between in each.input]
        if readers != [node] or between in [each.name for each in graph.output]:
            return False
    if fault.get("how") == "raise":
        raise RuntimeError(f"planted: cannot build {node.op_type}")
    result, node.output[0] = node.output[0], f"{node.output[0]} right"
    more = [
        helper.make_node("Constant", [], [f"{result} number"], value_float=1.5),
        helper.make_node("CastLike", [f"{result} number", node.output[0]], [f"{result} factor"]),
        helper.make_node("Mul", [node.output[0], f"{result} factor"], [result]),
    ]
    for offset, each in enumerate(more, list(graph.node).index(node) + 1):
        graph.node.insert(offset, each)
    return True


if VARIABLE in os.environ:
    plant(json.loads(os.environ[VARIABLE]))
