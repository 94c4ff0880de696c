"""Mixed precision in plain PyTorch. `--fix` verifies this function on the user's module, and prints its source."""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch


def mixed_precision(
    model: torch.nn.Module,
    dtype: torch.dtype,
    in_fp32: Sequence[str] = (),
    fp32_outputs: Collection[str] = (),
    parts: Sequence[str] = ("",),
    multiplying: Collection[str] = (),
) -> torch.nn.Module:
    """Casts `parts` of an fp32 model in place, but for the modules `in_fp32`. The parts still take and give fp32.

    The results of `fp32_outputs` stay wide until they reach narrow weights, or a module whose class is `multiplying`.
    """

    def cast(value: Any, to: torch.dtype) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(to) if value.is_floating_point() else value
        if isinstance(value, dict):
            items = {key: cast(item, to) for key, item in value.items()}
            return type(value)(**items) if dataclasses.is_dataclass(value) else type(value)(items)
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))([cast(item, to) for item in value])
        return value

    def convert(module: torch.nn.Module, inputs: torch.dtype, outputs: torch.dtype | None) -> None:
        module.register_forward_pre_hook(lambda _, *given: cast(given, inputs), with_kwargs=True)
        if outputs:
            module.register_forward_hook(lambda _, args, result: cast(result, outputs))

    kept = {name: copy.deepcopy(model.get_submodule(name)).float() for name in in_fp32}
    for name in parts:
        model.get_submodule(name).to(dtype)
    for name, module in kept.items():
        model.set_submodule(name, module)
    for name, module in model.named_modules():
        weights = {weight.dtype for weight in module.parameters(recurse=False)}
        if name in kept:
            convert(module, torch.float32, None if name in fp32_outputs or name in parts else dtype)
        elif any(name.startswith(f"{each}.") for each in kept):
            continue
        elif name in parts:
            convert(module, dtype, torch.float32)
        elif fp32_outputs and (dtype in weights or type(module).__name__ in multiplying):
            convert(module, dtype, None)
    return model
