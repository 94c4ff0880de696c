"""Running an ONNX file in ONNX Runtime. A reproducer holds a copy of this code."""

import ctypes
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class RuntimeSession:
    BFLOAT16 = 16  # its number in ONNX; NumPy has no such type
    WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

    def __init__(self, path: str, graph_optimization_level: str = "all", provider: str = "CPUExecutionProvider"):
        import onnxruntime

        self._values, options = onnxruntime.OrtValue, onnxruntime.SessionOptions()
        level = "DISABLE_ALL" if graph_optimization_level == "disable" else f"ENABLE_{graph_optimization_level.upper()}"
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = self._with_real_fp16(path) if provider == "CPUExecutionProvider" else None
        if model:
            options.add_session_config_entry(self.WEIGHTS_FOLDER, str(Path(path).resolve().parent))
        self._session = onnxruntime.InferenceSession(
            model or path,
            options,
            [provider],
            enable_fallback=False,
            disabled_optimizers=["EliminateIdentity"] if model else [],
        )

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        given = {name: self._value(tensor.detach().cpu().contiguous()) for name, tensor in inputs.items()}
        return [self._tensor(value) for value in self._session.run_with_ort_values(None, given)]

    def fused_layers(self) -> list[list[str]]:
        return []

    def layer_times(self, inputs: Mapping[str, Tensor]) -> list[tuple[list[str], float]]:
        return []

    def _with_real_fp16(self, path: str) -> bytes | None:
        """The file with each fp16 result rounded, as on a GPU. None if it has no such result.

        On the CPU, ONNX Runtime computes fp16 nodes in fp32, and leaves out the casts between them. It keeps them
        around two `Identity` nodes.
        """
        import onnx

        model, half = onnx.load(path, "protobuf", load_external_data=False), onnx.TensorProto.FLOAT16

        def graphs(graph: Any) -> list[Any]:
            bodies = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
            return [*(inner for body in bodies for inner in graphs(body)), graph]

        def types(graph: Any) -> list[int]:
            casts = (each.i for node in graph.node for each in node.attribute if each.name == "to")
            return [
                *casts,
                *(x.data_type for x in graph.initializer),
                *(x.type.tensor_type.elem_type for x in graph.input),
            ]

        if not any(half in types(graph) for graph in graphs(model.graph)):
            return None
        model = onnx.shape_inference.infer_shapes(model)
        for graph in graphs(model.graph):
            halves = {x.name for x in (*graph.value_info, *graph.output) if x.type.tensor_type.elem_type == half}
            nodes = []
            for node in graph.node:
                nodes.append(node)
                for at, name in enumerate(node.output):
                    if name in halves and node.op_type != "Constant":
                        node.output[at] = f"{name} unrounded"
                        nodes.append(onnx.helper.make_node("Identity", [f"{name} unrounded"], [f"{name} rounded"]))
                        nodes.append(onnx.helper.make_node("Identity", [f"{name} rounded"], [name]))
            graph.ClearField("node")
            graph.node.extend(nodes)
        return bytes(model.SerializeToString())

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
