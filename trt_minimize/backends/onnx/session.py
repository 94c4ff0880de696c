"""Running an ONNX file in ONNX Runtime. A reproducer holds a copy of this code."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class RuntimeSession:
    BFLOAT16 = 16  # its number in ONNX; NumPy has no such type

    def __init__(self, path: str, graph_optimization_level: str = "all", provider: str = "CPUExecutionProvider"):
        import onnxruntime

        self._values, options = onnxruntime.OrtValue, onnxruntime.SessionOptions()
        level = "DISABLE_ALL" if graph_optimization_level == "disable" else f"ENABLE_{graph_optimization_level.upper()}"
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(path, options, [provider], enable_fallback=False)

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        given = {name: self._value(tensor.detach().cpu().contiguous()) for name, tensor in inputs.items()}
        return [self._tensor(value) for value in self._session.run_with_ort_values(None, given)]

    def _value(self, tensor: Tensor) -> Any:
        if tensor.dtype is torch.bfloat16:
            return self._values.ortvalue_from_numpy_with_onnx_type(tensor.view(torch.int16).numpy(), self.BFLOAT16)
        return self._values.ortvalue_from_numpy(tensor.numpy())

    def _tensor(self, value: Any) -> Tensor:
        if value.element_type() != self.BFLOAT16:
            return torch.from_numpy(value.numpy().copy())
        tensor = torch.empty(value.shape(), dtype=torch.bfloat16)
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), 2 * math.prod(value.shape()))
        return tensor
