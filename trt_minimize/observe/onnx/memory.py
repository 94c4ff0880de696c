"""Reading the buffers that a script has bound by their addresses."""

import ctypes
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor

from trt_minimize.observe.frames import step_here, this_thread
from trt_minimize.observe.journal import Step
from trt_minimize.observe.patching import Patches

_MOST_KEPT = 256
_UNKNOWN_LINE = Step("input")


@dataclass(frozen=True)
class Layout:
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_contiguous: bool


class Addresses:
    """The layout of each tensor whose address the script has lately taken. It keeps no tensor alive."""

    def __init__(self, patches: Patches) -> None:
        self._layouts: dict[int, Layout] = {}
        data_ptr = Tensor.data_ptr

        def noted(tensor: Tensor) -> int:
            address = data_ptr(tensor)
            if not this_thread.unobserved and tensor.layout is torch.strided:
                self._layouts.pop(address, None)
                self._layouts[address] = Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.is_contiguous())
                if len(self._layouts) > _MOST_KEPT:
                    self._layouts.pop(next(iter(self._layouts)), None)
            return address

        patches.replace(Tensor, "data_ptr", noted)

    def bound(self, address: int, on_gpu: bool) -> "Buffer":
        """The buffer that the script is binding now."""
        return Buffer(address, on_gpu, self._layouts.get(address), step_here("input"))


@dataclass(frozen=True)
class Buffer:
    """One that is bound to an input or an output."""

    address: int
    on_gpu: bool
    layout: Layout | None = None  # of the script's tensor, if it is one
    line: Step = _UNKNOWN_LINE  # at which the script bound it

    def read(self, shape: torch.Size, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor:
        """A copy of what the script has there. A runtime takes it as row-major, or else to lie at `offsets`."""
        if not shape.numel():
            return torch.empty(shape, dtype=dtype)
        if offsets is not None:
            flat = self._flat(int(offsets.max()) + 1, dtype)
            return flat[offsets.to(flat.device)]
        if self.layout and self.mistake(shape, dtype):
            count = 1 + sum((size - 1) * stride for size, stride in zip(shape, self.layout.strides, strict=True))
            return self._flat(count, self.layout.dtype).as_strided(shape, self.layout.strides).clone()
        return self._flat(shape.numel(), dtype).view(shape).clone()

    def mistake(self, shape: torch.Size, dtype: torch.dtype) -> str:
        """How the script's tensor is not what the runtime takes it for. One of another shape is only room."""
        if self.layout is None or self.layout.shape != shape:
            return ""
        if self.layout.dtype != dtype:
            return f"is {self.layout.dtype}, and the binding is {dtype}"
        return "" if self.layout.is_contiguous else f"is not contiguous (strides {list(self.layout.strides)})"

    def misuse(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Step | None:
        if not (mistake := self.mistake(shape, dtype)):
            return None
        advice = "A runtime gets only the address. Bind a contiguous tensor of the binding's dtype."
        return replace(self.line, detail=f"The tensor that is bound to {name} {mistake}.", advice=advice)

    def _flat(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if not self.on_gpu:
            return torch.frombuffer((ctypes.c_uint8 * size).from_address(self.address), dtype=torch.uint8).view(dtype)
        array = {"shape": (size,), "typestr": "|u1", "data": (self.address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device="cuda").view(dtype)
