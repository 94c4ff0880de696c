"""Live calls: what is judged whole, and that the script does just what it does alone. The faults are planted."""

import functools
import itertools
import os
import signal
import subprocess
import threading
import time
from collections import OrderedDict
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import planted
import trt_minimize
from support import COMMAND, ENVIRONMENT, Net

STEPS = 0


def reports(block, **settings):
    with trt_minimize.capture(**settings) as captured:
        block()
    suite = captured.report()
    return suite.exit_code, [entry.report for entry in suite.hunts]


def stages(found):
    return [culprit.stage for report in found for culprit in report.culprits]


@torch.compiler.assume_constant_result
def frozen(model):
    """Planted: dynamo gets another value than Python does."""
    return model.scale if torch._guards.TracingContext.try_get() else 1.0


class Changing(nn.Module):
    def __init__(self, effect, scale):
        super().__init__()
        self.effect, self.scale, self.count, self.seen = effect, scale, 0, []
        self.register_buffer("total", torch.zeros(4))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        global STEPS
        if self.effect == "global":
            STEPS += 1
        elif self.effect == "attribute":
            self.count += 1
        elif self.effect == "list":
            self.seen.append(x)
        elif self.effect == "buffer":
            self.total += x.sum(0)
        elif self.effect == "batch norm":
            x = self.norm(x)
        elif self.effect == "input":
            x.mul_(1.5)
        elif self.effect == "graph break":
            x = x.cos()
            torch._dynamo.graph_break()
        return x.sin() * frozen(self) + self.total

    def state(self):
        return STEPS, self.count, len(self.seen), [each.tolist() for each in self.buffers()]


EFFECTS = ["global", "attribute", "list", "buffer", "batch norm", "input", "graph break"]


@pytest.mark.parametrize("scale", [1.0, 3.0], ids=["healthy", "wrong capture"])
@pytest.mark.parametrize("effect", EFFECTS)
@torch.no_grad()
def test_code_whose_effects_can_be_undone_is_judged_whole(effect, scale):
    def script():
        global STEPS
        STEPS = 0
        torch.compiler.reset()
        fast, x = torch.compile(model := Changing(effect, scale), backend="eager"), torch.arange(12.0).view(3, 4)
        outcomes.append(([fast(x).tolist() for _ in range(3)], x.tolist(), model.state()))

    outcomes = []
    script()
    code, found = reports(script)
    assert outcomes[0] == outcomes[1]
    assert {report.compared_with for report in found} == {"function"}
    assert (code, set(stages(found))) == ((0, set()) if scale == 1 else (1, {"guard"}))


@pytest.mark.parametrize("effect", ["print", "file", "iterator", "random"])
def test_code_whose_effects_cannot_be_undone_runs_once_and_keeps_its_graphs_verdict(effect, capsys):
    numbers = itertools.count() if effect == "iterator" else None

    def function(x):
        x = x.cos()
        torch._dynamo.graph_break()
        if effect == "print":
            print("called")
        elif effect == "file":
            with Path("calls").open("a") as file:
                file.write("called\n")
        elif effect == "iterator":
            next(numbers)
        else:
            x = x + torch.rand(4)
        return x.sin()

    code, found = reports(lambda: torch.compile(function, backend="eager")(torch.ones(4)))
    assert (code, {report.compared_with for report in found}) == (0, {"graph"})
    assert capsys.readouterr().out == "called\n" * (effect == "print")
    assert effect != "file" or Path("calls").read_text() == "called\n"
    assert effect != "iterator" or next(numbers) == 1


def test_rounding_that_flips_a_branch_between_graphs_is_no_wrong_capture():
    def function(x):
        return x + 1 if x.tanh().tolist()[0] > threshold else x - 1

    x, options = torch.ones(4), {"faults": [{"at": "tanh", "by": 1.0001}]}
    threshold = float(x.tanh()[0]) * 1.00005
    code, found = reports(lambda: torch.compile(function, backend="planted_compiler", options=options)(x))
    assert (code, found[0].compared_with) == (0, "function")


def test_reference_takes_the_branches_of_the_compiled_code():
    def forward(self, x):
        if not torch.compiler.is_compiling():
            self.linear.bias.data.add_(1)
        return self.linear(x)

    bias = (model := Net(forward, linear=nn.Linear(4, 4))).linear.bias.clone()
    code, (report,) = reports(lambda: torch.compile(model, backend="eager")(torch.ones(4)))
    assert (code, report.compared_with) == (0, "function") and torch.equal(model.linear.bias, bias)


def test_reference_runs_in_the_grad_mode_of_the_script():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    x, mask = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    code, found = reports(lambda: torch.compile(model, backend="eager")(x, src_key_padding_mask=mask))
    assert (code, found[0].compared_with) == (0, "function")


def test_checkpointing_gives_its_own_gradients():
    def gradient():
        fast, x = torch.compile(lambda x: linear(x).tanh(), backend="eager"), torch.ones(4, requires_grad=True)
        checkpoint(fast, x, use_reentrant=False).sum().backward()
        gradients.append(x.grad)

    linear, gradients = nn.Linear(4, 4), []
    gradient()
    assert reports(gradient)[0] == 0 and torch.equal(*gradients)


def test_function_that_was_given_to_compile_before_the_block_is_judged():
    earlier = torch.compile(lambda x: x.tanh(), backend="planted_compiler", options={"faults": [{"at": "tanh"}]})

    def script():
        torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(4))
        earlier(torch.ones(4))

    code, found = reports(script)
    assert (code, [node.name for report in found for each in report.culprits for node in each.nodes]) == (1, ["tanh"])


@pytest.mark.parametrize("rewrite", [lambda weight: weight.mul_(2), lambda weight: weight.copy_(weight.flip(0))])
@torch.no_grad()
def test_backend_that_rewrites_the_weights_fails(rewrite):
    def backend(gm, inputs):
        rewrite(next(x for x in inputs if isinstance(x, nn.Parameter)).data)
        return gm

    code, found = reports(lambda: torch.compile(nn.Linear(4, 4), backend=backend)(torch.ones(4)))
    assert (code, stages(found)) == (1, ["weights"])


def test_reference_that_is_all_nan_is_no_pass():
    code, (report,) = reports(lambda: torch.compile(lambda x: x.log(), backend="eager")(-torch.ones(4)))
    assert (code, report.verdict) == (3, "inconclusive") and "only NaN" in report.message


def test_error_of_ours_never_fails_the_call(monkeypatch):
    monkeypatch.setattr("trt_minimize.observe.dynamo_graph.GraphWatch.place", lambda *_: [][0])
    with trt_minimize.capture() as captured:
        assert torch.compile(lambda x: x + 1, backend="eager")(torch.zeros(())) == 1
    suite = captured.report()
    assert suite.exit_code == 3 and "IndexError" in " ".join(suite.notes)


def test_size_of_a_dynamic_batch_that_the_model_reads():
    def script():
        torch._dynamo.mark_dynamic(x := torch.randn(3, 4), 0, min=2, max=8)
        torch.compile(lambda x: x.view(x.size(0), 2, 2) + x.size(0), backend=without_sizes)(x)

    def without_sizes(gm, inputs):
        """It drops the sizes from the list that it is given, as Torch-TensorRT does."""
        inputs[:] = (x for x in inputs if isinstance(x, torch.Tensor))
        return gm

    assert reports(script)[0] == 0


WAITS = """
import pathlib, time, torch
torch.compile(torch.nn.Linear(8, 8), backend="eager")(torch.ones(8))
pathlib.Path("called").touch()
time.sleep(100)
"""


@pytest.mark.slow
def test_killed_run_leaves_no_weights_behind():
    Path("script.py").write_text(WAITS)
    (folder := Path("tmp").resolve()).mkdir(exist_ok=True)
    environment = ENVIRONMENT | {"TMPDIR": str(folder)}
    with subprocess.Popen([*COMMAND, "run", "script.py"], env=environment, start_new_session=True) as command:
        while not Path("called").exists():
            assert command.poll() is None
            time.sleep(0.1)
        assert list(folder.rglob("weight-*"))
        os.killpg(command.pid, signal.SIGKILL)
    deadline = time.monotonic() + 20
    while list(folder.glob("trt-minimize-*")) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert list(folder.glob("trt-minimize-*")) == []


def test_full_disk_keeps_the_verdict(monkeypatch):
    monkeypatch.setattr("trt_minimize.observe.journal._ROOM_FOR_RECORDS", 2**62)
    options = {"faults": [{"at": "tanh"}]}
    code, (report,) = reports(
        lambda: torch.compile(lambda x: x.tanh(), backend="planted_compiler", options=options)(torch.ones(4))
    )
    assert (code, report.complete) == (1, False) and "were not saved" in " ".join(report.notes)


@pytest.mark.parametrize(("scale", "code"), [(1, 0), (2, 1), (None, 1)], ids=["right", "wrong", "fails"])
def test_backend_that_erases_the_sizes_among_its_inputs_is_judged(scale, code):
    model, results = Net(lambda self, x: self.linear(x) + x.size(0), linear=nn.Linear(3, 3)), []
    batches = [torch.randn(size, 3) for size in (4, 6)]

    def script():
        torch._dynamo.mark_dynamic(batches[0], 0)
        compiled = torch.compile(model, backend=planted.erases_sizes, options={"scale": scale})
        results.extend(map(compiled, batches))

    found, (report,) = reports(script)
    assert found == code and (code or report.calls_compared == 2)
    torch.testing.assert_close(results, [model(x) * (scale or 1) for x in batches])


@pytest.mark.tensorrt
def test_size_of_a_dynamic_batch_on_tensorrt():
    import torch_tensorrt  # noqa: F401

    class ReadsSize(nn.Linear):  # Torch-TensorRT 2.11 cannot read a size of `*args`
        def forward(self, x):
            return super().forward(x) + x.size(0)

    def script():
        torch._dynamo.mark_dynamic(x := torch.randn(4, 3, device="cuda"), 0, min=2, max=8)
        for model in (ReadsSize(3, 3).cuda(), lambda x: x + x.size(0)):
            torch.compile(model, backend="tensorrt", options={"min_block_size": 1})(x)

    code, found = reports(script)
    assert code == 0, [(report.message, report.culprits, report.notes) for report in found]


@pytest.mark.tensorrt
def test_export_that_fails_for_an_opt_shape_of_one():
    import torch_tensorrt

    def script():
        spec = torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(1, 8), max_shape=(8, 8))
        torch_tensorrt.compile(nn.Linear(8, 8).eval().cuda(), ir="dynamo", inputs=[spec], min_block_size=1)

    code, found = reports(script)
    assert (code, [each.needs_options for each in found[0].culprits]) == (1, [["opt_shape"]])


@pytest.mark.parametrize("state", ["gradient", "generator", "numpy", "thread", "order", "cache"])
def test_state_that_is_easy_to_overlook_changes_once(state):
    def script():
        torch.compiler.reset()
        numpy.random.seed(0)
        (weight := nn.Parameter(torch.ones(4))).grad = torch.ones(4)
        generator, local = torch.Generator().manual_seed(0), threading.local()
        local.count, recent, table = 0, OrderedDict(a=1, b=2, c=3), functools.cache(lambda: torch.zeros(4))

        def clear_gradient():
            gradient, weight.grad = weight.grad, None
            return 0 if gradient is None else gradient

        def count():
            local.count += 1
            return local.count

        def rotate():
            recent.move_to_end(key := next(iter(recent)))
            return recent[key]

        effect = {
            "gradient": clear_gradient,
            "generator": lambda: torch.rand(4, generator=generator),
            "numpy": lambda: numpy.random.rand(),
            "thread": count,
            "order": rotate,
            "cache": lambda: table().add_(1),
        }[state]
        outside = torch.compiler.disable(effect)
        fast = torch.compile(lambda x: x.sin() + outside(), backend="eager")
        outcomes.append([fast(torch.ones(4)).tolist() for _ in range(2)])

    outcomes = []
    script()
    assert reports(script)[0] == 0 and outcomes[0] == outcomes[1]


def test_wrong_capture_that_shows_only_in_a_list():
    model, cache = Changing(None, scale=3.0), []
    code, found = reports(lambda: torch.compile(lambda x: cache.append(model(x)), backend="eager")(torch.ones(4)))
    assert (code, stages(found), len(cache)) == (1, ["guard"], 1)
