"""An export that Torch-TensorRT makes of a script's module, and that fails. It is a failed build with no graph."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trt_minimize.backends.tensorrt import internals
from trt_minimize.executor.reply import failure
from trt_minimize.observe.frames import step_here
from trt_minimize.observe.journal import BuildRequest, Miss, Record, Step
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.values import environment
from trt_minimize.torch_private import pytree

_FIXED_AT_ONE = "Torch-TensorRT exports the model at its opt_shape, and an export fixes every size that is 1 there."
_ADVICE = "The same export works with 2 in its place. Give each dynamic dimension an opt_shape of 2 or more."


def record_failure(
    patches: Patches, error: Exception, trace: Callable[..., Any], module: nn.Module, arguments: tuple[Any, Any]
) -> ExportedProgram | None:
    """Gives a program with which the script can go on, if its `opt_shape` is all that is wrong."""
    import torch_tensorrt

    program, step = None, None
    changed = pytree.tree_map_only(torch_tensorrt.Input, _with_no_usual_size_of_one, arguments)
    if any(a is not b for a, b in zip(pytree.tree_leaves(changed), pytree.tree_leaves(arguments), strict=True)):
        with suppress(Exception):
            program = trace(module, *changed[0], **changed[1])
    if program:
        step = replace(step_here("option", _FIXED_AT_ONE), advice=_ADVICE, options=("opt_shape",))
    if program or _runs_in_pytorch(module, *arguments):
        _write(patches, type(module).__name__, error, step)
    return program


def _write(patches: Patches, label: str, error: Exception, step: Step | None) -> None:
    build = BuildRequest(label, "export", "tensorrt", {}, "cuda")
    misses = [Miss(0, failure(error), step=step, proven=step is not None)]
    patches.journal.write(Record(build, misses=misses, environment=environment(build) | internals.environment()))


def _with_no_usual_size_of_one(spec: Any) -> Any:
    if not isinstance(shape := spec.shape, dict):
        return spec
    usual = tuple(max(opt, min(2, high)) for opt, high in zip(shape["opt_shape"], shape["max_shape"], strict=True))
    if usual == tuple(shape["opt_shape"]):
        return spec
    changed = copy.copy(spec)
    changed.shape = shape | {"opt_shape": usual}
    changed.torch_tensor = changed.example_tensor("opt_shape")
    return changed


def _runs_in_pytorch(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """If not, the script's own inputs are wrong."""
    from torch_tensorrt.dynamo.utils import get_torch_inputs

    given = args[0] if args else kwargs.get("inputs") or kwargs.get("arg_inputs") or ()
    try:
        with torch.no_grad():
            named: Any = get_torch_inputs(kwargs.get("kwarg_inputs") or {}, "cuda")
            copy.deepcopy(module)(*get_torch_inputs(given, "cuda"), **named)
    except Exception:
        return False
    return True
