"""Compile options as a command line gives them -> as Torch-TensorRT takes them. Imports no `torch_tensorrt`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.torch_version import TorchVersion

from trt_minimize.errors import InputError, unknown

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_COLLECTIONS = (
    "enabled_precisions",
    "torch_executed_ops",
    "torch_executed_modules",
    "autocast_excluded_nodes",
    "autocast_excluded_node_names",
    "autocast_excluded_ops",
    "disabled_constant_fold_exclusions",
)
_WEAK_TYPING = ("enabled_precisions", "use_explicit_typing")
_KEPT = re.compile("min_block_size|torch_executed_|use_python_runtime|pass_through|.*cache")
_INSTEAD = (
    "For mixed precision, pass --option enable_autocast=true --option autocast_low_precision_type=fp16. "
    "To cast the whole model, pass --precision fp16."
)


@dataclass(frozen=True)
class Version:
    number: str  # of Torch-TensorRT
    rtx: bool


def converted(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _converted(name, value) for name, value in given.items()}


def checked(options: Mapping[str, Any], defaults: Mapping[str, Any], version: Version) -> dict[str, Any]:
    """Raises `InputError` for an option that this version would swallow or ignore."""
    for name in options.keys() - defaults.keys() - set(_WEAK_TYPING):
        raise unknown(f"Torch-TensorRT {version.number} option", name, defaults)
    for why in ignored(options, version):
        raise InputError(f"{why}\n{_INSTEAD}")
    return {name: value for name, value in options.items() if name in defaults}


def defaults_of(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """For the options that change how a node is built, and not whether it is, or where its engine is kept."""
    plain = {k: v for k, v in defaults.items() if isinstance(v, int | float | str | None) and not _KEPT.match(k)}
    return tuple((name, plain[name]) for name, value in options.items() if name in plain and value != plain[name])


def ignored(options: Mapping[str, Any], version: Version) -> list[str]:
    """Why the options that ask for weak typing do nothing, if they are given and do nothing."""
    dtypes = map(_named, _converted(_WEAK_TYPING[0], options.get(_WEAK_TYPING[0])) or ())
    low, weak = (
        any(each not in (torch.float32, "dtype.f32") for each in dtypes),
        not options.get(_WEAK_TYPING[1], True),
    )
    asked = "enabled_precisions" if low else "use_explicit_typing=False"
    if (low or weak) and TorchVersion(version.number) >= "2.13.0.dev0":
        return [f"{asked} does nothing from Torch-TensorRT 2.13 on, and this is {version.number}."]
    if (low or weak) and version.rtx:
        return [f"{asked} does nothing on TensorRT-RTX, whose builds are always strongly typed."]
    if low and (options.get("enable_autocast") or not weak):
        return [
            f"enabled_precisions needs use_explicit_typing=False and no autocast on Torch-TensorRT {version.number}."
        ]
    return []


def rounding(options: Mapping[str, Any], version: Version) -> torch.dtype | None:
    """The lowest precision to which these options let the builder take floats."""
    asked = [] if ignored(options, version) else list(options.get("enabled_precisions") or ())
    if options.get("enable_autocast"):  # without a low type, it casts nothing
        asked.append(options.get("autocast_low_precision_type"))
    if options.get("truncate_double"):
        asked.append(torch.float32)
    asked = [{"dtype.f16": torch.float16, "dtype.bf16": torch.bfloat16}.get(_named(each), each) for each in asked]
    return next((dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if dtype in asked), None)


def _named(dtype: Any) -> Any:
    """Torch-TensorRT has dtypes of its own, which are known here by name."""
    return dtype if isinstance(dtype, torch.dtype) else str(dtype)


def _converted(name: str, value: Any) -> Any:
    if name == "autocast_low_precision_type":
        return _dtype(value)
    if name not in _COLLECTIONS or value is None:
        return value
    items = value if isinstance(value, set | frozenset | list | tuple | dict) else [value]  # one word is one item
    convert = {"enabled_precisions": _dtype, "torch_executed_ops": _op_name, "autocast_excluded_ops": _op}.get(name)
    return set(map(convert, items) if convert else items)


def _dtype(value: Any) -> Any:
    """A command line has no literal for a dtype, so these options take words: fp16, float16 or torch.float16."""
    if not isinstance(value, str):
        return value
    if not isinstance(dtype := _DTYPES.get(value) or getattr(torch, value.removeprefix("torch."), None), torch.dtype):
        raise InputError(f"{value!r} is not a dtype. Use fp16, bf16 or fp32.")
    return dtype


def _op(value: Any) -> Any:
    found: Any = torch.ops
    try:
        for part in value.removeprefix("torch.ops.").split(".") if isinstance(value, str) else ():
            found = getattr(found, part)
    except AttributeError:
        found = None
    if isinstance(value, str) and not callable(found):
        raise InputError(f"{value!r} is not an op. Name it in full, as in torch.ops.aten.add.Tensor.")
    return found if isinstance(value, str) else value


def _op_name(value: Any) -> Any:
    return f"torch.ops.{value}" if isinstance(value, str) and value.startswith(("aten.", "prims.")) else value
