"""Samples are calls in order, judged on the user's own build against the user's own model. Faults are planted."""

import json
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from fixtures import agreement
from support import TESTS, Net, chain, hunt, planted, run, save
from trt_minimize import TensorRTMinimizer, TensorRTMinimizerSetting, apply_fix
from trt_minimize.store.tensors import TensorStore

STATELESS = ("--backend", "planted_stateless", "--import", "planted")


def report(model, inputs, **settings):
    return TensorRTMinimizer(model, inputs, settings=TensorRTMinimizerSetting(device="cpu", **settings)).report()


def test_build_that_returns_the_result_for_its_example():
    result = hunt(chain, "--backend", "planted:bakes_its_example").found("tanh")
    assert result.report["calls"][result.report["first_call"] - 1].endswith("(varied)")
    assert "with other values" in result.out


@pytest.mark.parametrize("ids", [[[5, 2, 7]], [[5]], [[1, 2, 3]]])
def test_baked_example_of_integers(ids):
    model = nn.Sequential(nn.Embedding(8, 8), nn.Tanh())
    hunt(model, "--backend", "planted:bakes_its_example", inputs=[torch.tensor(ids)]).found("tanh")


def test_earlier_output_that_a_later_call_overwrites():
    assert "After later calls" in hunt(chain, "--backend", "planted:reuses_its_outputs").found("neg").out


def test_input_that_the_build_writes_to():
    assert "input inputs_0 is not what" in hunt(chain, "--backend", "planted:clobbers_its_input").found("sin").out


def test_fault_from_the_second_call_on_beside_another_culprit():
    result = hunt(chain, *planted("sin", {"at": "exp", "with": ["add"], "from_call": 2})).found("sin", ["add", "exp"])
    assert (result.field("first_call"), result.field("flaky")) == ([1, 2], [False, False])


def test_pair_on_both_sides_of_another_culprit():
    hunt(chain, *planted("tanh", {"at": "add", "with": ["mul"]})).found(["mul", "add"], "tanh")


def test_second_call_fault_beside_a_number_that_pytorch_computes():
    faults = {"at": "item", "how": "raise"}, {"at": "cos", "with": ["sin"], "from_call": 5}
    assert hunt(lambda x: chain(x.sin().cos().abs()) * x.sum().item(), *planted(*faults)).names() == [
        ["sin", "cos"],
        ["item"],
    ]


def test_small_errors_of_all_the_other_nodes_add_up_in_the_verification():
    model = nn.Sequential(*(Net(torch.tanh if at == 60 else torch.abs) for at in range(121)))
    result = hunt(model, *planted("tanh", {"at": "abs", "by": 1.00005}), inputs=[torch.rand(4, 8) / 9])
    assert (sorted(result.field("kind")), result.report["complete"]) == (["drift", "wrong_value"], True)


@pytest.mark.slow
def test_write_that_is_dropped_beside_a_wrong_node():
    """Only the user's own graph has the write, so the functional graph does not go wrong as their build does."""

    def model(x):
        y = x.sin()
        y[:, :4].mul_(3)
        return y.tanh() + 1

    faults = "--option", "faults=[{'at': 'tanh'}, {'at': 'mul_', 'how': 'skip'}]"
    result = hunt(model, "--backend", "planted_compiler", "--import", "planted", *faults)
    assert (sorted(result.names()), result.report["verified_by"]) == ([["mul_"], ["tanh"]], "rebuilt_graph")


def test_verification_does_not_cut_through_a_unit():
    def rope(x):
        turn = torch.polar(torch.ones_like(x[:, :4]), x[:, :4])
        return torch.view_as_real(torch.view_as_complex(x.sin().view(4, 4, 2)) * turn).cos()

    hunt(rope, *planted("sin", complex_edges="raise")).found("sin")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "culprits", "stage", "words"),
    [
        ("running_average", ["copy_"], "state", "the buffer state"),
        ("write_to_a_row_of_an_input", ["copy_"], "state", "the input inputs_0"),
        ("transposed_input", ["inputs_0"], "input", "strides [40, 1, 5]"),
        ("inputs_that_share_storage", ["mul_"], "input", "share their storage"),
    ],
)
def test_write_or_layout_is_named_fixed_and_reproduced(name, culprits, stage, words, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    model, samples = agreement.build(name)
    path, inputs = save(model, *(tensor.clone() for tensor in samples[0]))
    torch.save(samples[0], inputs)
    result = run(path, inputs, *STATELESS, "--explain", "--fix", "--repro", "out")
    result.found(*culprits, kind="build_error" if name == "transposed_input" else "wrong_value")
    assert result.field("stage") == [stage] and words in result.out and result.field("repro")[0]["verified"]
    fixed = apply_fix(path, inputs, "report.json")
    for _ in range(3):
        ours, theirs = (agreement.placed(samples, "cpu")[0] for _ in range(2))
        torch.testing.assert_close((fixed(*ours), ours), (model(*theirs), theirs))


def test_lost_write_under_a_cast():
    model, samples = agreement.build("running_average")
    hunt(model, *STATELESS, "--precision", "bf16", inputs=samples[0]).found("copy_")


class Cache(nn.Module):
    """It has room for three calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(3, 8))
        self.register_buffer("used", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.rows.index_copy_(0, self.used, x.abs())
        self.used.add_(1)
        return self.rows.sum(0).sqrt()


def test_samples_after_a_full_cache_are_still_judged():
    model, _ = save(Cache(), torch.randn(1, 8))
    Path("samples").mkdir()
    for number in range(1, 11):
        torch.save(torch.randn(1, 8) * (100 if number == 10 else 1), f"samples/{number}.pt")
    assert "cannot go on to call 4 (4.pt)" in run(model, "samples").passed().out
    result = run(model, "samples", *planted({"at": "abs", "above": 50})).found("abs_1")
    assert result.report["first_call"] == 10 and result.report["calls"][:10] == [f"{n}.pt" for n in range(1, 11)]


class Counting(nn.Module):
    """Export fixes `calls` in the graph."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.sin() * self.calls


def test_reference_is_the_model_and_not_its_export():
    found = report(Counting().eval(), torch.randn(4), backend="planted:backend")
    assert (found.verdict, found.first_call, found.culprits) == ("fail", 2, [])
    assert "could not run" in found.notes[0]
    assert report(Counting().eval(), torch.randn(4), backend="aot_eager").verdict == "pass"


def test_module_that_cannot_be_copied_is_hunted_as_exported():
    model = Net(lambda m, x: x.tanh(), lock=threading.Lock())
    assert report(model, torch.randn(4), backend="aot_eager").verdict == "pass"


def test_verdict_comes_from_really_casting_a_module():
    """Export writes `x.dtype` as float32, so only a real cast overflows here."""
    model = Net(lambda x: (x.float() * 1e5).to(x.dtype) / 1e5)
    assert report(model, torch.rand(4) + 1, backend="eager", precision="fp16").verdict == "fail"


def test_log_has_each_trial_and_its_outcome():
    hunt(chain, *planted("tanh"), "--log", "trials.jsonl").found("tanh")
    lines = [json.loads(line) for line in Path("trials.jsonl").read_text().splitlines()]
    assert len({line["hash"] for line in lines}) == len(lines)
    (whole,), (verify,) = ([line for line in lines if line["kind"] == kind] for kind in ("Whole", "Verify"))
    assert (whole["outcome"]["status"], verify["outcome"]["status"]) == ("wrong_value", "match")
    assert verify["trial"] == {"attempt": 0, "fallback": ["tanh"]}


@pytest.mark.parametrize("dtype", [torch.long, torch.bool])
def test_varied_call_leaves_a_mask_alone(dtype):
    """Rotating the ids does not change this sum, so a stronger variation is made."""
    seen = set()

    def lower(module, *_):
        return lambda *inputs: seen.update(bool(x.any()) for x in inputs) or module(*inputs)

    model = Net(lambda ids, mask: (ids.float() * mask).sum())
    inputs = [torch.tensor([7, 3, 9, 4]), torch.ones(4, dtype=dtype)]
    report = TensorRTMinimizer(model, inputs, lower_fn=lower).report()
    assert report.verdict == "pass" and report.calls[-1].endswith("(varied)") and seen == {True}, report.message


def test_large_samples_are_not_all_stored_and_a_fault_in_the_last_is_found(monkeypatch):
    written, put = set(), TensorStore.put

    def noting(store, name, *args, **kwargs):
        written.add((store.folder.name, name))
        put(store, name, *args, **kwargs)

    monkeypatch.setattr(TensorStore, "put", noting)
    monkeypatch.setattr("trt_minimize.graph.record._MOST_BYTES", 0)
    samples = [(torch.rand(4, 8) + 5 * (at == 7),) for at in range(8)]
    faulty = {"backend": "planted:backend", "options": {"faults": [{"at": "mul", "above": 8}]}}
    found = report(Net(lambda x: (x * 2).neg().abs()), samples, **faulty)
    assert [node.name for each in found.culprits for node in each.nodes] == ["mul"] and found.complete
    assert 3 <= sum(name == "neg" and folder.startswith("values") for folder, name in written) <= 4
