"""What a hunt finds. Every fault here is planted, or is PyTorch's own in half precision."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fixtures import models
from support import Net, chain, hunt, planted, run, save


def long_chain(x, steps=30):
    for _ in range(steps):
        x = x.abs()
    return x


def test_healthy_model_passes():
    result = hunt(chain, *planted()).passed()
    assert result.report["coverage"] == {"nodes": 6, "lowered": 6, "in_pytorch": []}
    assert "PASS" in result.out and result.err == ""


def test_one_node():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(models.RMSNorm(), nn.Tanh()))
    result = hunt(model, *planted("rsqrt")).found("rsqrt")
    (node,) = result.field("nodes")[0]
    assert (node["op"], node["module"], node["shape"]) == ("aten.rsqrt.default", "1.0", [4, 1])
    assert node["source"].startswith("models.py:")
    assert result.field("error")[0]["value"] == pytest.approx(0.5)
    assert "verified complete" in result.out and "7 of 7 nodes" in result.out


def test_three_at_once():
    hunt(chain, *planted("sin", "tanh", "neg")).found("sin", "tanh", "neg")


def test_repeats_are_culprits_of_their_own_and_one_row():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
    result = hunt(model, *planted("tanh")).found("tanh", "tanh_1", "tanh_2")
    assert "and 2 more like it" in result.out and "{0,1,2}.1" in result.out


@pytest.mark.parametrize(("how", "kind"), [("scale", "wrong_value"), ("raise", "build_error")])
def test_pair_that_fails_only_together(how, kind):
    hunt(chain, *planted({"at": "tanh", "with": ["mul"], "how": how})).found(["mul", "tanh"], kind=kind)


@pytest.mark.parametrize(
    "model",
    [lambda x: x.sin() * long_chain(x).cos(), lambda x: long_chain(x.sin()).cos()],
    ids=["on parallel branches", "with a chain between"],
)
def test_pair_far_apart(model):
    hunt(model, *planted({"at": "cos", "with": ["sin"]})).found(["sin", "cos"])


def test_pair_beside_a_single_fault():
    hunt(chain, *planted("sin", {"at": "exp", "with": ["add"]})).found("sin", ["add", "exp"])


def test_fault_in_the_first_of_two_outputs():
    hunt(lambda x: (x.sin() + 1, x.cos()), *planted("sin")).found("sin")


def test_in_place_ops():
    def model(x):
        y = x.sin()
        row = y[0]
        y.mul_(2)
        row.add_(1)
        return y.relu_().cos()

    hunt(model, *planted("mul")).found("mul_")
    assert (
        hunt(lambda x: x.sin().relu_().cos(), *planted("relu")).found("relu_").field("nodes")[0][0]["op"]
        == "aten.relu.default"
    )


def test_in_place_op_is_seen_through_an_earlier_view():
    def model(x):
        y = x.sin()
        flat = y.flatten()
        y.relu_()
        return flat.cos()

    hunt(model, *planted("relu")).found("relu_")


def test_multi_output_op_is_named_without_its_getitems():
    def model(x):
        values, indices = x.sin().max(1)
        left, right = x.chunk(2, 1)
        return values + indices, left * right

    hunt(model, *planted("max", "chunk")).found("max_1", "chunk")


def test_one_wrong_element_in_a_large_tensor():
    fault = {"at": "sin", "how": "element"}
    result = hunt(lambda x: x.sin() * 2, *planted(fault), inputs=[torch.randn(1000, 1000)]).found("sin")
    assert result.report["error"]["metric"] == "element"


@pytest.mark.parametrize(("how", "metric"), [("nan", "non_finite"), ("dtype", "dtype"), ("shape", "shape")])
def test_nan_dtype_and_shape_are_exact(how, metric):
    result = hunt(chain, *planted({"at": "tanh", "how": how})).found("tanh")
    assert result.field("error")[0]["metric"] == metric


def test_fault_on_tiny_values():
    hunt(lambda x: (x * 1e-9).sin() * 2, *planted({"at": "sin", "by": 1.02})).found("sin")


def test_mask_values_do_not_hide_a_fault():
    hunt(lambda x: x.sin().masked_fill(x > 0, -1e9), *planted("sin")).found("sin")


@pytest.mark.parametrize("join", [torch.cat, torch.stack, lambda parts: torch.cat([torch.concat(parts)] * 2, 1).t()])
def test_large_part_of_an_output_does_not_hide_a_fault_in_a_small_one(join):
    hunt(lambda x: join([x * 640, x.sigmoid()]), *planted("sigmoid")).found("sigmoid")


def test_an_outlier_does_not_hide_a_fault_in_the_rest():
    x = torch.zeros(8, 8)
    x[0, 0] = 2000
    hunt(lambda x: x.cos() + x, *planted("cos"), inputs=[x]).found("cos")


def test_noise_where_terms_cancel_is_not_a_fault():
    fault = {"at": "sum", "how": "shift", "by": 1e-7}
    hunt(lambda x: (x - x.mean(1, keepdim=True)).sum(1), *planted(fault)).passed()


def masked(x):
    return x.cos() + (x.exp() > 0)


def test_masked_fault_is_latent():
    result = hunt(masked, *planted("exp"))
    assert (result.code, result.report["complete"], result.names(), result.names("latent")) == (0, True, [], [["exp"]])


def test_masked_fault_beside_a_real_one():
    assert hunt(masked, *planted("exp", "cos")).found("cos").names("latent") == [["exp"]]


def test_faults_that_matter_only_in_sum():
    faults = ({"at": op, "how": "shift", "by": 0.04} for op in ("sin", "cos"))
    result = hunt(lambda x: x.sin() + x.cos() + 10, *planted(*faults))
    assert result.report["complete"] and len(result.names()) == len(result.names("latent")) == 1


@pytest.mark.parametrize("jobs", [0, 2])
def test_node_that_is_right_in_place_is_not_blamed_beside_a_real_fault(jobs):
    result = hunt(chain, *planted("sin", {"at": "add", "at_edge": True}), "--jobs", jobs).found("sin")
    assert result.names("latent") == []


def test_rounding_that_only_adds_up_is_drift():
    result = hunt(lambda x: long_chain(x.sin(), 48).neg(), *planted({"at": "abs", "by": 1.00015}))
    assert (result.code, result.field("kind"), result.report["complete"]) == (1, ["drift"], True)
    assert {node["op"] for node in result.field("nodes")[0]} == {"aten.abs.default"}


def test_long_fp16_sum_is_not_a_fault():
    model, x = nn.Linear(16384, 64).half(), torch.randn(8, 16384).half()
    result = hunt(model, "--backend", "planted:sums_in_fp16", inputs=[x]).passed()
    assert result.report["graph"][0]["error"] > 4e-3  # what a short one is allowed
    hunt(model, *planted({"at": "linear", "by": 1.02}), inputs=[x]).found("linear")


def test_fp16_sums_add_up_over_the_layers():
    layers = [nn.Linear(*sizes, bias=False) for sizes in [(64, 4096), (4096, 64)] * 16]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    flags = ("--backend", "planted:sums_in_fp16", "--precision", "fp16", "--verdict-only")
    result = hunt(nn.Sequential(*layers), *flags, inputs=[torch.randn(8, 64)]).passed()
    assert result.report["error"]["value"] > 8e-3  # what a small graph is allowed


def test_fp16_sums_excuse_only_what_reaches_the_outputs():
    """The branches are as long as above, but add little to the result."""
    branch = nn.Sequential(nn.Linear(64, 4096), nn.Linear(4096, 64))

    def model(m, x):
        for _ in range(16):
            x = x + m.branch(x) * 0.1
        return x.neg()

    flags = (*planted({"at": "neg", "by": 1.01}), "--precision", "fp16")
    hunt(Net(model, branch=branch), *flags, inputs=[torch.randn(8, 64)]).found("neg")


def test_magnified_fp16_sums_are_drift():
    model = Net(lambda m, x: (m.layer(x) * 16).sin(), layer=nn.Linear(1024, 64))
    flags = ("--backend", "planted:sums_in_fp16", "--precision", "fp16")
    result = hunt(model, *flags, inputs=[torch.randn(8, 1024)])
    assert (result.field("kind"), result.report["complete"]) == (["drift"], True)
    assert result.report["error"]["value"] < 4e-2  # so it is not the cap that fails it


@pytest.mark.parametrize(
    ("op", "function", "shapes"),
    [
        ("matmul", torch.matmul, [(32, 9216), (9216, 32)]),
        ("addmm", torch.addmm, [(32,), (32, 9216), (9216, 32)]),
        ("einsum", lambda a, b: torch.einsum("...ij, ijk -> ...k", a, b), [(4, 8, 96, 96), (96, 96, 32)]),
        ("einsum", lambda a, b: torch.einsum("ij,kj", a, b), [(32, 9216), (32, 9216)]),
        ("conv2d", torch.conv2d, [(1, 1024, 10, 10), (16, 1024, 3, 3)]),
        ("conv2d", torch.conv2d, [(1, 3, 31, 31), (16, 3, 24, 24)]),
        ("conv_transpose2d", torch.conv_transpose2d, [(1, 1024, 8, 8), (1024, 16, 3, 3)]),
        (
            "scaled_dot_product_attention",
            nn.functional.scaled_dot_product_attention,
            [(1, 64, 16), *[(1, 9200, 16)] * 2],
        ),
    ],
)
def test_allowance_follows_the_length_of_an_fp16_sum(op, function, shapes):
    """Each of these sums takes 576 steps of up to 16 products, which explains an error of 3.6e-3."""
    flags = (*planted({"at": op, "how": "noise", "by": 0.008}), "--precision", "fp16")
    result = hunt(function, *flags, inputs=[torch.randn(shape) for shape in shapes]).passed()
    assert result.report["graph"][0]["allowed"] == pytest.approx(math.hypot(4e-3, 1.5 * 3.56e-3), rel=0.05)


def test_near_tie_is_drift_and_not_the_argmax():
    x = torch.tensor([[1.00003, 0.5, 1.0]])
    fault = {"at": "mul", "how": "noise", "by": 1e-4}
    hunt(lambda x: (x * 2).argmax(1) + 1, *planted(fault), inputs=[x]).found("mul", kind="drift")


def test_node_that_computes_a_constant():
    model = Net(lambda m, x: x @ m.weight.tanh().t(), weight=nn.Parameter(torch.randn(8, 8)))
    hunt(model, *planted("tanh")).found("tanh")


def test_complex_values_stay_inside_a_cut():
    def model(x):
        return torch.view_as_real(torch.view_as_complex(x.sin().view(4, 4, 2)).exp()).cos()

    hunt(model, *planted("view_as_real")).found(["view_as_complex", "exp", "view_as_real"])


def test_cuts_through_strided_values():
    def model(x):
        turned = x.t().sin()
        return turned.t().view(-1).cos() + x[1:].as_strided((1,), (3,), 2).tanh()

    hunt(model, *planted()).passed()
    assert hunt(model, *planted("t_1", "tanh")).found("t_1", "tanh").report["unscanned"] == []


@pytest.mark.parametrize("model", [lambda x: x.round().topk(3)[:], lambda x: (x * 2).gather(1, x.round().topk(3)[1])])
def test_exact_ties_may_come_in_any_order(model):
    hunt(model, "--backend", "planted:reversed_ties").passed()


def test_ties_after_ties():
    def model(x):
        first = x.round().topk(6).indices
        return first.gather(1, (first % 2).float().topk(3).indices) + 1

    hunt(model, "--backend", "planted:reversed_ties").passed()


def test_wrong_topk_is_not_excused_by_ties():
    hunt(lambda x: x.round().topk(3)[:], *planted("topk")).found("topk")


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_healthy_model_survives_a_cast(precision):
    hunt(encoder(), "--precision", precision, inputs=[torch.randn(2, 8, 32)]).passed()


def test_healthy_bf16_model_with_another_compilers_rounding():
    x = torch.randn(2, 8, 32).bfloat16()
    hunt(encoder().bfloat16(), *planted({"at": "linear", "how": "noise", "by": 0.008}), inputs=[x]).passed()


def test_fp16_overflow_inside_a_norm_is_one_culprit():
    model, inputs = models.build("fp16_overflow")
    hunt(model, "--precision", "fp16", inputs=inputs).found(["pow_1", "mean", "add", "rsqrt"])


@pytest.mark.parametrize("move", [lambda x: x.to(x.device), lambda x: x.cpu(), lambda x: x.to("cpu", copy=True)])
@pytest.mark.parametrize("mutates", [False, True])
def test_move_to_a_device_is_not_a_cast(move, mutates):
    def model(x):
        hidden = move(x.sin() * 900)
        if mutates:
            hidden[0].add_(1)
        return hidden.pow(2).sqrt()

    result = hunt(model, "--precision", "fp16").found(["pow_1", "sqrt"])
    assert len(result.report["notes"]) == 1  # that it is an export


@pytest.mark.parametrize("cast", [lambda x: x.float(), lambda x: x.to(x.device, torch.float32)])
@pytest.mark.parametrize("mutates", [False, True])
def test_explicit_casts_are_kept(cast, mutates):
    def model(m, x):
        hidden = m.first(x)
        if mutates:  # this sends the graph through torch's functionalisation
            hidden[0] += 1
        return m.last(m.norm(cast(hidden)).to(x.dtype))

    net = Net(model, first=nn.Linear(8, 8), norm=models.RMSNorm(), last=nn.Linear(8, 8))
    result = hunt(net, "--precision", "fp16", inputs=[torch.randn(4, 8) * 500]).passed()
    assert "wider dtype" in result.report["notes"][1]


def test_epsilon_that_vanishes_in_fp16_is_one_culprit():
    hunt(lambda x: (x.relu() + 1e-10).log(), "--precision", "fp16").found(["add", "log"])
    x = torch.randn(4, 8) * torch.arange(4)[:, None]
    hunt(lambda x: F.normalize(x), "--precision", "fp16", inputs=[x]).found(["clamp_min", "expand_as", "div"])


def test_input_that_fp16_cannot_hold_is_put_down_to_its_reader():
    hunt(lambda x: x.abs().log().sin(), "--precision", "fp16", inputs=[torch.randn(4, 8) * 1e6]).found(["abs_1", "log"])


def test_tolerances_override_the_rule():
    files = save(chain)
    run(*files, *planted({"at": "neg", "by": 1.05}), "--rtol", "0.1").passed()
    run(*files, *planted({"at": "neg", "by": 1.0001})).passed()
    run(*files, *planted({"at": "neg", "by": 1.0001}), "--rtol", "1e-6", "--atol", "0").found("neg")
    run(*files, *planted({"at": "neg", "how": "shift", "by": 0.5}), "--atol", "0.6").passed()


def test_backend_that_always_raises_blames_nobody():
    hunt(chain, "--backend", "planted:always_raises").inconclusive("this install is broken")


def test_fault_in_the_smoke_builds_own_op_is_still_a_culprit():
    hunt(lambda x: x.sigmoid() + 1, *planted({"at": "sigmoid", "how": "raise"})).found("sigmoid", kind="build_error")


def test_build_error_does_not_hide_a_wrong_value():
    result = hunt(chain, *planted({"at": "mul", "how": "raise"}, "exp"))
    assert (result.names(), result.field("kind")) == ([["mul"], ["exp"]], ["build_error", "wrong_value"])
    assert "planted build error" in result.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_tensorrt_without_a_gpu_is_never_swapped():
    hunt(chain, "--backend", "tensorrt").inconclusive("pip install torch-tensorrt", "--backend eager")


def test_registered_backend():
    hunt(nn.Sequential(nn.Linear(8, 8), nn.GELU()), "--backend", "aot_eager").passed()


def test_verdict_only_stops_at_the_verdict():
    result = hunt(chain, *planted("tanh"), "--verdict-only")
    assert "No culprit was looked for" in result.out
    assert (result.code, result.names(), result.report["stats"]["builds"]) == (1, [], 2)


def test_result_that_differs_between_runs_is_flaky():
    result = hunt(chain, *planted({"at": "tanh", "how": "sometimes"})).found("tanh")
    assert result.field("flaky") == [True] and 0.3 < result.field("failure_rate")[0] < 0.7


@pytest.mark.parametrize("every", [2, 3])
def test_result_that_differs_between_builds_is_flaky(every):
    model = Net(lambda x: F.softplus(x.sin()).erf().neg() if every == 2 else F.softplus(x.sin()).erfc().neg())
    name = "erf" if every == 2 else "erfc"
    result = hunt(model, *planted({"at": name, "builds": every})).found(name)
    assert result.field("flaky") == [True] and 0 < result.field("failure_rate")[0] < 1


class TestGraphs:
    def test_cond(self):
        def model(x):
            return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x.tanh(),)).exp()

        hunt(model, *planted("tanh", "cond")).found("tanh", "cond")

    def test_no_grad_and_autocast_regions(self):
        def model(x):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                x = x.sin().tanh()
            return x.exp()

        hunt(model, *planted("tanh"), "--start", "sin").found("tanh")

    def test_nodes_in_an_autocast_region_keep_their_names(self):
        def model(m, x):
            with torch.autocast("cpu", torch.bfloat16):
                return m.layer(x).relu_().tanh_().float()

        result = hunt(Net(model, layer=nn.Sequential(nn.Linear(8, 8))), *planted("linear", "tanh"))
        assert result.found("linear", "tanh_").field("nodes")[0][0]["module"] == "layer.0"

    def test_while_loop(self):
        def model(x):
            loop = torch._higher_order_ops.while_loop
            return loop(lambda n, y: n < 3, lambda n, y: (n + 1, y.sin()), (torch.tensor(0), x.tanh()))[1]

        hunt(model, *planted("tanh")).found("tanh")

    def test_every_view_that_cannot_be_built(self):
        result = hunt(encoder().layers[0], *planted({"at": "view", "how": "raise"}), inputs=[torch.randn(2, 8, 32)])
        views = [[node["name"]] for node in result.report["graph"] if node["op"] == "aten.view.default"]
        result.found(*views, kind="build_error")

    def test_mutated_input_is_an_output(self):
        def model(x, cache):
            cache.copy_(x.sin())
            return x.cos()

        hunt(model, *planted("sin"), inputs=[torch.randn(4, 8), torch.zeros(4, 8)]).found("sin")

    def test_mutated_buffer_is_an_output(self):
        model = Net(lambda m, x: (m.total.add_(x.sin()), x.cos())[1], unused=None)
        model.register_buffer("total", torch.ones(4, 8))
        hunt(model, *planted("sin")).found("sin")

    def test_data_dependent_shape(self):
        hunt(lambda x: x[x.sin() > 0].tanh().sum() + x, *planted("tanh")).found("tanh")

    def test_number_read_from_a_tensor(self):
        hunt(lambda x: x.cos() * (x.exp().sum().item() + 1), *planted("exp", "cos")).found("cos", "exp")

    def test_outputs_that_are_inputs_weights_and_constants(self):
        model = Net(lambda m, x: (x, m.w, 3, None, torch.ones(2), x.sin(), x), w=nn.Parameter(torch.randn(3)))
        hunt(model, *planted("sin")).found("sin")

    def test_uninitialised_memory_blames_nobody(self):
        def model(x):
            out = torch.empty(2, 4, 8)
            out[0], out[1] = x.sin(), x.cos()
            return out

        hunt(model, *planted({"at": "empty", "how": "nan"})).passed()
        hunt(model, *planted({"at": "empty", "how": "raise"})).found("empty", kind="build_error")

    def test_model_with_no_ops(self):
        hunt(lambda x: x).inconclusive("Nothing was lowered")

    @pytest.mark.parametrize(
        ("model", "word"),
        [
            (lambda x: F.dropout(x.sin()), "random"),
            (lambda x: x.sin() * torch.nan, "NaN"),
            (lambda x: x.sin() * 0, "all zeros"),
        ],
    )
    def test_useless_reference_blames_nobody(self, model, word):
        hunt(model, *planted("sin")).inconclusive(word)


class TestSamplesAndShapes:
    def samples(self, *tensors):
        for name, tensor in zip("abc", tensors, strict=False):
            torch.save(tensor, f"{name}.pt")
        return [f"{name}.pt" for name in "abc"[: len(tensors)]]

    def test_fault_that_only_the_third_sample_exposes(self):
        model, _ = save(lambda x: (x * 2).abs().sqrt())
        flags = planted({"at": "abs", "above": 50})
        files = self.samples(torch.randn(4, 8), torch.randn(4, 8), torch.randn(4, 8) * 100)
        alone = run(model, files[2], *flags).found("abs_1")
        result = run(model, *files, *flags).found("abs_1")
        assert result.field("samples") == [["c.pt"]] and "It shows with c.pt" in result.out
        assert result.report["stats"]["builds"] == alone.report["stats"]["builds"]

    def test_folder_of_samples(self, tmp_path):
        (folder := tmp_path / "samples").mkdir()
        for name in ("1.pt", "2.pt"):
            torch.save(torch.randn(4, 8), folder / name)
        for name in ("README.md", "NOTES.TXT", "Thumbs.db", "desktop.ini", "._1.pt"):
            (folder / name).write_text("notes")
        run(save(chain)[0], folder, "--json", folder / "1.pt").refused("would overwrite an input")
        assert run(save(chain)[0], folder, *planted("sin")).found("sin").field("samples") == [["1.pt", "2.pt"]]

    def dynamic(self):
        batch = torch.export.Dim("batch", max=16)
        return save(lambda x: x.sin().reshape(x.shape[0] * 2, 4).tanh() + 1, dynamic_shapes=(({0: batch},),))[0]

    @pytest.mark.parametrize("only_dynamic", [True, False])
    def test_dynamic_build(self, only_dynamic):
        files = self.samples(*(torch.randn(size, 8) for size in (1, 3, 16)))
        result = run(self.dynamic(), *files, *planted({"at": "tanh", "dynamic": only_dynamic}, log="log")).found("tanh")
        assert (result.field("needs_dynamic"), result.field("static_cut")) == ([only_dynamic], [False])
        whole = [
            line
            for line in Path("log").read_text().splitlines()
            if "sin " in line and "_of_" not in line and "tanh" in line and "add" in line
        ]
        assert len(whole) == 1

    def test_samples_of_different_sizes_make_a_module_dynamic(self):
        torch.save(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), "model.pt")
        files = self.samples(torch.randn(1, 8), torch.randn(5, 8))
        flags = planted({"at": "tanh", "dynamic": True})
        run("model.pt", *files, *flags).found("tanh")
        run("model.pt", files[0], *flags).passed()
        run("model.pt", files[0], *flags, "--profile", "input=1x8,2x8,4x8").found("tanh")

    def test_sizes_outside_the_range_are_refused(self):
        model, files = self.dynamic(), self.samples(torch.randn(17, 8), torch.randn(9, 8))
        run(model, files[0]).refused("a.pt", "<= 16", "[17, 8]")
        run(model, files[1], "--profile", "inputs_0=1x8,2x8,4x8").refused("b.pt", "9", "1 to 4")
        run(model, files[1], "--profile", "inputs0=1x8,2x8,4x8").refused("inputs_0")

    def test_cuda_graphs_need_a_gpu(self):
        hunt(chain, "--cuda-graphs", "full").inconclusive("need a CUDA GPU")


@pytest.mark.parametrize("first", ["argmax", "topk"])
def test_pair_in_a_model_whose_outputs_are_integers(first):
    def model(x):
        return (x.tanh().argmax(1) if first == "argmax" else (x + 2).topk(3).indices) * 1000 + 3

    rounding = {"at": "tanh", "by": 1 + 1e-7}
    hunt(model, *planted(rounding, {"at": "mul", "with": [first]})).found([first, "mul"])


def test_pair_that_is_wrong_from_the_second_call_beside_another_culprit():
    def model(x, y):
        g = nn.functional.gelu(y)
        return g.relu(), torch.mm(((x + g) @ g.t()).softmax(1), g)

    faults = planted({"at": "t", "with": ["gelu"], "from_call": 2, "how": "noise", "by": 0.5}, "mm")
    hunt(model, *faults, inputs=[torch.randn(4, 8), torch.randn(4, 8)]).found(["gelu", "t"], "mm")
