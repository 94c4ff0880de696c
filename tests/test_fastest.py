"""--precision auto, plans of three levels, and the comparison with plain fp16. No test depends on a real clock."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn

import planted_onnx
import trt_minimize
from support import modelopt, run, save
from trt_minimize.backends import open_backend
from trt_minimize.backends.onnx.profiler import profiling
from trt_minimize.backends.onnx.session import RuntimeSession
from trt_minimize.errors import Stopped
from trt_minimize.settings import Settings
from trt_minimize.store.tensors import TensorStore
from trt_minimize.trial.timing import Latency

AUTO = "--precision", "auto", "--metric", "cosine=0.999"
LOSS = "--reference", "float", "--metric", "cosine=0.99", "--fix"
TASK = "--task", "test_fastest:task"


class Norm(nn.Module):
    def forward(self, x):
        x = x * 3000
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))


def overflowing():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), Norm(), nn.Linear(32, 4)).eval()
    return model, [(x,) for x in torch.randn(8, 16, 16)]


def quantized(model, samples, outlier=False):
    mtq = modelopt()
    if outlier:
        model[0].weight.data[:, 0] /= 300
        samples = [(x * torch.tensor([300.0] + [1.0] * 15),) for (x,) in samples]
    return mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda model: [model(*x) for x in samples]), samples


def harmless_int8():
    return quantized(*overflowing())


def lossy_int8():
    return quantized(*overflowing(), outlier=True)


def lossy_int8_that_fits_fp16():
    model, samples = overflowing()
    model[1] = nn.Tanh()
    return quantized(model, samples, outlier=True)


def task(model, x):
    return model(x)


@pytest.fixture
def clock(monkeypatch):
    """Plants the latencies of the builds, in the order in which they are timed."""

    def plant(*times, spread=0.01):
        latencies = [Latency(ms, spread) for ms in times]
        monkeypatch.setattr("trt_minimize.hunt.precisions.time_builds", lambda *_, **__: latencies)

    return plant


def chosen(result):
    return [each["precisions"] for each in result.report["candidates"] if each["chosen"]]


def test_fastest_that_holds_is_chosen_and_can_be_applied(clock):
    clock(3.0, 1.0, 2.0)
    result = run("test_fastest:overflowing", *AUTO, "--html", "page.html", "--markdown", "summary.md").passed()
    fp32, fp16, bf16 = result.report["candidates"]
    assert chosen(result) == [["fp16", "fp32"]] and fp16["plan"] == "keep model[1] in fp32" and not bf16["plan"]
    assert fp16["error_held_out"]["value"] < 0.001 and 2 * fp16["size_bytes"] == fp32["size_bytes"] == 4 * 676
    assert 'class="chosen"' in Path("page.html").read_text() and "fp16 + fp32" in Path("summary.md").read_text()
    model, samples = overflowing()
    got, expected = trt_minimize.apply_fix(model, samples[0], "report.json")(*samples[3]), model(*samples[3])
    assert 0 < (got - expected).norm() / expected.norm() < 0.01


class Vanishing(nn.Module):
    def forward(self, x):
        return ((x.tanh() * 1e-5).square() * 1e5 * 1e5).sin()


def vanishing():
    torch.manual_seed(0)
    return Vanishing().eval(), [(x,) for x in torch.randn(4, 16, 16)]


def test_plan_is_the_one_that_its_precision_gets_alone(clock):
    alone = run("test_fastest:vanishing", "--precision", "fp16", *AUTO[2:], "--fix").report
    clock(3.0, 1.0, 2.0)
    among_others = run("test_fastest:vanishing", *AUTO).passed().report
    assert among_others["fix"]["changes"]["fp32_nodes"] == alone["fix"]["changes"]["fp32_nodes"] != []


@pytest.mark.slow
def test_simpler_plan_wins_a_tie_and_is_saved(clock):
    clock(3.0, 1.0, 1.05, spread=0.1)
    result = run("test_fastest:overflowing", *AUTO, "--save-fix", "out.pt2").passed()
    assert chosen(result) == [["bf16"]] and result.report["fix"]["saved"]
    assert torch.bfloat16 in {x.dtype for x in torch.export.load("out.pt2").state_dict.values()}


def test_wide_spread_does_not_make_a_slow_build_the_fastest(clock):
    clock(5.0, 1.0, 2.0, spread=14.0)
    assert chosen(run("test_fastest:harmless", *AUTO).passed()) == [["fp16"]]


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_exported_program_gets_its_table_and_its_file(clock, backend):
    clock(3.0, 1.0, 2.0)
    model, x = harmless()
    saved = "out.pt2" if backend == "eager" else "out.onnx"
    result = run(*save(model, x), *AUTO, "--backend", backend, "--save-fix", saved).passed()
    fp32, fp16, _ = result.report["candidates"]
    assert chosen(result) == [["fp16"]] and (fp32["size_bytes"], fp16["size_bytes"]) == (4 * 72, 2 * 72)
    assert result.report["finished"] and Path(saved).exists()


def test_only_the_build_is_timed_where_a_graph_is_cast(monkeypatch):
    def planted_clock(calls):
        with torch.profiler.profile() as profile:
            calls()
        return float(sum(event.cpu_parent is None for event in profile.events()))  # a millisecond for each op

    monkeypatch.setattr("trt_minimize.trial.timing._on_cpu", planted_clock)
    result = run(*save(*harmless()), *AUTO).passed()
    assert len({each["latency_ms"] for each in result.report["candidates"]}) == 1


def stopped(*_, **__):
    raise Stopped("Stopped by a planted limit.")


def test_hunt_that_is_stopped_lists_the_precisions_that_were_judged(monkeypatch):
    monkeypatch.setattr("trt_minimize.hunt.precisions.time_builds", stopped)
    result = run("test_fastest:overflowing", *AUTO)
    assert [each["plan"] for each in result.report["candidates"]] == ["", "keep model[1] in fp32", ""]
    assert result.code == 3 and not chosen(result) and "No precision was chosen" in result.out


@pytest.mark.parametrize("flags", [(), AUTO], ids=["plain", "auto"])
def test_pass_that_is_stopped_before_its_file_is_saved_does_not_exit_0(monkeypatch, flags):
    monkeypatch.setattr("trt_minimize.hunt.pipeline.save_as_asked", stopped)
    result = run("test_fastest:harmless", *flags, "--save-fix", "out.pt2")
    assert result.code == 3 and "out.pt2 was not written" in result.out


def test_precision_that_misses_is_listed_with_its_reason_and_real_times_are_given():
    result = run(
        "test_fastest:overflowing", *TASK, *AUTO, "--backend", "onnxruntime", "--option", "dynamo=False"
    ).passed()
    fp32, _, bf16 = result.report["candidates"]
    assert fp32["latency_ms"] > 0 and fp32["latency_spread_ms"] >= 0 and "tell nothing about TensorRT" in result.out
    assert not bf16["holds"] and "cannot be built" in bf16["reason"]  # on the CPU it has no product in bf16


@pytest.mark.slow
def test_it_fails_if_no_precision_holds(monkeypatch):
    planted_onnx.plant([{"op": "Gemm", "how": "raise"}], monkeypatch.setattr)
    monkeypatch.setattr("trt_minimize.fix._candidates", lambda _: None)
    result = run("test_fastest:overflowing", *AUTO, "--backend", "onnxruntime", "--option", "dynamo=False")
    assert result.code == 1 and "No precision meets the metric" in result.out and result.report["culprits"]
    assert all("cannot be built" in each["reason"] for each in result.report["candidates"])


def test_it_needs_a_metric():
    run("test_fastest:overflowing", "--precision", "auto").refused("--metric")


@pytest.mark.slow
def test_quantized_model_is_also_tried_without_its_quantizers(clock):
    clock(5.0, 1.0, 4.0, 3.0, 2.0)
    result = run("test_fastest:harmless_int8", *AUTO).passed()
    assert [each["precisions"][0] for each in result.report["candidates"]] == ["fp32", "fp16", "bf16", "int8", "int8"]
    assert [each["size_bytes"] for each in result.report["candidates"]] == [
        2704,
        1352,
        1352,
        640 + 4 * 36,
        640 + 2 * 36,
    ]
    assert result.report["fix"]["changes"]["unquantized"] and "mtq.disable_quantizer" in result.report["fix"]["recipe"]
    model, samples = harmless_int8()
    got = trt_minimize.apply_fix(model, samples[0], "report.json")(*samples[0])
    torch.testing.assert_close(got, overflowing()[0](*samples[0]), rtol=0.004, atol=0.004)


@pytest.mark.parametrize("way", [(), TASK], ids=["graph", "task"])
@pytest.mark.parametrize(
    ("model", "modules", "plan"),
    [("harmless_int8", {"1"}, "keep model[1] in fp32"), ("lossy_int8", {"0", "1"}, "unquantized")],
)
def test_overflow_in_fp16_is_not_blamed_on_the_quantizers(way, model, modules, plan):
    result = run(f"test_fastest:{model}", *way, *LOSS, "--precision", "fp16")
    assert {node["module"][0] for each in result.report["culprits"] for node in each["nodes"]} == modules
    assert (
        result.report["complete"] and result.report["fix"]["verified"] and plan in result.report["fix"]["description"]
    )


@pytest.mark.parametrize(("half", "is_recommended"), [(1.0, True), (2.005, True), (3.0, False)])
def test_quantized_fix_is_compared_with_plain_fp16(clock, half, is_recommended):
    clock(2.0, half, 1.5)
    result = run("test_fastest:lossy_int8_that_fits_fp16", *LOSS)
    assert (result.report["fix"]["latency_ms"], result.report["fix"]["unfixed_latency_ms"]) == (2.0, 1.5)
    assert result.code == 1 and ("Recommended: plain fp16" in result.out) == is_recommended


def harmless():
    return nn.Sequential(nn.Linear(8, 8), nn.Softsign(), nn.Tanh()), torch.randn(4, 8)


def test_each_precision_is_exported_once_and_none_that_holds_is_recorded(monkeypatch):
    exported, stored, export, put = [], set(), torch.onnx.export, TensorStore.put

    def exporting(model, *args, **kwargs):
        exported.append(str(model))
        return export(model, *args, **kwargs)

    def storing(store, name, *args, **kwargs):
        stored.add(name)
        put(store, name, *args, **kwargs)

    monkeypatch.setattr(torch.onnx, "export", exporting)
    monkeypatch.setattr(TensorStore, "put", storing)
    run("test_fastest:harmless", *AUTO, "--backend", "onnxruntime", "--save-fix", "fastest.onnx").passed()
    assert sum("Softsign" in each for each in exported) == 3 and "tanh" in stored and "linear" not in stored


CALLED_IN = []


def noting_task(model, x):
    CALLED_IN.append(next(model.parameters()).dtype)
    return model(x)


@pytest.mark.parametrize(
    ("flags", "overlaps"), [((), True), (("--max-memory", "8G"), False), (("--backend", "aot_eager"), False)]
)
def test_builds_overlap_unless_memory_is_capped_or_the_builder_may_time_kernels(clock, flags, overlaps):
    clock(3.0, 1.0, 2.0)
    CALLED_IN.clear()
    result = run("test_fastest:harmless", *AUTO, "--task", "test_fastest:noting_task", *flags).passed()
    # The reference of bf16 runs in fp32, either before the build in fp16 is called or after it.
    between = CALLED_IN[CALLED_IN.index(torch.float16) : CALLED_IN.index(torch.bfloat16)]
    assert (torch.float32 not in between) == overlaps and chosen(result) == [["fp16"]]


@pytest.mark.parametrize("seed", range(4))
def test_noise_of_a_busy_host_does_not_make_a_tie(monkeypatch, seed):
    noise, planted_ms = random.Random(seed), {torch.float32: 15, torch.float16: 13, torch.bfloat16: 10}

    def planted_clock(calls):
        CALLED_IN.clear()
        calls()
        return sum(map(planted_ms.get, CALLED_IN)) * (1.5 if noise.random() < 0.3 else 1)

    monkeypatch.setattr("trt_minimize.trial.timing._on_cpu", planted_clock)
    assert chosen(run("test_fastest:harmless", *AUTO, "--task", "test_fastest:noting_task").passed()) == [["bf16"]]


@pytest.mark.slow
def test_precisions_that_are_built_side_by_side_get_the_same_plans():
    def plans(jobs):
        report = run("test_fastest:overflowing", *AUTO, "--jobs", jobs).passed().report
        return [(each["precisions"], each["plan"], each["error_held_out"]["value"]) for each in report["candidates"]]

    assert plans("2") == plans("0")


def test_parts_of_a_task_are_timed_as_they_were_exported(monkeypatch):
    exported, export = [], torch.onnx.export
    monkeypatch.setattr(
        torch.onnx, "export", lambda model, *a, **k: exported.append(str(model)) or export(model, *a, **k)
    )
    result = run("test_fastest:harmless", *AUTO, *TASK, "--backend", "onnxruntime").passed()
    timed = [each for each in result.report["candidates"] if each["latency_ms"]]
    assert len(timed) >= 2 and sum("Softsign" in each for each in exported) <= 3


class Cancelling(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(weights))

    def forward(self, x):
        return x + 500 - 500


class Branches(nn.Module):
    """Each loses as much in fp16, and it is enough to keep either in fp32."""

    def __init__(self):
        super().__init__()
        self.light, self.heavy = Cancelling(1), Cancelling(100)

    def forward(self, x):
        return torch.cat([self.light(x), self.heavy(-x)])


def branches():
    return Branches().eval(), [(x,) for x in torch.randn(4, 64, 64)]


@pytest.mark.parametrize(
    ("planted_times", "kept"), [([], "light"), ([(["node_add"], 5.0), (["node_add_1", "node_sub_1"], 1.0)], "heavy")]
)
def test_module_is_weighed_by_its_time_where_a_profiler_tells_it(monkeypatch, planted_times, kept):
    monkeypatch.setattr(RuntimeSession, "layer_times", lambda *_: planted_times)
    flags = "--backend", "onnxruntime", "--precision", "fp16", "--metric", "cosine=0.998", "--fix"
    result = run("test_fastest:branches", *TASK, *flags)
    assert result.report["fix"]["changes"]["fp32_modules"] == [kept], result.out


@pytest.mark.onnx_tensorrt
def test_profiler_of_tensorrt_gives_the_time_of_modules():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)).eval().cuda()
    build = open_backend(Settings(backend="onnx-tensorrt", device="cuda")).just_in_time(model.forward)
    with torch.no_grad(), profiling() as times:
        build.run(torch.randn(4, 8, 64, 64, device="cuda"))
    assert times.get(model[0]) and times.get(model[2]), times
