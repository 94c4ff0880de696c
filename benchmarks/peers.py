"""What trt-minimize is measured against. Each runs in a process of its own, and none imports trt-minimize.

python -m benchmarks.peers floor|sequential|binary|block MODEL.pt2 INPUTS.pt OPTIONS_AS_JSON
python -m benchmarks.peers stock NAME
"""

import contextlib
import copy
import io
import json
import sys
import tempfile

import torch
import torch_tensorrt
from torch.export.passes import move_to_device_pass
from torch.fx.passes import net_min_base
from torch.utils import _pytree as pytree


def lower(program, inputs, options):
    options = {"min_block_size": 1, "use_python_runtime": True, "timing_cache_path": TIMING_CACHE.name, **options}
    return torch_tensorrt.dynamo.compile(program, arg_inputs=list(inputs), **options)


def compare(expected, got, names=None):
    pairs = zip(pytree.tree_leaves(expected), pytree.tree_leaves(got), strict=False)
    errors = [
        float((a.double() - b.double()).norm() / a.double().norm().clamp(min=1e-30))
        for a, b in pairs
        if torch.is_tensor(a)
    ]
    return max(errors, default=0), max(errors, default=0) < 8e-3


def floor(program, inputs, options):
    """Only load, compile and compare."""
    expected = program.module()(*inputs)
    return "match" if compare(expected, lower(program, inputs, options)(*inputs))[1] else "mismatch"


def stock_floor(name):
    """Only make the model, compile it and compare. One that cannot be exported goes through `torch.compile`."""
    from fixtures import stock

    model, *call = getattr(stock, name)()
    model, (args, kwargs) = model.cuda(), pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, call)
    expected = copy.deepcopy(model)(*args, **kwargs)
    try:
        program = torch.export.export(model, args, kwargs)
    except Exception:
        options = {"min_block_size": 1, "pass_through_build_failures": True}
        lowered = torch.compile(model, backend="tensorrt", options=options)
    else:
        lowered = lower(program, args, {"kwarg_inputs": kwargs})
    return "match" if compare(expected, lowered(*args, **kwargs))[1] else "mismatch"


def minimize(method, program, inputs, options):
    """torch's own minimizer, with the same lowering."""

    class Minimizer(net_min_base._MinimizerBase):
        def run_a(self, mod, inputs, report_idx=-1):
            return mod(*(x.clone() for x in inputs))

        def run_b(self, mod, inputs, report_idx=-1):
            inputs = tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in inputs)
            return lower(torch.export.export(copy.deepcopy(mod), inputs), inputs, options)(*inputs)

    module = program.module(check_guards=False)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    module.recompile()
    settings = net_min_base._MinimizerSettingBase(traverse_method=method, find_all=method == "sequential")
    with contextlib.redirect_stdout(io.StringIO()):
        nodes = Minimizer(module, inputs, compare, settings).minimize()
    return " ".join(sorted(node.name for node in nodes))


def on_files(method, model, sample, given):
    loaded = move_to_device_pass(torch.export.load(model), "cuda:0")
    for view in loaded.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        view.target = torch.ops.aten.reshape.default  # CPU strides allow views that CUDA's do not
    loaded.graph_module.recompile()
    arguments = loaded, [x.cuda() for x in torch.load(sample)], json.loads(given)
    return floor(*arguments) if method == "floor" else minimize(method, *arguments)


if __name__ == "__main__":
    with torch.no_grad(), tempfile.NamedTemporaryFile() as TIMING_CACHE:
        print(stock_floor(sys.argv[2]) if sys.argv[1] == "stock" else on_files(*sys.argv[1:]))
