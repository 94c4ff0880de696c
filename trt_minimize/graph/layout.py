"""Copying tensors with their strides, and with the storage that they share."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef

from trt_minimize.torch_private import is_wrapper, pytree, version

T = TypeVar("T")


def storage_of(tensor: Tensor) -> Hashable:
    """Equal for tensors that share memory. It does not keep that memory alive."""
    return StorageWeakRef(tensor.untyped_storage())


def flat_storage(tensor: Tensor) -> Tensor:
    """All the memory that `tensor` is a view of."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def copied(tree: T, change: Callable[[Tensor], Tensor] = Tensor.clone) -> T:
    """`tree` with each tensor a like view of new memory, which `change` makes from the old, element by element."""
    storages: dict[Hashable, Tensor] = {}

    def view(tensor: Tensor) -> Tensor:
        if not tensor.numel() or tensor.layout is not torch.strided or tensor.is_conj():
            return change(tensor.detach())
        if (key := (storage_of(tensor), tensor.dtype)) not in storages:
            storages[key] = change(flat_storage(tensor))
        return storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    result: T = pytree.tree_map_only(Tensor, view, tree)
    return result


def floats_as(dtype: torch.dtype, tree: T) -> T:
    return copied(tree, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def identical(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return first is second
    if (first.dtype, first.device, first.shape) != (second.dtype, second.device, second.shape):
        return False
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


def is_dense(value: Any) -> bool:
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided
    return is_strided and not (value.is_nested or is_wrapper(value))


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and is_dense(value)


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version(tensor)


def gpus_in_use() -> list[int]:
    """Those whose random numbers a graph may draw. It does not start CUDA."""
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


def example_of(node: fx.Node) -> Any:
    """The value that tracing gave a node, under dynamo or under export."""
    return node.meta.get("example_value", node.meta.get("val"))
