"""--explain, --level, --fix and --repro, on planted faults and on PyTorch's own in fp16."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import custom_ops
from fixtures import models
from support import TESTS, Net, chain, hunt, planted, run, run_script, save
from trt_minimize import InputError, apply_fix


def softplus(x):
    return F.softplus(x.sin()) + 1


def pasted(result):
    fix = result.report["fix"]
    assert fix["verified"] and fix["code"] in result.out
    scope = {}
    exec(fix["code"], scope)
    return scope["fixed"]


def changes(result):
    return {key: value for key, value in result.report["fix"]["changes"].items() if value}


class TestExplain:
    def test_nothing_runs_unasked(self):
        result = hunt(chain, *planted("tanh"))
        assert (result.field("stage"), result.field("repro"), result.report["fix"]) == ([None], [None], None)
        assert result.out.splitlines()[-1].startswith("Next: add --fix")

    @pytest.mark.parametrize(("scale", "word"), [(1e3, "overflows"), (1e-5, "vanishes")])
    def test_precision(self, scale, word):
        x = (torch.rand(4, 8) + 1) * scale
        result = hunt(lambda x: (x * x).log(), "--precision", "fp16", "--explain", inputs=[x]).found(["mul", "log"])
        assert result.field("stage") == ["precision"] and word in result.out
        assert result.field("value_range")[0] == pytest.approx([float(x.min()) ** 2, float(x.max()) ** 2])

    def test_engine_with_the_backends_message(self):
        result = hunt(
            chain, *planted({"at": "tanh", "how": "raise", "by": "no kernel"}), "--explain", "--precision", "fp16"
        )
        assert result.field("stage") == ["engine"] and result.out.count("no kernel") == 1

    def test_decomposition(self, monkeypatch):
        """The fault is planted in inductor's table. Code generation, which needs a C++ compiler, is left out."""
        from torch._inductor import compile_fx, decomposition
        from torch.fx.experimental.proxy_tensor import make_fx

        table = {torch.ops.aten.softplus.default: lambda x, *_: x.relu()}
        monkeypatch.setattr(decomposition, "select_decomp_table", lambda: table)
        monkeypatch.setattr(compile_fx, "compile_fx", lambda gm, inputs, **_: make_fx(gm, table)(*inputs))
        assert hunt(softplus, "--backend", "inductor", "--explain").found("softplus").field("stage") == [
            "decomposition"
        ]

    @pytest.mark.parametrize(
        ("faults", "level", "outcome", "primitives"),
        [
            (["softplus", "log1p", "prims.log1p"], "prims", "primitive", ["prims.log1p.default"]),
            (
                ["softplus", "log1p", {"at": "prims.log1p", "how": "raise"}],
                "prims",
                "primitive",
                ["aten.log1p.default"],
            ),
            (["softplus"], "prims", "decomposed_form_is_right", []),
        ],
    )
    def test_descent(self, faults, level, outcome, primitives):
        (descent,) = hunt(softplus, *planted(*faults), "--explain").found("softplus").field("descent")
        assert (descent["level"], descent["result"], descent["primitives"]) == (level, outcome, primitives)

    @pytest.mark.parametrize(("level", "op"), [("core", "aten.log1p.default"), ("prims", "prims.log1p.default")])
    def test_level(self, level, op):
        result = hunt(softplus, *planted("softplus", "log1p", "prims.log1p"), "--level", level).found("softplus")
        assert result.field("nodes")[0][0]["op"] == op

    @pytest.mark.slow
    def test_op_that_torch_cannot_decompose_stays_whole(self):
        def model(x):
            return torch.linalg.solve(x[0], F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2)).tanh()

        flags = planted("tanh", "prims.tanh")
        assert (
            "ATen level" not in hunt(model, *flags, "--level", "prims", inputs=[torch.randn(1, 4, 4)]).found("tanh").out
        )

    def test_level_never_changes_the_verdict(self):
        result = hunt(softplus, *planted("softplus"), "--level", "core")
        assert (result.code, result.names(), result.report["complete"]) == (
            1,
            [],
            False,
        ) and "--level aten" in result.out


class TestFix:
    def test_decomposing_keeps_every_node_lowered(self):
        result = hunt(softplus, *planted("softplus"), "--fix")
        assert (
            changes(result) == {"decompose": ["aten.softplus.default"]} and result.report["fix"]["lowered_share"] == 1
        )
        x = torch.randn(4, 8)
        torch.testing.assert_close(pasted(result)(x), softplus(x))

    def test_nodes_in_pytorch(self):
        def model(x, y):
            values, indices = (x @ y).max(1)
            return {"values": values.exp(), "rest": [indices, None]}

        x, y = torch.randn(4, 8), torch.randn(8, 8)
        result = hunt(model, *planted("max"), "--fix", inputs=[x, y])
        fix = result.report["fix"]
        assert changes(result) == {"pytorch_nodes": ["max_1"]} and fix["lowered_share"] == pytest.approx(2 / 3)
        assert fix["error_before"]["value"] > 0.1 > fix["error_after"]["value"]
        assert fix["latency_ms"] > 0 and fix["unfixed_latency_ms"] > 0
        assert "cosine" not in result.out and "Next: add --explain --repro" in result.out
        for fixed in (pasted(result), apply_fix(Net(model), (x, y), "report.json")):
            torch.testing.assert_close(fixed(-x, y), model(-x, y))
            with pytest.raises(InputError, match="wrong shape"):
                fixed(x[:2], y)

    def test_fp32_for_an_overflow(self):
        model, inputs = models.build("fp16_overflow")
        result = hunt(model, "--precision", "fp16", "--fix", inputs=inputs)
        assert changes(result) == {"fp32_nodes": ["pow_1", "mean", "add", "rsqrt", "mul"]}
        torch.testing.assert_close(pasted(result)(*inputs), model(*inputs), rtol=0, atol=5e-3)

    def test_drift_gets_the_fewest_nodes_in_fp32(self):
        result = hunt(lambda x: ((x.sin() + 2000) - 2000).tanh(), "--precision", "fp16", "--fix", "--explain")
        result.found(["add", "sub"], kind="drift")
        assert changes(result) == {"fp32_nodes": ["add", "sub"]} and result.field("stage") == ["precision"]

    def test_fixed_model_keeps_its_state(self):
        model = Net(lambda m, x: m.total.add_(x.tanh()).cos(), unused=None)
        model.register_buffer("total", torch.ones(4, 8))
        fixed = pasted(hunt(model, *planted("tanh"), "--fix"))
        for x in torch.randn(3, 4, 8):
            torch.testing.assert_close(fixed(x), model(x))

    def test_what_did_not_match_is_not_offered(self):
        result = hunt(chain, *planted("sin", "exp"), "--fix", "--start", "tanh")
        assert (result.report["fix"]["verified"], result.report["fix"]["code"]) == (False, "")
        with pytest.raises(InputError, match="no verified fix"):
            apply_fix("model.pt2", None, "report.json")


def verdict_of(script):
    """Run a reproducer in this process. The hunt has already run it in a new one."""
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    return stop.value.code


PLUG_IN = "import planted\ndef backend(gm, inputs): return planted.backend(gm, inputs, {{'faults': {faults}}})"


class TestRepro:
    @pytest.mark.slow
    def test_small_private_and_gone_with_the_fault(self, monkeypatch):
        monkeypatch.setenv("PYTHONPATH", str(TESTS))
        Path("plug.py").write_text(PLUG_IN.format(faults=[{"at": "linear"}]))
        model = nn.Sequential()
        for name in ("secret_a", "secret_b"):
            model.add_module(name, nn.Linear(256, 256))
        result = hunt(model, "--backend", "plug.py:backend", "--repro", "out", inputs=[torch.randn(64, 256)])
        (folder,) = Path("out").iterdir()
        assert [(r["verified"], r["real_data"]) for r in result.field("repro")] == [(True, [])] * 2
        assert sorted(file.name for file in folder.iterdir()) == ["REPORT.md", "planted.py", "plug.py", "repro.py"]
        script, text = (folder / "repro.py").read_text(), (folder / "REPORT.md").read_text()
        assert "torch.randn([2, 2])" in script and "trt_minimize" not in script and "secret" not in script + text
        assert torch.__version__ in text
        assert str(Path.cwd()) not in script + text and str(TESTS) not in script + text
        assert "# weight_0: float32[2, 2]" in text and "aten.linear.default(input_0, " in text and ": expected " in text
        assert run_script(folder.resolve() / "repro.py", cwd="/", env={}).returncode == 1
        (folder / "plug.py").write_text("def backend(gm, inputs): return gm")
        assert run_script(folder.resolve() / "repro.py", cwd="/", env={}).returncode == 0

    def test_bug_report_names_the_argument_that_matters(self):
        model = Net(lambda x, mask: nn.functional.scaled_dot_product_attention(x, x, x, mask, scale=0.5))
        inputs = torch.randn(1, 2, 8, 8), torch.rand(8, 8) < 0.7
        hunt(model, "--backend", "planted:drops_the_mask", "--repro", "out", inputs=inputs)
        text = next(Path("out").glob("*/REPORT.md")).read_text()
        assert text.count("The fault is gone when") == 1 and "gone when `attn_mask` of" in text

    def test_real_data_stays_when_it_must_and_an_old_folder_is_kept(self):
        x = torch.full((4, 8), 0.01)
        x[0, 0] = 1e4
        Path("out/01-abs").mkdir(parents=True)
        result = hunt(
            torch.abs, *planted({"at": "abs", "above": 9999}), "--repro", "out", inputs=[x.repeat(8, 8).triu().tril(0)]
        )
        assert result.field("repro")[0] | {"size_bytes": 0} == {
            "folder": "out/01-abs.2",
            "verified": True,
            "real_data": ["input_0"],
            "size_bytes": 0,
            "copied": ["planted.py"],
            "needs": [],
            "private_folder": "out/01-abs.2.private",
        }
        assert sorted(file.name for file in Path("out/01-abs.2").iterdir()) == ["REPORT.md", "planted.py", "repro.py"]
        assert "real data" in result.out and verdict_of("out/01-abs.2/repro.py") == 1

    def test_precision(self):
        model, inputs = models.build("fp16_overflow")
        assert hunt(model, "--precision", "fp16", "--repro", "out", inputs=inputs).field("repro")[0]["verified"]

    def test_higher_order_and_custom_ops_and_build_errors(self):
        def model(x):
            return torch.cond(x.sum() > 0, lambda y: custom_ops.double(y).clamp(max=torch.inf), torch.cos, (x.sin(),))

        flags = planted({"at": "cond", "how": "raise", "by": '"""\\'})
        result = hunt(model, *flags, "--import", "custom_ops", "--repro", "out").found("cond", kind="build_error")
        assert result.field("repro")[0]["verified"]


@pytest.mark.slow
def test_fix_and_repro_hold_for_dynamic_shapes_and_many_samples():
    model, first = save(chain, dynamic_shapes=(({0: torch.export.Dim("batch", max=16)},),))
    torch.save(torch.randn(9, 8), "second.pt")
    faults = ({"at": op, "dynamic": True} for op in ("tanh", "prims.tanh"))
    result = run(model, first, "second.pt", *planted(*faults), "--explain", "--fix", "--repro", "out").found("tanh")
    assert result.field("repro")[0]["verified"] and result.field("descent")[0]["result"] == "primitive"
    x = torch.randn(13, 8)
    torch.testing.assert_close(pasted(result)(x), chain(x))


@pytest.mark.slow
def test_reproducer_names_the_file_that_its_plug_in_reads_and_does_not_copy_it():
    Path("faults.json").write_text('{"faults": [{"at": "tanh"}]}')
    Path("unread.json").write_text("{}")
    Path("reader.py").write_text(
        "import json, planted\nOPTIONS = json.load(open('faults.json'))\n"
        "def backend(gm, inputs):\n    return planted.backend(gm, inputs, OPTIONS)"
    )
    (repro,) = hunt(chain, "--backend", "reader.py:backend", "--repro", "out").field("repro")
    assert repro["verified"] and (sorted(repro["copied"]), repro["needs"]) == (
        ["planted.py", "reader.py"],
        ["faults.json"],
    )
    assert {file.suffix for file in Path("out").rglob("*") if not file.is_dir()} == {".py", ".md"}


@pytest.mark.slow
def test_reproducer_gets_no_weights_and_says_what_it_needs():
    torch.save(torch.ones(2), "private.pt")
    Path("loader.py").write_text(
        "import torch, planted\ndef backend(gm, inputs):\n    torch.load('private.pt')\n"
        "    return planted.backend(gm, inputs, {'faults': [{'at': 'tanh', 'how': 'raise'}]})"
    )
    result = hunt(chain, "--backend", "loader.py:backend", "--repro", "out")
    assert result.field("repro")[0]["verified"] and not list(Path("out").rglob("private.pt"))
    assert "Your code reads private.pt, which was not copied" in result.out


@pytest.mark.slow
def test_reproducer_takes_8_bit_floats():
    x = torch.randn(4, 8).to(torch.float8_e4m3fn)
    result = hunt(lambda x: x.t().float(), *planted({"at": "t", "how": "raise"}), "--repro", "out", inputs=[x])
    assert [(repro["verified"], repro["real_data"]) for repro in result.field("repro")] == [(True, [])]
