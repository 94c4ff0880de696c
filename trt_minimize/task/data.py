"""A task and its samples. Each sample and its expected result lie on disk, so that only one is in memory at a time."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy
import torch
from torch import Tensor, nn

from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.binding import Arguments, describe, readings
from trt_minimize.frontend.case import labelled
from trt_minimize.frontend.imports import find_function
from trt_minimize.frontend.inputs import Sample
from trt_minimize.settings import HOLDOUT, LEAST_FOR_HOLDOUT, Settings
from trt_minimize.torch_private import pytree

LABELS_HINT = "\nIf a part of each sample is its labels, name that part with --labels."


@dataclass(frozen=True)
class Data:
    folder: Path
    device: torch.device
    task: str | Callable[..., Any] | None  # with None, the task is one call of the model

    def add(self, samples: Iterable[Sample], model: nn.Module, labels: str | int | None) -> Iterator[str]:
        """Stores each sample as the task takes it, and then gives its name."""
        function, first = (_function(self.task), [model]) if self.task else (model.forward, [])
        for index, sample in enumerate(samples):
            inputs, truth = _without_labels(sample.read(), labels, sample.name)
            self._save(self.inputs_file(index), _bound(function, first, inputs, sample.name))
            self._save(self.folder / f"labels-{index}.pt", truth)
            yield sample.name

    def inputs_file(self, index: int) -> Path:
        return self.folder / f"sample-{index + 1}.pt"

    def arguments(self, index: int) -> Arguments:
        arguments: Arguments = torch.load(self.inputs_file(index), self.device, weights_only=False)
        return arguments

    def labels(self, index: int) -> Any:
        return torch.load(self.folder / f"labels-{index}.pt", weights_only=False)

    def expected(self, index: int) -> Any:
        return torch.load(self.folder / f"expected-{index}.pt", weights_only=False)

    def expect(self, index: int, result: Any) -> None:
        self._save(self.folder / f"expected-{index}.pt", result)

    def run(self, model: Callable[..., Any], index: int) -> Any:
        """The task's result, on the CPU. A task that draws random numbers gets the same ones in each run."""
        args, kwargs = self.arguments(index)
        with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(index)
            if self.task:
                return pytree.tree_map_only(Tensor, _on_cpu, _function(self.task)(model, *args, **kwargs))
            outputs = tuple(map(_on_cpu, labelled(model(*args, **kwargs)).values()))
        return outputs[0] if len(outputs) == 1 else outputs

    @staticmethod
    def _save(path: Path, value: Any) -> None:
        with path.open("wb") as file:
            torch.save(pytree.tree_map_only(Tensor, _on_cpu, value), file, pickle_module=cloudpickle)


def held_out(count: int, settings: Settings) -> list[int]:
    """The samples that the search must not see. They are spread evenly, since data often comes sorted."""
    share = settings.holdout if settings.holdout is not None else HOLDOUT if count >= LEAST_FOR_HOLDOUT else 0
    return [at for at in range(count) if math.floor((at + 1) * share) > math.floor(at * share)]


def _function(task: str | Callable[..., Any]) -> Callable[..., Any]:
    return find_function(task) if isinstance(task, str) else task


def _on_cpu(tensor: Tensor) -> Tensor:
    """A copy, since a view would be saved with all that it is a view of."""
    return tensor.detach().to("cpu", copy=True)


def _without_labels(inputs: Any, labels: str | int | None, sample: str) -> tuple[Any, Any]:
    if labels is None:
        return inputs, None
    if isinstance(inputs, Mapping):
        if labels not in inputs:
            raise InputError(f"{sample}: {unknown('key in --labels', str(labels), map(str, inputs))}")
        rest, truth = {key: value for key, value in inputs.items() if key != labels}, inputs[labels]
    else:
        try:
            rest = list(inputs) if isinstance(inputs, tuple | list) else []  # type: ignore[assignment]
            truth = rest.pop(int(labels))
        except (ValueError, IndexError):
            raise InputError(f"--labels {labels} is not in {sample}, which is {describe(inputs)}.") from None
    return rest, torch.from_numpy(truth) if isinstance(truth, numpy.ndarray) else truth


def _bound(function: Callable[..., Any], first: list[Any], inputs: Any, sample: str) -> Arguments:
    signature = inspect.signature(function)
    is_wrapped = isinstance(inputs, list | tuple) and len(inputs) == 1 and isinstance(inputs[0], Mapping)
    for args, kwargs in (*(readings(inputs[0])[:1] if is_wrapped else ()), *readings(inputs)):
        with suppress(TypeError):
            signature.bind(*first, *args, **kwargs)
            return args, kwargs
    wanted = ", ".join(list(signature.parameters)[len(first) :][:8])
    raise InputError(
        f"{sample} is {describe(inputs)}, and the {'task' if first else 'model'} takes ({wanted}).{LABELS_HINT}"
    )
