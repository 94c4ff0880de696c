"""Capture and replay, for backends that have no CUDA graph mode of their own."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_minimize.torch_private import pytree, version

_WARM_UP_RUNS = 2


class Replayed:
    """Calls a function through one CUDA graph for each signature of shapes, dtypes and literal arguments.

    The graphs share their input buffers and one memory pool. That is safe because only one runs at a time, and its
    outputs are copied out before the next.
    """

    def __init__(self, function: Callable[..., Any], state: Sequence[Tensor] = ()) -> None:
        """`state` is what the function may write to, besides its arguments. Warming up leaves it as it was."""
        self._function, self._state = function, state
        self._pool = torch.cuda.graph_pool_handle()
        self._buffers: dict[int, Tensor] = {}  # the position of an argument -> its bytes
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Any], list[bool], Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        flat, layout = pytree.tree_flatten((args, kwargs))
        key: Any = layout, *((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else (type(x), x) for x in flat)
        if key not in self._graphs:
            static = [self._static(at, x) if isinstance(x, Tensor) else x for at, x in enumerate(flat)]
            before = [version(x) if isinstance(x, Tensor) else None for x in static]
            graph, outputs = self._capture(*pytree.tree_unflatten(static, layout))
            written = [isinstance(x, Tensor) and version(x) != old for x, old in zip(static, before, strict=True)]
            self._graphs[key] = graph, static, written, outputs
        graph, static, written, outputs = self._graphs[key]
        for buffer, value in zip(static, flat, strict=True):
            if isinstance(value, Tensor):
                buffer.copy_(value)
        graph.replay()
        for buffer, value, writes in zip(static, flat, written, strict=True):
            if writes:
                value.copy_(buffer)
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
            before_warm_up = [(x, version(x), x.clone()) for x in self._state]
            for _ in range(_WARM_UP_RUNS):
                self._function(*args, **kwargs)
            for tensor, count, value in before_warm_up:
                if version(tensor) != count:
                    tensor.copy_(value)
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
