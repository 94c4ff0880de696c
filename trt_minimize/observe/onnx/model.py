"""The model of one export as a reference, which is called with the inputs of its ONNX file."""

import copy
import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from trt_minimize.compare import lowest
from trt_minimize.errors import Inconclusive
from trt_minimize.frontend.binding import Arguments
from trt_minimize.frontend.indices import CheckedIndices
from trt_minimize.frontend.moving import homes, moved_module, moved_program
from trt_minimize.frontend.results import labelled
from trt_minimize.frontend.widening import widened
from trt_minimize.graph.layout import copied, gpus_in_use, identical
from trt_minimize.graph.onnx.file import OnnxFile
from trt_minimize.graph.program import boxed
from trt_minimize.torch_private import pytree

Feed = Mapping[str, Tensor]  # by the names of the file's inputs


class ExportedModel:
    def __init__(self, given: Mapping[str, Any], widens: bool) -> None:
        """`given` has the arguments of `torch.onnx.export`. It copies the model before the exporter can change it."""
        model, self._given, self.is_traced = given["model"], given, given.get("dynamo") is False
        if isinstance(model, ExportedProgram):
            self.device = next(iter(homes(model)), torch.device("cpu"))
            self.source: nn.Module | ExportedProgram = moved_program(model, self.device, share_parameters=False)
            self.module: nn.Module = self.source.module(check_guards=False)
            self.example: Arguments = copied(model.example_inputs)
        else:
            arguments = _arguments(given)
            tensors = itertools.chain(model.parameters(), pytree.tree_leaves(arguments))
            self.device = next((x.device for x in tensors if isinstance(x, Tensor)), torch.device("cpu"))
            self.source = self.module = _in_exported_mode(moved_module(model, self.device, False), model, given)
            self.example = copied(_in_order(model, arguments) if self.is_traced else arguments)
        self._live = weakref.ref(model) if isinstance(model, nn.Module) else lambda: None
        self.narrowest = lowest(*(x.dtype for x in self.module.parameters()))
        if widens:
            self.module, self.example = copy.deepcopy(self.module).float(), copied(self.example, widened)
        self.declares_dynamic = bool(given.get("dynamic_axes") or given.get("dynamic_shapes"))
        self.places: dict[str, int] = {}  # of each input of the file, among the leaves of the example
        self.outputs: list[str] = []

    def bind(self, file: OnnxFile) -> None:
        """Learn from the exporter's own file which argument each input is."""
        leaves, names = pytree.tree_leaves(self.example), list(self._given.get("input_names") or ())
        tensors = [at for at, x in enumerate(leaves) if isinstance(x, Tensor)]
        values = [at for at, x in enumerate(leaves) if isinstance(x, Tensor | int | float)]
        self.outputs = file.outputs
        if len(file.inputs) in (len(tensors), len(values)):
            self.places = dict(zip(file.inputs, tensors if len(file.inputs) == len(tensors) else values, strict=True))
            return

        # The tracer makes numbers inputs too, and then drops the inputs that nothing reads.
        known = {name: at for at, name in self._parameter_names.items()} | dict(zip(names, values, strict=False))
        for name in file.inputs:
            number = name.rpartition("_")[2] if "::" in name else name
            if (stem := name if name in known else name.rpartition(".")[0]) in known:
                self.places[name] = known[stem]
            elif number.isdigit() and int(number) < len(values):
                self.places[name] = values[int(number)]
            else:
                raise Inconclusive(f"the file's input {name} is none of the model's arguments.")

    @property
    def feed(self) -> dict[str, Tensor]:
        """The example."""
        leaves = pytree.tree_leaves(self.example)
        return {name: boxed(leaves[at]) for name, at in self.places.items()}

    @cached_property
    def misnamed(self) -> dict[str, str]:
        """The inputs that have the name of one parameter of `forward` and the place of another, with that other."""
        parameters = self._parameter_names
        wrong = {name: parameters[at] for name, at in self.places.items() if parameters.get(at, name) != name}
        is_known = self.places.keys() <= self._signature.parameters.keys()
        return wrong if is_known and all(at in parameters for at in self.places.values()) else {}

    @cached_property
    def misnamed_outputs(self) -> dict[str, str]:
        """The outputs that have the name of one of the model's results and the place of another, with that other."""
        args, kwargs = self.arguments(self.feed, by_name=False)
        with torch.no_grad():
            keys = self._named(self.new_module()(*args, **kwargs))
        return {name: key for name, key in zip(self.outputs, keys, strict=False) if name != key}

    def arguments(self, feed: Feed, by_name: bool = True) -> Arguments:
        """A call of the model. An input that has the name of a parameter means that one, if this is `by_name`."""
        leaves, layout = pytree.tree_flatten(copied(self.example))
        given = {name: self._like(leaves[at], feed[name]) for name, at in self.places.items() if name in feed}
        for name, value in given.items():
            leaves[self.places[name]] = value
        args, kwargs = pytree.tree_unflatten(leaves, layout)
        if not (by_name and self.misnamed):
            return args, kwargs
        bound = self._signature.bind(*args, **kwargs).arguments
        return (), {name: x for name, x in bound.items() if name not in self.misnamed.values()} | given

    def run(self, module: nn.Module, feed: Feed, by_name: bool = True) -> dict[str, Tensor]:
        """The results of a `new_module`, on the CPU and by the names of the file's outputs."""
        args, kwargs = self.arguments(feed, by_name)
        with torch.no_grad():
            result = module(*args, **kwargs)
        named = self._named(result) if by_name else {}
        results = [named[name] for name in self.outputs] if named else list(labelled(result).values())
        if len(results) != len(self.outputs):
            results = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        if len(results) != len(self.outputs):
            raise Inconclusive(f"the file has {len(self.outputs)} outputs, and the model gives {len(results)}.")
        real = (torch.view_as_real(x) if x.is_complex() else x for x in results)
        return {name: x.to("cpu", copy=True) for name, x in zip(self.outputs, real, strict=True)}

    def takes(self, feed: Feed) -> bool:
        with suppress(Exception), torch.random.fork_rng(gpus_in_use()), CheckedIndices():
            self.run(self.new_module(), feed)
            return True
        return False

    def new_module(self, like: nn.Module | None = None) -> nn.Module:
        """With a state of its own, which is the exported one or that of `like`."""
        original = like or self.module
        return copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})

    @cached_property
    def is_stateful(self) -> bool:
        """Whether a second call on the same inputs gives other results."""
        module, runs = self.new_module(), []
        for _ in range(2):
            with suppress(Exception), torch.random.fork_rng(gpus_in_use()):
                runs.append(self.run(module, self.feed, by_name=False))
        return len(runs) < 2 or not all(identical(x, runs[1][name]) for name, x in runs[0].items())

    def is_outdated(self) -> bool:
        """Whether the script has changed the model's weights since the export."""
        if not (isinstance(live := self._live(), nn.Module) and isinstance(self.source, nn.Module)):
            return False
        pairs = zip(live.parameters(), self.source.parameters(), strict=False)
        return any(a.dtype == b.dtype and not identical(a.detach().to(b.device), b.detach()) for a, b in pairs)

    def allows(self, usual: int, size: int) -> bool:
        """Whether each range in `dynamic_shapes` that holds the example's size holds the other too."""
        shapes = pytree.tree_leaves(self._given.get("dynamic_shapes"))
        ranges = [(each.min or 0, each.max) for each in shapes if isinstance(each, Dim) or hasattr(each, "max")]
        if isinstance(self.source, ExportedProgram):
            ranges += ((each.lower, each.upper) for each in self.source.range_constraints.values())
        bounded = ((low, size + usual if high is None else high) for low, high in ranges)
        return all(low <= size <= high for low, high in bounded if low <= usual <= high)

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.module.forward)

    @cached_property
    def _parameter_names(self) -> dict[int, str]:
        """For each leaf of the example that is a whole argument."""
        args, kwargs = self.example
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        positional = (name for name, each in self._signature.parameters.items() if each.kind in kinds)
        names, at = {}, 0
        for name, value in (
            *zip(itertools.chain(positional, itertools.repeat("")), args, strict=False),
            *kwargs.items(),
        ):
            if name and pytree.tree_structure(value).is_leaf():
                names[at] = name
            at += len(pytree.tree_leaves(value))
        return names

    def _named(self, result: Any) -> dict[str, Tensor]:
        """The results by their keys or fields, if those are just the names of the file's outputs."""
        fields = result._asdict() if hasattr(result, "_asdict") else result
        is_flat = isinstance(fields, Mapping) and all(isinstance(x, Tensor) for x in fields.values())
        return dict(fields) if is_flat and set(fields) == set(self.outputs) else {}

    def _like(self, example: Any, value: Tensor) -> Any:
        if not isinstance(example, Tensor):
            return type(example)(value.item())
        value = torch.view_as_complex(value) if example.is_complex() else value
        return value.to(example.device, example.dtype, copy=True)


def _arguments(given: Mapping[str, Any]) -> Arguments:
    """A lone tensor stands for a tuple, and a last dict holds the keywords unless those are given."""
    args, kwargs = given.get("args", ()), given.get("kwargs")
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if not kwargs and args and isinstance(args[-1], dict):
        return args[:-1], args[-1]
    return args, kwargs or {}


def _in_order(model: Callable[..., Any], arguments: Arguments) -> Arguments:
    """The tracer takes keywords in the order of the signature, and the new exporter in the order that they come in."""
    order: Sequence[str] = list(inspect.signature(getattr(model, "forward", model)).parameters)
    ranks = {name: order.index(name) if name in order else len(order) for name in arguments[1]}
    return arguments[0], dict(sorted(arguments[1].items(), key=lambda item: ranks[item[0]]))


def _in_exported_mode(own: nn.Module, model: nn.Module, given: Mapping[str, Any]) -> nn.Module:
    """The tracer writes the model in eval mode unless it is told otherwise. The new exporter keeps its mode."""
    mode = given.get("training", torch.onnx.TrainingMode.EVAL) if given.get("dynamo") is False else None
    for part, original in zip(own.modules(), model.modules(), strict=True):
        keeps = mode in (None, torch.onnx.TrainingMode.PRESERVE)
        part.training = original.training if keeps else mode == torch.onnx.TrainingMode.TRAINING
    return own
