"""Mixed precision in plain PyTorch. `--fix` verifies this function on the user's module, and prints its source."""

import copy
import dataclasses
import functools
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
    fp32_results: bool = True,
) -> torch.nn.Module:
    """Casts `parts` of an fp32 model in place, but for the modules `in_fp32`. A part is a module or a method of one.

    The parts still take fp32, and give it if `fp32_results`.
    The results of `fp32_outputs` stay in fp32 until they reach cast weights, or a module whose class is `multiplying`.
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

    def enter(*given: Any) -> Any:
        running.append(True)
        return cast(given, dtype)

    def leave(result: Any) -> Any:
        running.pop()
        return result if running or not fp32_results else cast(result, torch.float32)

    def call_method(method: Any, *args: Any, **kwargs: Any) -> Any:
        result, (args, kwargs) = None, enter(args, kwargs)
        try:
            result = method(*args, **kwargs)
        finally:
            result = leave(result)
        return result

    running: list[bool] = []  # one part may call another
    modules = dict(model.named_modules(remove_duplicate=False))
    kept = {name: copy.deepcopy(modules[name]).float() for name in in_fp32}
    for name in parts:
        modules[name if name in modules else name.rpartition(".")[0]].to(dtype)
    for name, module in kept.items():
        model.set_submodule(name, module)
    for name, module in model.named_modules():
        weights = {weight.dtype for weight in module.parameters(recurse=False)}
        if name in kept and name not in parts:
            convert(module, torch.float32, None if name in fp32_outputs else dtype)
        elif name in kept:
            convert(module, torch.float32, None)
            module.register_forward_hook(lambda _, args, result: cast(result, dtype) if running else result)
        elif any(name.startswith(f"{each}.") for each in kept):
            continue
        elif name in parts and len(parts) == 1:
            convert(module, dtype, torch.float32 if fp32_results else None)
        elif name in parts:
            module.register_forward_pre_hook(lambda _, *given: enter(*given), with_kwargs=True)
            module.register_forward_hook(lambda _, args, result: leave(result), always_call=True)
        elif fp32_outputs and (dtype in weights or type(module).__name__ in multiplying):
            convert(module, dtype, None)
    for owner, _, name in (part.rpartition(".") for part in parts if part not in modules):
        if not any(f"{owner}.".startswith(f"{each}.") for each in kept):
            module = model.get_submodule(owner)
            setattr(module, name, functools.partial(call_method, getattr(module, name)))
    return model
