"""ONNX's own node tests as MODELs. Each verdict must agree with a direct build against the test's stored outputs.

`python tests/onnx_node_tests.py BACKEND [COUNT]` runs them all, or so many that are spread evenly.
"""

import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy
import onnx
import torch
from onnx.backend.test.loader import load_model_tests

from support import run
from trt_minimize.backends.onnx.builder import Builder
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.frontend.onnx_inputs import read_tensors

RIGHT, WRONG = 1e-3, 5e-2  # between these relative errors, either verdict will do
AGREEING = {"right": {0}, "wrong": {1}, "close": {0, 1}}


@cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def write(test):
    """As ONNX stores its test data. What is no tensor is left out, and the model is then refused."""
    onnx.save(test.model, "model.onnx")
    (folder := Path("test_data_set_0")).mkdir()
    for kind, values in zip(("input", "output"), test.data_sets[0], strict=True):
        for at, value in enumerate(values):
            if isinstance(value, numpy.ndarray | numpy.generic):
                value = onnx.numpy_helper.from_array(numpy.asarray(value))
            if isinstance(value, onnx.TensorProto):
                onnx.save_tensor(value, str(folder / f"{kind}_{at}.pb"))
    return folder


def direct(test, folder, backend):
    names = [each.name for each in test.model.graph.input]
    try:
        runtime = (RuntimeSession if backend == "onnxruntime" else Builder)("model.onnx")
        got = runtime.run(dict(zip(names, read_tensors(folder, "input"), strict=True)))
    except Exception:
        return "wrong"
    worst = max(map(error_of, got, read_tensors(folder, "output")))
    return "right" if worst <= RIGHT else "wrong" if worst >= WRONG else "close"


def error_of(got, expected):
    is_float, got, expected = expected.is_floating_point(), got.cpu().double(), expected.double()
    if got.shape != expected.shape:
        return numpy.inf
    differing = ~((got == expected) | (got.isnan() & expected.isnan()))
    if not (is_float and differing.any()):
        return numpy.inf if differing.any() else 0.0
    error = (got - expected)[differing].norm() / expected[expected.isfinite()].norm()
    return float(error.nan_to_num(numpy.inf))


def hunt_one(backend, at):
    """Its result in a few words, and the output if that is an objection."""
    torch.set_num_threads(1)
    test = node_tests()[at]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        folder = write(test)
        device = "cpu" if backend == "onnxruntime" else "cuda"
        result = run("model.onnx", folder, "--backend", backend, "--device", device)
        said = f"{test.name}: {result.out}{result.err}"
        if "bug in trt-minimize" in said or "Traceback" in said:
            return "crash of ours", said
        if result.code in (2, 3):
            return ("refused" if result.code == 2 else "no verdict"), ""
        if result.code not in AGREEING[direct(test, folder, backend)]:
            return "disagrees", said
        return "passes" if result.code == 0 else "fails, with a culprit" if result.names() else "fails", ""


if __name__ == "__main__":
    total = len(node_tests())
    chosen = numpy.linspace(0, total - 1, int(sys.argv[2]) if sys.argv[2:] else total).round().astype(int).tolist()
    with ProcessPoolExecutor(min(os.cpu_count(), 8), get_context("spawn")) as pool:
        results = list(pool.map(partial(hunt_one, sys.argv[1]), chosen, chunksize=8))
    print(*(said for _, said in results if said), dict(Counter(result for result, _ in results)), sep="\n")
    sys.exit(any(said for _, said in results))
