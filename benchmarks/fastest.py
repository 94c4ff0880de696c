"""python -m benchmarks.fastest BACKEND [MODEL...]: --precision auto beside other ways to choose a precision.

BACKEND is onnx-tensorrt or onnxruntime. Each way gives ONNX files, which this script scores on new samples and times
by its own code. The peers are the uniform precisions, and whichever of these are installed: ModelOpt's AutoCast, NNCF's
accuracy control and onnxconverter-common's mixed precision. It needs transformers, ModelOpt and scikit-image.
"""

import copy
import logging
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import modelopt.torch.quantization as mtq
import onnx
import torch
from torch import nn

from benchmarks.fastest_cases import CASES, COUNT, cosine
from benchmarks.files import RUNTIMES
from trt_minimize import TensorRTMinimizer, TensorRTMinimizerSetting
from trt_minimize.frontend.mixed import mixed_precision
from trt_minimize.frontend.modelopt import quantizers

ROUNDS = 21


def exported(module, arguments, path):
    torch.onnx.export(module.eval(), arguments, path, external_data=False, verbose=False)


def uniform(dtype, module, calls, path, limit):
    exported(module if dtype is torch.float32 else mixed_precision(copy.deepcopy(module), dtype), calls[0], path)


def with_int8(module, calls):
    return mtq.quantize(module, mtq.INT8_DEFAULT_CFG, lambda quantized: [quantized(*each) for each in calls])


def uniform_int8(dtype, module, calls, path, limit):
    """ModelOpt's quantizers need the old exporter."""
    module = with_int8(copy.deepcopy(module), calls)
    if dtype is torch.float16:
        for name in quantizers(module):
            module.get_submodule(name).trt_high_precision_dtype = "Half"
        module = mixed_precision(module, dtype)
    torch.onnx.export(module.eval(), calls[0], path, dynamo=False)


def feed_of(path, arguments):
    inputs = onnx.load(path, load_external_data=False).graph.input
    return {each.name: x.cpu().numpy() for each, x in zip(inputs, arguments, strict=True)}


def autocast(module, calls, path, limit):
    import numpy
    from modelopt.onnx.autocast import convert_to_mixed_precision

    logging.getLogger("modelopt.onnx.autocast").setLevel(logging.ERROR)
    exported(module, calls[0], path)
    numpy.savez(data := path.with_suffix(".npz"), **feed_of(path, calls[0]))
    onnx.save(convert_to_mixed_precision(str(path), keep_io_types=True, calibration_data=str(data)), path)


def nncf_accuracy_control(module, calls, path, limit):
    os.environ["NNCF_CI"] = "1"  # it sends no telemetry then
    import nncf
    import onnxruntime

    def feed(arguments):
        return dict(zip(names, (x.cpu().numpy() for x in arguments), strict=True))

    def score(file, data):
        session = onnxruntime.InferenceSession(file.SerializeToString())
        return statistics.mean(cosine(module(*each), session.run(None, feed(each))[0]) for each in data)

    exported(module, calls[0], path)
    names, data = list(feed_of(path, calls[0])), nncf.Dataset(calls, feed)
    kind = None if calls[0][0].is_floating_point() else nncf.ModelType.TRANSFORMER
    small = nncf.quantize_with_accuracy_control(onnx.load(path), data, data, score, max_drop=1 - limit, model_type=kind)
    onnx.save(small, path)


def onnxconverter_common(module, calls, path, limit):
    from onnxconverter_common import auto_convert_mixed_precision

    exported(module, calls[0], path)
    feed, holds = feed_of(path, calls[0]), lambda a, b: cosine(a[0], b[0]) >= limit
    onnx.save(auto_convert_mixed_precision(onnx.load(path), feed, holds, keep_io_types=True), path)


def file_of(part, path):
    """As --save-fix names it."""
    return path.with_suffix(f".{part}.onnx") if part else path


def peer(convert, case, path, backend):
    """A peer converts one module at a time. Those that take a metric get a cosine similarity of 0.99."""
    for part in case.parts:
        module, calls = case.model.get_submodule(part), []
        with module.register_forward_pre_hook(lambda _, arguments, calls=calls: calls.append(arguments)):
            for sample in case.samples[:COUNT]:
                case.run(case.model, sample)
        convert(module, calls, file_of(part, path), 0.99)


def ours(case, path, backend):
    model, samples = copy.deepcopy(case.model), case.samples[:COUNT]
    if not case.task:
        with_int8(model, samples)
    metrics = {"cosine" if case.metric is cosine else case.metric: case.limit}
    settings = TensorRTMinimizerSetting(
        backend=backend, precision="auto", metrics=metrics, task=case.task, save_fix=path
    )
    report = TensorRTMinimizer(model, samples, settings=settings, jobs=None).report()  # with workers, as the command
    for each in report.candidates:
        print(f"    {each.precisions}: {each.latency_ms} ms, {each.plan or each.reason[:200]}", flush=True)
    print(f"    {report.fix and report.fix.description}; {report.stats.builds} builds", flush=True)


WAYS = {
    "fp32": partial(peer, partial(uniform, torch.float32)),
    "fp16": partial(peer, partial(uniform, torch.float16)),
    "bf16": partial(peer, partial(uniform, torch.bfloat16)),
    "ours": ours,
    "AutoCast": partial(peer, autocast),
    "NNCF": partial(peer, nncf_accuracy_control),
    "onnxconverter-common": partial(peer, onnxconverter_common),
}
INT8_WAYS = {  # for a model without a task, which ours gets with quantizers
    "int8": partial(peer, partial(uniform_int8, torch.float32)),
    "int8 with fp16": partial(peer, partial(uniform_int8, torch.float16)),
}


def scored(case, files):
    """The mean of the metric over the new samples."""
    model = files.get("") or nn.ModuleDict(files)
    pairs = ((case.run(case.model, each), case.run(model, each)) for each in case.samples[COUNT:])
    return statistics.mean(float(case.metric(*pair)) for pair in pairs)


def milliseconds(files):
    """In the files, for one sample."""
    return sum(each.milliseconds() * each.calls / COUNT for each in files.values())


@torch.no_grad()
def measure(name, backend, folder):
    torch.manual_seed(0)
    case, opened, rows = CASES[name]("cpu" if backend == "onnxruntime" else "cuda"), {}, {}
    for way, write in (WAYS if case.task else WAYS | INT8_WAYS).items():
        started, path = time.monotonic(), folder / f"{name}-{way}.onnx"
        try:
            write(case, path, backend)
            answered = time.monotonic()
            files = {part: RUNTIMES[backend](file_of(part, path)) for part in case.parts}
            rows[way], opened[way] = (scored(case, files), answered - started, time.monotonic() - answered), files
            print(f"{name}, {way}: {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
        except Exception as error:
            seconds = time.monotonic() - started
            print(f"{name}, {way}, after {seconds:.0f} s: {type(error).__name__}: {str(error)[:200]}", flush=True)
    rounds = [{way: milliseconds(files) for way, files in opened.items()} for _ in range(ROUNDS)]
    for way, (score, to_answer, to_score) in rows.items():
        latency = statistics.median(each[way] for each in rounds)
        times = f"{to_answer:.0f} s to an answer, {to_score:.0f} s to build and score it"
        print(f"| {name} | {way} | {score:.5f} | {latency:.3f} ms | {times} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[2:] or CASES:
            measure(each, sys.argv[1], Path(scratch))
