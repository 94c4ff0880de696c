"""Models that ModelOpt has quantized. The quantizers are real, and the faults of the backend are planted."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from support import Net, modelopt, planted, process, run, save
from trt_minimize import Inconclusive, InputError, TensorRTMinimizer, TensorRTMinimizerSetting, apply_fix


@pytest.fixture
def mtq():
    return modelopt()


def mlp(layers=8, width=64):
    model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, 1.3)
    return model.eval()


def quantized(mtq, model, x, config="INT8_DEFAULT_CFG"):
    return mtq.quantize(
        copy.deepcopy(model), getattr(mtq, config, None) if isinstance(config, str) else config, lambda m: m(x)
    )


def report(model, inputs, **settings):
    settings = TensorRTMinimizerSetting(**{"backend": "eager", "device": "cpu"} | settings)
    return TensorRTMinimizer(model, inputs, settings=settings).report()


def backend(**options):
    return {"backend": "planted:quantized_kernels", "options": options}


@pytest.mark.parametrize("config", ["INT8_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
def test_values_on_a_boundary_are_rounding(mtq, config):
    x = torch.randn(512, 512)
    found = report(quantized(mtq, mlp(width=512), x, config), x, **backend())
    assert (found.verdict, found.latent, found.quantization) == ("pass", [], "engine")
    assert found.error.value > 5e-3 and "steps" in found.tolerance_rules


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ("INT8_DEFAULT_CFG", {"at": "quantize_op_6", "scale": 1.5}),
        ("INT8_DEFAULT_CFG", {"at": "quantize_op_7", "per_tensor": True}),
        ("FP8_DEFAULT_CFG", {"at": "quantize_op_6", "scale": 0.5}),
        ("INT8_WEIGHT_ONLY_CFG", {"at": "quantize_op_3", "scale": 2}),
    ],
)
def test_wrong_quantizer_in_one_layer_of_many(mtq, config, fault):
    x = torch.randn(256, 64)
    found = report(quantized(mtq, mlp(), x, config), x, **backend(**fault))
    assert (found.verdict, found.complete, found.latent) == ("fail", True, [])
    assert [{node.module.split(".")[0] for node in each.nodes} for each in found.culprits] == [{"6"}]


def test_quantizers_stay_with_their_layer_in_every_build(mtq):
    x = torch.randn(16, 128)
    model = quantized(mtq, mlp(3, 128), x, "INT4_BLOCKWISE_WEIGHT_ONLY_CFG")
    options = {"log": "builds.log", "faults": [{"at": "tanh_1"}]}
    assert [each.nodes[0].name for each in report(model, x, backend="planted:backend", options=options).culprits] == [
        "tanh_1"
    ]
    builds = Path("builds.log").read_text().splitlines()
    assert any("linear" in line for line in builds)
    assert all(line.count("quantize_op") == line.count("linear") for line in builds)


def test_steps_excuse_no_wrong_node(mtq):
    files = save(quantized(mtq, mlp(width=256), x := torch.randn(256, 256)), x)
    run(*files, *planted({"at": "tanh_7", "by": 1.01})).found("tanh_7")
    run(*files, *planted({"at": "linear_7", "by": 1.015}), "--verdict-only").inconclusive("quantization steps")


def test_quantizer_that_cannot_be_turned_off_is_no_pass():
    model = Net(lambda x: torch.fake_quantize_per_tensor_affine(x, 2.0, 0, -128, 127).sin())
    assert report(model, torch.randn(8, 8), reference="float").verdict == "inconclusive"


def with_outliers():
    """Layer 4 reads one channel that is 300 times the others, and ignores it."""
    model = mlp(6)
    model[3] = Net(lambda x: torch.cat([x[:, :1] * 300, x[:, 1:].tanh()], 1))
    model[4].weight.data[:, 0] = 0
    return model.eval()


def test_outliers_that_make_up_the_root_mean_square_are_named(mtq):
    model, x = nn.Linear(64, 64).eval(), torch.randn(256, 64)
    model.weight.data[:, 0], x[:, 0] = 0, 300
    (culprit,) = report(quantized(mtq, model, x), x, reference="float").culprits
    assert "Outliers of up to 300" in culprit.message


@pytest.mark.slow
def test_layer_that_quantization_hurts_is_named_and_left_out(mtq):
    model, x = with_outliers(), torch.randn(256, 64)
    found = report(int8 := quantized(mtq, model, x), x, reference="float", metrics={"cosine": 0.998}, fix=True)
    (culprit,) = found.culprits
    assert (found.quantization, found.complete, culprit.kind, found.ranking[0]) == ("loss", True, "quantization", "4")
    assert "Outliers" in culprit.message and found.stats.builds <= 9

    names = {"config": mtq.INT8_DEFAULT_CFG}
    exec(found.fix.recipe, names)
    for fixed in (quantized(mtq, model, x, names["config"]), apply_fix(int8, x, found)):
        assert torch.cosine_similarity(fixed(x).flatten(), model(x).flatten(), 0) > 0.998
    assert report(int8, x).verdict == "pass"


@pytest.mark.slow
def test_clipping_is_named_and_the_fix_is_saved(mtq):
    model, x = mlp(3), torch.randn(64, 64)
    int8 = quantized(mtq, model, x)
    int8[2].input_quantizer.amax = 0.3
    flags = ("--backend", "eager", "--device", "cpu", "--jobs", 0, "--reference", "float", "--save-fix", "fixed.pt2")
    result = process(*save(int8, x), *flags)
    assert (result.field("kind"), result.report["fix"]["saved"]) == (["quantization"], "fixed.pt2"), result.out
    assert "The cause is clipping" in result.out and "cosine=0.99 was used" in result.out
    assert torch.cosine_similarity(torch.export.load("fixed.pt2").module()(x).flatten(), model(x).flatten(), 0) > 0.99


def test_fault_of_the_build_is_not_put_down_to_quantization(mtq):
    x = torch.randn(64, 64)
    faulty = {"backend": "planted:backend", "options": {"faults": [{"at": "tanh", "how": "shift", "by": 1}]}}
    found = report(quantized(mtq, mlp(3), x), x, reference="float", **faulty)
    assert (found.verdict, found.culprits) == ("fail", []) and "without --reference float" in found.notes[-1]


def refusing(quantizer):
    fault = {"at": quantizer, "op": "tensorrt.quantize_op", "how": "raise"}
    return {"backend": "planted:backend", "options": {"faults": [fault]}}


def test_quantized_layer_that_does_not_build_is_named_and_left_out(mtq):
    x = torch.randn(64, 64)
    found = report(quantized(mtq, mlp(3), x), x, reference="float", fix=True, **refusing("quantize_op_2"))
    assert [(each.kind, each.nodes[-1].module) for each in found.culprits] == [("build_error", "2")]
    assert found.complete and found.fix.verified and found.fix.description == "leave model[2] unquantized"
    assert found.fix.latency_ms and not any("bug" in note for note in found.notes)


@pytest.mark.slow
def test_layer_that_does_not_build_hides_no_lossy_one(mtq):
    model, x = with_outliers(), torch.randn(256, 64)
    found = report(
        quantized(mtq, model, x), x, reference="float", metrics={"cosine": 0.998}, fix=True, **refusing("quantize_op")
    )
    assert [(each.kind, each.nodes[-1].module) for each in found.culprits] == [
        ("build_error", "0"),
        ("quantization", "4"),
    ]
    assert found.complete and found.fix.verified


@pytest.mark.slow
def test_nan_of_the_build_is_not_put_down_to_harmless_layers(mtq):
    model, x = with_outliers(), torch.randn(256, 64)
    fault = {"at": "quantize_op", "op": "tensorrt.quantize_op", "how": "nan"}
    faulty = {"backend": "planted:backend", "options": {"faults": [fault]}}
    found = report(quantized(mtq, model, x), x, reference="float", metrics={"cosine": 0.998}, **faulty)
    assert (found.verdict, found.culprits) == ("fail", []) and "without --reference float" in found.notes[-1]


def test_torchao_weights_are_unwrapped():
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model := mlp(3), torchao.Int8DynamicActivationInt8WeightConfig())
    files = save(model, torch.randn(16, 64))
    assert run(*files, *planted("tanh_1")).found("tanh_1").report["quantization"] == "engine"
    run(*files, "--reference", "float").refused("tensor subclasses")


def test_fp4_is_refused_where_it_cannot_run(mtq):
    model = Net(lambda x: torch.ops.tensorrt.dynamic_block_quantize_op.default(x, 16, x.amax(), 4, 2, 8, 4) + 1)
    with pytest.raises(Inconclusive, match="FP4"):
        TensorRTMinimizer(
            model, torch.randn(4, 32), settings=TensorRTMinimizerSetting(backend="eager", device="cpu")
        ).minimize()


def test_missing_modelopt_is_named(mtq, monkeypatch):
    files = save(quantized(mtq, mlp(1), x := torch.randn(4, 64)), x)
    monkeypatch.setitem(sys.modules, "modelopt.torch.quantization", None)
    run(*files).refused("pip install nvidia-modelopt")


@pytest.mark.slow
def test_module_with_workers_and_one_that_is_compressed(mtq):
    Path("int8.py").write_text(
        "import torch, modelopt.torch.quantization as mtq\n"
        "def build():\n"
        "    x, model = torch.randn(8, 64), torch.nn.Sequential(torch.nn.Linear(64, 8)).eval()\n"
        "    return mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda model: model(x)), (x,)\n"
        "def compressed():\n"
        "    mtq.compress((built := build())[0])\n"
        "    return built\n"
    )
    run("int8.py:build", "--jobs", 1).passed()
    run("int8.py:compressed").refused("mtq.compress()")


def test_folded_quantizers_leave_no_float_reference(mtq):
    mtq.fold_weight(model := quantized(mtq, mlp(2), x := torch.randn(8, 64)))
    with pytest.raises(InputError, match="before its quantizers were folded"):
        report(model, x, reference="float")
