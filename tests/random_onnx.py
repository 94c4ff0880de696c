"""Random ONNX graphs with planted faults. A hunt must agree with a direct run, and blame only planted nodes.

`python tests/random_onnx.py COUNT` makes so many hunts of each kind, and lists what went wrong.
"""

import contextlib
import random
import sys
import tempfile

import numpy
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import planted_onnx
from support import run
from trt_minimize.backends.onnx.session import RuntimeSession

UNARY, BINARY, WIDTH = ("Tanh", "Sin", "Softplus", "Neg", "Erf"), ("Add", "Sub", "Mul"), 16


def random_graph(seed, count, width=WIDTH):
    """Each node reads the one before it, so all of them count. The names of the values tell nothing."""
    draw, numbers, nodes, weights = random.Random(seed), numpy.random.default_rng(seed), [], []
    values = ["x"]
    for at in range(count):
        op, operands = draw.choice([*UNARY, *BINARY, "MatMul", "MatMul"]), [values[-1]]
        if op in BINARY:
            operands.append(draw.choice(values[-8:-1] or ["x"]) if len(values) > 1 else "x")
            op = "Add" if len(values) == 1 else op
        if op == "MatMul":
            matrix = numpy.linalg.qr(numbers.standard_normal((width, width)))[0].astype("float32")
            weights.append(numpy_helper.from_array(matrix, f"w{at}"))
            operands.append(f"w{at}")
        values.append(f"v{at}")
        nodes.append(helper.make_node(op, operands, [values[-1]], f"n{at}"))
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, width]) for name in ("x", values[-1])]
    graph = helper.make_graph(nodes, "random", ends[:1], ends[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def in_the_runtime(seed):
    """What is wrong with the hunt of a file whose runtime has up to three faults, or nothing."""
    draw, model = random.Random(seed), random_graph(seed, 10 + seed % 30)
    faults = [{"at": f"n{at}"} for at in draw.sample(range(1, len(model.graph.node), 3), seed % 4)]
    for fault in faults:
        fault |= draw.choice([{}, {}, {"how": "raise"}, {"after": f"n{int(fault['at'][1:]) - 1}"}])
    onnx.save(model, "model.onnx")
    with pytest.MonkeyPatch.context() as patch:
        planted_onnx.plant(faults, patch.setattr)
        return _objection("model.onnx", [], {name for each in faults for name in (each["at"], each.get("after"))})


def in_the_file(seed):
    """The same for a converted file, in which weights or ops were changed and every value has a new name."""
    draw, model = random.Random(seed), random_graph(seed, 10 + seed % 30)
    onnx.save(model, "model.onnx")
    changed = draw.sample([node for node in model.graph.node if node.op_type == "MatMul"] or [None], 1)[: seed % 3]
    weights = {each.name: each for each in model.graph.initializer}
    for node in filter(None, changed):
        weight = weights[node.input[1]]
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * numpy.float32(1.5), weight.name))
    unary = [node for node in model.graph.node if node.op_type in UNARY]
    for node in draw.sample(unary, min(len(unary), seed % 2)):
        node.op_type = "Cos"
        changed.append(node)
    last = model.graph.output[0].name
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [f"v{int(name[1:]) + 1}" if name[0] == "v" else name for name in names]
    model.graph.output[0].name = f"v{int(last[1:]) + 1}"
    onnx.save(model, "other.onnx")
    return _objection("other.onnx", ["--built", "other.onnx"], {node.name for node in filter(None, changed)})


def _objection(shipped, flags, planted):
    x = numpy.random.default_rng(0).standard_normal((4, WIDTH)).astype("float32")
    numpy.savez("x.npz", x=x)
    expected = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})[0]
    try:
        got = RuntimeSession(shipped).run({"x": torch.from_numpy(x)})[0].numpy()
        error = numpy.linalg.norm(got - expected) / (numpy.linalg.norm(expected) or 1)
    except RuntimeError:
        error = numpy.inf
    result = run("model.onnx", "x.npz", "--backend", "onnxruntime", *flags)
    if result.code == 3 and not (numpy.isfinite(expected).all() and expected.any()):
        return ""
    blamed = {name for names in result.names() + result.names("latent") for name in names}
    if result.code not in (0, 1) or (error > 0.006 and result.code == 0) or (not any(planted) and result.code):
        return f"the exit code is {result.code} where the error is {error:.2g}\n{result.out}{result.err}"
    if blamed - planted:
        return f"{sorted(blamed - planted)} are innocent\n{result.out}"
    return "" if result.report["complete"] else f"the list is not complete\n{result.out}"


KINDS = in_the_runtime, in_the_file

if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        found = [(kind.__name__, seed, kind(seed)) for kind in KINDS for seed in range(int(sys.argv[1]))]
    objections = [f"{name}({seed}): {said}" for name, seed, said in found if said]
    print(*objections, f"{len(objections)} objections in {len(found)} hunts", sep="\n")
    sys.exit(bool(objections))
