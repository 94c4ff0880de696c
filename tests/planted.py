"""A backend with planted faults, for tests. It is PyTorch's own interpreter, and has nothing to do with TensorRT.

`--option faults=[...]` lists them. Each is a dict:

- `at`: the name of the node, or of the op, that goes wrong;
- `op`: the op that the node must still have;
- `how`: a key of RUN or BUILD, or "skip" to give the first argument back; "scale" if left out;
- `with`: names of nodes or ops that must be in the same graph;
- `at_edge`: it goes wrong only if the graph returns its result;
- `above`: it goes wrong only if its result has an element above this;
- `from_call`: it goes wrong only from this call of the lowered graph on, counted from 1;
- `dynamic`: it goes wrong only in a graph with symbolic sizes;
- `builds`: it goes wrong only in every so-manyth graph that holds the node, counted in this process.

`--option log=PATH` appends a line for each build: the process id, and the nodes.
`--option complex_edges=raise` refuses a graph that takes a complex tensor.
"""

import collections
import itertools
import os
import signal
import time
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

_calls = itertools.count()
_builds = collections.Counter()


def _one_element(x, _):
    x = x.clone()
    x.view(-1)[x.numel() // 3] += 1
    return x


def _raise(error):
    raise error


RUN = {
    "scale": lambda x, by: x * (by or 1.5) if x.is_floating_point() else x + 1,
    "shift": lambda x, by: x + by,
    "noise": lambda x, by: (x * (1 + by * torch.linspace(-1, 1, x.numel()).view(x.shape))).to(x.dtype),
    "element": _one_element,
    "nan": lambda x, _: x * torch.nan,
    "dtype": lambda x, _: x.double(),
    "shape": lambda x, _: x[:1],
    "sometimes": lambda x, _: x * 1.5 if next(_calls) % 2 else x,
}
BUILD = {
    "raise": lambda by: _raise(RuntimeError(by or "planted build error")),
    "segfault": lambda _: os.kill(os.getpid(), signal.SIGSEGV),
    "abort": lambda _: os.abort(),
    "hang": lambda _: time.sleep(600),
    "sticky": lambda _: _raise(RuntimeError("CUDA error: an illegal memory access was encountered (planted)")),
    "oom": lambda _: _raise(torch.OutOfMemoryError("CUDA out of memory (planted)")),
}


def _labels(node):
    parts = str(node.target).split(".")
    return {node.name, parts[1] if parts[0] == "aten" else ".".join(parts[:2])} if node.op == "call_function" else set()


def backend(gm, example_inputs, options=None):
    options = options or {}
    present = set().union(*map(_labels, gm.graph.nodes))
    if "log" in options:
        with Path(options["log"]).open("a") as log:
            print(os.getpid(), *(node.name for node in gm.graph.nodes if node.op == "call_function"), file=log)
    examples = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
    examples = [x for x in examples if isinstance(x, torch.Tensor)]
    dynamic = any(isinstance(size, torch.SymInt) for x in examples if x is not None for size in x.shape)

    returned = set().union(*map(_labels, gm.graph.output_node().all_input_nodes))

    if "complex_edges" in options and any(x.is_complex() for x in example_inputs):
        raise RuntimeError("planted: a complex input")

    active = []
    for fault in options.get("faults", ()):
        if fault.get("at_edge") and fault["at"] not in returned:
            continue
        if "op" in fault and not any({fault["at"], fault["op"]} <= _labels(node) for node in gm.graph.nodes):
            continue
        if {fault["at"], *fault.get("with", ())} <= present and (dynamic or not fault.get("dynamic")):
            _builds[fault["at"]] += 1
            if _builds[fault["at"]] % fault.get("builds", 1) == 1 % fault.get("builds", 1):
                active.append(fault)
    for fault in active:
        if fault.get("how") in BUILD:
            BUILD[fault["how"]](fault.get("by"))

    class Faulty(torch.fx.Interpreter):
        calls = 0

        def run(self, *inputs):
            self.calls += 1
            return super().run(*inputs)

        def run_node(self, node):
            if any(fault.get("how") == "skip" and fault["at"] in _labels(node) for fault in active):
                return self.env[node.args[0]]
            result = super().run_node(node)
            for fault in active:
                if fault["at"] in _labels(node) and self.calls >= fault.get("from_call", 1):
                    first = result[0] if isinstance(result, tuple | list) else result
                    if "above" not in fault or first.max() > fault["above"]:
                        wrong = RUN[fault.get("how", "scale")](first, fault.get("by"))
                        result = (wrong, *result[1:]) if first is not result else wrong
            return result

    return Faulty(gm).run if active else gm


def always_raises(gm, example_inputs):
    raise RuntimeError("planted: this install is broken")


def sums_in_fp16(gm, example_inputs):
    """Right, but each `linear` and attention rounds its running total to fp16 after every 16 products."""

    def linear(x, weight, bias=0):
        total = x.new_zeros(())
        for part, weights in zip(x.float().split(16, -1), weight.float().split(16, -1), strict=True):
            total = (total + part @ weights.T).half()
        return total + bias

    def attention(query, key, value, *_, **__):
        scores = query.new_zeros(())
        for part, keys in zip(query.float().split(16, -1), key.float().split(16, -1), strict=True):
            scores = (scores + part @ keys.mT).half()
        return ((scores.float() * query.shape[-1] ** -0.5).softmax(-1) @ value.float()).half()

    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        node.target = linear
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default):
        node.target = attention
    return torch.fx.Interpreter(gm).run


def drops_the_mask(gm, example_inputs):
    """Planted: attention ignores its mask."""
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default):
        node.args = node.args[:3]
    return torch.fx.Interpreter(gm).run


def ties_by_context(gm, example_inputs):
    """Right, but how `topk` breaks ties depends on the graph around it."""
    return reversed_ties(gm, example_inputs) if any("gather" in _labels(node) for node in gm.graph.nodes) else gm


def reversed_ties(gm, example_inputs):
    """Right, but breaks ties in `topk` the other way round."""

    def topk(x, k, dim=-1):
        order = x.sort(dim=dim, descending=True, stable=True).indices
        mirrored = x.shape[dim] - 1 - x.flip(dim).sort(dim=dim, descending=True, stable=True).indices
        same = torch.equal(order.narrow(dim, 0, k), x.topk(k, dim).indices)
        indices = (mirrored if same else order).narrow(dim, 0, k)
        return x.gather(dim, indices), indices

    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        node.target = topk
    return torch.fx.Interpreter(gm).run


def stateless(gm, example_inputs):
    """For torch.compile. Planted: it writes to copies of its inputs and buffers, and refuses strided inputs."""
    if not all(x.is_contiguous() for x in example_inputs if isinstance(x, torch.Tensor)):
        raise RuntimeError("planted: unsupported memory format")
    return lambda *inputs: gm(*(x.clone() if isinstance(x, torch.Tensor) else x for x in inputs))


def compiler(gm, example_inputs, options=None):
    """For torch.compile: `backend`, after the graph that dynamo gives is traced to ATen ops."""
    examples = [node.meta["example_value"] for node in gm.graph.find_nodes(op="placeholder")]
    dynamic = any(isinstance(x, torch.SymInt) for x in examples)
    faults = [
        fault | {"dynamic": False} for fault in (options or {}).get("faults", ()) if dynamic or not fault.get("dynamic")
    ]

    def run(*inputs):
        return backend(
            make_fx(gm)(*(x.clone() if isinstance(x, torch.Tensor) else x for x in inputs)), inputs, {"faults": faults}
        )(*inputs)

    return run


torch._dynamo.register_backend(stateless, name="planted_stateless")
torch._dynamo.register_backend(compiler, name="planted_compiler")


def bakes_its_example(gm, example_inputs):
    """Planted: a graph with a `tanh` returns the result for its example, whatever it is given."""
    results = gm(*example_inputs)
    return (lambda *_: results) if any("tanh" in _labels(node) for node in gm.graph.nodes) else gm


def reuses_its_outputs(gm, example_inputs):
    """Planted: a graph with a `neg` writes each result into the tensors that it returned before."""
    results = [result.clone() for result in gm(*example_inputs)]

    def run(*inputs):
        return [old.copy_(new) for old, new in zip(results, gm(*inputs), strict=True)]

    return run if any("neg" in _labels(node) for node in gm.graph.nodes) else gm


def clobbers_its_input(gm, example_inputs):
    """Planted: `sin` works in place."""
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.sin_.default
    return torch.fx.Interpreter(gm).run


def quantized_kernels(gm, example_inputs, options=None):
    """Each quantizer scales by a factor that is one last place off, as another kernel's would. That is right.

    Planted: the quantizer named `at` has its range multiplied by `scale`, or has one range for all its channels.
    """
    options, quantize = options or {}, torch.ops.tensorrt.quantize_op.default

    class Kernels(torch.fx.Interpreter):
        def run_node(self, node):
            if node.target is not quantize:
                return super().run_node(node)
            (x, amax, *rest), _ = self.fetch_args_kwargs_from_env(node)
            if node.name == options.get("at"):
                amax = amax.max() if options.get("per_tensor") else amax * options["scale"]
            return quantize(x * (1 + 2e-7), amax, *rest)

    return Kernels(gm).run


def takes_only_tensors(gm, example_inputs, options=None):
    """For torch.compile. Planted: `compiler`, which also refuses an integer that is no size of a tensor."""
    if any(isinstance(x, torch.SymInt) for x in example_inputs):
        raise RuntimeError("planted: an input is no tensor")
    return compiler(gm, example_inputs, options)


torch._dynamo.register_backend(takes_only_tensors, name="planted_tensors_only")


def erases_sizes(gm, example_inputs, options=None):
    """For torch.compile. It erases the sizes among the inputs, in place, as Torch-TensorRT does."""
    inputs = list(zip(gm.graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    for size in (node for node, x in inputs if isinstance(x, torch.SymInt)):
        source = size.meta["grapharg"].source
        owner = next(node for node, _ in inputs if node.meta["grapharg"].source == source.base)
        with gm.graph.inserting_before(next(node for node in gm.graph.nodes if node.op != "placeholder")):
            size.replace_all_uses_with(gm.graph.call_method("size", (owner, source.idx)))
    for size in (node for node, x in inputs if isinstance(x, torch.SymInt)):
        gm.graph.erase_node(size)
    gm.recompile()
    if (scale := (options or {}).get("scale", 1)) is None:
        raise RuntimeError("planted: the build fails")
    return lambda *tensors: [result * scale for result in gm(*tensors)]


def rounds_differently(gm, example_inputs):
    """Right, but a `linear` in bf16 rounds its product before it adds the bias."""

    def linear(x, weight, bias):
        return (x.float() @ weight.float().T * (1 + 2e-3)).to(x.dtype) + bias

    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        node.target = linear
    return torch.fx.Interpreter(gm).run
