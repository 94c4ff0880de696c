"""python -m benchmarks.fastest BACKEND [MODEL...]: --precision auto beside other ways to choose a precision.

BACKEND is onnx-tensorrt or onnxruntime. Each way gives an ONNX file, which this script scores on new samples and times
by its own code. The peers are plain fp32 and fp16, and whichever of these are installed: ModelOpt's AutoCast, NNCF's
accuracy control and onnxconverter-common's mixed precision. It needs transformers, ModelOpt and scikit-image.
"""

import copy
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import modelopt.torch.quantization as mtq
import onnx
import torch
import transformers

from benchmarks.precision import FirstOutput
from benchmarks.tasks import crops
from examples import translate
from trt_minimize import TensorRTMinimizer, TensorRTMinimizerSetting
from trt_minimize.backends.onnx.builder import Builder
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.frontend.mixed import mixed_precision

LIMIT, COUNT = 0.99, 8  # the cosine similarity to fp32; the samples that a tool gets, and as many new ones
ROUNDS, CALLS = 7, 10


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, source = (transformers.AutoTokenizer.from_pretrained(each) for each in (name, translate.NAME))
    texts = (source.batch_decode(each.input_ids, skip_special_tokens=True) for each in translate.batches(0, 2 * COUNT))
    samples = [tokenizer(each, truncation=True, max_length=13, return_tensors="pt").input_ids for each in texts]
    model = transformers.AutoModel.from_pretrained(name, use_cache=False, attn_implementation="eager")
    return FirstOutput(model, ["input_ids"]).eval(), samples


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return FirstOutput(model, ["pixel_values"]).eval(), [x[None] for _, x in crops(0, 2 * COUNT, 112)]


def cosine(expected, got):
    return float(
        torch.cosine_similarity(*(torch.as_tensor(x).cpu().double().flatten() for x in (expected, got)), dim=0)
    )


def exported(model, x, path):
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], external_data=False, verbose=False)


def plain_fp32(model, samples, path, backend):
    exported(model, samples[0], path)


def plain_fp16(model, samples, path, backend):
    exported(mixed_precision(copy.deepcopy(model), torch.float16), samples[0], path)


def ours(model, samples, path, backend):
    int8 = mtq.quantize(copy.deepcopy(model), mtq.INT8_DEFAULT_CFG, lambda each: [each(x) for x in samples])
    settings = TensorRTMinimizerSetting(backend=backend, precision="auto", metrics={"cosine": LIMIT}, save_fix=path)
    report = TensorRTMinimizer(int8, [(x,) for x in samples], settings=settings).report()
    for each in report.candidates:
        print(f"    {each.precisions}: {each.latency_ms} ms, {each.plan or each.reason[:80]}", flush=True)
    print(f"    {report.fix and report.fix.description}; {report.stats.builds} builds", flush=True)


def autocast(model, samples, path, backend):
    from modelopt.onnx.autocast import convert_to_mixed_precision

    exported(model, samples[0], path)
    onnx.save(convert_to_mixed_precision(str(path), keep_io_types=True), path)


def nncf_accuracy_control(model, samples, path, backend):
    os.environ["NNCF_CI"] = "1"  # it sends no telemetry then
    import nncf
    import onnxruntime

    def score(file, data):
        session = onnxruntime.InferenceSession(file.SerializeToString())
        return statistics.mean(cosine(model(x), session.run(None, {"x": x.numpy()})[0]) for x in data)

    exported(model, samples[0], path)
    data = nncf.Dataset(samples, lambda x: {"x": x.numpy()})
    kind = None if samples[0].is_floating_point() else nncf.ModelType.TRANSFORMER
    small = nncf.quantize_with_accuracy_control(onnx.load(path), data, data, score, max_drop=1 - LIMIT, model_type=kind)
    onnx.save(small, path)


def onnxconverter_common(model, samples, path, backend):
    from onnxconverter_common import auto_convert_mixed_precision

    exported(model, samples[0], path)
    feed, holds = {"x": samples[0].numpy()}, lambda a, b: cosine(a[0], b[0]) >= LIMIT
    onnx.save(auto_convert_mixed_precision(onnx.load(path), feed, holds, keep_io_types=True), path)


def milliseconds(call):
    """Each runtime waits for its results."""
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1000 * (time.perf_counter() - started) / CALLS


@torch.no_grad()
def measure(name, backend, folder):
    model, samples = MODELS[name]()
    calls, rows = {}, {}
    for way in (plain_fp32, plain_fp16, ours, autocast, nncf_accuracy_control, onnxconverter_common):
        started, path = time.monotonic(), folder / f"{name}-{way.__name__}.onnx"
        try:
            way(model, samples[:COUNT], path, backend)
            seconds, runtime = time.monotonic() - started, RUNTIMES[backend](str(path))
            (given,) = onnx.load(path, load_external_data=False).graph.input
            dtype = torch.float16 if given.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 else samples[0].dtype
            feeds = [{given.name: x.to(dtype)} for x in samples[COUNT:]]
            scores = [cosine(model(x), runtime.run(feed)[0]) for x, feed in zip(samples[COUNT:], feeds, strict=True)]
        except Exception as error:
            print(f"{name}, {way.__name__}: {type(error).__name__}: {str(error)[:200]}", flush=True)
            continue
        calls[way], rows[way] = (
            (lambda runtime=runtime, feed=feeds[0]: runtime.run(feed)),
            (statistics.mean(scores), seconds),
        )
    rounds = [{way: milliseconds(call) for way, call in calls.items()} for _ in range(ROUNDS)]
    for way, (score, seconds) in rows.items():
        latency = statistics.median(each[way] for each in rounds)
        print(f"| {name} | {way.__name__} | {score:.5f} | {latency:.2f} ms | {seconds:.0f} s |", flush=True)


MODELS = {"minilm": minilm, "resnet50": resnet50}
RUNTIMES = {"onnxruntime": RuntimeSession, "onnx-tensorrt": Builder}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[2:] or MODELS:
            measure(each, sys.argv[1], Path(scratch))
