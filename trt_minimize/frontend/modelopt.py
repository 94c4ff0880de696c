"""Models that NVIDIA's ModelOpt has quantized. It is optional, and is imported only for a model that needs it."""

import importlib
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.graph.ir import BLOCK_QUANTIZE, QUANTIZE, Graph, op_name, quantization_is_simulated

PACKAGE = "modelopt.torch.quantization"
_FIRST_WITH_FP4 = 10  # the compute capability of Blackwell


def require(what: object) -> None:
    """Importing the package registers its ops."""
    try:
        importlib.import_module(PACKAGE)
    except Exception as error:
        raise InputError(
            f"{what} is quantized with ModelOpt, which cannot be imported ({summarize(error, 120)}).\n"
            "Install it: pip install nvidia-modelopt"
        ) from error


def exporting() -> AbstractContextManager[Any]:
    """The mode in which ModelOpt's quantizers export as the ops that Torch-TensorRT converts."""
    return sys.modules[PACKAGE].utils.export_torch_mode() if PACKAGE in sys.modules else nullcontext()  # type: ignore[no-any-return]


def switch_off(model: nn.Module) -> nn.Module:
    """Turn off every quantizer of `model`, which is a module of the user's or an export's."""
    for part in model.modules():
        if PACKAGE in sys.modules and isinstance(part, sys.modules[PACKAGE].nn.TensorQuantizer):
            part.disable()
        elif isinstance(part, fx.GraphModule):
            for node in list(part.graph.nodes):
                if node.op == "call_function" and quantization_is_simulated(op_name(node.target)):
                    node.replace_all_uses_with(node.args[0])
                    part.graph.erase_node(node)
            part.recompile()
    return model


def check_runs(graph: Graph, in_tensorrt: bool, device: torch.device) -> None:
    """Raises `Inconclusive` for a block format, such as FP4, that this machine cannot run."""
    for node in (node for node in graph.nodes if node.op.startswith(BLOCK_QUANTIZE)):
        name = "FP4" if node.args[3] == 4 else "a block format"
        if device.type != "cuda":
            raise Inconclusive(f"The model is quantized to {name}, which ModelOpt runs only on a CUDA GPU.")
        if name == "FP4" and in_tensorrt and torch.cuda.get_device_capability(device)[0] < _FIRST_WITH_FP4:
            raise Inconclusive(
                f"The model is quantized to FP4, which TensorRT runs only on Blackwell GPUs and later ones, and this "
                f"is an {torch.cuda.get_device_name(device)}. `--backend eager --reference float` can rank its layers."
            )


def has_quantizers(model: nn.Module | None) -> bool:
    parts = model.modules() if model and PACKAGE in sys.modules else ()
    return any(isinstance(part, sys.modules[PACKAGE].nn.TensorQuantizer) for part in parts)


def quantizers(model: nn.Module) -> list[str]:
    """The paths of those that are on."""
    parts = model.named_modules() if PACKAGE in sys.modules else ()
    return [
        path for path, each in parts if isinstance(each, sys.modules[PACKAGE].nn.TensorQuantizer) and each.is_enabled
    ]


def formats_of(model: nn.Module | ExportedProgram) -> list[str]:
    """The names of the formats, such as int8, to which the model's quantizers round. There are none if all are off."""
    if isinstance(model, nn.Module) and not isinstance(model, fx.GraphModule):
        bits = (model.get_submodule(path).num_bits for path in quantizers(model))
        return sorted({f"int{each}" if isinstance(each, int) else f"fp{1 + sum(each)}" for each in bits})  # type: ignore[arg-type]
    calls = [node for node in model.graph.nodes if node.op == "call_function"]
    rounding = [node for node in calls if quantization_is_simulated(op_name(node.target))]
    return sorted({"fp8" if op_name(node.target) == QUANTIZE and node.args[3] else "int8" for node in rounding})


def is_on_a_grid(weight: torch.Tensor) -> bool:
    """Whether a weight holds only the values of INT8, INT4 or FP8, as it does once its quantizer is folded into it."""
    if weight.dim() < 2 or not weight.is_floating_point() or weight[:8].unique().numel() < 12:
        return False
    rows = weight[:8].detach().flatten(1).double()
    for peak in (rows.abs().amax(1, keepdim=True), weight.detach().abs().max().double()):
        for top, narrow in ((127, torch.int8), (7, torch.int8), (448, torch.float8_e4m3fn)):
            steps = (rows / peak * top).nan_to_num()
            nearest = steps.to(narrow).double() if narrow.is_floating_point else steps.round()
            if torch.allclose(steps, nearest, rtol=4 * torch.finfo(weight.dtype).eps, atol=1e-4):
                return weight.dtype.itemsize > 2 or top == 7  # half precision is itself too coarse to tell
    return False


def refuse_compressed(model: nn.Module, name: str) -> None:
    if any(type(weight).__name__ == "QTensorWrapper" for weight in model.parameters()):
        raise InputError(
            f"{name} has weights that mtq.compress() has packed, which can be neither copied nor exported.\n"
            "Pass the model as mtq.quantize() left it, which is also what Torch-TensorRT takes."
        )
