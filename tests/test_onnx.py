"""The route through ONNX, with the real exporter and ONNX Runtime. A fault is planted unless a test says otherwise."""

import re
import runpy
from contextlib import suppress
from pathlib import Path

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional

import onnx_cases as cases
from support import ENVIRONMENT, Net, chain, cli, hunt, modelopt, process, run, run_script, save
from trt_minimize.backends.onnx.session import RuntimeSession

ORT, OLD = ("--backend", "onnxruntime"), ("--option", "dynamo=False")
BACKENDS = [ORT, pytest.param(("--backend", "onnx-tensorrt", "--device", "cuda"), marks=pytest.mark.onnx_tensorrt)]
both = pytest.mark.parametrize("backend", BACKENDS, ids=["onnxruntime", "tensorrt"])


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.setattr(torch.onnx, "export", cases.plant())


def export(model, inputs, path="model.onnx", **options):
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    cases.EXPORT(model, args, path, kwargs=kwargs, verbose=False, **options)
    return path


@both
@pytest.mark.parametrize("exporter", [(), OLD], ids=["dynamo", "tracing"])
def test_healthy_model_with_keywords_and_dynamic_shapes_passes(backend, exporter):
    for rows in (2, 5):
        torch.save({"x": torch.randn(rows, 8), "gate": torch.randn(rows, 8)}, f"{rows}.pt")
    run("onnx_cases:gated", "2.pt", "5.pt", *backend, *exporter).passed()


def test_healthy_stream_of_keywords_with_changing_sizes_passes():
    run("onnx_cases:gated_stream", *ORT).passed()


@both
def test_exporter_fault_gets_its_line_nodes_stage_fix_file_and_reproducer(backend, planted):
    result = run("onnx_cases:gated", *backend, "--explain", "--save-fix", "fixed.onnx").found("tanh")
    (culprit,) = result.report["culprits"]
    assert culprit["stage"] == "exporter" and "self.first(x).tanh()" in culprit["nodes"][0]["code"]
    assert "In ONNX: Sinh node_tanh" in result.out and "dynamo=False" in result.report["fix"]["recipe"]
    model, inputs = cases.gated()
    (got,) = RuntimeSession("fixed.onnx").run({"x": inputs["x"], "gate": inputs["gate"]})
    torch.testing.assert_close(got, model(**inputs)["scores"])


@both
@pytest.mark.slow
def test_reproducer_writes_a_small_onnx_file_and_a_polygraphy_command(backend):
    """A real fault, of the old exporter, which no longer changes: it leaves out the threshold."""
    result = hunt(lambda x: functional.softplus(x.sin(), 2, 1).cos(), *backend, *OLD, "--repro", "out", "--explain")
    assert result.found("softplus").field("stage") == ["exporter"] and "Softplus" in result.out
    folder = Path(result.field("repro")[0]["folder"])
    assert result.field("repro")[0]["verified"] and "polygraphy run model.onnx" in (folder / "REPORT.md").read_text()
    assert "Softplus" in [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]
    assert run_script(folder / "data_loader.py").returncode == 0 and (folder / "inputs.npz").exists()


REPORTED = {  # in issues 111159, 101535 and 105349 of pytorch/pytorch
    "index_add": ("x.index_add(0, self.rows, x)", False),
    "scatter_reduce": ("x.scatter_reduce(0, (x > 0).long(), x, 'mean')", True),
    "avg_pool2d": ("torch.nn.functional.avg_pool2d(x[None], 2, divisor_override=3)", True),
}


@pytest.mark.slow
@pytest.mark.parametrize("op", REPORTED)
def test_real_fault_from_a_public_report_is_traced_to_its_line(op):
    line, dynamo = REPORTED[op]
    Path(file := f"{op}.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        x = x.sin()\n"
        f"        x = {line}\n"
        "        return x.cos()\n"
        "def build():\n"
        "    (model := Model().eval()).register_buffer('rows', torch.tensor([0, 0, 1, 1]))\n"
        "    return model, torch.randn(4, 8)\n"
    )
    model, x = runpy.run_path(file)["build"]()
    with suppress(Exception):
        if torch.allclose(
            RuntimeSession(export(model, (x,), dynamo=dynamo, input_names=["x"])).run({"x": x})[0], model(x), atol=1e-4
        ):
            pytest.skip("these versions have repaired it")
    result = run(f"{file}:build", *ORT, "--option", f"dynamo={dynamo}", "--explain")
    assert (result.names(), result.field("stage"), result.report["complete"]) == ([[op]], ["exporter"], True), (
        result.out
    )
    assert result.field("nodes")[0][0]["source"] == f"{file}:5"


@pytest.mark.slow
def test_op_that_cannot_be_exported_is_named_and_is_not_left_to_pytorch():
    """Neither exporter has this op."""
    result = hunt(lambda x: x.sin().lgamma().cos(), *ORT, "--explain", "--save-fix", "fixed.onnx")
    assert result.found("lgamma", kind="build_error").field("stage") == ["exporter"]
    assert "cannot leave lgamma to PyTorch" in result.out and not Path("fixed.onnx").exists()


@pytest.mark.slow
def test_branch_that_only_the_export_takes_is_judged():
    Path("branching.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.cos() if torch.onnx.is_in_onnx_export() else x.sin()\n"
        "def build():\n"
        "    return Model(), torch.randn(4)\n"
    )
    result = run("branching.py:build", *ORT)
    assert (result.code, result.field("stage"), result.field("source")) == (1, ["tracing"], ["branching.py:4"])


@both
@pytest.mark.slow
def test_plan_in_fp16_is_saved_as_onnx_and_holds_on_new_data(backend):
    result = run("onnx_cases:overflowing", *backend, "--precision", "fp16", "--save-fix", "fixed.onnx", "--jobs", 1)
    fix = result.report["fix"]
    assert result.report["complete"] and {node["module"] for node in result.field("nodes")[0]} == {"norm"}
    assert (fix["saved"], fix["samples_held_out"]) == ("fixed.onnx", 3) and fix["nodes_to_exclude"]
    run("onnx_cases:overflowing", *backend, "--precision", "fp16", "--built", "fixed.onnx").passed()


@pytest.mark.parametrize("inputs", ["stream", "one"])
@pytest.mark.slow
def test_plan_is_saved_with_its_casts_and_told_in_the_names_of_the_fp32_export(inputs):
    """ONNX Runtime hides an overflow between nodes, but not one in a weight."""
    Path(file := f"huge_{inputs}.py").write_text(
        "import torch\n"
        "from torch import nn\n"
        "def build():\n"
        "    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))\n"
        "    model[1].weight.data[:] *= 1e6\n"
        "    samples = (torch.randn(4, 8) for _ in range(8))\n"
        f"    return model.eval(), {'samples' if inputs == 'stream' else 'next(samples)'}\n"
    )
    result = run(f"{file}:build", *ORT, "--precision", "fp16", "--save-fix", "fixed.onnx")
    fix = result.report["fix"]
    assert fix["saved"] and "nodes_to_exclude = [" in result.out, result.out
    weights = {each.data_type for each in onnx.load("fixed.onnx").graph.initializer}
    assert weights >= {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}
    wide = export(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), (torch.ones(4, 8),))
    excluded = [any(re.match(p, node.name) for p in fix["nodes_to_exclude"]) for node in onnx.load(wide).graph.node]
    assert excluded[1] and not excluded[3]


@pytest.mark.slow
@both
def test_task_runs_the_real_export(backend, planted):
    result = run("task_cases:stepper", "--task", "task_cases:iterate", *backend, "--fix")
    assert "cannot leave tanh" in result.found("tanh").out


@both
@pytest.mark.parametrize("exporter", [(), OLD], ids=["dynamo", "tracing"])
@pytest.mark.slow
def test_modelopt_quantizers_become_quantize_and_dequantize_nodes(backend, exporter):
    modelopt()
    Path(file := f"int8_{len(exporter)}.py").write_text(
        "import torch, modelopt.torch.quantization as mtq\n"
        "def build():\n"
        "    model, x = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU()).eval(), torch.randn(8, 32)\n"
        "    return mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda model: model(x)), x\n"
    )
    assert run(f"{file}:build", *backend, *exporter).passed().report["quantization"] == "engine"


def test_wrong_options_are_refused():
    hunt(chain, *ORT, "--option", "opset=high").refused("opset_version", "int")
    hunt(chain, *ORT, "--option", "fp16=true").refused("--precision fp16")
    hunt(chain, *ORT, "--option", "optimise=false").refused("Did you mean 'optimize'")


@both
def test_built_file_gives_the_verdict_and_a_stale_one_names_its_layer(backend):
    model, inputs = cases.gated()
    run("onnx_cases:gated", *backend, "--built", export(model, inputs)).passed()
    model.last.bias.data += 1
    result = run("onnx_cases:gated", *backend, "--built", export(model, inputs), "--fix").found("node_linear_1")
    assert result.field("stage") == ["built_file"] and "is stale or was changed: its weight last.bias" in result.out


@pytest.mark.slow
def test_built_file_whose_rebuild_fails_alike_is_hunted(planted):
    model, inputs = cases.gated()
    torch.onnx.export(model, (), "model.onnx", kwargs=inputs)
    run("onnx_cases:gated", *ORT, "--built", "model.onnx").found("tanh")
    model.last.bias.data += 1
    torch.onnx.export(model, (), "model.onnx", kwargs=inputs)
    result = run("onnx_cases:gated", *ORT, "--built", "model.onnx")
    assert (result.names(), result.report["complete"]) == ([["tanh"]], False) and "a fault of its own" in result.out


def test_second_built_file_does_not_replace_the_first():
    for first, second in (("a.onnx", "b.onnx"), ("a.onnx", "last=b.onnx"), ("net=a.onnx", "net.0=b.onnx")):
        run(*save(chain), *ORT, "--built", first, "--built", second).refused("--built names two files")


@pytest.mark.slow
def test_built_file_is_bound_by_name_then_by_position_and_else_refused():
    model, x, y = Net(lambda x, y: x - 2 * y).eval(), torch.randn(4, 8), torch.randn(4, 8)
    files, swapped = save(model, x, y), Net(lambda y, x: x - 2 * y).eval()
    run(*files, *ORT, "--built", export(swapped, (y, x), input_names=["inputs_1", "inputs_0"])).passed()
    run(*files, *ORT, "--built", export(model, (x, y), input_names=["a", "b"])).passed()
    run(*files, *ORT, "--built", export(Net(chain), (x,), input_names=["a"])).refused("takes  a", "inputs_0, inputs_1")
    run(*files, *ORT, "--built", export(model, (x[:2], y[:2]))).refused("float32[2, 8]", "float32[4, 8]")
    run(*files, *ORT, "--built", export(Net(lambda x, y: (x + y, x * y)), (x, y))).refused("the file has 2")
    run(*files, "--built", "model.onnx").refused("--backend onnxruntime")
    run("model.onnx").refused("--backend onnxruntime")


def test_built_file_that_is_damaged_or_lacks_its_weights_is_refused():
    model, x = nn.Linear(64, 64).eval(), torch.randn(4, 64)
    files, whole = save(model, x), Path(export(model, (x,)))
    run(*files, *ORT, "--built", whole).passed()
    Path("model.onnx.data").unlink()
    run(*files, *ORT, "--built", whole).refused("model.onnx.data")
    whole.write_bytes(whole.read_bytes()[:200])
    run(*files, *ORT, "--built", whole).refused("truncated")
    run(*files, *ORT, "--built", files[1]).refused("is not an ONNX model")


def test_built_file_on_a_stream_and_in_a_suite():
    model, _ = cases.overflowing()
    model.last.bias.data += 1
    export(model, (torch.ones(3, 16),), dynamic_shapes=[{0: "batch"}])
    Path("suite.toml").write_text(
        '[[hunt]]\nmodel = "onnx_cases:overflowing"\nbackend = "onnxruntime"\nbuilt = "model.onnx"'
    )
    result = cli("suite", "suite.toml", "--jobs", 0, "--json", "report.json")
    assert [each["stage"] for each in result.report["hunts"][0]["report"]["culprits"]] == ["built_file"]


def test_built_program_is_judged():
    files, (other, _) = save(chain), save(lambda x: x.cos(), name="other")
    run(*files, "--built", files[0]).passed()
    assert run(*files, "--built", other).found([]).field("stage") == ["built_file"]


SCRIPT = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.softplus(x.sin(), 2, 1)
model, x = Model().eval(), torch.randn(4, 8)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "culprits"),
    [
        (
            "torch.onnx.export(model, x, 'm.onnx', dynamo=False, input_names=['x'], dynamic_axes={'x': [0]})",
            ["softplus"],
        ),
        ("torch.onnx.export(model, (x,), dynamic_shapes=[{0: 'n'}]).save('m.onnx')", []),
    ],
    ids=["tracing", "dynamo"],
)
def test_run_writes_the_file_of_the_script_and_judges_it(line, culprits):
    """The fault is the real one of the old exporter."""
    Path("export.py").write_text(SCRIPT + line)
    result = cli("run", "--jobs", 0, "--json", "report.json", "export.py")
    (entry,) = result.report["hunts"]
    assert result.code == len(culprits) and onnx.load("m.onnx"), result.out
    assert entry["report"]["complete"] and entry["report"]["calls_compared"] == 2
    assert [each["nodes"][0]["name"] for each in entry["report"]["culprits"]] == culprits


@pytest.mark.onnx_tensorrt
def test_engine_is_judged_and_one_from_elsewhere_gets_a_message():
    from trt_minimize.backends.onnx.builder import Builder

    model, inputs = cases.gated()
    Path("model.engine").write_bytes(engine := Builder(export(model, inputs)).serialized())
    flags = "onnx_cases:gated", "--built", "model.engine", "--jobs", 0, "--json", "report.json"
    assert cli(*flags).passed().report["environment"]["backend"] == "onnx-tensorrt"
    Path("model.engine").write_bytes(engine[:8] + bytes(24) + engine[32:])
    cli(*flags).inconclusive("cannot be loaded by")


@pytest.mark.onnx_tensorrt
def test_op_that_the_parser_refuses_is_named():
    """A real limit: TensorRT has no Det."""
    result = hunt(
        lambda x: x.sin().det().cos(),
        "--backend",
        "onnx-tensorrt",
        "--device",
        "cuda",
        "--explain",
        inputs=[torch.randn(2, 3, 3)],
    )
    assert result.found("det", kind="build_error").field("stage") == ["parser"]


@pytest.mark.tensorrt
def test_module_that_torch_tensorrt_saved_is_judged():
    import torch_tensorrt

    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval().cuda(), torch.randn(4, 8, device="cuda")
    built = torch_tensorrt.dynamo.compile(torch.export.export(model, (x,)), [x], min_block_size=1)
    torch_tensorrt.save(built, "built.ep", inputs=[x], retrace=False)
    flags = "--built", "built.ep", "--jobs", 1, "--json", "report.json"
    cli(*save(model, x), *flags).passed()
    model[0].bias.data += 1
    assert cli(*save(model, x), *flags).found([]).field("stage") == ["built_file"]


def test_report_cannot_overwrite_the_weights_of_a_built_file():
    files = save(model := nn.Linear(64, 64).eval(), x := torch.randn(4, 64))
    torch.onnx.export(model, (x,), "m.onnx", external_data=True)
    weights = Path("m.onnx.data").read_bytes()
    cli(*files, "--backend", "onnxruntime", "--jobs", 0, "--built", "m.onnx", "--json", "m.onnx.data").refused(
        "would overwrite the weights of m.onnx"
    )
    assert Path("m.onnx.data").read_bytes() == weights


@pytest.mark.slow
def test_hunt_of_a_list_leaves_nothing_in_the_temporary_folder():
    Path("m.py").write_text("import torch\nbuild = lambda: (torch.nn.Linear(8, 8).eval(), [(torch.ones(2, 8),)] * 3)")
    (folder := Path("tmp").resolve()).mkdir(exist_ok=True)
    process("m.py:build", "--backend", "onnxruntime", "--jobs", 0, env=ENVIRONMENT | {"TMPDIR": str(folder)}).passed()
    assert list(folder.glob("trt-minimize-*")) == []


def test_model_whose_export_raises_gets_the_line_at_which_it_does():
    Path("refused.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def pick(self, x):\n"
        "        if x.sum() > 0:\n"
        "            return x.sin()\n"
        "        return x.cos()\n"
        "    def forward(self, x):\n"
        "        return self.pick(x) + 1\n"
        "def build():\n"
        "    return Model(), torch.ones(4)\n"
    )
    result = run("refused.py:build", *ORT)
    assert (result.code, result.field("stage"), result.field("source")) == (1, ["export"], ["refused.py:4"])
    assert result.field("code") == ["if x.sum() > 0:"]


def int8_with_a_tiny_channel():
    torch.manual_seed(0)
    model, x, mtq = nn.Sequential(nn.Linear(32, 32)).eval(), torch.randn(8, 32), modelopt()
    model[0].weight.data[0] *= 1e-5
    return mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda model: model(x)), x


@both
def test_scale_of_a_tiny_channel_does_not_vanish_in_fp16(backend):
    modelopt()
    flags = "--precision", "fp16", "--reference", "float", "--save-fix", "int8.onnx"
    run("test_onnx:int8_with_a_tiny_channel", *backend, *flags).passed()
    file = onnx.load("int8.onnx")
    scales = [node.input[1] for node in file.graph.node if node.op_type == "QuantizeLinear"]
    values = ReferenceEvaluator(file).run(scales, {file.graph.input[0].name: torch.ones(8, 32).half().numpy()})
    assert len(values) == 2 and all((each > 0).all() for each in values)
