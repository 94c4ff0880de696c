"""A backend that takes no time to build, with a planted fault. It measures trt-minimize's own cost."""

import torch


def backend(gm, example_inputs, options):
    """`erf` is wrong in a graph that also holds every op in `options["with"]`."""
    calls = [node for node in gm.graph.nodes if node.op == "call_function"]
    if {"erf", *options["with"]} <= {str(node.target).split(".")[1] for node in calls}:
        for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.erf.default):
            node.target = torch.ops.aten.erfc.default
        gm.recompile()
    return gm
