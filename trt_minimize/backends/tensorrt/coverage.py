"""Which of the user's nodes a compiled module leaves to PyTorch."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import fx, nn

from trt_minimize.graph.ir import GETITEM, TAG, op_name, tag_of


@contextmanager
def inheriting_tags() -> Iterator[None]:
    """A node that a lowering pass puts in another's place gets that node's tag, and so do its new operands."""
    replace_uses = fx.Node.replace_all_uses_with

    def inherit(old: fx.Node, new: Any, *args: Any, **kwargs: Any) -> Any:
        result = replace_uses(old, new, *args, **kwargs)
        pending = [new] if isinstance(new, fx.Node) and (tag := tag_of(old)) else []
        while pending:
            if (node := pending.pop()).op == "call_function" and tag_of(node) is None:
                node.meta["custom"] = {**node.meta.get("custom", {}), TAG: tag}
                pending += node.all_input_nodes
        return result

    with patch.object(fx.Node, "replace_all_uses_with", inherit):
        yield


@contextmanager
def leaving_to_pytorch(tags: Collection[str]) -> Iterator[None]:
    """Torch-TensorRT's options exclude ops and modules. This excludes single nodes."""
    from torch_tensorrt.dynamo.partitioning._adjacency_partitioner import OpSupportTester
    from torch_tensorrt.dynamo.partitioning._global_partitioner import TorchTensorRTOperatorSupport

    def excluding(supported: Any) -> Any:
        return lambda self, modules, node: tag_of(node) not in tags and supported(self, modules, node)

    with ExitStack() as stack:
        for support in (OpSupportTester, TorchTensorRTOperatorSupport):
            stack.enter_context(patch.object(support, "is_node_supported", excluding(support.is_node_supported)))
        yield


def has_engine(module: nn.Module) -> bool:
    return any("TorchTensorRTModule" in type(child).__name__ for child in module.modules())


def left_to_pytorch(module: nn.Module) -> frozenset[str]:
    """The tags of the calls outside the engines. A call that has lost its tag goes by its own name."""
    graphs = (child.graph for child in module.modules() if isinstance(child, fx.GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    computing = (node for node in calls if (op := op_name(node.target)) != GETITEM and ":" not in op)
    return frozenset(tag_of(node) or f"{node.name} (as lowered)" for node in computing)
