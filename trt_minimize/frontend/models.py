"""MODEL -> an `nn.Module` or an `ExportedProgram`."""

import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend import formats, modelopt, saved_graph
from trt_minimize.frontend.formats import EXPORT_ADVICE, SWAPPED, Format
from trt_minimize.frontend.imports import find_function, function_source, import_module, use_working_folder
from trt_minimize.frontend.onnx_model import OnnxModel
from trt_minimize.frontend.pt2 import gpu_to, load_pt2

Model = nn.Module | ExportedProgram


def load_model(spec: str, imports: Sequence[str], device: torch.device) -> tuple[Model, Any]:
    """The model in a file or from `file.py:function`, and the inputs that came with it, or None."""
    path = Path(spec)
    if function_source(spec):
        return _build(spec)
    if path.suffix == ".py" and path.is_file():
        raise InputError(f"{path} is Python source.\nName the function that returns the model: {path}:FUNCTION")
    found = formats.recognise(path, formats.MAX_MODEL_BYTES)
    if found is Format.PT2:
        return load_pt2(path, device), None
    if found is Format.ONNX:
        return OnnxModel(path), None
    if found is not Format.PICKLE:
        raise InputError(
            f"{path} is {found.value}: tensors, with no graph.\n{SWAPPED}\n"
            f"If these are weights, load them into the model and save that: {EXPORT_ADVICE}"
        )
    loaded = _unpickle(path, imports, device)
    if isinstance(loaded, dict) and saved_graph.FORMAT in loaded:
        return saved_graph.load_graph(loaded, path, device, gpu_to(device)), None
    return check_model(loaded, str(path)), None


def check_model(model: Any, name: str) -> Model:
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise formats.torchscript(name)
    if isinstance(model, nn.Module):
        for part in model.modules():
            if isinstance(part, torch.jit.ScriptModule):
                raise formats.torchscript(f"a submodule of {name}")
            if type(part).__module__.startswith("torch_tensorrt") or hasattr(part, "_orig_mod"):
                raise formats.already_compiled(f"{name} is already compiled (it holds a {type(part).__name__})")
        modelopt.refuse_compressed(model, name)
    if isinstance(model, Model):
        return model
    if isinstance(model, Mapping) and (what := _describe_weights(model)):
        raise InputError(f"{name} holds {what}, which has no graph.\nSave the model itself: {EXPORT_ADVICE}")
    if isinstance(model, Tensor | tuple | list | Mapping):
        raise InputError(f"{name} holds a {type(model).__name__}, which looks like inputs and not a model.\n{SWAPPED}")
    raise InputError(f"{name} holds a {type(model).__name__}, not an nn.Module or an exported program.")


def _describe_weights(saved: Mapping[Any, Any]) -> str | None:
    if any("." in str(key) or key in ("weight", "bias") for key in saved):
        return "a state_dict"
    inner = saved.values()
    if any(isinstance(item, nn.Module) or (isinstance(item, Mapping) and _describe_weights(item)) for item in inner):
        return "a training checkpoint, a dict around the model or its state_dict"
    return None


def _build(spec: str) -> tuple[Model, Any]:
    function = find_function(spec)
    try:
        built = function()
    except Exception as error:
        raise InputError(f"{spec} raised {summarize(error)}") from error
    has_inputs = isinstance(built, tuple) and len(built) in (2, 3) and isinstance(built[0], Model)
    if has_inputs:
        return check_model(built[0], spec), built[1] if len(built) == 2 else built[1:]
    return check_model(built, f"the result of {spec}"), None


def _unpickle(path: Path, imports: Sequence[str], device: torch.device) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("torch_tensorrt"):
                raise formats.already_compiled(f"{path} holds a module that Torch-TensorRT has already compiled")
            if module.startswith("modelopt"):
                modelopt.require(path)
            with suppress(ImportError, AttributeError):
                return super().find_class(module, name)
            raise InputError(
                f"{path} needs {module}.{name}, which cannot be found.\n"
                "Name the module or .py file that defines it with --import."
            )

    use_working_folder()
    # What the script that saved the model defined is filed under `__main__`. The modules of --import stand in for it.
    main = ModuleType("__main__")
    for module in (sys.modules["__main__"], *map(import_module, imports)):
        vars(main).update({name: value for name, value in vars(module).items() if not name.startswith("__")})
    reader = SimpleNamespace(
        __name__="pickle", Unpickler=Unpickler, load=lambda file, **kw: Unpickler(file, **kw).load()
    )
    real_main, sys.modules["__main__"] = sys.modules["__main__"], main
    try:
        return torch.load(path, map_location=gpu_to(device), pickle_module=reader, weights_only=False)
    except InputError:
        raise
    except Exception as error:
        missing = isinstance(error, ImportError | AttributeError | NameError)
        advice = (
            "Name the code that it needs with --import."
            if missing
            else f"It may be damaged, or from another torch. The portable form is {EXPORT_ADVICE}"
        )
        raise InputError(f"{path} cannot be loaded: {summarize(error)}\n{advice}") from error
    finally:
        sys.modules["__main__"] = real_main
