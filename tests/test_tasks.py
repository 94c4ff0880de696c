"""`--task`, streams of samples, labels, and fixes that must hold on held-out samples. The faults are planted."""

import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import task_cases as cases
from support import TESTS, cli, modelopt, planted, process, run
from trt_minimize import InputError, TensorRTMinimizer, TensorRTMinimizerSetting, apply_fix
from trt_minimize.errors import Stopped
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search import module_tree
from trt_minimize.search.planner import Planner

FP16, SPELL = ("--precision", "fp16"), ("task_cases:speller", "--task", "task_cases:spell")


def report(model, inputs, **chosen):
    chosen = TensorRTMinimizerSetting(**{"backend": "eager", "device": "cpu"} | chosen)
    return TensorRTMinimizer(model, inputs, settings=chosen).report()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@torch.no_grad()
def test_part_outside_forward_is_named_and_each_form_of_its_fix_gives_the_tokens(backend):
    result = run(*SPELL, *FP16, "--fix", "--backend", backend).found("encoder.1")
    assert "of 24 sequences changed" in result.out and "parts at index [" in result.out
    fix = result.report["fix"]
    assert (fix["samples_searched"], fix["samples_held_out"], fix["error_held_out"]["value"]) == (9, 3, 0)
    assert result.report["parts"] == ["encoder", ""] and result.field("nodes")[0][0]["source"]

    model, new = cases.speller(4, seed=2)
    exec(fix["recipe"], pasted := {"model": copy.deepcopy(model)})
    exec(fix["code"], applied := {"model": model})
    assert pasted["model"].head.weight.dtype is applied["fixed"].head.weight.dtype is torch.float16
    for x in new:
        assert torch.equal(cases.spell(pasted["model"], x), cases.spell(model, x))
        assert torch.equal(cases.spell(applied["fixed"], x), cases.spell(model, x))


@pytest.mark.slow
def test_bias_that_only_the_task_shows_is_blamed_and_a_harmless_fault_is_not():
    flags = planted({"at": "silu", "how": "shift", "by": 0.002}, {"at": "tanh", "by": 1.0005})
    assert run("task_cases:stepper", *flags, "--rtol", 0.012).code == 0
    result = run(
        "task_cases:stepper", "--task", "task_cases:iterate", *flags, "--metric", "cosine=0.999995", "--jobs", 1
    )
    assert result.found("silu").names("latent") == [["tanh"]]


def test_healthy_task_passes_and_a_build_that_raises_does_not():
    run("task_cases:stepper", "--task", "task_cases:iterate", *planted()).passed()
    flags = planted({"at": "tanh", "how": "raise"})
    run("task_cases:stepper", "--task", "task_cases:iterate", *flags).found("tanh", kind="build_error")


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["accuracy=0.01", "task_cases:wrong_share=0.01"])
def test_labels_of_a_data_loader_and_the_saved_fix(metric):
    saving = ["--save-fix", "fixed.pt2"] if metric.startswith("accuracy") else []
    result = run("task_cases:classifier", *FP16, "--labels", 1, "--metric", metric, *saving)
    assert {node["module"] for node in result.found(["pow_1", "mean", "rsqrt"]).field("nodes")[0]} == {"1"}
    assert len(result.report["samples"]) == 16
    if saving:
        assert "against the reference's 100.00%" in result.out and "4 samples held out" in result.out
        (model, _), x = cases.classifier(), torch.randn(8, 8)
        assert torch.equal(torch.export.load("fixed.pt2").module()(x), apply_fix(model, None, "report.json")(x))


@pytest.mark.slow
def test_plan_that_misses_on_the_held_out_samples_is_not_the_fix():
    """Only the fourth sample overflows in the model's own code, which no module can keep in fp32."""

    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + (x * x).sqrt()[:, :1]

    samples = [torch.randn(2, 8) for _ in range(8)]
    samples[3][:, 0] = 300
    model = Model(nn.Linear(8, 8), cases.Norm()).eval()
    model[0].weight.data *= 900
    found = report(model, iter(samples), task=lambda model, x: model(x), precision="fp16", fix=True)
    assert (found.verdict, found.fix.verified) == ("fail", True) and found.fix.changes.pytorch_sites
    assert found.fix.held_out_tries > 1 and found.fix.error_held_out.value < 8e-3


def test_folder_of_samples_is_split_for_a_fix_and_a_state_carries_over():
    Path("samples").mkdir()
    for number in range(8):
        torch.save(torch.randn(2, 8), f"samples/{number}.pt")
    assert report(cases.Speller().encoder.eval(), "samples", precision="fp16", fix=True).fix.samples_held_out == 2

    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 8))

        def forward(self, x):
            return self.total.add_(x.abs()) * 1

    assert report(Summing(), "samples", precision="fp16", fix=True).verdict == "pass"
    assert report(Summing(), "samples", holdout=0.25).verdict == "pass"


def test_stopped_hunt_shows_its_ranking_and_its_best_fix(monkeypatch):
    def stop_at_the_second(planner, plan):
        if planner.tried:
            raise Stopped("Stopped at the time limit of 1 s.")
        return meets(planner, plan)

    meets = Planner._meets
    monkeypatch.setattr(Planner, "_meets", stop_at_the_second)
    result = run(*SPELL, *FP16)
    assert (result.code, result.report["finished"], result.names("suspects")[0]) == (1, False, ["encoder.1"])
    assert "best fix so far, which is NOT verified" in result.out and "No culprit was found" not in result.out


@pytest.mark.slow
def test_quantized_layers_are_ranked_on_labels():
    mtq = modelopt()
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 8)).eval(), torch.randn(256, 16)
    model[0].bias.data[0], model[1].weight.data[:, 0] = 500, 0  # an outlier that nothing reads
    samples = [{"input": each, "y": model(each).argmax(-1)} for each in x.split(16)]
    mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda model: model(x))
    found = report(model, samples, reference="float", labels="y", metrics={"accuracy": 0.1}, fix=True)
    assert found.fix.verified and "'1.input_quantizer'" in found.fix.recipe and "'0." not in found.fix.recipe

    task = {"task": lambda model, input: model(input)}
    found = report(model, samples, reference="float", labels="y", metrics={"accuracy": 0.1}, fix=True, **task)
    assert (found.fix.verified, found.fix.changes.unquantized_modules) == (True, ["1"])
    assert "'1.input_quantizer'" in found.fix.recipe


@pytest.mark.slow
def test_task_in_a_suite_that_returns_text():
    Path("ci").mkdir()
    Path("ci/words.py").write_text(
        "import task_cases\ndef say(model, x): return str(task_cases.spell(model, x).tolist())"
    )
    hunt = 'model = "task_cases:speller"\ntask = "words.py:say"\nbackend = "eager"\ndevice = "cpu"\nprecision = "fp16"'
    Path("ci/hunts.toml").write_text(f"[[hunt]]\n{hunt}")
    result = cli("suite", "ci/hunts.toml", "--jobs", 0)
    assert result.code == 1 and "of 12 sequences changed" in result.out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--metric", "accuracy=0.01"], "needs labels"),
        (["--labels", "label"], "--labels label is not in sample 1"),
        (["--holdout", "1"], "less than 1"),
        (["--task", "spell"], "names no function"),
        ([], "name that part with --labels"),
    ],
)
def test_bad_flags(flags, words):
    run("task_cases:classifier", *flags).refused(words)


def test_task_that_is_of_no_use():
    for task, words in ((lambda model, x: x, "never calls the model"), (lambda model, x: model(x)[9], "IndexError")):
        with pytest.raises(InputError, match=words):
            report(*cases.stepper(), task=task)


def test_fp32_value_near_the_end_of_fp16_is_not_cast_back():
    model, x = nn.Sequential(nn.Linear(32, 64), cases.Norm(), nn.Linear(64, 8)).eval(), torch.randn(4, 32)
    model[0].weight.data *= 300
    fixed = apply_fix(model, x, report(model, x, precision="fp16", fix=True))
    assert all((fixed(new) - model(new)).norm() < 8e-3 * model(new).norm() for new in 2 * torch.randn(20, 4, 32))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sets(st.tuples(st.integers(0, 11), st.integers(0, 3)), min_size=1, max_size=3))
def test_plan_is_the_overflowing_modules(faults):
    paths = ["", *(path for i in range(12) for path in (f"{i}", *(f"{i}.{j}" for j in range(4))))]
    gross = {f"{i}.{j}" for i, j in faults}

    def within(path, outer):
        return path == outer or module_tree.is_inside(path, outer)

    def simulate(plan):
        holds = all(any(within(each, path) for path in plan) for each in gross)
        return Outcome(Status.MATCH if holds else Status.MISMATCH)

    tree = module_tree.ModuleTree(paths)
    errors = dict(tree.measure(lambda path: 1 if any(within(each, path) for each in gross) else 1e-3, 8))
    assert set(Planner(tree.ladder(errors, tree.sizes), simulate, 4, most_pruned=8).plans()[0]) == gross


@pytest.mark.tensorrt
def test_task_on_tensorrt():
    result = process(f"{TESTS}/task_cases.py:speller", "--task", "task_cases:spell", *FP16, "--fix", "--jobs", 1)
    assert result.found("encoder.1").report["fix"]["verified"]
