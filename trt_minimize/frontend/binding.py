"""Matching inputs, in whatever form they came, to the arguments of a model."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from trt_minimize.errors import InputError, unknown
from trt_minimize.graph.ir import dtype_name
from trt_minimize.graph.shapes import show, sizes
from trt_minimize.torch_private import pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def readings(inputs: Any) -> list[Arguments]:
    """The calls that `inputs` could mean, likeliest first. A container may be the arguments, or the only argument."""
    calls: list[Arguments] = []
    if isinstance(inputs, dict) and all(isinstance(key, str) for key in inputs):
        calls.append(((), inputs))
    if isinstance(inputs, tuple | list):
        if len(inputs) == 2 and isinstance(inputs[0], tuple | list) and isinstance(inputs[1], dict):
            calls.append((tuple(inputs[0]), inputs[1]))
        calls.append((tuple(inputs), {}))
    return [*calls, ((inputs,), {})]


def fitted(module: nn.Module, call: Arguments, sample: str) -> Arguments:
    """`call` as `module.forward` takes it, with keywords in the order of its signature."""
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*call[0], **call[1])
    except TypeError:
        raise _wrong_arguments(sample, list(signature.parameters), call) from None
    if isinstance(module, fx.GraphModule):  # export passes a GraphModule's keywords by position
        bound.apply_defaults()
    return bound.args, bound.kwargs


class Binder:
    """Turns a sample into the flat inputs of an exported program, and checks all but their shapes."""

    def __init__(self, program: ExportedProgram) -> None:
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        user = [spec.arg for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
        self._slots = [(arg.name, getattr(arg, "value", placeholders[arg.name].meta.get("val"))) for arg in user]
        self.names = tuple(name for name, _ in self._slots)
        self.examples = [example for _, example in self._slots]
        self._layout = program.call_spec.in_spec
        args, kwargs = self._layout.children()
        call = program.module_call_graph[0].signature
        names = list(call.forward_arg_names or ()) if call else []
        positional = [names[at] if at < len(names) else f"arg{at}" for at in range(args.num_children)]
        self._arguments = dict(zip([*positional, *kwargs.context], [*args.children(), *kwargs.children()], strict=True))

    def arguments(self, bound: Mapping[str, Any]) -> Arguments:
        """The call that gives the program these inputs."""
        call: Arguments = pytree.tree_unflatten([bound.get(name, fixed) for name, fixed in self._slots], self._layout)
        return call

    def bind(self, inputs: Any, sample: str) -> dict[str, Any]:
        errors = []
        for call in readings(inputs):
            try:
                return self.bind_call(call, sample)
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def bind_call(self, call: Arguments, sample: str) -> dict[str, Any]:
        args, kwargs = call
        names = list(self._arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or any(kwargs[key] is not None for key in given.keys() - set(names)):
            raise _wrong_arguments(sample, names, call)
        slots, bound = iter(self._slots), {}
        for name, layout in self._arguments.items():
            expected = [next(slots) for _ in range(layout.num_leaves)]
            if name not in given:
                if any(isinstance(example, Tensor | torch.SymInt) for _, example in expected):
                    raise _wrong_arguments(sample, names, call)
                continue  # its value is fixed in the graph
            for (slot, example), (path, value) in zip(
                expected, _flatten(layout, given[name], name, sample), strict=True
            ):
                if (tensor := _checked(example, value, path, sample)) is not None:
                    bound[slot] = tensor
        return bound


def by_name_or_position(wanted: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The values for the inputs of a built file, out of a model's flat inputs."""
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    if given.keys() >= set(wanted):
        return {name: given[name] for name in wanted}
    if len(wanted) != len(tensors):
        raise InputError(
            f"the inputs of the built file are not the model's.\nthe file takes  {', '.join(wanted)}\n"
            f"the model takes {', '.join(tensors)}"
        )
    others = iter(value for name, value in tensors.items() if name not in wanted)
    return {name: tensors[name] if name in tensors else next(others) for name in wanted}


def named_inputs(signature: inspect.Signature, call: Arguments) -> dict[str, Any]:
    """The leaves of a call, by the names and in the order that an export gives them."""
    given = dict(signature.bind_partial(*call[0], **call[1]).arguments)
    for name in (name for name, each in signature.parameters.items() if each.kind is each.VAR_KEYWORD):
        given |= given.pop(name, {})
    paths = pytree.tree_flatten_with_path(given)[0]
    return {re.sub(r"\W+", "_", pytree.keystr(path)).strip("_"): leaf for path, leaf in paths}


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)}{show(sizes(value))}"
    if isinstance(value, Mapping):
        return f"a dict with keys {', '.join(map(str, value))}"
    return f"a {type(value).__name__} of {len(value)}" if isinstance(value, tuple | list) else repr(value)[:60]


def _flatten(layout: pytree.TreeSpec, value: Any, path: str, sample: str) -> list[tuple[str, Any]]:
    """The leaves of `value` in the order of `layout`. A list may stand for a tuple, and keys come in any order."""
    if layout.is_leaf():
        return [(path, value)]
    keys: Sequence[Any] = range(layout.num_children)
    if isinstance(layout.type, type) and issubclass(layout.type, Mapping) and isinstance(layout.context, list):
        keys = layout.context
        fits, expected = isinstance(value, dict) and set(value) == set(keys), describe(dict.fromkeys(keys))
    else:
        if not isinstance(value, tuple | list) and (flatten := pytree.SUPPORTED_NODES.get(type(value))):
            value = flatten.flatten_fn(value)[0]
        fits, expected = isinstance(value, tuple | list) and len(value) == len(keys), f"a sequence of {len(keys)}"
    if not fits:
        raise _mismatch(sample, path, "structure", expected, value)
    parts = zip(keys, layout.children(), strict=True)
    return [leaf for key, part in parts for leaf in _flatten(part, value[key], f"{path}[{key!r}]", sample)]


def _checked(example: Any, value: Any, path: str, sample: str) -> Tensor | int | None:
    if isinstance(example, Tensor):
        if not isinstance(value, Tensor) or value.dtype != example.dtype:
            raise _mismatch(sample, path, "dtype" if isinstance(value, Tensor) else "type", describe(example), value)
        return value
    if isinstance(value, Tensor) and value.dim() == 0:  # NumPy and safetensors files cannot hold Python numbers
        value = value.item()
    if isinstance(example, torch.SymInt):
        if not isinstance(value, int):
            raise _mismatch(sample, path, "type", "an int", value)
        return value
    if isinstance(value, Tensor) or value != example:
        raise _mismatch(sample, path, "value", f"{example!r}, which export fixed in the graph", value)
    return None


def _mismatch(sample: str, path: str, what: str, expected: str, value: Any) -> InputError:
    return InputError(
        f"{sample}: input {path!r} has the wrong {what}.\nexpected {expected}\ngiven    {describe(value)}"
    )


def _wrong_arguments(sample: str, names: list[str], call: Arguments) -> InputError:
    args, kwargs = call
    strange = [key for key in kwargs if key not in names]
    cause = str(unknown("input", strange[0], names)).partition("\n")[0] if strange else "the wrong number of inputs."
    given = [*map(describe, args), *(f"{key}={describe(value)}" for key, value in kwargs.items())]
    return InputError(
        f"{sample}: {cause}\nexpected {len(names)}: {', '.join(names)}\ngiven    {len(given)}: {', '.join(given)}"
    )
