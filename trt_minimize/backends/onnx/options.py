"""The options of the ONNX backends: those of the exporter, and those of what runs its file."""

from collections.abc import Mapping
from typing import Any

from trt_minimize.errors import InputError, unknown

EXPORTER: Mapping[str, Any] = {"opset_version": int, "dynamo": bool, "optimize": bool}
ONNX_RUNTIME: Mapping[str, Any] = {"graph_optimization_level": ("disable", "basic", "extended", "all"), "provider": str}
TENSORRT: Mapping[str, Any] = {
    "disable_tf32": bool,
    "optimization_level": range(6),
    "workspace_size": int,
    "max_aux_streams": int,
    "sparse_weights": bool,
    "version_compatible": bool,
    "hardware_compatible": bool,
}
DEFAULTS: Mapping[str, Any] = {
    "opset_version": None,
    "dynamo": True,
    "optimize": True,
    "graph_optimization_level": "all",
    "optimization_level": 3,
    "workspace_size": 0,
    "max_aux_streams": -1,
} | dict.fromkeys((name for name, kind in TENSORRT.items() if kind is bool), False)
_WEAK_TYPING = ("fp16", "bf16", "int8", "enabled_precisions")


def checked(given: Mapping[str, Any], of_runtime: Mapping[str, Any]) -> dict[str, Any]:
    """Raises `InputError` for an unknown name, or a value of the wrong kind."""
    known = {**EXPORTER, **of_runtime}
    options = {"opset_version" if name == "opset" else name: value for name, value in given.items()}
    for name, value in options.items():
        if name in _WEAK_TYPING:
            raise InputError(
                f"{name} is no option here, since the graph's own dtypes decide the precision.\n"
                "Pass --precision fp16 or bf16, or a model that ModelOpt has quantized."
            )
        if name not in known:
            raise unknown("option", name, known)
        if isinstance(kind := known[name], type) and type(value) is not kind:
            raise InputError(f"the option {name} must be of the type {kind.__name__}, and {value!r} is not.")
        if not isinstance(kind, type) and value not in kind:
            raise InputError(f"the option {name} must be one of {', '.join(map(str, kind))}, not {value!r}.")
    return options


def for_exporter(options: Mapping[str, Any]) -> dict[str, Any]:
    """As `torch.onnx.export` takes them. The old exporter has another name for its optimizer."""
    chosen = {name: value for name, value in options.items() if name in EXPORTER}
    if not chosen.get("dynamo", True) and "optimize" in chosen:
        chosen["do_constant_folding"] = chosen.pop("optimize")
    return chosen


def for_runtime(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in EXPORTER}


def as_code(options: Mapping[str, Any]) -> str:
    """How a user exports a model with these options."""
    arguments = "".join(f", {name}={value!r}" for name, value in for_exporter(options).items())
    settings = (f"# Build it with {name}={value!r}." for name, value in for_runtime(options).items())
    return "\n".join([f'torch.onnx.export(model, inputs, "model.onnx"{arguments})', *settings])
