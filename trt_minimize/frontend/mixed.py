"""Mixed precision in plain PyTorch. `--fix` verifies this function on the user's module, and prints its source."""

import copy
from collections.abc import Sequence
from typing import Any

import torch


def mixed_precision(
    model: torch.nn.Module, dtype: torch.dtype, in_fp32: Sequence[str], output_dtype: torch.dtype
) -> torch.nn.Module:
    def cast(value: Any, to: torch.dtype) -> Any:
        return torch.fx.node.map_aggregate(
            value, lambda x: x.to(to) if torch.is_tensor(x) and x.is_floating_point() else x
        )

    kept = {name: copy.deepcopy(model.get_submodule(name)).float() for name in in_fp32}
    model.to(dtype)
    for name, part in kept.items():
        part.register_forward_pre_hook(lambda _, *given: cast(given, torch.float32), with_kwargs=True)
        part.register_forward_hook(lambda _, args, result: cast(result, output_dtype))
        model.set_submodule(name, part)
    return model
