"""The public API, beside torch's own minimizer. Every fault is planted."""

import copy
import itertools
import logging
from pathlib import Path

import pytest
import torch
from torch import fx, nn
from torch.fx.passes import net_min_base

import planted
import support
import trt_minimize
from support import ENVIRONMENT, run_script
from trt_minimize import Inconclusive, InputError, TensorRTMinimizer, TensorRTMinizerSetting

NAMES = ["sin", "tanh", "exp", "neg", "erf"]
METHODS = ["sequential", "binary", "accumulate", "block", "skip", "defined"]
aten = torch.ops.aten


def straight(x):
    return aten.erf.default(aten.neg.default(aten.exp.default(aten.tanh.default(aten.sin.default(x)))))


def forked(x):
    """No path leads from `tanh` to the last node."""
    side = aten.tanh.default(aten.sin.default(x))
    return side, aten.erf.default(aten.neg.default(aten.exp.default(x)))


def traced(function):
    module = fx.symbolic_trace(function)
    for node, name in zip(list(module.graph.nodes)[1:], NAMES, strict=False):
        node.name = name
    module.recompile()
    return module


def lowering(*faults):
    options = {"faults": [{"at": fault} if isinstance(fault, str) else fault for fault in faults]}
    return lambda mod, inputs, batch_size, use_experimental_rt: planted.backend(mod, inputs, options)


def close(a, b, names):
    pairs = zip(a, b, strict=True) if isinstance(a, tuple) else [(a, b)]
    score = max(float((x - y).abs().max()) for x, y in pairs)
    return score, score < 1e-3


def configured(settings, **changes):
    for name, value in changes.items():
        setattr(settings, name, value)
    return settings


def ours(function, faults, method, find_all=False, accumulate_error=False, **arguments):
    settings = configured(
        TensorRTMinizerSetting(), traverse_method=method, find_all=find_all, accumulate_error=accumulate_error
    )
    module = traced(function)
    nodes = TensorRTMinimizer(module, [torch.randn(4, 8)], close, settings, lower_fn=lowering(*faults)).minimize(
        **arguments
    )
    assert all(node.graph is module.graph for node in nodes)
    return {node.name for node in nodes}


def torchs(function, faults, method, find_all=False, accumulate_error=False, **arguments):
    class Minimizer(net_min_base._MinimizerBase):
        def run_a(self, mod, inputs, report_idx=-1):
            return mod(*inputs)

        def run_b(self, mod, inputs, report_idx=-1):
            return lowering(*faults)(mod, inputs, 0, False)(*inputs)

    settings = net_min_base._MinimizerSettingBase(accumulate_error, method, find_all)
    return {
        node.name for node in Minimizer(traced(function), [torch.randn(4, 8)], close, settings).minimize(**arguments)
    }


@pytest.mark.parametrize("fault", NAMES)
@pytest.mark.parametrize("function", [straight, forked])
@pytest.mark.parametrize("method", METHODS)
def test_every_traversal_at_every_position(method, function, fault):
    arguments = {"skip_nodes": ["exp"]} if method == "skip" else {}
    runs = {"skip": [{"sin", "tanh"}, {"neg", "erf"}], "defined": [set(NAMES)]}.get(method, [{fault}])
    right = next((run for run in runs if fault in run), set())
    assert ours(function, [fault], method, **arguments) == right
    if method in ("sequential", "accumulate"):  # these two have no defect that one fault shows
        assert torchs(function, [fault], method) == right


@pytest.mark.parametrize("faults", list(itertools.combinations(NAMES, 2))[::3])
@pytest.mark.parametrize("method", ["sequential", "binary", "accumulate"])
def test_find_all(method, faults):
    assert ours(straight, faults, method) == torchs(straight, faults, method) == {faults[0]}
    assert ours(straight, faults, method, find_all=True) == set(faults)


@pytest.mark.parametrize(
    ("function", "faults", "method", "arguments", "right"),
    [
        (straight, ["sin", "erf"], "binary", {"find_all": True}, {"sin", "erf"}),
        (forked, ["tanh"], "binary", {}, {"tanh"}),
        (forked, ["sin"], "block", {}, {"sin"}),
        (straight, ["exp"], "defined", {"start": "tanh", "end": "neg"}, {"tanh", "exp", "neg"}),
        (straight, ["sin"], "skip", {"skip_nodes": ["exp"]}, {"sin", "tanh"}),
    ],
)
def test_what_torch_misses(function, faults, method, arguments, right):
    assert ours(function, faults, method, **arguments) == right
    assert torchs(function, faults, method, **arguments) != right


@pytest.mark.parametrize("last", [True, False])
def test_block_from_one_end(last):
    right = {"sin", "tanh", "exp"} if last else {"exp", "neg", "erf"}
    assert ours(straight, ["exp"], "block", find_last_node=last) == right
    assert torchs(straight, ["exp"], "block", find_last_node=last) == right


def test_block_finds_a_range():
    assert ours(straight, [{"at": "neg", "with": ["tanh"]}], "block") == {"tanh", "exp", "neg"}


def test_accumulate_error_feeds_lowered_outputs_on():
    arguments = (straight, ["exp"], "sequential", True, True)
    assert ours(*arguments) == torchs(*arguments) == {"exp", "neg", "erf"}


def test_mistyped_node_is_refused():
    with pytest.raises(InputError, match="Did you mean 'tanh'"):
        ours(straight, ["exp"], "sequential", start="tahn")


def test_auto_is_the_default_and_settings_are_read_late():
    minimizer = TensorRTMinimizer(traced(straight), [torch.randn(4, 8)], lower_fn=lowering("sin", "neg"))
    assert {node.name for node in minimizer.minimize()} == {"sin", "neg"}
    minimizer.settings.traverse_method = "sequential"
    assert {node.name for node in minimizer.minimize()} == {"sin"}
    assert TensorRTMinimizer(minimizer.module, []).settings.traverse_method == "auto"


def test_users_module_and_inputs_are_left_alone_and_nothing_is_said(capfd, caplog):
    module = fx.symbolic_trace(nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(8), nn.Tanh()))
    inputs = [torch.randn(4, 8)]
    before = copy.deepcopy((module.state_dict(), inputs)), module.code, [dict(node.meta) for node in module.graph.nodes]
    seen = []

    def lower(mod, *arguments):
        seen.extend(node.target for node in mod.graph.nodes if node.op.startswith("call"))
        assert arguments[1:] == (7, False)
        return lowering("tanh")(mod, *arguments)

    with caplog.at_level(logging.INFO):
        (node,) = TensorRTMinimizer(module, inputs, max_batch_size=7, lower_fn=lower).minimize()
    assert node.target == "2" and module.training
    torch.testing.assert_close((module.state_dict(), inputs), before[0], rtol=0, atol=0)
    assert (module.code, [node.meta for node in module.graph.nodes]) == before[1:]
    assert (
        all(not target._schema.is_mutable for target in seen if hasattr(target, "_schema"))
        and aten.tanh.default in seen
    )
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_run_a_and_run_b_can_be_overridden():
    class WrongB(TensorRTMinimizer):
        def run_b(self, mod, inputs):
            return lowering("exp")(mod, inputs, 0, False)(*inputs)

    class BothWrong(WrongB):
        run_a = WrongB.run_b

    arguments = traced(straight), [torch.randn(4, 8)], close
    assert [node.name for node in WrongB(*arguments).minimize()] == ["exp"]
    assert BothWrong(*arguments).minimize() == set()


def test_get_nodes_run_nodes_and_print_reports(capsys):
    hidden = {"at": "neg", "how": "scale", "by": 1 / 1.5}  # undoes the fault in `exp`
    minimizer = TensorRTMinimizer(traced(straight), [torch.randn(4, 8)], lower_fn=lowering("exp", hidden))
    assert [node.name for node in minimizer.get_nodes("tanh", "neg")] == ["tanh", "exp", "neg"]
    assert minimizer.run_nodes("exp", "neg") and not minimizer.run_nodes("tanh", "exp")
    minimizer.settings.return_intermediate = True
    assert not minimizer.run_nodes("exp", "neg")
    minimizer.print_reports()
    assert "From tanh to exp: wrong_value" in capsys.readouterr().out


def test_report_is_the_command_lines():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(4, 8)
    theirs = support.hunt(model, *support.planted("tanh"), inputs=[x]).report
    settings = TensorRTMinizerSetting(backend="planted:backend", options={"faults": [{"at": "tanh"}]}, device="cpu")
    report = TensorRTMinimizer("model.pt2", "model.inputs.pt", settings=settings).report().to_dict()
    assert all(report[key] == theirs[key] for key in theirs.keys() - {"stats", "settings"})
    assert [node.name for node in TensorRTMinimizer(model, x, settings=settings).minimize()] == ["tanh"]


def test_closures_reach_workers():
    minimizer = TensorRTMinimizer(traced(straight), [torch.randn(4, 8)], close, lower_fn=lowering("neg"), jobs=1)
    assert [node.name for node in minimizer.minimize()] == ["neg"]


def test_inconclusive_is_not_an_empty_set():
    with pytest.raises(Inconclusive, match="this install is broken"):
        TensorRTMinimizer(
            traced(straight), [torch.randn(4)], lower_fn=lambda *a: planted.always_raises(*a[:2])
        ).minimize()


def test_implicit_batch():
    with pytest.raises(ValueError, match="explicit_batch_dimension"):
        TensorRTMinizerSetting(explicit_batch_dimension=False, use_experimental_rt=True)
    with pytest.raises(ValueError, match="no longer has an implicit batch"):
        TensorRTMinimizer(traced(straight), [torch.randn(4)], settings=TensorRTMinizerSetting(False)).minimize()


def test_mistyped_setting_is_warned_of():
    settings = TensorRTMinizerSetting()
    with pytest.warns(UserWarning, match="Did you mean 'traverse_method'"):
        settings.traverse_metod = "binary"


def test_public_names():
    assert all(hasattr(trt_minimize, name) for name in trt_minimize.__all__)
    assert trt_minimize.TensorRTMinimizerSetting is TensorRTMinizerSetting


class TestStrategyFlag:
    @pytest.mark.parametrize("method", ["sequential", "binary", "accumulate"])
    def test_finds_all(self, method):
        support.hunt(support.chain, *support.planted("mul", "exp"), "--strategy", method).found("mul", "exp")

    def test_finding_nothing_suggests_auto(self):
        result = support.hunt(
            support.chain, *support.planted({"at": "exp", "with": ["sin"]}), "--strategy", "sequential"
        )
        assert (result.code, result.names(), result.report["complete"]) == (1, [], False)
        assert "found nothing" in result.out and "--strategy auto" in result.out

    @pytest.mark.parametrize("narrowed", [("--start", "tanh"), ("--skip", "mul"), ("--start", "add", "--end", "exp")])
    def test_narrowing_never_changes_the_verdict(self, narrowed):
        result = support.hunt(support.chain, *support.planted("mul", "exp"), *narrowed)
        assert (result.code, result.names(), result.report["complete"]) == (1, [["exp"]], False)


@pytest.mark.slow
def test_memory_format_reaches_the_workers_from_any_script():
    Path("script.py").write_text(
        "import multiprocessing, torch, trt_minimize\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.t().clone(memory_format=torch.contiguous_format).sin()\n"
        "hunt = trt_minimize.TensorRTMinimizer(Model(), torch.randn(4, 8), lower_fn=lambda gm, *_: gm, jobs=1)\n"
        "print(hunt.report().verdict)\n"
    )
    done = run_script("script.py", env=ENVIRONMENT)
    assert done.stdout == "pass\n", done.stderr
