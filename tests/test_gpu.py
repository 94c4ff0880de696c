"""Real TensorRT, real faults. Only `custom_ops.stale` is planted."""

import importlib
import subprocess
import time
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import custom_ops
from fixtures import models
from support import COMMAND, ENVIRONMENT, Net, chain, process, read, run_script, save
from trt_minimize import apply_fix, assert_matches
from trt_minimize.backends.cuda_graphs import Replayed

JOBS = ("--jobs", 2)


def series():
    names = ("torch-tensorrt", "torch-tensorrt-rtx")
    found = (each.version for each in metadata.distributions() if each.name.replace("_", "-") in names)
    return tuple(map(int, next(found).split(".")[:2]))


def traced_resnet():
    model, inputs = models.build("resnet18_uneven_pool")
    torch.save(torch.fx.symbolic_trace(model), "model.pt")
    torch.save(inputs, "inputs.pt")
    return "model.pt", "inputs.pt"


@pytest.mark.tensorrt
@pytest.mark.parametrize(("flags", "runtime"), [((), "python"), (("--experimental-rt",), "c++")])
def test_traced_resnet(flags, runtime):
    result = process(*traced_resnet(), *flags)
    if "this install has none" in result.out:
        pytest.skip("this install has no C++ runtime")
    result.found("adaptive_avg_pool2d")
    assert result.report["coverage"]["lowered"] == result.report["coverage"]["nodes"]
    has_cpp = importlib.import_module("torch_tensorrt").ENABLED_FEATURES.torch_tensorrt_runtime
    automatic = "c++" if has_cpp else "python"
    assert result.report["environment"]["runtime"] == (runtime if series() < (2, 13) else automatic)


UPSTREAM_SCRIPT = """
import torch
from trt_minimize import TensorRTMinimizer, TensorRTMinizerSetting

def compare(a, b, names):
    pairs = zip(a, b) if isinstance(a, tuple) else [(a, b)]
    score = max(float((x - y).norm() / x.norm()) for x, y in pairs)
    return score, score < 1e-2

module = torch.load("model.pt", weights_only=False).cuda()
inputs = [x.cuda() for x in torch.load("inputs.pt")]
settings = TensorRTMinizerSetting(use_experimental_rt={cpp})
settings.traverse_method = "{method}"
culprits = TensorRTMinimizer(module, inputs, compare, settings).minimize()
assert all(node.graph is module.graph for node in culprits)
print(sorted(node.name for node in culprits))
"""


@pytest.mark.tensorrt
@pytest.mark.parametrize(("cpp", "method"), [(False, "binary"), (True, "auto")])
def test_script_in_upstreams_style(cpp, method):
    traced_resnet()
    Path("script.py").write_text(UPSTREAM_SCRIPT.format(cpp=cpp, method=method))
    done = run_script("script.py", env=ENVIRONMENT)
    if "this install has none" in done.stderr:
        pytest.skip("this install has no C++ runtime")
    assert (done.stdout, done.stderr) == ("['adaptive_avg_pool2d']\n", "")


@pytest.mark.tensorrt
def test_killed_worker_leaves_the_report_unchanged():
    files = [*map(str, models.save("uneven_pool", Path())), "--jobs", "2", "--import", "count_compiles"]
    calm = process(*files).found("adaptive_avg_pool2d").report
    Path("compiles.log").write_text("")
    with subprocess.Popen([*COMMAND, *files, "--json", "killed.json"], env=ENVIRONMENT) as hunt:
        while "conv2d" not in Path("compiles.log").read_text() and hunt.poll() is None:
            time.sleep(0.02)
        for worker in [worker for server in psutil.Process(hunt.pid).children() for worker in server.children()]:
            worker.kill()
    killed = read("killed.json")
    assert killed["stats"]["builds"] > calm["stats"]["builds"]
    for report in (calm, killed):  # a new build may pick other kernels, which round differently
        del report["stats"], report["graph"]
        for error in (report["error"], report["culprits"][0]["error"]):
            error.update({key: round(value, 2) for key, value in error.items() if isinstance(value, float)})
    assert killed == calm


@pytest.mark.tensorrt
def test_dynamic_batch_takes_one_whole_build():
    model, inputs = models.build("resnet18_uneven_pool")
    save(model, *inputs, dynamic_shapes=[{0: torch.export.Dim("batch", max=8)}])
    samples = [f"{size}.pt" for size in (1, 3, 8)]
    for name in samples:
        torch.save(torch.randn(int(name[0]), 3, 224, 224), name)
    result = process("model.pt2", *samples, *JOBS, "--import", "count_compiles", "--repro", "out")
    result.found("adaptive_avg_pool2d")
    assert (result.field("samples"), result.field("static_cut")) == ([samples], [False])
    assert result.field("repro")[0]["verified"]
    builds = [line.split() for line in Path("compiles.log").read_text().splitlines()]
    whole = [ops for ops in builds if ops.count("aten.conv2d.default") == 20 and ops[-1] == "aten.linear.default"]
    whole = [ops for ops in whole if ops.count("aten.adaptive_avg_pool2d.default") == 2]
    assert len(whole) == 1


@pytest.mark.tensorrt
@pytest.mark.parametrize("mode", ["full", "piecewise"])
def test_healthy_model_under_cuda_graphs(mode):
    """The custom op stays in PyTorch, so there are two engines and the modes differ."""
    model = Net(lambda m, x: m.last(custom_ops.double(m.first(x).relu())), first=nn.Linear(8, 8), last=nn.Linear(8, 4))
    result = process(*save(model), *JOBS, "--import", "custom_ops", "--cuda-graphs", mode).passed()
    assert result.report["coverage"] == {"nodes": 4, "lowered": 3, "in_pytorch": ["double"]}


@pytest.mark.gpu
def test_nodes_that_break_a_cuda_graph():
    files = save(lambda x: custom_ops.stale(x.sin()).cos() + x.tanh() * x.sum().item())
    flags = ("--backend", "eager", "--import", "custom_ops", "--cuda-graphs", "full", "--fix", "--repro", "out")
    result = process(*files, *JOBS, *flags)
    assert result.names() == [["stale"], ["item"]], result.out
    assert (result.field("kind"), result.field("stage")) == (["wrong_value", "build_error"], ["cuda_graph"] * 2)
    assert result.report["complete"] and result.report["fix"]["verified"]
    assert [repro["verified"] for repro in result.field("repro")] == [True, True]


@pytest.mark.gpu
def test_data_dependent_shape_cannot_be_captured():
    files = save(lambda x: (x.sin() > 0).nonzero().sum() + x.cos())
    result = process(*files, *JOBS, "--backend", "eager", "--cuda-graphs", "full").found("nonzero", kind="build_error")
    assert result.field("stage") == ["cuda_graph"]


@pytest.mark.gpu
def test_callers_tf32_setting_is_left_alone():
    torch.set_float32_matmul_precision("high")
    try:
        assert_matches(nn.Sequential(nn.Conv1d(8, 8, 1), nn.Linear(64, 64)), torch.randn(4, 8, 64), backend="eager")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_runner_captures_once_for_each_signature():
    calls = []

    def function(inputs, scale):
        calls.append(scale)
        return {"sum": (inputs["a"] + inputs["b"][0]) * scale}

    replayed, results = Replayed(function), []
    for size, scale in [(4, 2), (4, 2), (64, 2), (2, 2), (4, 3), (4, 2), (64, 2)]:
        a, b = torch.randn(2, size, device="cuda")
        results.append((replayed({"a": a, "b": [b]}, scale=scale)["sum"], (a + b) * scale))
    assert all(torch.equal(got, expected) for got, expected in results)
    assert len(calls) == 4 * 3  # two warm-up runs and one capture each


@pytest.mark.tensorrt
def test_bert_is_explained_fixed_and_reproduced():
    if series() != (2, 11):
        pytest.skip("later versions do not have this fault")
    result = process(*models.save("bert_padded", Path()), "--explain", "--fix", "--repro", "out")
    result.found(*(f"scaled_dot_product_attention{f'_{layer}' if layer else ''}" for layer in range(12)))
    assert set(result.field("lowering_pass")) == {"force_causal_efficient_attention"}
    assert result.report["fix"]["verified"] and result.report["fix"]["lowered_share"] == 1
    repro = result.field("repro")[0]
    assert repro["verified"] and repro["size_bytes"] < 100_000
    assert "gone when `attn_mask`" in Path(repro["folder"], "REPORT.md").read_text()


@pytest.mark.tensorrt
def test_reproducer_shows_tensorrts_own_message():
    if series() != (2, 11):
        pytest.skip("later versions do not have this fault")
    model = Net(lambda x, y: torch.where((x > 0) * (y < 0), x, y))
    result = process(*save(model, torch.randn(4, 8), torch.randn(4, 8)), *JOBS, "--repro", "out")
    text = Path(result.found("mul", kind="build_error").field("repro")[0]["folder"], "REPORT.md").read_text()
    assert text.count("TensorRT: ") == 1 and "FAULT: RuntimeError: TensorRT: " in text


@pytest.mark.tensorrt
def test_fix_under_autocast_is_a_stock_option():
    model, inputs = models.build("fp16_overflow")
    flags = ("--option=enable_autocast=true", "--option=autocast_low_precision_type=fp16", "--fix")
    fix = process(*save(model, *inputs), *JOBS, *flags).report["fix"]
    assert fix["verified"] and "autocast_excluded_nodes=['1$']" in fix["recipe"], fix


@pytest.mark.tensorrt
def test_long_fp16_sums_are_healthy():
    model = nn.Sequential(nn.Linear(512, 28672), nn.GELU(), nn.Linear(28672, 4096)).half()
    process(*save(model, torch.randn(256, 512).half()), *JOBS).passed()


@pytest.mark.tensorrt
def test_node_that_is_right_in_place_is_not_blamed():
    """Cut out, this `fill` loses its shape on Torch-TensorRT 2.11."""

    def model(x):
        mask = x.new_zeros(14, 14)
        mask[2:7, 2:7] = 3
        return nn.functional.adaptive_avg_pool2d(x + mask, 10)

    result = process(*save(model, torch.randn(2, 3, 14, 14)), *JOBS).found("adaptive_avg_pool2d")
    assert result.names("latent") == []


@pytest.mark.tensorrt
def test_pasted_fix_runs():
    result = process(*models.save("uneven_pool", Path()), *JOBS, "--explain", "--fix").found("adaptive_avg_pool2d")
    assert result.field("stage") == ["engine"]
    check = """
import torch
x, = torch.load("uneven_pool.inputs.pt")
torch.testing.assert_close(fixed(x).cpu(), torch.export.load("uneven_pool.pt2").module()(x), rtol=1e-2, atol=1e-3)
"""
    Path("script.py").write_text(result.report["fix"]["code"] + check)
    done = run_script("script.py", env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr


@pytest.mark.tensorrt
def test_unknown_option_is_refused():
    process(*save(torch.tanh), *JOBS, "--option", "disable_tf33=True").refused("disable_tf32")


@pytest.mark.tensorrt
def test_one_op_can_be_left_to_pytorch():
    flags = ("--option", "torch_executed_ops=torch.ops.aten.tanh.default")
    assert process(*save(chain), *JOBS, *flags).passed().report["coverage"]["in_pytorch"] == ["tanh"]


@pytest.mark.tensorrt
def test_autocast_leaves_out_the_modules_that_it_is_told_to():
    """The first layer's outputs overflow fp16, and the second scales them back."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].weight.data *= 1e6
    model[1].weight.data *= 1e-6
    files, autocast = save(model), ("--option=enable_autocast=true", "--option=autocast_low_precision_type=fp16")
    process(*files, *JOBS, *autocast, "--option=autocast_excluded_nodes=[01]$").passed()
    assert process(*files, *JOBS, *autocast).names()[0] == ["linear"]


@pytest.mark.tensorrt
def test_nothing_lowered_is_inconclusive():
    process(*save(torch.tanh), *JOBS, "--option", "min_block_size=5").inconclusive("Nothing was lowered")


@pytest.mark.tensorrt
def test_doctor():
    done = subprocess.run([*COMMAND, "doctor"], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout


@pytest.mark.tensorrt
def test_node_that_changes_a_dtype_inside_the_network_is_named():
    """A real fault of Torch-TensorRT 2.11: a cumsum of integers gives floats, which the embedding refuses."""
    model = Net(lambda self, mask: self.table((mask.cumsum(1) * mask - 1) + 2), table=nn.Embedding(16, 8))
    result = process(*save(model, torch.ones(2, 6, dtype=torch.long)), "--jobs", 1)
    if result.code == 0:
        pytest.skip("this version has repaired it")
    (departure,) = result.field("departure")
    assert (departure["node"], departure["got"], departure["rejected_by"]) == ("cumsum", "float32", "embedding")


@pytest.mark.tensorrt
def test_sweep_runs_a_dynamic_engine_over_its_range():
    model, rows = nn.Sequential(nn.Linear(8, 8), nn.Softmax(0)), torch.export.Dim("rows", min=1, max=70)
    files = save(model, torch.randn(4, 8), dynamic_shapes=[{0: rows}])
    (sizes,) = process(*files, "--sweep", "--jobs", 1).passed().report["sizes"]
    assert {1, 33, 70} <= set(sizes["tried"])


class Anchored(nn.Module):
    """Its list stays on the CPU when it moves to the GPU, and the branch keeps it from being exported."""

    def __init__(self):
        super().__init__()
        self.anchors = [torch.arange(8.0)]

    def forward(self, x):
        x = x.sin() + self.anchors[0].clamp(max=5).to(x.device)
        return x.cos() if x.sum().item() > -1e9 else x


def anchored():
    return Anchored(), torch.randn(4, 8)


@pytest.mark.tensorrt
def test_tensor_that_stays_on_the_cpu():
    result = process("test_gpu:anchored", *JOBS, "--fix")
    if result.report["environment"]["runtime"] == "python":  # it moves the tensor itself
        assert result.code == 0, result.out
        return
    assert result.found([], kind="build_error").field("stage") == ["device"] and "anchors_0" in result.out
    model, x = anchored()
    torch.testing.assert_close(apply_fix(model, None, result.report)(x.cuda()).cpu(), model(x), atol=1e-4, rtol=0)
