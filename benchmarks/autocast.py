"""python -m benchmarks.autocast [MODEL...]: our fp16 plan beside that of ModelOpt's AutoCast, as ONNX files on the CPU.

It needs transformers, scikit-image and nvidia-modelopt[onnx].

Each file is scored on samples that the hunt never saw, with every fp16 result rounded. Our plan starts from the model
as PyTorch casts it and keeps whole modules in fp32, where AutoCast keeps single nodes.
"""

import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from modelopt.onnx.autocast import convert_to_mixed_precision
from onnx import TensorProto, helper, numpy_helper

from benchmarks.precision import FirstOutput
from benchmarks.tasks import crops
from examples import translate
from trt_minimize import TensorRTMinimizer, TensorRTMinimizerSetting, apply_fix
from trt_minimize.frontend.mixed import mixed_precision

LIMIT, COUNT = 0.9999, 16  # the cosine similarity to fp32; the samples of the hunt, and as many new ones
FP16, FP32 = TensorProto.FLOAT16, TensorProto.FLOAT


def text(name, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    source = transformers.AutoTokenizer.from_pretrained(translate.NAME)
    texts = (source.batch_decode(each.input_ids, skip_special_tokens=True) for each in translate.batches(0, 2 * COUNT))
    samples = [(tokenizer(each, truncation=True, max_length=13, return_tensors="pt").input_ids,) for each in texts]
    model = kind.from_pretrained(name, dtype=torch.float32, use_cache=False)
    return FirstOutput(model, ["input_ids"]), samples


def images(name, kind):
    return FirstOutput(kind.from_pretrained(name), ["pixel_values"]), [(x[None],) for _, x in crops(0, 2 * COUNT, 112)]


MODELS = {
    "google/flan-t5-small": lambda name: text(name, transformers.T5EncoderModel),
    "sentence-transformers/all-MiniLM-L6-v2": lambda name: text(name, transformers.AutoModel),
    "distilbert/distilgpt2": lambda name: text(name, transformers.AutoModel),
    "facebook/dinov2-small": lambda name: images(name, transformers.AutoModel),
}


def dtypes_of(file):
    graph = onnx.shape_inference.infer_shapes(file).graph
    return {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)}


def share_in_fp32(file):
    """Of the nodes that give floats, without the casts."""
    dtypes = dtypes_of(file)
    made = [dtypes.get(node.output[0]) for node in file.graph.node if node.op_type not in ("Cast", "Constant")]
    return made.count(FP32) / (made.count(FP32) + made.count(FP16))


def with_rounding(file):
    """On the CPU, ONNX Runtime skips the rounding between fp16 nodes. This fp32 graph rounds each of their results."""
    dtypes, graph, nodes = dtypes_of(file), (file := copy.deepcopy(file)).graph, []
    attributes = [each for node in graph.node for each in node.attribute]
    for tensor in (each for each in (*graph.initializer, *(a.t for a in attributes)) if each.data_type == FP16):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for each in (each for each in attributes if (each.name, each.i) == ("to", FP16)):
        each.i = FP32
    for node in graph.node:
        nodes.append(node)
        for at, name in enumerate(node.output):
            if dtypes.get(name) == FP16:
                node.output[at] = f"{name} wide"
                nodes.append(helper.make_node("Cast", [f"{name} wide"], [f"{name} narrow"], to=FP16))
                nodes.append(helper.make_node("Cast", [f"{name} narrow"], [name], to=FP32))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return file


def cell(file, model, samples):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(with_rounding(file).SerializeToString(), options)
    got = (torch.from_numpy(session.run(None, {"x": x.numpy()})[0]) for (x,) in samples)
    pairs = ((model(*sample).double().flatten(), y.double().flatten()) for sample, y in zip(samples, got, strict=True))
    cosine = float(torch.stack([torch.cosine_similarity(*pair, dim=0) for pair in pairs]).mean())
    return f"{cosine:.6f}{'' if cosine >= LIMIT else ' (misses)'}, {share_in_fp32(file):.1%}"


def exported(model, sample, path):
    torch.onnx.export(model.eval(), sample, path, input_names=["x"], external_data=False, verbose=False)
    return onnx.load(path)


@torch.no_grad()
def measure(name, path):
    model, samples = MODELS[name](name)
    settings = TensorRTMinimizerSetting(
        backend="eager", device="cpu", precision="fp16", fix=True, metrics={"cosine": LIMIT}
    )
    report = TensorRTMinimizer(model.eval(), iter(samples[:COUNT]), settings=settings).report()
    cast = mixed_precision(copy.deepcopy(model), torch.float16)
    files = [
        exported(each, samples[0], path) for each in (cast, apply_fix(model, None, report) if report.fix else cast)
    ]
    exported(model, samples[0], path)
    files.append(convert_to_mixed_precision(str(path), keep_io_types=True))
    print(f"| `{name}` | {' | '.join(cell(file, model, samples[COUNT:]) for file in files)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for each in sys.argv[1:] or MODELS:
            measure(each, Path(folder, "model.onnx"))
