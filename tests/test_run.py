"""`trt-minimize run`, `capture()`, and models that cannot be exported. Faults are planted, or are Inductor's own."""

import json
import shutil
import signal
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import planted as planted_backends
import trt_minimize
from support import COMMAND, ENVIRONMENT, TESTS, Net, Result, cli, planted, read, run

BRANCHING = """
import sys, torch, planted
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8))

    def forward(self, x):
        h = self.stem(x).sin()
        if x.mean() > 1:
            return self.head(h.tanh())
        return self.head(h)

torch.manual_seed(0)
model = Net().eval()
fast = torch.compile(model, backend="planted_compiler", options={"faults": [{"at": "tanh"}]})
with torch.no_grad():
    for offset in (0, 2):
        x = torch.randn(4, 8) + offset
        print(__name__, sys.argv[1:], torch.equal(model(x), fast(x)))
"""


def run_script(code, *flags, arguments=("script.py",), **details):
    Path("script.py").write_text(textwrap.dedent(code))
    Path("report.json").unlink(missing_ok=True)
    command = [*COMMAND, "run", "--jobs", "0", "--json", "report.json", *map(str, flags), *arguments]
    done = subprocess.run(command, env=ENVIRONMENT, text=True, capture_output=True, timeout=500, **details)
    return Result(done.returncode, done.stdout, done.stderr, read())


def culprit_ops(suite):
    hunts = suite["hunts"]
    return {
        each["name"]: [
            [node["op"].split(".")[1] for node in culprit["nodes"]] for culprit in each["report"]["culprits"]
        ]
        for each in hunts
    }


def captured(function, **settings):
    torch.compiler.reset()
    with trt_minimize.capture(**settings) as block, torch.no_grad():
        function()
    return block.report()


def faulty(model, *faults, **arguments):
    options = {"faults": [{"at": fault} if isinstance(fault, str) else fault for fault in faults]}
    return torch.compile(model, backend=planted_backends.compiler, options=options, **arguments)


def test_script_with_a_graph_break_is_hunted_saved_and_replayed():
    result = run_script(BRANCHING, "--save", "cases", arguments=("script.py", "--jobs", "7"))
    assert result.code == 1, result.out + result.err
    assert result.out.count("__main__ ['--jobs', '7'] True") == 2  # it gets PyTorch's results
    expected = {"Net graph 1": [], "Net graph 2": [], "Net graph 3": [["tanh"]]}
    assert culprit_ops(result.report) == expected
    assert "script.py:13" in result.out and "goes wrong is call 2" in result.out

    shutil.move("cases", "elsewhere")
    shutil.move("report.json", "known.json")
    Path("script.py").unlink()
    replay = cli("suite", "elsewhere/suite.toml", "--jobs", 0, "--json", "report.json")
    assert (replay.code, culprit_ops(replay.report)) == (1, expected)
    assert run_script(BRANCHING, "--baseline", "known.json", arguments=("-m", "script")).code == 0


def test_saved_capture_of_the_first_version_replays():
    suite = TESTS.parent / "fixtures" / "capture" / "suite.toml"
    result = cli("suite", suite, "--jobs", 0, "--json", "report.json")
    assert (result.code, list(culprit_ops(result.report).values())) == (1, [[], [], [["tanh"]]])
    Path("newer.toml").write_text(suite.read_text().replace("version = 2", "version = 3"))
    cli("suite", "newer.toml").refused("version 3")


@pytest.mark.slow
def test_flags_override_the_script_and_a_script_that_raises_never_passes():
    code = """
        import torch
        fast = torch.compile(lambda x: (x * x).sqrt(), backend="tensorrt", options={"min_block_size": 1})
        fast(torch.full((4,), float(input())))
        raise ValueError("planted")
    """
    result = run_script(code, "--backend", "eager", "--precision", "fp16", input="1000")
    assert (result.code, list(culprit_ops(result.report).values())) == (1, [[["mul", "sqrt"]]])
    assert 'script.py", line 5' in result.err and "trt_minimize" not in result.err
    result = run_script(code, "--backend", "eager", input="1000")
    assert result.code == 3 and "failed with exit code 1" in result.out and "PASS" not in result.out


def test_script_that_compiles_nothing():
    result = run_script("print('hello')", "--json", "-")
    assert (result.code, json.loads(result.out)["hunts"]) == (3, [])
    assert "hello" in result.err and "compiled nothing" in result.err
    cli("run", "nowhere.py").refused("no script nowhere.py")


def test_interrupted_script_is_still_hunted():
    code = BRANCHING + "import os, signal, time\nos.killpg(0, signal.SIGINT)\ntime.sleep(600)"
    result = run_script(code, start_new_session=True)
    assert result.code == 128 + signal.SIGINT and "did not finish" in result.out
    assert culprit_ops(result.report)["Net graph 3"] == [["tanh"]]


@pytest.mark.slow
def test_recompiles_are_one_row_and_no_full_hunts():
    def loop():
        fast = faulty(nn.Sequential(*(nn.Linear(8, 8) for _ in range(60)), nn.Tanh()), "tanh", dynamic=False)
        for length in range(2, 6):
            fast(torch.randn(length, 8))

    suite = captured(loop)
    assert list(culprit_ops(suite.to_dict()).values()) == [[["tanh"]]] * 4
    first, *others = (entry.report for entry in suite.hunts)
    scanned = [sum(node.error is not None for node in each.graph) for each in (first, *others)]
    assert scanned == [61, 1, 1, 1] and all(each.complete for each in others)
    Path("suite.json").write_text(json.dumps(suite.to_dict()))
    assert cli("show", "suite.json").out.count("wrong_value") == 1


def test_recompile_with_a_fault_of_its_own():
    def loop():
        fast = faulty(lambda x: x.abs().sqrt().neg(), "neg", {"at": "abs", "above": 50}, dynamic=False)
        fast(torch.randn(2)), fast(torch.randn(3) * 1000)

    assert list(culprit_ops(captured(loop).to_dict()).values()) == [[["neg"]], [["abs"], ["neg"]]]


def test_dynamic_graph_is_built_dynamic():
    def loop():
        fast = faulty(lambda x: x.reshape(x.shape[0] * 2, 4).tanh(), {"at": "tanh", "dynamic": True})
        fast(torch.randn(2, 8)), fast(torch.randn(3, 8))

    assert list(culprit_ops(captured(loop).to_dict()).values()) == [[], [["tanh"]]]


def test_calls_past_the_limit_are_counted_and_not_kept():
    def loop():
        fast = faulty(lambda x: x.sin())
        for _ in range(10_000):
            fast(torch.randn(64))

    suite = captured(loop, max_calls=3)
    assert (suite.exit_code, suite.hunts[0].report.samples) == (0, ["call-1.pt", "call-2.pt", "call-3.pt"])
    assert "the first 3 of 10000 calls were kept" in suite.notes[0]
    suite = captured(lambda: faulty(lambda x: x.cos())(torch.randn(2**19)), max_mib=1)
    assert suite.exit_code == 3 and "the first 0 of 1 calls" in suite.notes[0]


def test_layers_that_share_a_graph_keep_their_own_weights():
    def loop():
        layers = [nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(2)]
        layers[1][0].weight.data *= 1000
        fast = faulty(lambda layer, x: layer(x), {"at": "relu", "above": 50})
        for layer in layers:
            fast(layer, torch.randn(4, 8))

    assert list(culprit_ops(captured(loop).to_dict()).values()) == [[], [["relu"]]]


def test_autocast_around_the_call_is_part_of_the_case():
    def loop():
        with torch.autocast("cpu", torch.bfloat16):
            faulty(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), "tanh")(torch.randn(4, 8))

    assert captured(loop).hunts[0].report.culprits[0].nodes[0].dtype == "bfloat16"


def test_inductor_misplaces_a_write_to_a_buffer():
    from fixtures import agreement

    model, (sample,) = agreement.build("shifted_history")
    suite = captured(lambda: torch.compile(model)(*sample))
    assert suite.exit_code == (0 if agreement.direct("shifted_history", "inductor") else 1)
    assert all(culprit.stage == "state" for culprit in suite.hunts[0].report.culprits)


def test_dtype_that_dynamo_wrote_into_a_graph_does_not_break_its_cast():
    def step(x):  # as a KV cache starts
        return x @ torch.cat([torch.tensor([], dtype=x.dtype), x]).T

    with trt_minimize.capture(backend="eager", precision="fp16") as capture:
        torch.compile(step)(torch.randn(4, 8))
    assert capture.report().exit_code == 0


def test_lost_write_under_inference_mode():
    from fixtures import agreement

    def loop():
        with torch.inference_mode():
            model, (sample,) = agreement.build("running_average")
            fast = torch.compile(model, backend=planted_backends.stateless)
            fast(*sample), fast(*sample)

    assert list(culprit_ops(captured(loop).to_dict()).values()) == [[["copy_"]]]


def test_integer_that_varies_reaches_one_build():
    def bakes_integers(gm, examples):
        """Planted."""
        first = {}
        return lambda *inputs: gm(*(first.setdefault(at, x) if type(x) is int else x for at, x in enumerate(inputs)))

    def loop():
        fast = torch.compile(lambda x, n: x.sin() * n, backend=bakes_integers)
        for n in (2, 3, 4):
            fast(torch.randn(4), n)

    assert [each.report.verdict for each in captured(loop).hunts] == ["pass", "fail"]


def test_mode_reaches_a_backend_of_the_scripts_own():
    def backend(gm, examples, mode=None):
        """Planted."""
        return (lambda *inputs: [torch.ops.aten.neg(x) for x in gm(*inputs)]) if mode and len(examples) > 1 else gm

    assert captured(lambda: torch.compile(torch.sub, backend=backend, mode="fast")(*torch.randn(2, 4))).exit_code == 1


def test_dynamic_graph_gets_only_shapes_and_floats_that_it_had():
    class Heads(nn.Module):
        scale = 0.5

        def forward(self, x):
            return nn.functional.layer_norm(x.reshape(len(x), 4, -1), [4], eps=self.scale).tanh()

    suite = captured(lambda: faulty(Heads(), "tanh", dynamic=True)(torch.randn(3, 16)))
    assert list(culprit_ops(suite.to_dict()).values()) == [[["tanh"]]]


def test_uninitialised_memory_before_a_graph_break():
    def function(x):
        out, y = torch.empty(64), x.sin()
        torch._dynamo.graph_break()
        return out.copy_(y) * 2

    assert captured(lambda: torch.compile(function, backend="eager")(torch.randn(64))).exit_code == 0


def test_graph_that_returns_no_tensor():
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        torch._assert_async(y.sum() < 100)
        torch._dynamo.graph_break()
        return y.cos()

    suite = captured(lambda: faulty(function)(torch.randn(4)))
    assert (len(suite.hunts), suite.exit_code) == (3, 0)


def test_new_graph_break_is_no_news():
    for name, breaks in (("old", False), ("new", True)):

        def function(x, breaks=breaks):
            x = x.sin()
            if breaks:
                torch._dynamo.graph_break()
            return x.tanh()

        suite = captured(lambda function=function: faulty(function, "tanh")(torch.randn(4)))
        Path(f"{name}.json").write_text(json.dumps(suite.to_dict()))
    assert cli("diff", "old.json", "new.json").code == 0


def test_torch_compile_is_itself_again_afterwards():
    original = torch.compile
    with trt_minimize.capture() as block:
        assert torch.compile is not original
    assert torch.compile is original
    with pytest.raises(trt_minimize.Inconclusive):
        block.report()


def test_model_that_cannot_be_exported():
    torch.save(torch.randn(4, 8), "a.pt")
    torch.save(torch.randn(4, 8) + 5, "b.pt")
    Path("models.py").write_text(
        "from support import Net\ndef build(): return Net(lambda x: x.sin().tanh() if x.mean() > 1 else x.cos())"
    )
    result = run("models.py:build", "a.pt", "b.pt", *planted("tanh")).found("tanh")
    assert (result.field("samples"), result.report["first_call"]) == ([["b.pt"]], 2)
    assert "cannot be exported" in result.report["notes"][0] and "hunts" not in result.report
    trt_minimize.assert_matches(Net(lambda x: x.sin() if x.sum() > 0 else x.cos()), torch.ones(4), backend="aot_eager")


@pytest.mark.slow
def test_generation_with_a_pretrained_model():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    model.transformer.h = model.transformer.h[:2]
    model.config.n_layer = 2
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])

    def generate():
        model.forward = faulty(model.forward, "tanh", dynamic=False)
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, do_sample=False)

    suite = captured(generate)
    assert list(culprit_ops(suite.to_dict()).values()) == [[["tanh"], ["tanh"]]] * 3, suite
    assert suite.hunts[2].report.culprits[1].nodes[0].module == "transformer.h.1.mlp.act"


ENTRIES = """
import torch, torch_tensorrt
from torch_tensorrt.dynamo import compile as dynamo_compile
from fixtures import models

model, (x,) = models.build("uneven_pool")
model, x = model.cuda(), x.cuda()
fast = torch_tensorrt.compile(model, ir="dynamo", arg_inputs=[x], min_block_size=1)
torch_tensorrt.save(fast, "engine.pt2", arg_inputs=[x])
torch.save(fast, "engine.pt")
print("same", torch.equal(torch_tensorrt.load("engine.pt2").module()(x), model(x)))
never_called = dynamo_compile(torch.export.export(model[:2], (x,)), [x], min_block_size=1)
with torch.no_grad():
    torch_tensorrt.MutableTorchTensorRTModule(torch.nn.Linear(12, 4).cuda().eval(), min_block_size=1)(x)
    options = {"min_block_size": 1}
    torch.compile(lambda x: x.flatten().topk(3).values * 2, backend="tensorrt", options=options)(x)
    torch.compile(lambda x: x.tanh(), backend="tensorrt")(x)
"""


@pytest.mark.tensorrt
def test_entries_of_torch_tensorrt():
    result = run_script(ENTRIES, "--jobs", 3)
    assert "same True" in result.out and "was skipped" in result.out, result.out + result.err
    assert not Path("engine.pt2").exists() and not Path("engine.pt").exists()
    pool, never_called, mutable, top, small = (each["report"] for each in result.report["hunts"])
    assert [node["name"] for each in pool["culprits"] for node in each["nodes"]] == ["adaptive_avg_pool2d"]
    assert [each["verdict"] for each in (never_called, mutable, small)] == ["pass"] * 3, result.out
    assert "never called" in never_called["notes"][0] and "whole graph to PyTorch" in small["notes"][0]
    assert (top["failure"] == "build_error") == any("may hide this failure" in note for note in top["notes"])
