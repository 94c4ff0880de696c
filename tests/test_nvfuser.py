"""Real nvFuser. Only the last test needs no GPU."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fixtures import models
from support import Net, chain, cli, hunt, process, save
from trt_minimize.backends.nvfuser import fusions
from trt_minimize.compare import Rule, compare, lowest

prims, aten = torch.ops.prims, torch.ops.aten
FLAGS = ("--backend", "nvfuser", "--jobs", 2)
SHAPES = [(3, 4, 6), (2, 1, 1030)]
CALLS = {
    "prims.where": lambda x, y: [prims.where(prims.gt(x, y), x, y)],
    "prims.sum": lambda x, _: [prims.sum(x, [2]), prims.sum(x, [0, 1, 2])],
    "prims.amax": lambda x, _: [prims.amax(x, [0, 2])],
    "prims.amin": lambda x, _: [prims.amin(x, [1])],
    "prims.var": lambda x, _: [prims.var(x, [2], 0), prims.var(x, [0, 2], 1)],
    "prims.reshape": lambda x, _: [prims.reshape(x, [2, x.numel() // 2])],
    "prims.collapse_view": lambda x, _: [prims.collapse_view(x, 0, 1)],
    "prims.split_dim": lambda x, _: [prims.split_dim(x, 2, 2)],
    "prims.squeeze": lambda x, _: [prims.squeeze(prims.broadcast_in_dim(x, [1, *x.shape], [1, 2, 3]), [0])],
    "aten.view": lambda x, _: [aten.view(x, [-1])],
    "aten._unsafe_view": lambda x, _: [aten._unsafe_view(x, [-1, 2])],
    "prims.broadcast_in_dim": lambda x, _: [prims.broadcast_in_dim(x, [5, x.shape[0], 4, x.shape[2]], [1, 2, 3])],
    "prims.transpose": lambda x, _: [prims.transpose(x, [2, 0, 1])],
    "prims.convert_element_type": lambda x, _: [prims.convert_element_type(x.abs(), to) for to in fusions.DTYPES],
    "aten.scalar_tensor": lambda x, y: [torch.where(x > y, x, torch.scalar_tensor(1, dtype=x.dtype, device=x.device))],
}


def call_of(entry):
    name = entry.removeprefix("prims.")
    if entry in CALLS:
        return CALLS[entry]
    op = getattr(prims, name)
    return (
        (lambda x, y: [op(x, y), op(x, x)])
        if len(op.default._schema.arguments) == 2 and name != "clone"
        else lambda x, _: [op(x)]
    )


def operand(shape, dtype):
    if not dtype.is_floating_point:
        return torch.randint(1 - (dtype is torch.bool), 2 if dtype is torch.bool else 6, shape, device="cuda").to(dtype)
    values = torch.randn(shape, device="cuda") * 2
    values.view(-1)[:4] = torch.tensor([0.0, 0.5, 2.5, -1.5])
    return values.to(dtype)


@pytest.mark.nvfuser
@pytest.mark.parametrize("entry", fusions.TABLE)
def test_each_entry_of_the_table_agrees_with_aten(entry):
    """All the dtypes that ATen takes go into one fusion, in which each has its own inputs."""
    call, wrong = call_of(entry), []
    for shape in SHAPES:
        pairs = []
        for dtype in fusions.DTYPES:
            pair = operand(shape, dtype), operand(shape, dtype)
            try:
                traced = fusions.to_prims(call, pair)
                if [x.dtype for x in call(*pair)] == [x.meta["val"].dtype for x in traced.graph.output_node().args[0]]:
                    pairs += [pair] * fusions.is_fusible(traced)
            except (RuntimeError, AssertionError, NotImplementedError):
                continue
        assert pairs
        inputs = [x for pair in pairs for x in pair]
        traced = fusions.to_prims(
            lambda *xs: [y for at in range(0, len(xs), 2) for y in call(*xs[at : at + 2])], inputs
        )
        assert any(str(node.target).startswith(f"{entry}.") for node in traced.graph.nodes)
        for expected, got in zip(traced(*inputs), fusions.define(traced, inputs).execute(inputs), strict=True):
            if not (gap := compare(expected, got, Rule(lowest(expected.dtype), one_node=True))).ok:
                wrong.append((shape, expected.dtype, gap))
    assert wrong == []


@functools.cache
def transformer(name):
    import transformers

    sizes = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = getattr(transformers, f"{name}Config")(**sizes, num_hidden_layers=2, use_cache=False)
    ids = torch.randint(3, 500, (2, 16))
    return models.HiddenStates(getattr(transformers, f"{name}Model")(config)), ids, torch.ones_like(ids)


@pytest.mark.nvfuser
@pytest.mark.parametrize("precision", [(), ("--precision", "fp16")])
@pytest.mark.parametrize(("name", "fused"), [("Bert", {"layer_norm", "gelu"}), ("Llama", {"mean", "rsqrt", "silu"})])
def test_norms_and_activations_of_a_transformer_are_fused(name, fused, precision):
    result = process(*save(*transformer(name)), *FLAGS, *precision).passed()
    ops = {node["name"]: node["op"].split(".")[1] for node in result.report["graph"]}
    left = {ops.get(name) for name in result.report["coverage"]["in_pytorch"]}
    assert fused <= set(ops.values()) - left and "linear" in left and "ran in nvFuser" in result.out


@pytest.mark.nvfuser
def test_overflow_is_explained_fixed_and_reproduced(tmp_path):
    flags = ("--precision", "fp16", "--explain", "--fix", "--repro", "out")
    result = process(*models.save("fp16_overflow", tmp_path), *FLAGS, *flags).found(["pow_1", "mean", "add", "rsqrt"])
    assert result.field("stage") == ["precision"] and result.field("repro")[0]["verified"]
    assert result.report["fix"]["verified"]


@pytest.mark.nvfuser
@pytest.mark.parametrize("flags", [("--level", "prims"), ("--cuda-graphs", "full")])
def test_flags_work_with_it(flags):
    parts = {"norm": nn.GroupNorm(2, 4), "batch": nn.BatchNorm1d(4), "rms": nn.RMSNorm(8)}
    model = Net(lambda m, x: F.softmax(m.rms(m.batch(m.norm(x)).relu_()), -1).transpose(1, 2) @ x, **parts)
    result = process(*save(model, torch.randn(3, 4, 8)), *FLAGS, *flags).passed()
    assert result.report["coverage"]["in_pytorch"] == ["matmul"]


@pytest.mark.nvfuser
def test_dynamic_shapes_and_a_graph_with_nothing_to_fuse():
    save(chain, dynamic_shapes=(({0: torch.export.Dim("batch", max=16)},),))
    for size in (2, 9):
        torch.save(torch.randn(size, 8), f"{size}.pt")
    process("model.pt2", "2.pt", "9.pt", *FLAGS).passed()
    process(*save(nn.Linear(8, 8)), *FLAGS).inconclusive("Nothing was lowered")
    assert cli("doctor", "--backend", "nvfuser").code == 0


def test_without_a_gpu_it_is_inconclusive():
    hunt(chain, "--backend", "nvfuser").inconclusive("nvFuser needs a CUDA GPU")
