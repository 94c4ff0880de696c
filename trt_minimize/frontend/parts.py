"""The parts of a model that its user's code calls: modules, and methods such as `encode`, by their paths."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trt_minimize.errors import InputError
from trt_minimize.frontend import widening
from trt_minimize.frontend.models import Model
from trt_minimize.frontend.moving import moved_module
from trt_minimize.settings import Settings

WHOLE_MODEL = ""
Function = Callable[..., Any]


def owner_of(model: nn.Module, part: str) -> tuple[nn.Module, str]:
    """The module that a part belongs to, and the name of its method. Raises `AttributeError` if there is none."""
    path, _, name = part.rpartition(".")
    owner = model.get_submodule(path)
    found = getattr(owner, name) if name else owner
    return (found, "forward") if isinstance(found, nn.Module) else (owner, name)


def wrap_part(model: nn.Module, part: str, wrap: Callable[[Function], Function]) -> None:
    """Replace a part's function with what `wrap` makes of it. It keeps its signature, which `generate` reads."""
    owner, name = owner_of(model, part)
    wrapped = wrap(function := getattr(owner, name))
    setattr(owner, name, functools.wraps(function)(lambda *args, **kwargs: wrapped(*args, **kwargs)))


def as_module(model: Model, settings: Settings, device: torch.device) -> tuple[nn.Module, Settings]:
    """A copy on `device`. Beside a reference in fp32, a model in half precision is that reference under a cast."""
    dtype = widening.main_dtype(widening.weights_of(model))
    is_widened = dtype in widening.HALVES and bool(settings.reference or settings.precision)
    if is_widened and not isinstance(model, nn.Module):
        raise InputError(
            "a task's reference in fp32 needs the module, and this is an export in half precision.\n"
            "Pass the model as file.py:function."
        )
    module = model if isinstance(model, nn.Module) else model.module(check_guards=False)
    if not is_widened:
        return moved_module(module, device, share_parameters=True), settings
    precision = settings.precision or widening.HALVES[dtype]
    return moved_module(module, device, share_parameters=False).float(), replace(settings, precision=precision)
