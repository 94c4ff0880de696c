"""What trt-minimize is measured against. Each runs in a process of its own, and none imports trt-minimize.

python -m benchmarks.peers floor|sequential|binary|block MODEL.pt2 INPUTS.pt OPTIONS_AS_JSON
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
    errors = [float((a.double() - b.double()).norm() / a.double().norm().clamp(min=1e-30)) for a, b in pairs]
    return max(errors, default=0), max(errors, default=0) < 8e-3


def floor(program, inputs, options):
    """Only load, compile and compare."""
    expected = program.module()(*inputs)
    return "match" if compare(expected, lower(program, inputs, options)(*inputs))[1] else "mismatch"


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


if __name__ == "__main__":
    method, model, sample, given = sys.argv[1:]
    loaded = move_to_device_pass(torch.export.load(model), "cuda:0")
    for view in loaded.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        view.target = torch.ops.aten.reshape.default  # CPU strides allow views that CUDA's do not
    loaded.graph_module.recompile()
    arguments = loaded, [x.cuda() for x in torch.load(sample)], json.loads(given)
    with torch.no_grad(), tempfile.NamedTemporaryFile() as TIMING_CACHE:
        print(floor(*arguments) if method == "floor" else minimize(method, *arguments))
