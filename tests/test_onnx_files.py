"""An ONNX file as the model, and the search inside a file. Faults of the runtime are planted; the others are real."""

import base64
import collections
import io
import json
import shutil
from pathlib import Path

import numpy
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import onnx_cases as cases
import planted_onnx
import random_onnx
from support import ENVIRONMENT, cli, process, run, run_script, save
from trt_minimize.backends.onnx.backend import OnnxRuntime
from trt_minimize.backends.onnx.builder import Builder
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.backends.tensorrt.launches import on_a_busy_gpu, timing_engines
from trt_minimize.trial.shipped import closest_order

ORT = "--backend", "onnxruntime"
CHAIN = """(float[N, 8] x) => (float[N, 8] y) {
    [sin] a = Sin(x)  [tanh] b = Tanh(a)  [add] c = Add(b, x)  [gelu] d = Gelu(c)  [cos] e = Cos(d)  [neg] y = Neg(e)
}"""
BODIES = """(float[4, 8] x, bool flag) => (float[4, 8] y) <int64 turns = {3}, bool go = {1}> {
    [sin] a = Sin(x)
    [branch] b = If(flag) <
        then_branch = yes () => (float[4, 8] r) { r = Tanh(a) }, else_branch = no () => (float[4, 8] r) { r = Neg(a) }
    >
    [loop] c = Loop(turns, go, b) <body = turn (int64 i, bool more, float[4, 8] s) => (bool again, float[4, 8] t) {
        again = Identity(more)  t = Add(s, a)
    }>
    [call] d = local.Twice(c)
    [cos] y = Cos(d)
}
<domain: "local", opset_import: ["": 20]>
Twice (p) => (q) { q = Add(p, p) }"""


@pytest.fixture
def plant(monkeypatch):
    return lambda *faults: planted_onnx.plant(
        [{"at": x} if isinstance(x, str) else x for x in faults], monkeypatch.setattr
    )


def write(text, path="model.onnx", opset=20):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph {text}'), path)
    return path


def inputs(path="x.npz", **arrays):
    numpy.savez(path, **(arrays or {"x": torch.randn(4, 8).numpy()}))
    return path


def export(model, x, path="model.onnx", **options):
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], verbose=False, **{"dynamo": False} | options)
    return path


def in_fp16(path):
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), "half.onnx")
    return "half.onnx"


def quantized(path, batches, **options):
    feeds = iter([{"x": x.numpy()} for x in batches])
    reader = type("Reader", (CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
    quantize_static(path, "int8.onnx", reader, **options)
    return "int8.onnx"


def test_file_is_judged_against_its_own_graph_and_the_report_says_so():
    result = run(write(CHAIN), inputs(), *ORT).passed()
    assert "in ONNX Runtime, unoptimized and in fp32" in result.out and result.report["onnx_reference"] == "onnxruntime"
    assert "x [2, 8]" in result.report["calls"]
    assert "seeded random" in run("model.onnx", *ORT).passed().out


def test_inputs_come_in_every_format():
    x = torch.randn(4, 8)
    torch.save((x,), "tuple.pt"), torch.save({"x": x}, "dict.pt"), numpy.save("double.npy", x.double().numpy())
    numpy.save(buffer := io.BytesIO(), x.numpy())
    feed = {"x": {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}}
    Path("inputs.json").write_text(json.dumps([feed, feed], indent=4), encoding="utf-8-sig")
    result = run(write(CHAIN), "tuple.pt", "dict.pt", "double.npy", "inputs.json", *ORT).passed()
    assert result.report["samples"][-2:] == ["inputs.json #1", "inputs.json #2"]


def test_stored_outputs_are_the_reference():
    x, folder = torch.randn(4, 8).numpy(), Path("data/test_data_set_0")
    folder.mkdir(parents=True)
    (y,) = onnxruntime.InferenceSession(write(CHAIN)).run(None, {"x": x})
    onnx.save_tensor(numpy_helper.from_array(x), str(folder / "input_0.pb"))
    onnx.save_tensor(numpy_helper.from_array(y), str(folder / "output_0.pb"))
    assert "stored with the test data" in run("model.onnx", "data", *ORT).passed().out
    onnx.save_tensor(numpy_helper.from_array(y + 1), str(folder / "output_0.pb"))
    result = run("model.onnx", folder, *ORT)
    assert (result.code, result.names()) == (1, []) and "No node could be tested" in result.out


def test_bad_files_inputs_and_flags_are_refused():
    model = write(CHAIN)
    run(model, inputs("y.npz", z=numpy.ones((4, 8)), x=numpy.ones((4, 8))), *ORT).refused("unknown input 'z'")
    run(model, inputs("y.npz", x=numpy.ones((4, 9))), *ORT).refused("float32[any, 8]", "[4, 9]")
    run(model, inputs(), *ORT, "--reference", "float").refused("needs a PyTorch model")
    run(in_fp16(model), inputs(), *ORT, "--precision", "auto", "--metric", "cosine=0.9").refused("a file in fp32")
    run(inputs(), model, *ORT).refused("swapped")
    Path("notes.json").write_text('{"x": [1, 2]}')
    run(model, "notes.json", *ORT).refused("--save-inputs")
    run(write(CHAIN.replace("Cos", "local.Unheard"), "op.onnx"), *ORT).refused("Unheard", "no reference")
    run(write(CHAIN.replace("Cos(d)", "Cos(lost)"), "gap.onnx"), *ORT).refused("nothing in it computes lost")
    Path("cut.onnx").write_bytes(Path(export(nn.Linear(8, 8), torch.randn(4, 8), "whole.onnx")).read_bytes()[:150])
    run("cut.onnx", *ORT).refused("truncated")
    onnx.save(onnx.load("whole.onnx"), "apart.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    Path("w.bin").write_bytes(Path("w.bin").read_bytes()[:-8])
    run("apart.onnx", *ORT).refused("w.bin, which is truncated")


def test_external_weights_work_and_never_come_from_outside_the_folder(plant):
    Path("in").mkdir()
    model = onnx.load(export(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)), torch.randn(4, 8)))
    onnx.save(model, "in/model.onnx", save_as_external_data=True, location="weights.bin")
    run("in/model.onnx", inputs(), *ORT, "--save-fix", "copy.onnx").passed()
    run("copy.onnx", "x.npz", *ORT, "--json", "copy.onnx.data").refused("the weights of copy.onnx")
    plant("/1/Tanh")
    run("in/model.onnx", "x.npz", *ORT).found("/1/Tanh")

    shutil.move("in/weights.bin", "weights.bin")
    run("in/model.onnx", *ORT).refused("weights.bin, which is not beside it")
    Path("in/weights.bin").symlink_to("../weights.bin")
    run("in/model.onnx", *ORT).refused("leads out of its folder")
    for location in ("../weights.bin", str(Path("weights.bin").resolve())):
        model.graph.initializer[0].external_data[0].value = location
        Path("in/model.onnx").write_bytes(model.SerializeToString())
        run("in/model.onnx", *ORT).refused("leads out of its folder")


def test_all_faults_are_found_in_one_run_and_a_baseline_knows_them(plant):
    plant("sin", {"at": "cos", "how": "raise"}, {"at": "gelu", "after": "add"})
    result = run(write(CHAIN), inputs(), *ORT, "--explain", "--html", "page.html")
    assert (result.names(), result.report["complete"]) == ([["sin"], ["add", "gelu"], ["cos"]], True), result.out
    assert result.field("stage") == ["engine"] * 3 and result.report["onnx_file"] == "model.onnx"
    shutil.copy("report.json", "known.json")
    assert run("model.onnx", "x.npz", *ORT, "--baseline", "known.json").code == 0
    plant("sin", "tanh", {"at": "cos", "how": "raise"})
    assert run("model.onnx", "x.npz", *ORT, "--baseline", "known.json").field("status") == ["known", "new", "known"]


@pytest.mark.parametrize("name", ["sin", "branch", "loop", "call"])
def test_bodies_and_local_functions_are_single_nodes(plant, name):
    plant(name)
    run(write(BODIES), inputs(x=torch.randn(4, 8).numpy(), flag=numpy.array(True)), *ORT).found(name)


@pytest.mark.parametrize("kind", random_onnx.KINDS)
def test_random_graphs(kind):
    assert [said for said in map(kind, (*range(1, 7), 104, 443)) if said] == []


def test_wrong_fusion_that_comes_and_goes_gets_a_barrier(plant):
    plant({"at": "gelu", "after": "add", "every": 3})
    result = run(write(CHAIN), inputs(), *ORT, "--save-fix", "fixed.onnx").found(["add", "gelu"])
    assert result.field("flaky") == [True] and result.report["fix"]["changes"]["onnx_barriers"] == ["c"]
    assert [each.name for each in onnx.load("fixed.onnx").graph.output] == ["y"]
    run("model.onnx", "x.npz", *ORT, "--built", "fixed.onnx").passed()


def test_two_races_get_a_barrier_each(plant):
    plant({"at": "n5", "after": "n4", "every": 2}, {"at": "n31", "after": "n30", "every": 2})
    result = run(long_chain(40), inputs(v0=torch.randn(4, 8).numpy()), *ORT, "--fix").found(
        ["n4", "n5"], ["n30", "n31"]
    )
    assert result.report["fix"]["changes"]["onnx_barriers"] == ["v31", "v5"]


def test_race_that_spoils_the_first_calls_by_different_amounts_is_seen_to_be_flaky(plant, monkeypatch):
    plant({"at": "gelu", "after": "add", "every": 1})
    steady, calls = RuntimeSession.run, collections.Counter()

    def racing(self, feed):
        calls[self] += 1
        wrong, right = steady(self, feed), steady(getattr(self, "right", self), feed)
        return [a + (b - a) * (1 + 1 / calls[self]) * (calls[self] % 8 > 0) for a, b in zip(right, wrong, strict=True)]

    monkeypatch.setattr(RuntimeSession, "run", racing)
    assert run(write(CHAIN), inputs(), *ORT).found(["add", "gelu"]).field("flaky") == [True]


def test_one_more_output_is_the_fix_where_no_barrier_works(plant):
    plant({"at": "tanh", "after": "sin", "past_barriers": True})
    assert "the engine's caller must bind" in run(write(CHAIN), inputs(), *ORT, "--save-fix", "fixed.onnx").out
    assert [each.name for each in onnx.load("fixed.onnx").graph.output] == ["y", "a"]
    run("model.onnx", "x.npz", *ORT, "--built", "fixed.onnx").passed()


def long_chain(length):
    nodes = (f"[n{at}] v{at + 1} = {'Neg' if at % 2 else 'Sin'}(v{at})" for at in range(length))
    return write(f"(float[4, 8] v0) => (float[4, 8] v{length}) {{ {' '.join(nodes)} }}")


def test_barrier_is_found_far_from_the_end_of_a_long_culprit(plant):
    plant({"at": "n2", "after": "n1", "needs": [f"n{at}" for at in range(11)]})
    result = run(long_chain(12), inputs(), *ORT, "--fix").found([f"n{at}" for at in range(11)])
    assert result.report["fix"]["changes"]["onnx_barriers"] == ["v2"]


def test_layers_that_the_runtime_tells_of_lead_to_the_wrong_fusion(plant):
    reports = []
    for told in (False, True):
        plant({"at": "n51", "after": "n50", "told": told})
        reports.append(run(long_chain(80), inputs(), *ORT).found(["n50", "n51"]).report)
    assert [each["culprits"][0]["fused_layers"] for each in reports] == [[], ["n50 + n51"]]
    assert reports[1]["stats"]["builds"] < reports[0]["stats"]["builds"]


@pytest.mark.parametrize("graph", [CHAIN, BODIES], ids=["chain", "bodies"])
def test_file_is_cast_and_keeps_its_inputs_and_outputs(graph):
    given = inputs(x=torch.randn(4, 8).numpy(), **({"flag": numpy.array(True)} if graph is BODIES else {}))
    run(write(graph), given, *ORT, "--precision", "fp16", "--save-fix", "half.onnx").passed()
    onnx.checker.check_model(half := onnx.load("half.onnx"), full_check=True)
    assert [each.type.tensor_type.elem_type for each in (half.graph.input[0], *half.graph.output)] == [1, 1]
    assert run("model.onnx", given, *ORT, "--built", "half.onnx").passed().report["error"]["relative_l2"] > 1e-5


def test_rounding_that_a_file_magnifies_is_ranked_and_kept_in_fp32():
    ops = [f"{'Neg' if at % 2 else 'Sin'}(v{at})" for at in range(60)]
    ops[7], ops[8], ops[40], ops[41] = "Add(v7, far)", "Sub(v8, far)", "Add(v40, far)", "Sub(v41, far)"
    nodes = " ".join(f"[n{at}] v{at + 1} = {op}" for at, op in enumerate(ops))
    model = write(f"(float[16, 8] v0) => (float[16, 8] v60) <float far = {{200}}> {{ {nodes} }}")
    fix = run(model, *ORT, "--precision", "fp16", "--save-fix", "fixed.onnx").report["fix"]
    assert fix["changes"]["onnx_restored"] == ["n7", "n8", "n40", "n41"]
    run(model, *ORT, "--built", "fixed.onnx").passed()


def test_fastest_precision_of_a_file():
    model = write("(float[4, 8] x) => (float[4, 8] y) <float k = {999}> { a = Mul(x, k)  b = Mul(a, a)  y = Sqrt(b) }")
    result = run(model, *ORT, "--precision", "auto", "--metric", "cosine=0.999", "--save-fix", "best.onnx").passed()
    rows = [(each["precisions"], each["plan"]) for each in result.report["candidates"] if each["holds"]]
    assert rows == [(["fp32"], ""), (["fp16", "fp32"], "keep b, y in fp32")]
    run(model, *ORT, "--built", "best.onnx").passed()


RESHAPING = """(float[N, 8] x) => (float[N, 2, 4] y) <int64[2] rest = {2, 4}> {
    [sin] a = Sin(x)  [erf] b = Erf(a)  [rows] n = Shape<end = 1>(b)  [join] s = Concat<axis = 0>(n, rest)
    [reshape] c = Reshape(b, s)  [cos] y = Cos(c)
}"""


def test_cuts_are_built_for_the_users_profile_and_their_sizes_agree_with_it(monkeypatch):
    """The planted fault is that one op cannot be built for large batches."""
    real, seen = OnnxRuntime.open, []

    def planted(self, path, options, profile=None):
        seen.extend((profile or {}).values())
        has_erf = any(node.op_type == "Erf" for node in onnx.load(path).graph.node)
        if has_erf and any(largest[0] == 64 for *_, largest in (profile or {}).values()):
            raise RuntimeError("planted: no kernel")
        return real(self, path, options, profile)

    monkeypatch.setattr(OnnxRuntime, "open", planted)
    run(write(RESHAPING), inputs(), *ORT, "--profile", "x=1x8,2x8,64x8").found("erf", kind="build_error")
    assert [[1, 2, 4], [2, 2, 4], [64, 2, 4]] in seen
    assert {tuple(corner[0] for corner in each) for each in seen} == {(1, 2, 64)}


def stored(x, y):
    (folder := Path("test_data_set_0")).mkdir()
    for name, tensor in {"input_0.pb": x, "output_0.pb": y}.items():
        onnx.save_tensor(numpy_helper.from_array(tensor.numpy()), str(folder / name))
    return folder


@pytest.mark.parametrize("domain", ["", "ai.onnx.ml"])
def test_opset_that_the_backend_refuses_blames_no_node(domain):
    text = "g (float[4, 8] x) => (float[4, 8] y) { a = Sin(x)  y = Cos(a) }"
    model, x = (
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]> {text}'),
        torch.randn(4, 8),
    )
    next(each for each in model.opset_import if each.domain == domain).version = 99
    onnx.save(model, "model.onnx")
    result = run("model.onnx", stored(x, x.sin().cos()), *ORT)
    assert (result.code, result.names()) == (1, []) and "even without them" in result.out, result.out + result.err


def test_names_that_the_backend_refuses_blame_no_node():
    result = run(write(CHAIN), *ORT, "--built", write(CHAIN.replace("[cos]", "[sin]"), "twice.onnx"))
    assert result.code == 1 and not any(result.names()) and "once they have unique names" in result.out, result.out


def test_node_of_mixed_types_is_not_held_against_the_backend():
    model = write("(float[4, 8] x) => (float[4, 8] y) { a = Cast<to = 10>(x)  [add] b = Add(x, a)  y = Cos(b) }")
    assert "It is not valid ONNX" in run(model, *ORT).found("add", kind="build_error").out


def test_error_that_names_the_file_is_the_same_in_a_cut(monkeypatch):
    real = OnnxRuntime.open

    def planted(self, path, options, profile=None):
        if any(node.op_type == "Gelu" for node in onnx.load(path).graph.node):
            raise RuntimeError(f"planted: Load model from {path} failed")
        return real(self, path, options, profile)

    monkeypatch.setattr(OnnxRuntime, "open", planted)
    run(write(CHAIN), *ORT).found("gelu", kind="build_error")


def test_bf16_reaches_the_convolutions_of_an_old_opset():
    model = export(nn.Conv1d(2, 2, 3), torch.randn(1, 2, 8), opset_version=17)
    assert run(model, *ORT, "--precision", "bf16").found("/Conv", kind="build_error")  # ONNX Runtime has no such kernel
    result = run(write("(int64[4] x) => (int64[4] y) { y = Neg(x) }"), *ORT, "--precision", "fp16")
    assert result.code == 3 and "No node of model.onnx can be cast" in result.out + result.err


REWRITTEN = {
    "Gelu": "(float[4, 8] x) => (float[4, 8] y) { a = Sin(x)  [it] y = Gelu(a) }",
    "Twice": '(float[4, 8] x) => (float[4, 8] y) { [it] y = local.Twice(x) }\n<domain: "local", opset_import: ["": 20]>'
    "Twice (p) => (q) { q = Add(p, p) }",
    "DequantizeLinear": "(float[4, 8] x) => (float[4, 8] y) <float s = {0.01}, int8 z = {3}> {"
    "q = QuantizeLinear(x, s, z)  [it] y = DequantizeLinear(q, s, z) }",
    "DFT": "(float[3, 8, 1] x) => (float[3, 5, 2] y) { [it] y = DFT<onesided = 1>(x) }",
    "DFT of another length, inverse": "(float[6, 3, 2] x) => (float[8, 3, 2] y) <int64 n = {8}, int64 axis = {0}> {"
    "[it] y = DFT<inverse = 1>(x, n, axis) }",
}


@pytest.mark.parametrize("case", REWRITTEN)
def test_op_that_does_not_build_is_rewritten(plant, case):
    plant({"at": "it", "op": (op := case.split()[0]), "how": "raise"})
    result = run(write(REWRITTEN[case]), *ORT, "--save-fix", "fixed.onnx")
    assert "it" in result.report["fix"]["changes"]["onnx_rewritten"] and result.report["fix"]["saved"], result.out
    assert op not in [node.op_type for node in onnx.load("fixed.onnx").graph.node]


def test_op_without_another_form_says_why_there_is_no_fix(plant):
    plant("sin")
    result = run(write(CHAIN), inputs(), *ORT, "--save-fix", "fixed.onnx").found("sin")
    assert "no change fixes sin" in result.out and not Path("fixed.onnx").exists()


@pytest.mark.slow
def test_op_of_a_module_that_the_runtime_lacks_is_rewritten_in_its_export(plant):
    plant({"op": "DFT", "how": "raise"})
    result = run(*save(lambda x: torch.fft.rfft(x).real.sin()), *ORT, "--save-fix", "fixed.onnx")
    assert result.report["fix"]["changes"]["onnx_rewritten"] and result.report["fix"]["saved"], result.out


@pytest.mark.slow
def test_race_in_the_build_of_a_module_is_searched_in_its_export(plant):
    plant({"at": "node_tanh", "after": "node_sin", "every": 3})
    result = run(*save(lambda x: x.cos().sin().tanh().exp()), *ORT, "--save-fix", "fixed.onnx")
    assert result.found(["node_sin", "node_tanh"]).report["fix"]["saved"]


def test_overflow_in_a_converted_file_is_kept_in_fp32():
    model, x = cases.overflowing()[0], torch.randn(4, 16)
    half = in_fp16(export(model, x))
    result = run(half, inputs(x=x.numpy()), *ORT, "--explain", "--save-fix", "fixed.onnx")
    assert result.found(["/norm/Mul", "/norm/ReduceMean", "/norm/Sqrt"]).field("stage") == ["precision"]
    assert result.report["fix"]["latency_ms"] > 0 and "tell nothing about TensorRT" in result.out
    (got,) = onnxruntime.InferenceSession("fixed.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), model(x), rtol=0.01, atol=0.01)


def test_dead_channel_does_not_fail_a_healthy_fp16_file():
    model, x = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32)), torch.randn(32, 8)
    model[1].weight.data[5] = 1e-30
    half = in_fp16(export(model, x))
    run("model.onnx", inputs(x=x.numpy()), *ORT, "--built", half).passed()
    run(half, "x.npz", *ORT).passed()


class Gauge(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(8, 3, bias=False)

    def forward(self, counts):
        return self.last(counts / 200000.0)


def test_constant_that_a_converter_clamped_gets_its_node_and_its_line():
    model, x = Gauge(), torch.rand(4, 8) * 50000
    torch.save(model, "model.pt"), torch.save(x, "x.pt")
    half = in_fp16(export(model, x))
    result = run("model.onnx", "x.pt", *ORT, "--built", half, "--save-fix", "fixed.onnx").found("/Div")
    assert "where the model has 200000" in result.out
    run("model.pt", "x.pt", *ORT, "--built", "fixed.onnx").passed()
    (culprit,) = run("model.pt", "x.pt", *ORT, "--built", half).found("/Div").report["culprits"]
    assert culprit["nodes"][0]["code"] == "return self.last(counts / 200000.0)"


def test_baseline_that_blames_the_whole_file_matches_it_only_while_it_is_unchanged():
    model, x = nn.Linear(8, 4), torch.randn(4, 8)
    files = export(model, x), inputs(x=x.numpy()), *ORT, "--built", "stale.onnx"
    model.bias.data += 1
    export(model, x, "stale.onnx")
    old = run(*files).report
    old["culprits"] = [{"kind": "wrong_value", "nodes": [], "stage": "built_file", "error": old["error"]}]
    Path("old.json").write_text(json.dumps(old | {"graph": [], "onnx_file": None}))
    assert run(*files, "--baseline", "old.json").code == 0
    model.bias.data += 0.2
    export(model, x, "stale.onnx")
    assert run(*files, "--baseline", "old.json").code == 1


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.boxes, self.scores = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 4, 1), nn.Conv2d(8, 2, 1)

    def forward(self, image):
        features = self.body(image).relu()
        return torch.cat([self.boxes(features).sigmoid() * 640, self.scores(features).sigmoid()], 1)


def test_quantized_file_names_the_scale_that_loses_the_scores():
    images = torch.rand(9, 1, 3, 32, 32)
    small = quantized(export(Detector(), images[0], output_names=["y"]), images[1:])
    run(small, inputs(x=images[0].numpy()), *ORT).passed()
    result = run("model.onnx", "x.npz", *ORT, "--built", small, "--save-fix", "fixed.onnx")
    result.found(["y_QuantizeLinear", "y_DequantizeLinear"], kind="quantization")
    assert "share that scale with values of up to" in result.out and len(result.report["ranking"]) > 5
    run("model.onnx", "x.npz", *ORT, "--built", "fixed.onnx").passed()


@pytest.mark.slow
def test_reproducer_is_a_small_file_without_the_users_data_or_lines():
    model, x = cases.overflowing()[0], torch.randn(4, 16)
    half = in_fp16(export(model, x, dynamo=True))
    (repro,) = run(half, inputs(x=x.numpy()), *ORT, "--repro", "out").field("repro")
    folder = Path(repro["folder"])
    assert repro["verified"] and not repro["real_data"] and run_script(folder / "repro.py").returncode == 1
    assert (
        b"onnx_cases" not in (folder / "model.onnx").read_bytes()
        and len(onnx.load(folder / "model.onnx").graph.node) == 3
    )


@pytest.mark.slow
def test_reproducer_of_a_build_error_tells_it_from_a_missing_runtime():
    model = export(nn.Conv1d(2, 2, 3), torch.randn(1, 2, 8), opset_version=17)
    (repro,) = run(model, *ORT, "--precision", "bf16", "--repro", "out").field("repro")
    script = Path(repro["folder"], "repro.py")
    assert repro["verified"] and run_script(script).returncode == 1
    script.with_name("onnxruntime.py").write_text("raise ImportError('planted: not installed')")
    done = run_script(script)
    assert done.returncode == 2 and "cannot run here" in done.stdout and "FAULT" not in done.stdout


class Pipeline(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.decoder = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())


def decode(model, x):
    state = model.encoder(x)
    return [state := model.decoder(state) for _ in range(3)]


def test_files_stand_in_for_the_modules_of_a_task():
    model, x = Pipeline(), torch.randn(4, 8)
    torch.save(model, "model.pt"), torch.save(x, "x.pt")
    task = "model.pt", "x.pt", *ORT, "--task", "test_onnx_files:decode"
    files = [f"--built={name}={export(getattr(model, name), x, f'{name}.onnx')}" for name in ("encoder", "decoder")]
    run(*task, *files).passed()
    run(*task, "--built", "encodr=encoder.onnx").refused("Did you mean 'encoder'")
    run(*task, "--built", "encoder.onnx").refused("the model itself is never called")
    model.encoder[0].bias.data += 1
    export(model.encoder, x, "encoder.onnx")
    result = run(*task, *files, "--save-fix", "out.onnx").found("/0/Gemm")
    assert result.field("graph") == ["encoder.onnx"] and "stale" in result.out
    saved = result.report["fix"]["saved_parts"]
    assert saved == {"encoder": "out.encoder.onnx", "decoder": "out.decoder.onnx"} and not result.report["fix"]["saved"]
    run(*task, *(f"--built={part}={file}" for part, file in saved.items()), "--save-fix", "same.onnx").passed()
    assert Path("same.encoder.onnx").read_bytes() == Path("out.encoder.onnx").read_bytes()


def test_changed_op_is_blamed_without_the_nodes_after_it():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(4, 8)
    torch.save(model, "model.pt"), torch.save(x, "x.pt")
    changed = onnx.load(export(model, x))
    changed.graph.node[1].op_type = "Sigmoid"
    onnx.save(changed, "changed.onnx")
    run("model.pt", "x.pt", *ORT, "--built", "changed.onnx").found("/1/Tanh")


def test_quantized_file_must_keep_the_default_similarity():
    model, x = nn.Linear(8, 8), torch.randn(64, 8)
    given = export(model, x), inputs(x=x.numpy()), *ORT, "--built"
    run(*given, quantized("model.onnx", [x])).passed()
    result = run(*given, quantized("model.onnx", [18 * x]))
    assert result.code == 1 and 0.14 < result.report["error"]["value"] < 0.25


def test_wrong_scale_among_integer_ops_is_not_called_clipping():
    x = torch.randn(9, 1, 3, 8, 8)
    convolutions = export(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3)), x[0])
    model = onnx.load(quantized(convolutions, x, quant_format=QuantFormat.QOperator))
    (scale,) = (each for each in model.graph.initializer if each.name == "0.weight_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / 10, scale.name))
    onnx.save(model, "int8.onnx")
    result = run("model.onnx", inputs(x=x[0].numpy()), *ORT, "--built", "int8.onnx")
    assert result.code == 1 and "from the quantized nodes before it" in result.out, result.out


HEADS = """(float[4, 8] x) => (float[4, 8] y, float[4, 8] z) <float k = {%s}, float step = {0.02}> {
    [sin] a = Sin(x)  %s  [mul] z = Mul(a, k)
}"""
LOWERED_HEADS = {
    "quantized": ("q = QuantizeLinear<output_dtype = 3>(a, step)  y = DequantizeLinear(q, step)", 1.1),
    "fp16": ("h = Cast<to = 10>(a)  y = Cast<to = 1>(h)", 1.007),
}


@pytest.mark.parametrize("case", LOWERED_HEADS)
def test_lowered_output_does_not_loosen_the_limit_of_another(case):
    head, wrong = LOWERED_HEADS[case]
    model = write(HEADS % (1, "y = Identity(a)"), opset=21)
    run(model, inputs(), *ORT, "--built", write(HEADS % (1, head), "right.onnx", opset=21)).passed()
    result = run(model, "x.npz", *ORT, "--built", write(HEADS % (wrong, head), "wrong.onnx", opset=21))
    assert result.code == 1 and result.report["error"]["allowed"] == 0.005, result.out


class Heads(nn.Module):
    def __init__(self, as_dict=False):
        super().__init__()
        self.as_dict = as_dict

    def forward(self, x):
        return {"y": x.sin(), "z": x.cos()} if self.as_dict else (x.sin(), x.cos()[:, :4])


def heads():
    return Heads(), (torch.randn(4, 8),)


def named_heads():
    return Heads(as_dict=True), (torch.randn(4, 8),)


def doubled_heads(model, x):
    return [2 * each for each in model(x)]


def heads_file(sine="y = Sin(x)", angle="x"):
    constants = "<int64[1] start = {0}, int64[1] end = {4}, int64[1] axis = {1}, float step = {0.02}>"
    nodes = f"{sine}  c = Cos({angle})  z = Slice(c, start, end, axis)"
    return write(f"(float[4, 8] x) => (float[4, 4] z, float[4, 8] y) {constants} {{ {nodes} }}", opset=21)


def test_outputs_in_another_order_are_known_by_their_shapes_or_keys():
    run("test_onnx_files:heads", *ORT, "--built", heads_file()).passed()
    run("test_onnx_files:heads", *ORT, "--built", "model.onnx", "--task", "test_onnx_files:doubled_heads").passed()
    write("(float[4, 8] x) => (float[4, 8] z, float[4, 8] y) { y = Sin(x)  z = Cos(x) }")
    run("test_onnx_files:named_heads", *ORT, "--built", "model.onnx").passed()


THREE = """(float[4, 8] x) => (float[4, 8] a, float[4, 8] b, float[4, 8] c) {
    [first] h = %s(x)  [sin] %s = Sin(h)  [cos] %s = Cos(h)  [abs] %s = Abs(h)
}"""
SPAN = """(float[4, 8] x) => (float[4, 8] start, float[4, 8] end) <float k = {%d}, float one = {1}> {
    [shift] start = Add(x, k)  [next] end = Add(start, one)
}"""


@pytest.mark.parametrize(("first", "is_complete"), [("Tanh", True), ("Relu", False)])
def test_swapped_outputs_of_one_shape_blame_no_node(first, is_complete):
    model, swapped = write(THREE % ("Tanh", *"abc")), write(THREE % (first, *"bac"), "swapped.onnx")
    result = run(model, inputs(), *ORT, "--built", swapped)
    assert result.code == 1 and result.field("nodes") == [[]] and result.report["complete"] == is_complete, result.out
    assert result.field("stage") == ["output_order"] and "a is its b, b is its a, c is its c" in result.out


def test_another_swap_is_new_to_the_gate():
    flags = write(THREE % ("Tanh", *"abc")), inputs(), *ORT, "--built", write(THREE % ("Tanh", *"bac"), "built.onnx")
    Path("known.json").write_text(json.dumps(run(*flags).report))
    assert run(*flags, "--baseline", "known.json").code == 0
    write(THREE % ("Tanh", *"bca"), "built.onnx")
    assert run(*flags, "--baseline", "known.json").code == 1


def test_two_stale_heads_are_no_swap():
    heads = """(float[4, 8] x) => (float[4, 8] a, float[4, 8] b) <float j = {%d}, float k = {%d}> {
        [left] a = Mul(x, j)  [right] b = Mul(x, k)
    }"""
    run(write(heads % (2, 9)), inputs(), *ORT, "--built", write(heads % (8, 3), "stale.onnx")).found("left", "right")


def test_wrong_output_that_equals_its_neighbour_is_no_swap():
    run(write(SPAN % 2), inputs(), *ORT, "--built", write(SPAN % 3, "wrong.onnx")).found("shift")


def test_quantized_output_does_not_loosen_the_limit_of_another_result_of_a_task():
    sine = "s = Sin(x)  q = QuantizeLinear<output_dtype = 3>(s, step)  y = DequantizeLinear(q, step)"
    flags = "test_onnx_files:heads", *ORT, "--task", "test_onnx_files:doubled_heads", "--built"
    run(*flags, heads_file(sine)).passed()
    result = run(*flags, heads_file(f"{sine}  k = Constant<value_float = 1.03>()  w = Mul(x, k)", "w"))
    assert result.code == 1 and result.report["error"]["allowed"] == 0.005, result.out


def test_values_in_the_layout_of_an_optimizer_are_not_lined_up():
    convolutions = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    onnxruntime.InferenceSession(export(convolutions, torch.randn(1, 3, 8, 8)), options)
    model = onnx.load("optimized.onnx")
    (bias,) = (each for each in model.graph.initializer if each.name == "2.bias")
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 1, bias.name))
    onnx.save(model, "optimized.onnx")
    (cause,) = run("model.onnx", *ORT, "--built", "optimized.onnx").field("explanation")
    assert "its weight 2.bias" in cause


def test_fix_keeps_the_weights_that_a_caller_may_feed():
    graph = "(float[4, 8] x, float k = {2}) => (float[4, 8] y) { a = Mul(x, k)  [last] y = %s(a) }"
    run(write(graph % "Sin"), *ORT, "--built", write(graph % "Cos", "wrong.onnx"), "--save-fix", "fixed.onnx").found(
        "last"
    )
    x = torch.randn(4, 8)
    (y,) = onnxruntime.InferenceSession("fixed.onnx").run(None, {"x": x.numpy(), "k": numpy.array(3, "float32")})
    torch.testing.assert_close(torch.from_numpy(y), (3 * x).sin())


def test_random_inputs_are_tokens_and_a_mask_without_holes():
    graph = """(int64[16, 12] ids, int64[16, 12] mask) => (float[16, 12] y)
    <float[5] table = {1, 2, 3, 4, 5}, int64 axis = {1}> {
        rows = Gather(table, ids)  %s  kept = Cast<to = 1>(ones)  y = Mul(rows, kept)
    }"""
    up_to_a_hole = "gaps = Sub(one, mask)  seen = CumSum(gaps, axis)  ones = Less(seen, one)"
    fused = write(graph % f"one = Constant<value_int = 1>()  {up_to_a_hole}", "fused.onnx")
    run(write(graph % "ones = Identity(mask)"), *ORT, "--built", fused).passed()
    last_row = write(graph.replace("4, 5}", "4, 9}") % "ones = Identity(mask)", "stale.onnx")
    assert run("model.onnx", *ORT, "--built", last_row).code == 1


def test_frozen_size_is_not_compared_with_an_unrelated_constant():
    declared = "(float[N, 8] x) => (float[N, 8] y) <int64 first = {0}, float five = {5}>"
    write(f"{declared} {{ s = Shape(x)  n = Gather(s, first)  f = Cast<to = 1>(n)  [div] y = Div(x, f) }}")
    write(f"{declared} {{ [div] y = Div(x, five) }}", "frozen.onnx")
    result = run("model.onnx", inputs(), *ORT, "--built", "frozen.onnx").found("div")
    assert result.field("explanation") == ["Even in fp32, it computes something else than the model does."]


@pytest.mark.parametrize(
    ("changed", "explanation"),
    [
        ("Softmax<axis = 0>", "Its attribute axis is 0, where the model has 1."),
        ("LogSoftmax<axis = 1>", "Its op is LogSoftmax, where the model has Softmax."),
    ],
)
def test_changed_op_or_attribute_is_named(changed, explanation):
    graph = "(float[N, 8] x) => (float[N, 8] y) {{ t = Tanh(x)  [edited] s = {}(t)  y = Sin(s) }}"
    write(graph.format("Softmax<axis = 1>"))
    write(graph.format(changed), "changed.onnx")
    result = run("model.onnx", inputs(), *ORT, "--built", "changed.onnx").found("edited")
    assert result.field("explanation") == [explanation]


def test_fix_of_a_task_is_saved_as_a_file_for_each_module():
    torch.save(Pipeline(), "model.pt"), torch.save(torch.randn(4, 8), "x.pt")
    task = "model.pt", "x.pt", *ORT, "--task", "test_onnx_files:decode", "--precision", "fp16"
    flags = run(*task, "--save-fix", "out.onnx").passed().out.partition("add: ")[2].partition("\n")[0].split()
    assert flags == ["--built", "encoder=out.encoder.onnx", "--built", "decoder=out.decoder.onnx"]
    run(*task, *flags).passed()
    assert onnx.TensorProto.FLOAT16 in [each.data_type for each in onnx.load("out.decoder.onnx").graph.initializer]


def test_suite_in_another_folder():
    Path("in").mkdir()
    write(CHAIN, "in/model.onnx"), write(CHAIN.replace("Cos", "Sin"), "in/other.onnx"), inputs("in/x.npz")
    hunt = '[[hunt]]\nmodel = "model.onnx"\ninputs = "x.npz"\nbackend = "onnxruntime"\nbuilt = "other.onnx"'
    Path("in/suite.toml").write_text(hunt)
    (entry,) = cli("suite", "in/suite.toml", "--jobs", 0, "--json", "report.json").report["hunts"]
    assert [node["name"] for each in entry["report"]["culprits"] for node in each["nodes"]] == ["cos"]


@pytest.mark.slow
def test_search_in_worker_processes():
    environment = ENVIRONMENT | {planted_onnx.VARIABLE: json.dumps([{"at": "gelu", "after": "add"}])}
    flags = *ORT, "--import", "planted_onnx", "--jobs", 2, "--save-fix", "fixed.onnx"
    assert process(write(CHAIN), inputs(), *flags, env=environment).found(["add", "gelu"]).report["fix"]["saved"]


@pytest.mark.slow
def test_cut_names_its_dynamic_axes_as_the_file_does(plant):
    write("(float[N, T] x, float[N, T] mask) => (float[N, T] y) { a = Sin(x)  [masked] b = Mul(a, mask)  y = Cos(b) }")
    plant("masked")
    given = inputs(x=torch.randn(4, 8).numpy(), mask=torch.randn(4, 8).numpy())
    run("model.onnx", given, *ORT, "--repro", "out").found("masked")
    (cut,) = Path("out").glob("*/model.onnx")
    shapes = [[dim.dim_param for dim in each.type.tensor_type.shape.dim] for each in onnx.load(cut).graph.input]
    assert shapes == [["N", "T"], ["N", "T"]]


def test_outputs_of_an_engine_are_matched_by_value():
    a, b, c = torch.randn(4), torch.randn(4), torch.arange(3)
    assert closest_order([a, b, c], [c, b * 1.2, torch.full((4,), torch.nan)]) == [2, 1, 0]


@pytest.mark.onnx_tensorrt
def test_file_on_tensorrt():
    cli(write(BODIES), inputs(x=torch.randn(4, 8).numpy(), flag=numpy.array(True)), "--json", "report.json").passed()
    x = torch.randn(4, 16)
    half = in_fp16(export(cases.overflowing()[0], x, "float.onnx"))
    result = cli(half, inputs(x=x.numpy()), "--json", "report.json", "--save-fix", "fixed.onnx", "--repro", "out")
    assert result.code == 1 and result.report["fix"]["saved"] and result.field("repro")[0]["verified"], result.out


@pytest.mark.onnx_tensorrt
def test_race_in_the_first_block_of_resnet50_gets_a_barrier():
    """A real fault of TensorRT-RTX 1.4 on Hopper. On an idle GPU, it may not show in a hundred calls."""
    resnet = pytest.importorskip("torchvision").models.resnet50().eval()
    block, x = nn.Sequential(resnet.maxpool, resnet.layer1[0]), torch.randn(1, 64, 112, 112).relu()
    torch.onnx.export(block.eval(), (x,), "model.onnx", input_names=["x"])
    result = cli("model.onnx", inputs(x=x.numpy()), "--jobs", 3, "--json", "report.json", "--save-fix", "fixed.onnx")
    if result.code == 0:
        pytest.skip("this TensorRT and GPU do not have this fault")
    assert result.report["complete"] and result.report["fix"]["changes"]["onnx_barriers"], result.out
    cli("fixed.onnx", "x.npz", "--jobs", 1, "--json", "report.json").passed()


@pytest.mark.onnx_tensorrt
def test_engine_gives_its_outputs_however_it_is_launched():
    runtime, x = Builder(write(CHAIN)), torch.randn(4, 8)
    (plain,) = runtime.run({"x": x})
    for way in (on_a_busy_gpu(True), timing_engines(5)):
        with way as launches:
            assert torch.equal(runtime.run({"x": x})[0], plain)
    assert len(launches.ms) == 1


@pytest.mark.onnx_tensorrt
def test_dft_that_tensorrt_refuses_is_rewritten():
    result = cli(write(REWRITTEN["DFT"]), "--json", "report.json", "--explain", "--save-fix", "fixed.onnx")
    assert result.found("it", kind="build_error").field("stage") == ["parser"] and result.report["fix"]["saved"]


@pytest.mark.onnx_tensorrt
def test_two_ops_that_the_parser_refuses_are_two_culprits():
    model = write("""(float[4, 4] x, int64[4] n) => (float y, int64[4] m) {
        [sin] a = Sin(x)  [det] y = Det(a)  [neg] b = Neg(n)  [xor] m = BitwiseXor(b, n)
    }""")
    cli(model, "--json", "report.json").found("det", "xor", kind="build_error")
