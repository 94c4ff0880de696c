"""Causes that lie in no node, the dynamic range, and long reports. Every fault is planted."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.export import Dim

import trt_minimize
from planted import BUILD, RUN, _raise, reversed_ties
from support import Net, chain, hunt, modelopt, planted, run, save
from trt_minimize.backends.base import Lowered
from trt_minimize.backends.generic import PlugIn
from trt_minimize.errors import Stopped

ORT = "--backend", "onnxruntime"


def minimize(model, **settings):
    settings = trt_minimize.TensorRTMinimizerSetting(**settings)
    return trt_minimize.TensorRTMinimizer(model, [torch.randn(4, 8)], settings=settings).minimize()


def racing(gm, example_inputs, options=None):
    """Planted: a graph with a `tanh` is wrong in one call of ten, and the whole model in its second call too."""
    calls = itertools.count(1)
    is_faulty = "aten.tanh" in gm.code and not (options or {}).get("synchronized")

    def call(*inputs):
        at = next(calls)
        is_whole = "aten.sin" in gm.code and "aten.neg" in gm.code and "_of_" not in gm.code
        return [x * 2 if is_faulty and (at % 10 == 0 or (at == 2 and is_whole)) else x for x in gm(*inputs)]

    return call


def test_rare_fault_is_measured_and_then_searched_with_enough_calls():
    result = hunt(chain, "--backend", "test_hard_models:racing").found("tanh")
    assert "was wrong in 10 of 96 calls" in result.out and "lost the difference" not in result.out


def test_race_that_synchronizing_removes_blames_no_node(monkeypatch):
    def opened(self, settings, _init=PlugIn.__init__):
        _init(self, settings)
        self.traits = replace(self.traits, for_races=[("synchronized", True)])

    monkeypatch.setattr(PlugIn, "__init__", opened)
    result = hunt(chain, "--backend", "test_hard_models:racing", "--fix").found([])
    assert (result.field("stage"), result.field("failure_rate")) == (["runtime"], [10 / 96])
    assert result.report["fix"]["changes"]["options"] == {"synchronized": True}
    with pytest.raises(trt_minimize.Inconclusive, match="no node is at fault"):
        minimize(Net(chain), backend="test_hard_models:racing")


@pytest.mark.slow
def test_option_that_breaks_many_ops_is_the_culprit(monkeypatch):
    def export(program, *args, _export=torch.onnx.export, **options):
        if options.get("opset_version") == 19 and any(f"aten.{op}." in str(program) for op in ("sin", "tanh", "exp")):
            raise RuntimeError("planted: not in this opset")
        return _export(program, *args, **options)

    monkeypatch.setattr(torch.onnx, "export", export)
    flags = "--option", "opset=19", "--option", "optimize=False", "--fix"
    result = hunt(lambda x: x.sin().tanh().exp(), *ORT, *flags).found([], kind="build_error")
    assert (result.field("stage"), result.field("needs_options")) == (["option"], [["opset_version"]])
    assert "opset_version=19" in result.out and result.report["fix"]["verified"] and not result.report["suspects"]


def at_sizes(gm, example_inputs, options=None):
    """Planted: `tanh` goes wrong from `rows` rows on, as `how` says. It is always off by the factor `gain`."""

    def tanh(x):
        how = options.get("how", "scale") if len(x) >= options["rows"] else None
        if how in BUILD:
            BUILD[how](None)
        return RUN[how](x.tanh(), None) if how else x.tanh() * options.get("gain", 1)

    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = tanh
    return reversed_ties(gm, example_inputs)


def dynamic(function, *inputs, most=100):
    return save(function, *inputs, dynamic_shapes=[({0: Dim("rows", min=1, max=most)},) * len(inputs)])


AT_SIZES = "--backend", "test_hard_models:at_sizes", "--option=rows=41"


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ((), "wrong_value"),
        (("--option=how=nan", "--precision=fp16"), "wrong_value"),
        (("--option=how=raise", "--option=gain=1.05", "--metric=cosine=0.99"), "build_error"),
        pytest.param(("--option=how=segfault", "--jobs=1"), "crash", marks=pytest.mark.slow),
    ],
)
def test_sweep_finds_the_smallest_failing_shape(flags, kind):
    files = dynamic(chain, torch.randn(4, 8))
    plain = run(*files, *AT_SIZES, *flags)
    assert plain.code == 0 and "may be 1 to 100, and was tried at 2, 4. --sweep" in plain.out
    result = run(*files, *AT_SIZES, *flags, "--sweep").found("tanh", kind=kind)
    shape = f"inputs_0 [{63 if kind == 'crash' else 41}, 8]"  # a crash ends the sweep
    assert result.report["smallest_failing_shape"] == shape and shape in result.out


def test_sizes_that_a_tie_excuses_hide_no_larger_one():
    result = run(*dynamic(lambda x: (x.topk(1, 0).indices, x.tanh()), torch.randn(4, 8)), *AT_SIZES, "--sweep")
    assert result.code == 1 and ["tanh"] in result.names(), result.out


def test_sweep_of_a_healthy_model_says_what_it_tried():
    (sizes,) = run(*dynamic(chain, torch.randn(4, 8), most=20), "--sweep").passed().report["sizes"]
    assert sizes["tried"] == [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 19, 20]
    assert "nothing to try" in hunt(chain, "--sweep").passed().out


def in_double(gm, example_inputs):
    """Right, with other rounding, and with the first of two writes to one place where PyTorch has the last."""

    def index_put(x, indices, values):
        return x.index_put([indices[0].flip(0)], values.flip(0))

    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.index_put.default):
        node.target = index_put
    run = torch.fx.Interpreter(gm).run
    return lambda *xs: [y.float() for y in run(*(x.double() if x.is_floating_point() else x for x in xs))]


@pytest.mark.parametrize(
    ("function", "second", "backend"),
    [
        (lambda x, _: x.topk(2, 0).indices, torch.ones(4), "planted:reversed_ties"),
        (lambda x, _: (x @ x.T).inverse(), torch.ones(4), "test_hard_models:in_double"),
        (lambda x, i: (0 * x).index_put([i], x.cumsum(0)), torch.tensor([2, 0, 3, 1]), "test_hard_models:in_double"),
        (lambda x, mask: x.masked_fill(~mask[:, None], -torch.inf).softmax(0), torch.arange(4) > 2, "eager"),
    ],
    ids=["ties", "singular", "repeated indices", "empty mask"],
)
def test_invented_inputs_fail_no_healthy_build(function, second, backend):
    run(*dynamic(function, torch.randn(4, 8), second, most=12), "--backend", backend, "--sweep").passed()


def test_faults_with_one_message_are_told_once():
    faults = ({"at": op, "how": "raise", "by": "no such layer"} for op in ("sin", "tanh", "exp"))
    result = hunt(chain, *planted(*faults)).found("sin", "tanh", "exp", kind="build_error")
    assert result.out.count("no such layer") == 1 and "sin and 2 other culprits make the build fail" in result.out


def test_verdict_is_told_before_the_search_ends(capfd):
    hunt(chain, *planted("tanh"), "-v")
    log = capfd.readouterr().err
    assert log.index("FAIL: the outputs") < log.index("verifying")


class Branching(nn.Module):
    def forward(self, x):
        x = x.sin().tanh()
        return x.cos().neg() if x.sum() > -1e9 else x


@pytest.mark.slow
def test_model_in_several_graphs_has_no_nodes_to_return():
    assert minimize(Branching(), backend="aot_eager") == set()
    with pytest.raises(trt_minimize.InputError, match=r"Call report\(\)"):
        minimize(Branching(), backend="planted:backend", options={"faults": [{"at": "tanh"}]})


@pytest.mark.slow
def test_model_in_several_graphs_gets_one_verified_fix():
    model, x = Branching().eval(), torch.randn(4, 8)
    Path("model.py").write_text(
        "from test_hard_models import *\ndef build():\n    return Branching().eval(), torch.randn(4, 8)"
    )
    flags = "--backend", "planted_compiler", "--import", "planted", "--option", "faults=[{'at': 'tanh'}]", "--fix"
    result = run("model.py:build", *flags)
    assert result.report["fix"]["verified"] and "keep tanh" in result.out, result.out
    torch.testing.assert_close(trt_minimize.apply_fix(model, None, result.report)(x), model(x))


class Repeating(nn.Module):
    """Each layer has the same graph, which takes an integer that varies, and returns it."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.rand(8))

        def forward(self, x, step):
            x = (x * self.scale + step).tanh()
            return (x if x.sum() > -1e9 else -x) / step

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(self.Layer() for _ in range(4))

    def forward(self, x):
        for step, layer in enumerate(self.layers, 2):
            x = layer(x, step)
        return x


def repeating():
    torch.manual_seed(0)
    return Repeating().eval(), torch.randn(4, 8)


@pytest.mark.slow
def test_graphs_that_fail_alike_are_searched_once_and_behind_their_integer():
    faults = "faults=[{'at': 'tanh', 'how': 'raise'}]"
    flags = "--backend", "planted_tensors_only", "--import", "planted", "--option", faults, "--fix"
    report = (result := run("test_hard_models:repeating", *flags)).report
    assert {name for names in result.names() for name in names} == {"x"} and "integer" in result.field("stage")
    assert report["complete"] and "matches with the same nodes in PyTorch" in result.out, result.out
    model, x = repeating()
    torch.testing.assert_close(trt_minimize.apply_fix(model, None, report)(x), model(x))


@pytest.mark.slow
def test_integer_is_not_blamed_for_an_error_that_only_mentions_it():
    def no_tanh(gm, inputs):
        if "tanh" in gm.code:
            raise RuntimeError(f"planted: cannot take {' and '.join(type(x).__name__ for x in inputs)}")
        return gm

    torch._dynamo.register_backend(no_tanh, name="planted_no_tanh")
    result = run("test_hard_models:repeating", "--backend", "planted_no_tanh")
    assert result.code == 1 and "integer" not in result.field("stage"), result.out


def test_stop_between_two_graphs_keeps_what_was_found(monkeypatch):
    monkeypatch.setattr("trt_minimize.explain.graphs._explained_by", lambda *_: _raise(Stopped("Stopped by SIGINT.")))
    flags = "--backend", "planted_compiler", "--import", "planted", "--option", "faults=[{'at': 'tanh'}]"
    report = run("test_hard_models:repeating", *flags).report
    assert (report["verdict"], report["finished"], report["complete"]) == ("fail", False, False) and report["culprits"]


class TwoNames(nn.Module):
    """Export takes its counter for a buffer and for a constant, and torch cannot functionalize a write to that."""

    def __init__(self):
        super().__init__()
        self.state = SimpleNamespace(seen=torch.zeros(4, 8))
        self.register_buffer("seen", self.state.seen, persistent=False)

    def forward(self, x):
        return self.state.seen.copy_(x).sin()


def two_names():
    return TwoNames().eval(), torch.randn(4, 8)


def decomposing(backend, case, *_):
    """It begins a build as a backend that takes an export does."""
    return Lowered(case.load_program().run_decompositions({}).module())


def test_error_of_torchs_functionalization_blames_no_node(monkeypatch):
    monkeypatch.setattr("trt_minimize.backends.generic.Function.build", decomposing)
    report = run("test_hard_models:two_names", "--fix").found([], kind="build_error").report
    assert report["culprits"][0]["stage"] == "functionalization"
    model, x = two_names()
    torch.testing.assert_close(trt_minimize.apply_fix(model, x, report)(x), x.sin())


def test_node_is_searched_behind_an_error_of_torchs_functionalization(monkeypatch):
    monkeypatch.setattr("trt_minimize.backends.generic.Function.build", decomposing)
    flags = "--backend", "planted_compiler", "--import", "planted", "--option", "faults=[{'at': 'sin', 'how': 'raise'}]"
    result = run("test_hard_models:two_names", *flags, "--fix").found("sin", [], kind="build_error")
    assert result.report["fix"]["verified"]


def test_wrong_in_place_op_is_found_behind_a_build_error():
    faults = "faults=[{'at': 'neg', 'how': 'raise'}, {'at': 'mul_', 'how': 'skip'}]"
    result = hunt(lambda x: x.neg().sin().mul_(2), "--backend=planted_compiler", "--import=planted", "--option", faults)
    assert (result.names(), result.report["complete"]) == ([["neg"], ["mul_"]], True)


def test_wrong_constant_is_followed_through_one_in_pytorch():
    """Alone in PyTorch, `tanh` would seem to fix the model if `neg` ran on its recorded input."""
    model = Net(lambda m, x: x * m.weight.sin().tanh().neg().exp(), weight=nn.Parameter(torch.rand(8) + 0.5))
    hunt(model, *planted({"at": "sin", "with": ["exp"]}, "tanh")).found(["sin", "exp"], "tanh")


class WithCounts(Branching):
    def __init__(self):
        super().__init__()
        self.counts = [torch.arange(8.0)]

    def forward(self, x):
        return super().forward(x * self.counts[0].sqrt())


def with_counts():
    return WithCounts().eval(), torch.randn(4, 8)


def test_graphs_that_are_right_alone_do_not_pass_a_model_that_fails():
    def only_arguments(gm, _):
        if any("GetItemSource" in repr(node.meta["grapharg"].source) for node in gm.graph.find_nodes(op="placeholder")):
            raise RuntimeError("planted: a tensor in a list")
        return gm

    torch._dynamo.register_backend(only_arguments, name="planted_only_arguments")
    result = run("test_hard_models:with_counts", "--backend", "planted_only_arguments")
    assert (result.code, result.report["complete"]) == (1, False) and "a tensor in a list" in result.out
    assert "Each graph is right when it is built by itself" in result.out


@pytest.mark.slow
def test_graph_that_fails_once_is_no_pass(monkeypatch):
    monkeypatch.setattr("planted._builds", Counter())
    flags = "--backend", "planted_compiler", "--import", "planted", "--option", "faults=[{'at': 'cos', 'builds': 1000}]"
    Path("once.py").write_text("from test_hard_models import *\ndef build():\n    return Branching(), torch.ones(4)")
    assert run("once.py:build", *flags).code == 1


def test_sweep_takes_a_list_of_samples_as_calls():
    Path("listed.py").write_text(
        "import torch\ndef build():\n    return torch.nn.Linear(8, 8), [(torch.randn(n, 8),) for n in (2, 9)]"
    )
    assert run("listed.py:build", "--sweep").passed().report["sizes"][0]["tried"] == [2, 3, 4, 5, 7, 8, 9]


class Squaring(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        x = self.layer(x) * 300
        return (x * x if x.sum() > -1e9 else x).sqrt()


def overflowing():
    torch.manual_seed(0)
    return Squaring().half().eval(), 3 * torch.randn(4, 8).half()


def clipping():
    import modelopt.torch.quantization as mtq

    model, x = overflowing()
    return mtq.quantize(model.float(), mtq.INT8_DEFAULT_CFG, lambda model: model(100 * x.float())), x.float()


@pytest.mark.parametrize("model", ["overflowing", pytest.param("clipping", marks=pytest.mark.slow)])
def test_model_in_several_graphs_is_compared_with_its_float_reference(model):
    if model == "clipping":
        modelopt()
    result = run(f"test_hard_models:{model}", "--reference", "float", "--verdict-only")
    assert result.code == 1, result.out


class Tied(nn.Module):
    def forward(self, x):
        order = x.topk(3).indices
        return order.float() if x.sum() > -1e9 else x


def tied():
    return Tied(), torch.ones(8)


def test_rule_that_excuses_a_graph_excuses_the_whole_model():
    result = run("test_hard_models:tied", "--backend", "planted:reversed_ties")
    assert (result.code, result.report["tolerance_rules"]) == (0, ["ties"]), result.out


def slightly_off(gm, example_inputs):
    """Planted: every graph is 0.4% too high, which is within its limit."""
    return lambda *inputs: [x * 1.004 if x.is_floating_point() else x for x in gm(*inputs)]


class Steps(nn.Module):
    def forward(self, x):
        x = x.neg()
        x = x.neg() if x.sum() > -1e9 else x
        return x.neg() if x.sum() > -1e9 else x


def steps():
    return Steps(), torch.rand(8)


@dataclass
class Boxed:
    scores: object
    made: float = field(default_factory=time.perf_counter)


class BoxedSteps(Steps):
    def forward(self, x):
        return x.abs(), Boxed(super().forward(x).numpy())


def boxed_steps():
    return BoxedSteps(), torch.rand(8)


@pytest.mark.parametrize("model", ["steps", "boxed_steps"])
def test_errors_that_add_up_across_the_graphs_fail(model):
    result = run(f"test_hard_models:{model}", "--backend", "test_hard_models:slightly_off")
    assert result.code == 1 and "Each graph is right when it is built by itself" in result.out, result.out


def off_and_wrong(gm, example_inputs):
    """Planted: `slightly_off`, and `abs` is grossly wrong."""
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default):
        node.target = torch.ops.aten.cos.default
    gm.recompile()
    return slightly_off(gm, example_inputs)


@pytest.mark.slow
def test_list_that_the_whole_model_refutes_is_not_complete():
    result = run("test_hard_models:boxed_steps", "--backend", "test_hard_models:off_and_wrong", "--fix")
    assert (len(result.names()), result.report["complete"], result.report["fix"]["verified"]) == (1, False, False)


class Keeping(nn.Module):
    def forward(self, x):
        self.last = x.tanh()
        return x.cos() if x.sum() > -1e9 else x


def keeping():
    return Keeping(), torch.rand(8)


def test_wrong_result_that_the_model_only_keeps_is_no_pass():
    assert "may keep or use" in run("test_hard_models:keeping", *planted("tanh")).found("tanh").out
    run("test_hard_models:keeping", *planted("tanh"), "--metric", "cosine=0.99").passed()


def test_metric_judges_the_outputs_of_the_model_and_not_of_its_graphs():
    Path("gate.py").write_text(
        "import torch\nfrom support import Net\n"
        "def build(): return Net(lambda x: x.sin() if x.sum() > -1e9 else x), torch.randn(4, 8)"
    )
    run("gate.py:build", "--metric", "cosine=0.99").passed()


@pytest.mark.slow
def test_integer_alone_gets_a_fix_of_the_whole_model():
    result = run("test_hard_models:repeating", "--backend", "planted_tensors_only", "--import", "planted", "--fix")
    assert set(result.field("stage")) == {"integer"} and result.report["fix"]["verified"], result.out
    model, x = repeating()
    torch.testing.assert_close(trt_minimize.apply_fix(model, None, result.report)(x), model(x))


class Normed(Branching):
    def __init__(self):
        super().__init__()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

    def forward(self, x):
        return super().forward(self.normed(x))


def normed():
    return Normed().eval(), torch.randn(4, 8)


@pytest.mark.slow
def test_parametrized_module_reaches_a_worker():
    run("test_hard_models:normed", "--backend", "aot_eager", "--jobs", 1).passed()


def test_sweep_makes_no_ties_for_an_argmax():
    files = save(lambda x: x.argmax(0), torch.randn(4, 8), dynamic_shapes=(({0: torch.export.Dim("n", max=100)},),))
    Path("last.py").write_text(LAST_OF_EQUALS)
    run(*files, "--backend", "last.py:backend", "--sweep").passed()


LAST_OF_EQUALS = """import torch
def backend(gm, inputs):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.argmax.default):
        node.target = lambda x, dim: x.shape[dim] - 1 - x.flip(dim).argmax(dim)
    return torch.fx.Interpreter(gm).run
"""


class Accumulating(Branching):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, 8))

    def forward(self, x):
        return self.total.add_(super().forward(x)) * 2


def accumulating():
    return Accumulating().eval(), torch.randn(4, 8)


def test_write_to_a_buffer_survives_the_cast_of_a_graph():
    run("test_hard_models:accumulating", "--precision", "fp16").passed()
