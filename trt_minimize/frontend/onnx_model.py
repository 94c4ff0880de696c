"""An ONNX file as the model. Its reference is its own graph in fp32, or the outputs that are stored with a sample."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trt_minimize.errors import InputError, summarize, unknown
from trt_minimize.frontend.binding import describe
from trt_minimize.frontend.inputs import Sample
from trt_minimize.graph.ir import dtype_name
from trt_minimize.graph.onnx.file import OnnxFile
from trt_minimize.settings import Profile

if TYPE_CHECKING:
    from trt_minimize.graph.onnx.graph import OnnxGraph

RANDOM_INPUTS = (
    "No inputs were given, so the file was run on seeded random ones. Real inputs may show faults that these do not."
)
_DYNAMIC_SIZES = (2, 16, 32, 64, 224)  # tried in turn for the axes after the first, until the graph takes them
_MOST_ELEMENTS = 2**28  # of a random input


class OnnxModel(nn.Module):
    """It takes the file's inputs in their order, and gives its outputs with the floats in fp32."""

    def __init__(self, path: Path) -> None:
        """Raises `InputError`."""
        super().__init__()
        self.path, self.file, self._stored = path, OnnxFile.read(path), dict[str, Sequence[Tensor]]()
        graph = self.graph
        for name in (*graph.inputs, *graph.outputs):
            if (kind := graph.values[name].type) and not graph.dtype(name):
                raise InputError(f"{path} takes or gives {name} as {kind}, and only tensors of torch can be judged.")

    @property
    def graph(self) -> "OnnxGraph":
        from trt_minimize.graph.onnx.graph import open_graph

        return open_graph(self.path)

    @property
    def outputs(self) -> list[str]:
        return self.file.outputs[: len(self.file.outputs) - self.file.barriers]

    @property
    def has_stored_outputs(self) -> bool:
        return bool(self._stored)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        device = inputs[0].device if inputs else "cpu"
        if self._stored:
            return [x.to(device, torch.float32 if _is_half(x) else x.dtype) for x in self._stored[_digest(inputs)]]
        results = self._evaluate(dict(zip(self.file.inputs, inputs, strict=True)))
        return [results[name].to(device) for name in self.outputs]

    def rounded(self, inputs: Sequence[Tensor], seed: int, sign: int) -> list[Tensor]:
        """The outputs with the noise of a build's rounding, if that can be simulated."""
        results = self._rounded(dict(zip(self.file.inputs, inputs, strict=True)), seed, sign)
        return [results[name].to(inputs[0].device if inputs else "cpu") for name in self.outputs if results]

    def fitted(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples as this module takes them. Raises `InputError` if one has no reference."""
        samples = [sample.mapped(partial(self._bound, sample.name)) for sample in samples]
        stored = {sample.name: sample.outputs() for sample in samples}
        if any(stored.values()):
            for sample in samples:
                if len(outputs := stored[sample.name]) != len(self.outputs):
                    raise InputError(
                        f"{sample.name} has {len(outputs)} outputs, and the file gives {len(self.outputs)}."
                    )
                self._stored[_digest(sample.read())] = outputs
            return samples
        first = samples[0].read()
        try:
            self(*first)
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot run {self.path} on {samples[0].name}, so there is no reference: "
                f"{summarize(error, 300)}\nIf it lacks an op, give a folder of test data with the right outputs, or "
                "pass the PyTorch model and this file with --built."
            ) from error
        return samples

    def random_sample(self, profile: Profile) -> Sample:
        """Floats are normal. Integers range over the table that they index, and others are like a mask."""
        *others, last = self._random_samples(profile)
        for sample in others:
            with suppress(Exception):
                self(*sample.read())
                return sample
        return last

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_evaluate", "_rounded")}

    @cached_property
    def _evaluate(self) -> Any:
        from trt_minimize.graph.onnx.evaluate import Evaluator, in_fp32

        return Evaluator.ONNX_RUNTIME.open(in_fp32(self.graph, self.outputs))

    @cached_property
    def _rounded(self) -> Any:
        from trt_minimize.graph.onnx.rounding import Rounded

        dtypes = {name: each.dtype or torch.float32 for name, each in self.file.inputs.items()}
        return Rounded(self.graph, dtypes, self.outputs)

    def _random_samples(self, profile: Profile) -> Iterator[Sample]:
        for size in _DYNAMIC_SIZES if any(each.dynamic for each in self.file.inputs.values()) else (0,):
            yield Sample("random inputs", partial(self._random_inputs, profile, size))

    def _random_inputs(self, profile: Profile, size: int) -> tuple[Tensor, ...]:
        seeded, inputs = torch.Generator().manual_seed(0), []
        for name, each in self.file.inputs.items():
            declared = [(size if dim else 2) if n is None else n for dim, n in enumerate(each.shape or ())]
            shape = torch.Size(profile[name][1] if name in profile else declared)
            if shape.numel() > _MOST_ELEMENTS:
                raise InputError(f"{name} has over {_MOST_ELEMENTS:,} elements, so it is not made up. Pass INPUTS.")
            values = torch.randn(shape, generator=seeded)
            if rows := min(self.graph.rows_indexed_by(name), default=0):
                values = torch.randint(rows, shape, generator=seeded)
            elif not (each.dtype and each.dtype.is_floating_point):
                values = _mask(values)
            inputs.append(values.to(each.dtype))
        return tuple(inputs)

    def _bound(self, sample: str, given: Any) -> tuple[Tensor, ...]:
        wanted = self.file.inputs
        if isinstance(given, Mapping) and len(given) == len(wanted) == 1:
            given = tuple(given.values())
        if isinstance(given, Mapping):
            for name in (name for name in given if name not in wanted):
                raise InputError(f"{sample}: {unknown('input', str(name), wanted)}")
            given = [given[name] for name in wanted if name in given]
        values = list(given) if isinstance(given, tuple | list) else [given]
        if len(values) != len(wanted) or not all(isinstance(x, Tensor | int | float) for x in values):
            listed = ", ".join(map(describe, values))
            raise InputError(f"{sample} does not fit {self.path}.\nthe file takes {', '.join(wanted)}\ngiven {listed}")

        bound = []
        for (name, each), value in zip(wanted.items(), map(torch.as_tensor, values), strict=True):
            cast = value.to(each.dtype)
            if not (each.takes(value.shape) and (cast.is_floating_point() or torch.equal(cast.to(value.dtype), value))):
                sizes = ", ".join("any" if size is None else str(size) for size in each.shape or ())
                raise InputError(
                    f"{sample}: input {name!r} does not fit {self.path}.\n"
                    f"expected {dtype_name(cast.dtype)}[{sizes}]\ngiven    {describe(value)}"
                )
            bound.append(cast)
        return tuple(bound)


def _mask(normal: Tensor) -> Tensor:
    """Each row has ones, and perhaps then zeros. A fused attention takes no other mask."""
    if not normal.dim():
        return normal > -1
    return (normal.sort(descending=True).values > -1) | (torch.arange(normal.shape[-1]) == 0)


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _digest(inputs: Sequence[Tensor]) -> str:
    found = hashlib.sha256()
    for x in inputs:
        found.update(str(x.shape).encode() + (x.float() if _is_half(x) else x).numpy(force=True).tobytes())
    return found.hexdigest()
