"""python -m benchmarks.onnx_reduce: the search of an ONNX file beside `polygraphy debug reduce`, on the CPU.

It needs transformers, polygraphy and onnx-graphsurgeon. The faults are planted in ONNX Runtime, for both tools alike.
Polygraphy's check imports no torch, and each tool may use every core.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import onnx
import torch
import transformers

from benchmarks.measure import measure
from benchmarks.precision import FirstOutput

TESTS = Path(__file__).parents[1] / "tests"
CHECK = """
import json, os, sys, numpy, onnx, onnxruntime
from planted_onnx import spoil
model = onnx.load("polygraphy_debug.onnx")
right = onnxruntime.InferenceSession(model.SerializeToString())
for fault in json.loads(os.environ["FAULTS"]):
    spoil(model.graph, fault)
wrong = onnxruntime.InferenceSession(model.SerializeToString())
feed = {each.name: numpy.random.default_rng(0).random(each.shape, "float32") for each in right.get_inputs()}
pairs = zip(right.run(None, feed), wrong.run(None, feed))
sys.exit(any(numpy.linalg.norm(a - b) > 0.005 * numpy.linalg.norm(a) for a, b in pairs))
"""


def ours(faults):
    environment = {"PLANTED_ONNX_FAULTS": json.dumps(faults)}
    flags = "--backend", "onnxruntime", "--import", "planted_onnx", "--json", "report.json"
    run = measure(["env", *_assignments(environment), sys.executable, "-m", "trt_minimize", "model.onnx", *flags])
    culprits = json.loads(Path("report.json").read_text())["culprits"]
    return run.seconds, [node["name"] for each in culprits for node in each["nodes"]]


def polygraphy(faults):
    tool = sys.executable, "-c", "import sys, polygraphy.tools as t; sys.exit(t.main())"
    reduce = "debug", "reduce", "model.onnx", "-o", "reduced.onnx", "--check", sys.executable, "check.py"
    run = measure(["env", *_assignments({"FAULTS": json.dumps(faults)}), *tool, *reduce])
    return run.seconds, [node.name for node in onnx.load("reduced.onnx").graph.node]


def _assignments(environment):
    path = os.pathsep.join(filter(None, [str(TESTS), str(TESTS.parent), os.environ.get("PYTHONPATH")]))
    return [f"{name}={value}" for name, value in (environment | {"PYTHONPATH": path}).items()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        torch.onnx.export(
            FirstOutput(model, ["pixel_values"]).eval(), (torch.randn(1, 3, 224, 224),), "model.onnx", dynamo=False
        )
        Path("check.py").write_text(CHECK)
        convolutions = [node.name for node in onnx.load("model.onnx").graph.node if node.op_type == "Conv"]
        for chosen in (convolutions[30:31], convolutions[10::20]):
            for tool in (ours, polygraphy):
                seconds, blamed = tool([{"at": name} for name in chosen])
                found, others = len(set(blamed) & set(chosen)), len(set(blamed) - set(chosen))
                print(
                    f"{tool.__name__}: {found} of {len(chosen)} faults and {others} other nodes in {seconds:.1f} s",
                    flush=True,
                )
