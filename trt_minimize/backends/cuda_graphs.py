"""Capture and replay, for backends that have no CUDA graph mode of their own."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_WARM_UP_RUNS = 2


class Replayed:
    """Calls a function through one CUDA graph for each signature of shapes, dtypes and literal arguments.

    The graphs share their input buffers and one memory pool. That is safe because only one runs at a time, and its
    outputs are copied out before the next.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._pool = torch.cuda.graph_pool_handle()
        self._buffers: dict[int, Tensor] = {}  # the position of an argument -> its bytes
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        flat, layout = pytree.tree_flatten((args, kwargs))
        key: Any = layout, *((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else (type(x), x) for x in flat)
        if key not in self._graphs:
            static = [self._static(at, x) if isinstance(x, Tensor) else x for at, x in enumerate(flat)]
            graph, outputs = self._capture(*pytree.tree_unflatten(static, layout))
            self._graphs[key] = graph, static, outputs
        graph, static, outputs = self._graphs[key]
        for buffer, value in zip(static, flat, strict=True):
            if isinstance(value, Tensor):
                buffer.copy_(value)
        graph.replay()
        return pytree.tree_map_only(Tensor, Tensor.clone, outputs)

    def _static(self, position: int, value: Tensor) -> Tensor:
        """`value` in the buffer for its position. Graphs captured on a buffer that was outgrown keep it alive."""
        buffer = self._buffers.get(position)
        if buffer is None or len(buffer) < value.nbytes or buffer.device != value.device:
            size = max(value.nbytes, 0 if buffer is None else 2 * len(buffer))
            buffer = self._buffers[position] = torch.empty(size, dtype=torch.uint8, device=value.device)
        return buffer[: value.nbytes].view(value.dtype).view(value.shape).copy_(value)

    def _capture(self, args: Any, kwargs: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):
                self._function(*args, **kwargs)
            # A host sync is refused before it reaches the driver, where it would spoil the capture and the process.
            with torch.cuda.graph(graph, pool=self._pool, stream=side):
                before = torch.cuda.get_sync_debug_mode()
                torch.cuda.set_sync_debug_mode("error")
                try:
                    outputs = self._function(*args, **kwargs)
                finally:
                    torch.cuda.set_sync_debug_mode(before)
        torch.cuda.current_stream().wait_stream(side)
        return graph, outputs
