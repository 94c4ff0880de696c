"""The files that users have, and the ones that must be refused."""

import argparse
import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from torch import fx, nn

import custom_ops
from support import TESTS, Net, chain, cli, planted, process, run, run_script, save

TANH = planted("tanh")


def rewrite_archive(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


TRACE_SCRIPT = """
import torch

@torch.fx.wrap
def helper(x):
    return x.tanh()

if __name__ == "__main__":
    torch.save(torch.fx.symbolic_trace(lambda x: helper(x) + 1), "model.pt")
"""


class TestModels:
    def test_graph_module_with_leaves_wrapped_functions_and_defaults(self):
        torch.save(fx.symbolic_trace(custom_ops.Scaled().eval()), "model.onnx")  # the name does not matter
        torch.save(torch.randn(4, 8), "x")
        result = run("model.onnx", "x", *planted("linear", "clamp")).found("linear", "clipped")
        assert result.field("nodes")[0][0]["module"] == "linear"

    def test_one_traced_node_can_be_many_ops(self):
        torch.save(fx.symbolic_trace(nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16)).eval()), "model.pt")
        torch.save(torch.randn(3, 2, 8), "x.pt")
        result = run("model.pt", "x.pt", *planted("layer_norm")).found("_0", "_0")
        nodes = [(nodes[0]["aten_name"], nodes[0]["module"]) for nodes in result.field("nodes")]
        assert nodes == [("layer_norm", "0"), ("layer_norm_1", "0")]

    def test_module_in_training_mode(self):
        torch.save(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8), nn.Tanh()), "model.pt")
        torch.save(torch.randn(4, 8), "x.pt")
        assert "training mode" in run("model.pt", "x.pt", *TANH).found("tanh").out

    def test_embedded_inputs(self):
        run(save(chain)[0], *TANH).found("tanh")

    @pytest.mark.slow
    def test_transformers_export(self):
        import transformers

        config = transformers.BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
        batch = transformers.BatchEncoding(
            {"attention_mask": torch.ones(1, 4).long(), "input_ids": torch.arange(4)[None]}
        )
        keywords = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
        torch.export.save(torch.export.export(transformers.BertModel(config).eval(), (), keywords), "bert.pt2")
        torch.save(batch, "batch.pt")
        process("bert.pt2", "batch.pt", *TANH, "--jobs", 0).found("tanh")  # a new process knows no ModelOutput

    def test_import_reaches_the_workers(self):
        files = save(lambda x: custom_ops.double(x).tanh())
        process(*files, *TANH, "--jobs", 1, "--import", TESTS / "custom_ops.py").found("tanh")

    def test_class_from_the_script_that_saved_it(self, monkeypatch):
        Path("train_script.py").write_text(
            "import torch\nclass Mine(torch.nn.Module):\n  def forward(s, x): return x.tanh()"
        )
        with monkeypatch.context() as patch:
            mine = type("Mine", (nn.Module,), {"__module__": "__main__"})
            patch.setattr(sys.modules["__main__"], "Mine", mine, raising=False)
            torch.save(mine(), "model.pt")
        torch.save(torch.randn(4), "x.pt")
        run("model.pt", "x.pt").refused("__main__.Mine", "--import")
        run("model.pt", "x.pt", *TANH, "--import", "train_script.py").found("tanh")

    def test_traced_in_a_script_with_its_own_wrapped_function(self):
        Path("trace_script.py").write_text(TRACE_SCRIPT)
        assert run_script("trace_script.py").returncode == 0
        torch.save(torch.randn(4), "x.pt")
        run("model.pt", "x.pt", *TANH, "--import", "trace_script.py").found("helper")

    def test_ops_that_the_models_own_file_defines_reach_the_workers(self):
        code = "def f(): return support.Net(lambda x: custom_ops.double(x).tanh()), torch.ones(4)"
        Path("own_ops.py").write_text(f"import torch, custom_ops, support\n{code}")
        run("own_ops.py:f", *TANH, "--jobs", 1).found("tanh")

    def test_model_code_that_exits_is_not_a_pass(self):
        Path("quits.py").write_text("import sys\ndef f(): sys.exit(0)")
        run("quits.py:f").refused("sys.exit(0)")
        run("quits.py:f", "--markdown", "quits.py").refused("would overwrite")

    def test_function_that_builds_the_model(self):
        Path("make.py").write_text(
            "import torch\ndef alone(): return torch.nn.Tanh()\ndef both(): return alone(), (torch.randn(4),)"
        )
        torch.save(torch.randn(4), "x.pt")
        run("make.py:both", *TANH).found("tanh")
        run("make.py:alone", "x.pt", *TANH).found("tanh")
        run("make.py:alone").refused("INPUTS")
        run("make.py:bot").refused("Did you mean 'both'")
        run("make.py").refused("make.py:FUNCTION")

    def test_saved_on_another_gpu(self):
        model = Net(lambda m, x: (m.linear(x) + torch.arange(8, device=x.device)).tanh(), linear=nn.Linear(8, 8))
        files = save(model)
        torch.save(model.linear, "model.pt")
        on_gpu = {
            b'{"type": "cpu", "index": null}': b'{"type": "cuda", "index": 3}',
            b"X\x03\0\0\0cpu": b"X\x06\0\0\0cuda:3",
        }
        changed = []

        def move(name, data):
            for old, new in on_gpu.items() if name.endswith((".json", "data.pkl")) else ():
                changed.append(old in data)
                data = data.replace(old, new)
            return data

        for path in (*files, "model.pt"):
            changed.clear()
            rewrite_archive(path, move)
            assert any(changed)
        run(*files, *TANH).found("tanh")
        run("model.pt", files[1], *planted("linear")).found("linear")


A, B = torch.arange(32.0).view(4, 8) / 40, torch.linspace(-1, 1, 32).view(4, 8)
FORMS = {
    "list": lambda path: torch.save([A, B], path),
    "dict in any order": lambda path: torch.save({"right": B, "left": A}, path),
    "args and kwargs": lambda path: torch.save(((A,), {"right": B}), path),
    "strided, with grad": lambda path: torch.save((A.t().contiguous().t(), nn.Parameter(B)), path),
    "legacy pickle": lambda path: torch.save((A, B), path, _use_new_zipfile_serialization=False),
    "npz by name": lambda path: numpy.savez(path, right=B.numpy(), left=numpy.asfortranarray(A.numpy())),
    "npz by position": lambda path: numpy.savez_compressed(path, A.numpy().astype(">f4"), B.numpy()),
    "safetensors": lambda path: safetensors.torch.save_file({"right": B, "left": A}, path),
}


class TestInputs:
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("model", ["model.pt2", "model.pt"])
    def test_every_form_gives_the_same_report(self, model, form):
        save(custom_ops.Pair(), A, B)
        torch.save(custom_ops.Pair(), "model.pt")
        torch.save((A, B), "x.npz")
        clean = run(model, "x.npz", *TANH).found("tanh").report
        FORMS[form]("x.npz")
        trust = ["--trust-inputs"] if form == "legacy pickle" and torch.__version__ >= "2.16" else []
        assert run(model, "x.npz", *TANH, *trust).report | {"stats": 0} == clean | {"stats": 0}

    def test_lone_tensor_and_npy(self):
        model, inputs = save(chain, A)
        torch.save(A, "x.pt")
        numpy.save("x.npy", A.numpy())
        errors = [run(model, file, *TANH).found("tanh").report["error"] for file in (inputs, "x.pt", "x.npy")]
        assert errors == errors[:1] * 3

    def test_nested_containers_scalars_and_none(self):
        def model(parts, scale, bias, mode):
            return (parts["a"] * scale - parts["b"][1]).tanh() if bias is None and mode == "on" else None

        files = save(model, {"a": A, "b": (A, B)}, 2.5, None, "on")
        clean = run(*files, *TANH).found("tanh").report["error"]
        torch.save([{"b": [A, B], "a": A}, 2.5, None, "on"], "x.pt")
        assert run(files[0], "x.pt", *TANH).report["error"] == clean
        torch.save([{"b": [A, B], "a": A}, 3.5, None, "on"], "x.pt")
        run(files[0], "x.pt").refused("2.5", "3.5")

    def test_file_that_needs_trust(self):
        marker = Path("ran")

        class Payload:
            def __reduce__(self):
                return torch.save, (0, str(marker))

        model, _ = save(lambda x, extra: x.tanh(), A, None)
        torch.save((A, Payload()), "x.pt")
        run(model, "x.pt").refused("torch.serialization.save", "--trust-inputs")
        assert not marker.exists()
        run(model, "x.pt", *TANH, "--trust-inputs").found("tanh")
        torch.save(argparse.Namespace(x=A), "x.pt")
        run(model, "x.pt").refused("argparse.Namespace", "--trust-inputs")

    @pytest.mark.parametrize(
        ("inputs", "words"),
        [
            ((A,), ["number", "expected 2: left, right", "given    1"]),
            ((A, B, B), ["number", "given    3"]),
            ({"left": A, "rihgt": B}, ["Did you mean 'right'"]),
            ((A, B[:2]), ["'right'", "expected [4, 8]", "given    [2, 8]"]),
            ((A.double(), B), ["'left'", "expected float32[4, 8]", "given    float64[4, 8]"]),
            ((A, B.to_sparse()), ["dense"]),
        ],
    )
    def test_wrong_inputs(self, inputs, words):
        torch.save(inputs, "x.pt")
        run(save(custom_ops.Pair(), A, B)[0], "x.pt").refused("x.pt", *words)

    @pytest.mark.parametrize(
        ("inputs", "words"), [((A, B), ["expected 1"]), (A[:, :3], ["[4, 3]"]), (A.double(), ["float64"])]
    )
    def test_wrong_inputs_for_a_module(self, inputs, words):
        torch.save(nn.Linear(8, 2), "model.pt")
        torch.save(inputs, "x.pt")
        run("model.pt", "x.pt").refused("x.pt", *words)

    def test_limits(self):
        model, _ = save(chain)
        deep, wide = A, [A]
        for _ in range(100):
            deep = [deep]
        for _ in range(40):
            wide = [wide, wide]
        for inputs, words in [(deep, "64 levels"), (wide, "100,000 items"), (torch.zeros(1).expand(2**40), "32 GiB")]:
            torch.save(inputs, "x.pt")
            run(model, "x.pt").refused(words)
        with zipfile.ZipFile("x.npz", "w") as archive:
            archive.writestr("x.npy", b"")
            archive.infolist()[0].file_size = 2**31 - 1  # what a bomb's directory declares
        run(model, "x.npz").refused("100 times")


def truncated(path):
    torch.save(nn.Linear(8, 8), path)
    Path(path).write_bytes(Path(path).read_bytes()[:300])


def with_op(op):
    def write(path):
        Path(save(torch.tanh)[0]).rename(path)
        rewrite_archive(path, lambda _, data: data.replace(b"torch.ops.aten.tanh", op))

    return write


BAD_MODELS = {
    "state_dict": (lambda path: torch.save(nn.Linear(8, 8).state_dict(), path), "state_dict", "torch.export.save"),
    "checkpoint": (lambda path: torch.save({"epoch": 3, "model": nn.Linear(8, 8).state_dict()}, path), "checkpoint"),
    "safetensors": (lambda path: safetensors.torch.save_file({"weight": A}, path), "no graph"),
    "TorchScript": (lambda path: torch.jit._trace.trace(nn.Tanh(), A).save(str(path)), "TorchScript"),
    "ONNX": (lambda path: Path(path).write_bytes(b"\x08\x08\x12\x07pytorch\x1a\x042.11"), "truncated"),
    "engine": (lambda path: Path(path).write_bytes(b"ftrt" + bytes(60)), "TensorRT engine"),
    "compiled": (with_op(b"torch.ops.tensorrt.execute_engine"), "already compiled"),
    "plain pickle": (lambda path: Path(path).write_bytes(pickle.dumps(A)), "torch.save"),
    "empty": (lambda path: Path(path).touch(), "empty"),
    "truncated": (truncated, "truncated"),
    "LFS": (lambda path: Path(path).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "text": (lambda path: Path(path).write_text("hello"), "is not a file that torch.save"),
    "missing": (lambda path: None, "No such file"),
    "folder": (lambda path: Path(path).mkdir(), "directory"),
    "custom op": (with_op(b"torch.ops.mine.special"), "mine::special", "--import"),
}


class TestRefusals:
    @pytest.mark.parametrize("what", BAD_MODELS)
    def test_models(self, what):
        write, *words = BAD_MODELS[what]
        write("bad.pt")
        torch.save(A, "x.pt")
        assert run("bad.pt", "x.pt").refused(*words).report is None

    def test_swapped_arguments(self):
        model, inputs = save(chain)
        run(inputs, model).refused("swapped")
        torch.save(nn.Tanh(), "model.pt")
        run(model, "model.pt").refused("swapped")

    @pytest.mark.parametrize(
        ("flags", "words"),
        [
            (["--start", "tahn"], ["Did you mean 'tanh'"]),
            (["--start", "exp", "--end", "sin"], ["comes after"]),
            (["--stratgy", "auto"], ["--strategy"]),
            (["--strategy", "binray"], ["Did you mean 'binary'"]),
            (["--strategy", "skip"], ["--skip"]),
            (["--backend", "inducter"], ["Did you mean 'inductor'"]),
            (["--backend", "planted:backnd"], ["Did you mean 'backend'"]),
            (["--backend", "nowhere:backend"], ["nowhere"]),
            (["--backend", "inductor", "--option", "max_autotun=True"], ["max_autotune"]),
            (["--backend", "planted:always_raises", "--option", "a=1"], ["options="]),
            (["--option", "novalue"], ["KEY=VALUE"]),
            (["--experimental-rt"], ["TensorRT runtime"]),
            (["--rtol", "nan"], ["finite"]),
            (["--time-limit", "nan"], ["seconds"]),
            (["--html", "x" * 300], ["cannot write"]),
            (["--device", "gpu"], ["cuda:N"]),
            (["--import", "missing.py"], ["no such file"]),
            (["--profile", "x=1,2"], ["MIN,OPT,MAX"]),
        ],
    )
    def test_flags(self, flags, words):
        run(*save(chain), *flags).refused(*words)

    @pytest.mark.parametrize(
        "flags",
        [
            ("--json", "no/r.json"),
            ("--html", "."),
            ("--repro", "model.pt2/x"),
            ("--junit", "model.pt2"),
            ("--html", "report.json"),
        ],
    )
    def test_output_paths_are_checked_before_the_hunt(self, flags):
        run(*save(chain), *planted(log="log"), *flags).refused(flags[1])
        assert not Path("log").exists() and zipfile.is_zipfile("model.pt2")


def test_json_on_stdout_is_alone_there():
    Path("noisy.py").write_text("import os\ndef backend(gm, x):\n  print('chatter'); os.write(1, b'more'); return gm")
    result = cli(*save(chain), "--backend", "noisy.py:backend", "--jobs", 0, "--json", "-")
    assert json.loads(result.out)["verdict"] == "pass" and "PASS" in result.err and "chatter" not in result.err
