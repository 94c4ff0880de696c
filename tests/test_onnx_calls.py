"""An ONNX file as it is called, converted and left. The faults are those of the real exporters and runtimes."""

import io
import runpy
import time
from pathlib import Path

import numpy
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import trt_minimize
from support import TESTS, Net, hunt, run, save

DEPLOYMENTS = TESTS.parent / "fixtures" / "deployments"
ORT = "--backend", "onnxruntime", "--option", "dynamo=False"


def judged(script, **settings):
    with trt_minimize.capture(**settings) as captured, torch.no_grad():
        script()
    suite = captured.report()
    return suite.exit_code, [culprit for entry in suite.hunts for culprit in entry.report.culprits]


def export(model, *inputs, path="m.onnx", **options):
    torch.onnx.export(model.eval(), inputs, path, **{"dynamo": False, "input_names": ["x"]} | options)


def call(path="m.onnx", outputs=None, **feed):
    return onnxruntime.InferenceSession(path).run(outputs, {name: x.numpy() for name, x in feed.items()})


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bound_channels_last", "binding.bind_input("),
        ("fill_through_a_view", ".masked_fill_("),
        ("loop_over_steps", "for at in range("),
        pytest.param("attention_at_another_length", "self_attn", marks=pytest.mark.slow),
        pytest.param("optimum_with_padding", None, marks=pytest.mark.slow),
        pytest.param("int32_for_int64_binding", ".execute_v2(", marks=pytest.mark.onnx_tensorrt),
        pytest.param("polygraphy_runner", None, marks=pytest.mark.onnx_tensorrt),
    ],
)
def test_deployment_from_a_public_report(name, words, monkeypatch, capsys):
    script = DEPLOYMENTS / f"{name}.py"
    for library in ("optimum", "polygraphy"):
        if f"from {library}" in script.read_text():
            pytest.importorskip(library)
    monkeypatch.syspath_prepend(DEPLOYMENTS)
    code, culprits = judged(lambda: runpy.run_path(str(script), run_name="__main__"))
    assert ("direct: right" in capsys.readouterr().out, code) == ((True, 0) if words is None else (False, 1))
    assert words is None or words in str(culprits)


@pytest.mark.parametrize(("op", "code"), [("Relu", 0), ("Sigmoid", 1)])
def test_file_with_other_names_for_its_inputs_and_outputs_is_followed(op, code):
    def script():
        export(layers(), x, output_names=["y"], dynamic_axes={"x": [0]})
        graph = (model := onnx.load("m.onnx")).graph
        graph.node[1].op_type = op
        graph.node[0].input[0] = graph.input[0].name = "features"
        graph.node[-1].output[0] = graph.output[0].name = "logits"
        onnx.save(model, "renamed.onnx")
        call("renamed.onnx", features=x)

    x = torch.randn(4, 8)
    got, culprits = judged(script)
    assert (got, "conversion" in [each.stage for each in culprits]) == (code, bool(code))
    assert [node.source for each in culprits for node in each.nodes] == [None] * code  # torch's own layers have no line


def with_a_prefix(model):
    return onnx.compose.add_prefix(model, "m/")


def with_a_label_first(model):
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["y"], ["label"], axis=1))
    model.graph.output.insert(0, onnx.helper.make_tensor_value_info("label", onnx.TensorProto.INT64, [4, 1]))
    return model


@pytest.mark.parametrize("change", [with_a_prefix, with_a_label_first])
def test_wrong_node_is_found_in_a_file_with_other_outputs(change):
    def script():
        export(layers(), x, output_names=["y"])
        (model := onnx.load("m.onnx")).graph.node[1].op_type = "Sigmoid"
        onnx.save(model := change(model), "changed.onnx")
        call("changed.onnx", **{model.graph.input[0].name: x})

    x = torch.randn(4, 8)
    code, culprits = judged(script)
    assert (code, [node.op for each in culprits for node in each.nodes]) == (1, ["Sigmoid"])


def test_file_with_a_node_after_the_models_output_is_not_taken_for_the_model():
    def script():
        export(layers(), x, output_names=["y"])
        graph = (model := onnx.load("m.onnx")).graph
        graph.node.append(onnx.helper.make_node("Softmax", ["y"], ["scores"]))
        graph.output[0].name = "scores"
        onnx.save(model, "longer.onnx")
        call("longer.onnx", x=x)

    x = torch.randn(4, 8)
    assert judged(script) == (3, [])


def test_call_that_feeds_other_weights_is_not_held_to_the_models():
    def script():
        export(layers(), x, keep_initializers_as_inputs=True)
        call(x=x, **{"2.bias": torch.ones(8)})

    x = torch.randn(4, 8)
    assert judged(script) == (3, [])


@pytest.mark.parametrize(("gain", "code"), [(1.0, 0), (1.1, 1)])
def test_quantized_output_does_not_loosen_the_limit_of_another(gain, code):
    def script():
        model = Net(lambda self, x: (self.first(x), self.second(x)), first=nn.Linear(8, 8), second=nn.Linear(8, 8))
        export(model, x)
        quantize_dynamic("m.onnx", "small.onnx", nodes_to_quantize=["/first/Gemm_MatMul"], weight_type=QuantType.QUInt8)
        small = onnx.load("small.onnx")
        assert "MatMulInteger" in [node.op_type for node in small.graph.node]
        (weight,) = (each for each in small.graph.initializer if each.name.startswith("second.weight"))
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * gain, weight.name))
        onnx.save(small, "small.onnx")
        call("small.onnx", x=x)

    x = torch.randn(4, 8)
    assert judged(script)[0] == code


def test_healthy_file_in_every_way_that_it_can_be_called():
    def script():
        export(layers(), x, dynamic_axes={"x": [0]}, output_names=["y"])
        session, out = onnxruntime.InferenceSession(Path("m.onnx").read_bytes()), torch.full((99,), torch.nan)
        session.run(["y"], {"x": x[:3].numpy()})
        session.run_with_ort_values(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x.numpy())})
        (binding := session.io_binding()).bind_cpu_input("x", x.numpy())
        binding.bind_output("y", "cpu", 0, numpy.float32, (4, 8), out.data_ptr())
        session.run_with_iobinding(binding)

    x = torch.randn(4, 8)
    with trt_minimize.capture() as captured:
        script()
    suite = captured.report()
    assert (suite.exit_code, [entry.report.calls_compared for entry in suite.hunts]) == (0, [3])


@pytest.mark.parametrize("is_called", [True, False])
def test_file_that_is_overwritten_with_other_weights(is_called):
    def script():
        export(layers(), x := torch.randn(4, 8))
        file = onnx.load("m.onnx")
        file.graph.initializer[0].raw_data = torch.randn(16, 8).numpy().tobytes()
        onnx.save(file, "m.onnx")
        if is_called:
            call(x=x)

    code, (layer, step) = judged(script)
    assert (code, step.stage, step.code) == (1, "conversion", 'onnx.save(file, "m.onnx")')
    assert layer.nodes[0].module == "0" and "is not the model's" in layer.explanation


def test_weights_that_change_after_the_export_and_a_lost_export_are_noted():
    with trt_minimize.capture() as seen:
        export(layers(), x := torch.randn(4, 8))
        export(model := layers(), x)
        model.load_state_dict(layers().state_dict())
    notes = " ".join(seen.report().notes)
    assert "was replaced or removed before any use" in notes and "weights changed after" in notes


def test_each_of_two_exports_with_the_same_names_keeps_its_own_files():
    def script():
        for name in "ab":
            export(layers(), x, path=f"{name}.onnx")
        for name in "ab":
            (file := onnx.load(f"{name}.onnx")).doc_string = "changed"
            onnx.save(file, f"{name}2.onnx")
        for name in "ab":
            call(f"{name}2.onnx", x=x)

    x = torch.randn(4, 8)
    assert judged(script) == (0, [])


@pytest.mark.parametrize("changed", "ab")
def test_file_belongs_to_the_model_that_it_is_like_whichever_was_loaded_last(changed):
    def script():
        for name in "ab":
            export(layers(), x, path=f"{name}.onnx")
        files = {name: onnx.load(f"{name}.onnx") for name in "ab"}
        files[changed].doc_string = "changed"
        onnx.save(files[changed], "final.onnx")
        call("final.onnx", x=x)

    x = torch.randn(4, 8)
    assert judged(script) == (0, [])


def test_older_file_with_the_same_names_is_not_the_scripts():
    export(layers(), x := torch.randn(4, 8), path="older.onnx")
    assert judged(lambda: (time.sleep(0.2), export(layers(), x), call("older.onnx", x=x))) == (0, [])


@pytest.mark.parametrize("scale", [1, 640], ids=["healthy", "scores beside pixels"])
def test_quantized_file_is_judged_as_one(scale):
    from onnxruntime.quantization import quantize_static

    class Reader:
        left = iter([{"x": torch.randn(32, 8).numpy()} for _ in range(8)])

        def get_next(self):
            return next(self.left, None)

    def script():
        model = Net(
            lambda self, x: torch.cat([self.a(x).sigmoid() * scale, self.b(x).sigmoid()], 1), a=layers(), b=layers()
        )
        export(model, x := torch.randn(32, 8))
        quantize_static("m.onnx", "small.onnx", Reader())
        call("small.onnx", x=x)

    code, culprits = judged(script)
    assert (code, [each.stage for each in culprits]) == ((0, []) if scale == 1 else (1, [None, "conversion"]))


def test_input_names_in_another_order_than_forward():
    class Two(nn.Module):
        def forward(self, query, key):
            return query - 2 * key

    code, (culprit,) = judged(lambda: export(Two(), torch.randn(4), torch.randn(4), input_names=["key", "query"]))
    assert (code, culprit.stage) == (1, "input") and "input_names" in culprit.explanation
    keywords = {"key": torch.randn(4), "query": torch.randn(4)}
    assert judged(lambda: export(Two(), kwargs=keywords, input_names=None)) == (0, [])


def test_output_names_in_another_order_than_the_results():
    model, x = Net(lambda x: {"boxes": x.sin(), "scores": x.cos()}), torch.randn(4)
    code, (culprit,) = judged(lambda: export(model, x, output_names=["scores", "boxes"]))
    assert (code, culprit.stage) == (1, "input") and "the file's scores is the model's boxes" in culprit.explanation
    assert judged(lambda: export(model, x, output_names=["boxes", "scores"])) == (0, [])


def by_length(x):
    return x.sum(0) / len(x)


def by_data(x):
    return x.sin() if x.min() > -50 else x.cos()


def for_export(x):
    return x.floor() if torch.onnx.is_in_onnx_export() else x.sin()


@pytest.mark.parametrize(
    ("function", "words"), [(by_length, "len(x)"), (by_data, "x.min()"), (for_export, "is_in_onnx")]
)
def test_line_that_the_export_froze_is_named(function, words):
    def script():
        export(Net(function), x := torch.randn(4, 8), dynamic_axes={"x": [0]})
        call(x=x - 100)

    code, (culprit,) = judged(script)
    assert (code, culprit.stage) == (1, "tracing") and words in culprit.code


def pooling():
    return Net(by_length), torch.randn(4, 8)


def test_built_file_is_tried_at_a_second_size_and_can_be_swept():
    export(*pooling(), dynamic_axes={"x": [0]})
    result = run("test_onnx_calls:pooling", *ORT, "--built", "m.onnx")
    assert (result.code, result.field("stage")) == (1, ["tracing"]), result.out

    export(model := layers(), x := torch.randn(4, 8), dynamic_axes={"x": [0]})
    torch.save(model, "model.pt")
    torch.save(x, "x.pt")
    (sizes,) = run("model.pt", "x.pt", *ORT, "--built", "m.onnx", "--sweep").passed().report["sizes"]
    assert {2, 4, 9, 16} <= set(sizes["tried"])


def test_dynamic_export_is_tried_at_a_second_size():
    files = save(layers(), torch.randn(4, 8), dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
    assert run(*files).passed().report["sizes"][0]["tried"] == [2, 4]


def test_state_that_the_file_loses_shows_without_a_call():
    model = Net(lambda self, x: self.total.add_(x) * 1, unused=nn.Identity())
    model.register_buffer("total", torch.zeros(4))
    assert judged(lambda: export(model, torch.ones(4)))[0] == 1


def noisy(x):
    return x.tanh(), x + torch.randn_like(x)


def test_random_output_leaves_the_verdict_to_the_others():
    x = torch.randn(16, 16)
    assert judged(lambda: (export(Net(noisy), x), call(x=x))) == (0, [])
    assert "since it is random" in hunt(noisy, inputs=[x]).passed().out
    assert (
        hunt(noisy, "--backend", "planted_compiler", "--import", "planted", "--option=faults=[{'at': 'tanh'}]").code
        == 1
    )
    assert judged(lambda: export(Net(lambda x: noisy(x)[1]), x))[0] == 3


def test_model_is_compared_in_the_mode_that_was_written():
    def script():
        torch.onnx.export(nn.BatchNorm1d(8), (torch.randn(4, 8) + 3,), io.BytesIO(), dynamo=False, **mode)

    for mode in ({}, {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}):  # noqa: B007
        assert judged(script) == (0, [])


def test_fp16_is_rounded_in_onnx_runtime():
    def norm(x):
        return x * (x * 300).pow(2).mean(-1, keepdim=True).rsqrt()

    assert hunt(norm, *ORT, "--precision", "fp16", "--verdict-only").code == 1
    assert judged(lambda: (export(Net(norm), x := torch.randn(4, 8).half()), call(x=x)), reference="float")[0] == 1


def test_file_is_called_stale_only_if_a_weight_differs():
    torch.save(model := layers(), "model.pt")
    torch.save(x := torch.randn(4, 8), "x.pt")
    export(layers(), x)
    assert "is stale" in run("model.pt", "x.pt", *ORT, "--built", "m.onnx").out
    export(model.append(nn.Tanh()), x)
    result = run("model.pt", "x.pt", *ORT, "--built", "m.onnx")
    assert result.field("stage") == ["built_file"] and "stale" not in result.out


@pytest.mark.parametrize("is_stale", [False, True])
def test_default_export_keeps_its_weights_in_a_second_file(is_stale):
    def script():
        export(nn.Linear(32, 64), x := torch.randn(4, 32), dynamo=True)
        weights = Path("m.onnx.data")
        assert weights.stat().st_size
        if is_stale:
            weights.write_bytes(torch.randn(weights.stat().st_size // 4).numpy().tobytes())
        call(x=x)

    assert judged(script)[0] == int(is_stale)
