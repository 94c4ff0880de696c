"""fp16 and bf16 in the user's terms: the reference, metrics, drift, and a fix that ships. The rounding is PyTorch's."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fixtures import models
from support import Net, chain, hunt, planted, run, save
from trt_minimize import InputError, TensorRTMinimizer, TensorRTMinimizerSetting, apply_fix


def report(model, inputs, **settings):
    settings = TensorRTMinimizerSetting(**{"backend": "eager", "device": "cpu"} | settings)
    return TensorRTMinimizer(model.eval(), inputs, settings=settings).report()


def relative(expected, got):
    return float((expected - got.float()).norm() / expected.norm())


def classifier():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 10))


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("flags", [{"precision": "fp16"}, {"reference": "float"}])
def test_model_in_bf16_is_compared_with_itself_in_fp32(flags, exported):
    model, x = classifier().bfloat16().eval(), torch.randn(16, 8).bfloat16()
    dtype = torch.float16 if "precision" in flags else torch.bfloat16
    with torch.no_grad():
        direct = relative(copy.deepcopy(model).float()(x.float()), copy.deepcopy(model).to(dtype)(x.to(dtype)))
    settings = TensorRTMinimizerSetting(backend="eager", device="cpu", **flags)
    found = TensorRTMinimizer(torch.export.export(model, (x,)) if exported else model, x, settings=settings).report()
    assert (found.verdict, found.reference, found.error.value) == ("pass", "float32", pytest.approx(direct, rel=0.01))
    assert report(model, x).reference == "bfloat16"


def test_cast_that_follows_the_models_dtype_is_searched_as_such():
    found = report(Net(lambda x: ((x.float() * 1e5).to(x.dtype) / 1e5).sin()), torch.rand(4) + 1, precision="fp16")
    assert found.complete and "to_1" in [node.name for node in found.culprits[0].nodes]


def test_cosine_and_top1_are_always_reported():
    result = hunt(classifier(), "--precision", "bf16", inputs=[torch.randn(16, 8)]).passed()
    assert 0.999 < result.report["cosine"] < 1 and result.report["top1"]["rows"] == 16
    assert "top-1 agrees on" in result.out and hunt(chain).report["top1"] is None


def test_metric_decides_the_verdict_and_the_search():
    files, scaled, noisy = save(classifier(), torch.randn(64, 8)), "linear_1", {"at": "gelu", "how": "shift", "by": 2}
    assert run(*files, *planted(scaled), "--metric", "top1=1", "--metric", "cosine=0.9999").code == 0
    run(*files, *planted(scaled), "--metric", "kl=1e-4").found("linear_1")
    result = run(*files, *planted(scaled, noisy), "--metric", "top1=0.9", "--fix").found("gelu")
    assert result.names("latent") == [["linear_1"]] and result.report["fix"]["verified"]
    assert "top-1 agreement" in result.out
    run(*files, "--metric", "top=1").refused("Did you mean 'top1'")


def test_metric_is_a_mean_over_the_samples():
    model, _ = save(Net(lambda x: x.abs().softmax(-1)), torch.ones(1, 2))
    for number, row in enumerate([[9, 0], [9, 0], [9, 0], [1.1, 1]]):
        torch.save(torch.tensor([row], dtype=torch.float32), f"{number}.pt")
    flags = (model, *(f"{number}.pt" for number in range(4)), *planted({"at": "abs", "how": "noise", "by": 0.2}))
    assert run(*flags, "--metric", "top1=0.75").code == 0
    assert run(*flags, "--metric", "top1=0.8").found("abs_1").report["error"]["value"] == 0.25


@pytest.mark.slow
def test_metric_of_the_users_own():
    Path("mine.py").write_text("def worst(expected, got): return (expected - got).abs().max()")
    files, fault = save(chain), {"at": "neg", "how": "shift", "by": 0.5}
    assert run(*files, *planted(fault), "--metric", "mine.py:worst=0.6").code == 0
    run(*files, *planted(fault), "--metric", "mine.py:worst=0.4").found("neg")
    assert report(classifier(), torch.randn(4, 8), precision="bf16", metrics={torch.dist: 1e-9}).verdict == "fail"


def drifting():
    """Only block 5 loses digits."""
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(24)]
    for block in blocks:
        nn.init.orthogonal_(block[0].weight, 1.1)
    blocks[5] = Net(lambda x: (x + 2000) - 2000)
    return nn.Sequential(*blocks)


@pytest.mark.slow
def test_drift_is_ranked_planned_by_module_and_saved():
    x, batch = torch.randn(4, 8), ({0: torch.export.Dim("batch", max=64)},)
    flags = ("--precision", "fp16", "--save-fix", "fixed.pt2", "--html", "page.html")
    result = run(*save(model := drifting(), x, dynamic_shapes=batch), *flags).found(["add", "sub"], kind="drift")
    fix = result.report["fix"]
    assert (fix["description"], fix["saved"], result.report["ranking"][0]) == (
        "keep model[5] in fp32",
        "fixed.pt2",
        "add",
    )
    assert result.report["stats"]["builds"] < 20 and "in fp32: error" in Path("page.html").read_text()
    unseen = torch.randn(9, 8)
    torch.save((unseen, model(unseen).detach()), "unseen.pt")
    code = """import sys, torch
x, y = torch.load("unseen.pt")
assert (torch.export.load("fixed.pt2").module()(x) - y).norm() < 8e-3 * y.norm()
assert "trt_minimize" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_plan_is_printed_as_plain_pytorch(backend):
    model, x = drifting().eval(), torch.randn(4, 8)
    names = {"model": copy.deepcopy(model)}
    exec(recipe := report(model, x, precision="fp16", fix=True, backend=backend).fix.recipe, names)
    assert "trt_minimize" not in recipe and names["model"][0][0].weight.dtype is torch.float16
    with torch.no_grad():
        assert relative(model(x), names["model"](x.half())) < 8e-3 < relative(model(x), model.half()(x.half()))


@pytest.mark.slow
def test_large_tensors_are_judged_to_their_last_element():
    files = save(lambda x: x.neg().abs(), torch.randn(2**22 + 5))
    result = run(*files, *planted({"at": "abs", "how": "element"})).found("abs_1")
    assert result.report["error"]["metric"] == "element" and result.report["error"]["max_abs"] == pytest.approx(1)


def test_near_tie_is_named_with_its_margin():
    x = torch.tensor([[1.0, 0.5, 1.0001]]).repeat(8, 1)
    result = hunt(lambda x: (x * 3).argmax(1) + 1, "--precision", "fp16", inputs=[x])
    assert result.field("kind") == ["drift"] and "near tie in argmax: its margin is 0.0003" in result.out


def test_exact_tie_that_the_build_breaks_in_its_own_way():
    model = Net(lambda x: x.sin().gather(1, (x * 0 + 1).topk(3).indices).exp())
    result = hunt(model, "--backend", "planted:ties_by_context").found("topk", kind="drift")
    assert "exactly equal" in result.out


def test_large_attention_scores_in_fp16_are_rounding():
    query, key, value = (torch.randn(3, 1, 2, 64, 64) + torch.tensor([3, 3, 0]).view(3, 1, 1, 1, 1)).half()
    flags = ("--backend", "planted:sums_in_fp16")
    report = hunt(nn.functional.scaled_dot_product_attention, *flags, inputs=[query, key, value]).report
    assert report["graph"][0]["allowed"] > report["graph"][0]["error"] > 4e-3


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mask_of_the_dtypes_own_minimum_follows_the_cast(precision):
    masked = Net(lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min).softmax(-1).sin())
    hunt(masked, "--precision", precision, *planted("sin")).found("sin")


@pytest.mark.parametrize("as_tensor", [False, True])
def test_row_that_is_wholly_masked_is_the_same_after_the_cast(as_tensor):
    def attend(x, hidden):
        least = torch.finfo(x.dtype).min
        mask = hidden * (torch.tensor(least) if as_tensor else least)
        return (x + mask).softmax(-1).sin(), x * (mask != least)

    inputs = torch.randn(4, 8), torch.ones(4, 8).triu()
    hunt(attend, "--precision", "fp16", inputs=inputs).passed()
    hunt(attend, "--precision", "fp16", *planted("sin"), inputs=inputs).found("sin")


class CastsOnlyWhenNarrow(nn.Module):
    """As T5's norm does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self, x):
        x = x * x.float().pow(2).mean(-1, keepdim=True).rsqrt()
        if self.weight.dtype is torch.float16:
            x = x.to(self.weight.dtype)
        return (self.weight * x * 10).exp().log1p()


def test_cast_that_only_the_narrow_model_makes():
    model, x = CastsOnlyWhenNarrow(), torch.randn(4, 64)
    found = report(model, x, precision="fp16", fix=True)
    assert found.complete and [node.name for node in found.culprits[0].nodes] == ["exp", "log1p"]
    torch.testing.assert_close(apply_fix(model, x, found)(x), model(x), rtol=1e-2, atol=1e-2)


def test_graph_in_bf16_is_judged_at_the_limit_of_the_precision_asked_for():
    layer = nn.Sequential(nn.Linear(8, 8), Net(lambda x: x.float().tanh().to(torch.bfloat16).sin()))
    found = report(torch.fx.symbolic_trace(layer).bfloat16(), torch.randn(4, 8).bfloat16(), precision="fp16")
    assert (found.verdict, found.error.allowed) == ("pass", 8e-3)


def test_fix_for_a_model_that_has_changed_is_refused():
    model, inputs = models.build("fp16_overflow")
    found = report(model, inputs, precision="fp16", fix=True)
    assert found.fix.description == "keep model[1] in fp32" and apply_fix(model, inputs, found)
    with pytest.raises(InputError, match="has changed"):
        apply_fix(nn.Sequential(models.RMSNorm(), *model), inputs, found)


def test_fix_as_the_first_release_printed_it():
    model, inputs = models.build("fp16_overflow")
    fix = {
        "settings": {"backend": "eager", "precision": "fp16", "device": "cpu"},
        "fix": {"changes": {"fp32_nodes": ["pow_1", "mean", "add", "rsqrt"]}},
    }
    torch.testing.assert_close(apply_fix(model, inputs, fix)(*inputs), model(*inputs), rtol=0, atol=5e-3)
