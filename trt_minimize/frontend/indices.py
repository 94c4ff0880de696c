"""On a GPU, an index out of range ends the process's use of the GPU. On the CPU it only raises."""

import re
from typing import Any

import torch
from torch import Tensor

from trt_minimize.torch_private import TorchDispatchMode, pytree

_INDEXING = re.compile(r"aten\.\w*(index|gather|scatter|embedding|take|put|nll_loss|unpool|assert_async)")


class CheckedIndices(TorchDispatchMode):
    """Tries each op that takes indices on the CPU first, with the real indices and no other data."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_gpu = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in pytree.tree_leaves(args))
        if on_gpu and _INDEXING.match(str(op)):
            stand_ins = pytree.tree_map_only(Tensor, _on_cpu, (args, kwargs or {}))
            op(*stand_ins[0], **stand_ins[1])
        return op(*args, **(kwargs or {}))


def _on_cpu(tensor: Tensor) -> Tensor:
    has_data = tensor.is_floating_point() and tensor.numel() > 1
    return torch.empty(tensor.shape, dtype=tensor.dtype) if has_data else tensor.to("cpu", copy=True)
