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


@pytest.mark.slow
def test_script_with_a_graph_break_is_hunted_saved_and_replayed():
    result = run_script(BRANCHING, "--save", "cases", arguments=("script.py", "--jobs", "7"))
    assert result.code == 1, result.out + result.err
    assert "__main__ ['--jobs', '7'] True\n__main__ ['--jobs', '7'] False" in result.out  # it gets its real build
    expected = {"Net graph 1": [], "Net graph 2": [], "Net graph 3": [["tanh"]]}
    assert culprit_ops(result.report) == expected
    assert "script.py:13" in result.out and "goes wrong is call 2" in result.out

    shutil.move("cases", "elsewhere")
    shutil.move("report.json", "known.json")
    Path("script.py").unlink()
    replay = cli("suite", "elsewhere/suite.toml", "--jobs", 0, "--json", "report.json")
    assert (replay.code, culprit_ops(replay.report)) == (1, expected)
    whole = Path("elsewhere/suite.toml").read_text()
    Path("elsewhere/suite.toml").write_text(whole[: whole.rindex("[[hunt]]")])
    assert cli("suite", "elsewhere/suite.toml", "--jobs", 0).code == 3
    assert run_script(BRANCHING, "--baseline", "known.json", arguments=("-m", "script")).code == 0


def test_saved_capture_of_version_3_replays():
    result = cli("suite", TESTS.parent / "fixtures/capture-3/suite.toml", "--jobs", 0, "--json", "report.json")
    assert (result.code, list(culprit_ops(result.report).values())) == (1, [[["tanh"]]])


def test_saved_capture_of_the_first_version_replays():
    suite = TESTS.parent / "fixtures" / "capture" / "suite.toml"
    result = cli("suite", suite, "--jobs", 0, "--json", "report.json")
    assert (result.code, list(culprit_ops(result.report).values())) == (1, [[], [], [["tanh"]]])
    Path("newer.toml").write_text(suite.read_text().replace("version = 2", "version = 4"))
    cli("suite", "newer.toml").refused("version 4")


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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_every_call_is_judged_and_the_first_and_the_failing_ones_are_kept():
    def loop(last):
        fast = faulty(lambda x: x.abs(), {"at": "abs", "above": 50})
        for scale in (*[1] * 40, last):
            fast(torch.randn(64) * scale)

    report = captured(lambda: loop(1), max_calls=2).hunts[0].report
    assert (report.verdict, report.calls_compared, report.stats.builds) == ("pass", 41, 0)
    report = captured(lambda: loop(1000), max_calls=2).hunts[0].report
    assert (report.samples, report.culprits[0].samples) == (["call-1.pt", "call-2.pt", "call-41.pt"], ["call-41.pt"])
    assert captured(lambda: faulty(lambda x: x.cos(), "cos")(torch.randn(2**19)), max_mib=1).hunts[0].report.culprits


def test_only_scan_searches_a_graph_that_matches():
    def call():
        faulty(lambda x: x.cos() + 0 * x.tanh(), "tanh")(torch.randn(8))

    assert captured(call).hunts[0].report.latent == []
    suite = captured(call, scan=True)
    assert (suite.exit_code, suite.hunts[0].report.latent[0].nodes[0].name) == (0, "tanh")


def steps(suite):
    return [(each.stage, each.nodes) for hunt in suite.hunts for each in hunt.report.culprits]


def test_missing_guard_shows_against_the_users_own_module():
    def loop():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        fast = torch.compile(model, backend="eager")
        fast(torch.randn(8))
        model[0].register_forward_hook(lambda module, args, result: -result)
        fast(torch.randn(8))

    suite = captured(loop)
    assert (suite.exit_code, steps(suite)) == (1, [("guard", [])])
    assert suite.hunts[0].report.culprits[0].source.startswith("test_run.py:")
    Path("known.json").write_text(json.dumps(suite.to_dict()))
    assert cli("diff", "known.json", "known.json", "--html", "a.html", "--junit", "a.xml").code == 0


@pytest.mark.parametrize("effect", ["list", "attribute", "print", "buffer", "random"])
def test_effects_of_the_code_happen_once(effect, capsys):
    class Effects(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen, self.count = [], 0
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            if effect == "list":
                self.seen.append(x)
            elif effect == "attribute":
                self.count += 1
            elif effect == "print":
                print("called")
            elif effect == "buffer":
                self.total += x
            return x.sin() + (torch.rand(4) if effect == "random" else 0)

    def outcome():
        torch.manual_seed(0)
        fast = torch.compile(model := Effects(), backend="aot_eager")
        results = [fast(torch.ones(4)).tolist() for _ in range(2)]
        return (
            results,
            len(model.seen),
            model.count,
            model.total.tolist(),
            capsys.readouterr().out,
            float(torch.rand(())),
        )

    alone, observed = outcome(), []
    suite = captured(lambda: observed.append(outcome()))
    reference = "graph" if effect in ("print", "random") else "function"
    assert (observed, suite.exit_code, suite.hunts[0].report.compared_with) == ([alone], 0, reference)


def test_compiled_optimizer_step_is_made_once():
    def train():
        torch.manual_seed(0)
        weight = nn.Parameter(torch.ones(4))
        weight.grad = torch.ones(4)
        torch.compile(torch.optim.SGD([weight], 0.25, foreach=True).step, backend="eager")()
        torch.compile(lambda: weight.data.mul_(2), backend="eager")()
        assert weight.tolist() == [1.5] * 4

    assert captured(train).exit_code == 0


@pytest.mark.slow
def test_training_stores_its_weights_once_and_its_backward_is_not_judged():
    code = """
        import torch
        model = torch.nn.Linear(8, 8)
        fast, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            fast(torch.randn(4, 8)).sum().backward()
            optimizer.step()
    """
    result = run_script(code, "--save", "cases")
    assert (result.code, result.report["hunts"][0]["report"]["calls_compared"]) == (3, 5)
    assert "backward pass" in result.out and len(list(Path("cases").glob("weight-*"))) == 2
    assert cli("suite", "cases/suite.toml", "--jobs", 0).code == 3


def test_weights_that_a_build_has_baked_in():
    def bakes_weights(gm, examples):
        """Planted."""
        baked = {at: x.clone() for at, x in enumerate(examples) if isinstance(x, nn.Parameter)}
        return lambda *inputs: gm(*(baked.get(at, x) for at, x in enumerate(inputs)))

    def loop():
        fast = torch.compile(model := nn.Linear(8, 8), backend=bakes_weights)
        fast(torch.randn(8))
        model.weight.data.neg_()
        fast(torch.randn(8))

    assert steps(captured(loop)) == [("weights", [])]


@pytest.mark.parametrize("held", ["list", "view", "pair", "loop"])
def test_overwritten_result_counts_if_the_script_still_holds_it(held):
    def reuses_its_outputs(gm, examples):
        """Planted."""
        kept = torch.empty(4)
        return lambda x: (kept.copy_(gm(x)[0]),)

    def loop():
        fast = torch.compile(lambda x: x.neg(), backend=reuses_its_outputs)
        if held == "pair":
            first, second = fast(torch.randn(4)), fast(torch.randn(4))
            return float(first[0] - second[0])
        results = []
        for _ in range(3):
            result = fast(torch.randn(4))
            part = result[:2]
            results.append({"list": result, "view": part.numpy()}.get(held, float(part[0])))
        return None

    assert steps(captured(loop)) == ([] if held == "loop" else [("overwritten_output", [])])


@pytest.mark.parametrize("when", ["build", "call"])
def test_script_goes_on_with_pytorch_where_the_build_raises(when):
    def raising(gm, examples):
        """Planted."""

        def fail(*_):
            raise RuntimeError("planted")

        return gm if "tanh" not in gm.code else fail if when == "call" else fail()

    results = []
    suite = captured(lambda: results.append(torch.compile(lambda x: x.cos().tanh(), backend=raising)(torch.zeros(2))))
    assert torch.equal(results[0], torch.ones(2).tanh())
    assert (culprit_ops(suite.to_dict()), suite.hunts[0].report.failure) == (
        {"<lambda> graph 1": [["tanh"]]},
        "build_error",
    )


def test_named_rules_apply_to_a_real_call():
    def other_ties(gm, examples):
        return (lambda x: (len(x) - 1 - x.flip(0).topk(2).indices,)) if "topk" in gm.code else gm

    def call():
        torch.compile(lambda x: x.topk(2).indices, backend=other_ties)(torch.tensor([3.0, 1, 3, 3, 0, 3]))

    report = captured(call).hunts[0].report
    assert (report.verdict, report.tolerance_rules) == ("pass", ["ties"])


def test_small_part_of_a_concatenation_is_judged_on_its_own_scale():
    def call():
        faulty(lambda x: torch.cat([1000 * x, x.sigmoid()], 1), "sigmoid")(torch.randn(8, 8))

    assert list(culprit_ops(captured(call).to_dict()).values()) == [[["sigmoid"]]]


def test_layers_that_are_compiled_one_by_one_share_a_graph_as_under_python():
    def loop():
        model = nn.Sequential(
            nn.Linear(8, 8),
            *(Net(lambda m, x: (x * m.gain).relu(), gain=nn.Parameter(torch.ones(8))) for _ in range(12)),
        )
        model[-1].gain.data *= 1e4
        for layer in model[1:]:
            layer.compile(
                backend=planted_backends.compiler, options={"faults": [{"at": "relu", "above": 50}]}, fullgraph=True
            )
        model(torch.randn(4, 8))

    suite = captured(loop)
    assert culprit_ops(suite.to_dict()) == {"Net graph 1": [], "Net graph 1, case 2": [["relu"]]}
    assert suite.notes == ["These modules of Sequential are in no compiled graph, so only PyTorch ran them: 0."]


OTHER_PROCESSES = """
import os, subprocess, sys, threading, torch, planted
fast = torch.compile(lambda x: x.abs(), backend="planted_compiler", options={"faults": [{"at": "abs", "above": 50}]})
def call(scale=1):
    fast(torch.full((4,), float(scale)))
call(100 if "child" in sys.argv else 1)
if "child" not in sys.argv:
    (thread := threading.Thread(target=call, args=(100,))).start()
    thread.join()
    if not os.fork():
        call(100)
        os._exit(0)
    os.wait()
    subprocess.run([sys.executable, __file__, "child"])
    subprocess.run([sys.executable, "-I", "-c", "pass"])
    os._exit(0)
"""


@pytest.mark.slow
def test_threads_and_child_processes_are_judged():
    result = run_script(OTHER_PROCESSES)
    assert list(culprit_ops(result.report).values()) == [[["abs"]]] * 3, result.out + result.err
    assert result.report["partial"] and "without its own environment" in result.out


@pytest.mark.slow
def test_graph_in_whose_build_the_script_dies_is_hunted():
    code = """
        import torch, helper
        torch.compile(lambda x: x.cos().tanh(), backend=helper.crashing)(torch.randn(4))
    """
    Path("folder").mkdir()
    Path("folder/script.py").write_text(textwrap.dedent(code))
    Path("folder/helper.py").write_text(
        "import os\ndef crashing(gm, x): return os.abort() if 'tanh' in gm.code else gm"
    )
    result = run_script("", "--jobs", 2, arguments=("folder/script.py",))
    assert (result.code, list(culprit_ops(result.report).values())) == (1, [[["tanh"]]]), result.out + result.err
    assert "died of SIGABRT" in result.out


@pytest.mark.slow
def test_fault_that_needs_the_scripts_process_is_hunted_there():
    code = """
        import torch, planted
        torch.spoiled = True
        def backend(gm, examples):
            "Planted."
            return lambda *x: [-y for y in gm(*x)] if "tanh" in gm.code and hasattr(torch, "spoiled") else gm(*x)
        torch.compile(lambda x: x.cos().tanh(), backend=backend)(torch.randn(4))
    """
    result = run_script(code, "--save", "cases")
    assert (result.code, list(culprit_ops(result.report).values())) == (1, [[["tanh"]]]), result.out + result.err
    assert "script's own process" in result.out
    replay = cli("suite", "cases/suite.toml", "--jobs", 0)
    assert replay.code == 3 and "fresh build of the saved graph does not show" in replay.out


@pytest.mark.slow
def test_graphs_share_the_file_of_their_backend_until_the_script_changes_it():
    code = """
        import torch
        wrong = False
        def backend(gm, examples):
            "Planted."
            return (lambda *x: [-y for y in gm(*x)]) if wrong and "tanh" in gm.code else gm
        fast = torch.compile(lambda x: x.cos().tanh(), backend=backend, dynamic=False)
        for size in (2, 3, 4, 5):
            wrong = size == 5
            fast(torch.randn(size))
    """
    result = run_script(code, "--save", "cases")
    assert list(culprit_ops(result.report).values()) == [[], [], [], [["tanh"]]], result.out + result.err
    assert len(list(Path("cases").glob("backend-*.pickle"))) == 2
    assert cli("suite", "cases/suite.toml", "--jobs", 0).code == 1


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


@pytest.mark.slow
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

    flags = {"backend": "planted:backend", "options": {"faults": [{"at": "tanh"}]}}
    suite = captured(lambda: torch.compile(Heads(), dynamic=True)(torch.randn(3, 16)), **flags)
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


def test_torch_is_itself_again_afterwards():
    original = torch.save
    with trt_minimize.capture() as block:
        assert torch.save is not original
    assert torch.save is original
    with pytest.raises(trt_minimize.Inconclusive):
        block.report()


@pytest.mark.slow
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
print("loaded", torch_tensorrt.load("engine.pt2").module()(x).shape)
never_called = dynamo_compile(torch.export.export(model[:2], (x,)), [x], min_block_size=1)
with torch.no_grad():
    torch.compile(lambda x: x.tanh(), backend="tensorrt")(x)
    converted = torch.export.export(model[:2], (x,)).run_decompositions().module()
    torch_tensorrt.dynamo._compiler.compile_module(converted, [torch_tensorrt.Input.from_tensor(x)], {}, SETTINGS)
""".replace("SETTINGS", "torch_tensorrt.dynamo.CompilationSettings(min_block_size=1)")


@pytest.mark.tensorrt
def test_entries_of_torch_tensorrt():
    if not pytest.importorskip("torch_tensorrt").ENABLED_FEATURES.torch_tensorrt_runtime:
        pytest.skip("saving needs Torch-TensorRT's C++ runtime")
    result = run_script(ENTRIES, "--jobs", 3)
    assert "loaded torch.Size" in result.out and Path("engine.pt2").exists(), result.out + result.err
    assert b"trt_minimize" not in Path("engine.pt").read_bytes()
    *pools, never_called, small = (each["report"] for each in result.report["hunts"])
    names = {node["name"] for pool in pools for each in pool["culprits"] for node in each["nodes"]}
    assert names == {"adaptive_avg_pool2d"}, result.out
    assert [each["verdict"] for each in (never_called, small)] == ["pass"] * 2, result.out
    assert "never called" in never_called["notes"][0] and "whole graph to PyTorch" in small["notes"][0]
    assert result.report["partial"] and "own parts" in result.out


@pytest.mark.tensorrt
def test_save_is_skipped_when_the_build_is_overridden():
    result = run_script(ENTRIES.partition("never_called")[0], "--backend", "eager")
    assert (result.code, Path("engine.pt2").exists(), Path("engine.pt").exists()) == (0, False, False), result.out
    assert "loaded torch.Size" in result.out and "was skipped" in result.out


@pytest.mark.slow
def test_fix_of_several_graphs_is_one_piece_of_code_that_mends_the_script():
    script = """
import torch, onnx_cases
torch.manual_seed(0)
model, samples = onnx_cases.Overflowing().eval(), [torch.randn(rows, 16) for rows in (2, 3)]
with torch.no_grad():
    expected = [model(x) for x in samples]
{}
with torch.no_grad():
    got = list(map(torch.compile(model, backend="eager"), samples))
print("close:", torch.allclose(torch.cat(got).float(), torch.cat(expected), atol=0.01))
"""
    out = run_script(script.format(""), "--precision", "fp16", "--fix").out
    assert "close: False" in out and out.count("Fix: keep norm in fp32.") == 1, out
    assert "close: True" in run_script(script.format(out[out.index("import copy") : out.index("# The plan")])).out
