"""Opening a file that is shipped, and fitting a model's inputs to it. Such a file is a program, and it is run."""

import importlib
import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize import torch_private
from trt_minimize.backends.base import Backend, Exporter
from trt_minimize.backends.tensorrt.engine_file import Engine, library
from trt_minimize.backends.tensorrt.messages import tensorrt_errors
from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.frontend.binding import Binder, by_name_or_position, describe
from trt_minimize.frontend.formats import Built, recognise_built
from trt_minimize.graph.onnx.file import OnnxFile
from trt_minimize.settings import Profile

Ranges = Sequence[tuple[float, float]]  # the least and greatest size of each dimension
Run = Callable[[Mapping[str, Any]], Any]
_ANY_SIZE = 0, math.inf


@dataclass(frozen=True)
class Input:
    ranges: Ranges | None = None
    dtype: torch.dtype | None = None

    def takes(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or self.ranges is None:
            return True
        sizes = zip(value.shape, self.ranges, strict=False)
        is_of_its_kind = not self.dtype or self.dtype.is_floating_point or not value.is_floating_point()
        return is_of_its_kind and value.dim() == len(self.ranges) and all(a <= size <= b for size, (a, b) in sizes)

    def __str__(self) -> str:
        if self.ranges is None:
            return ""
        sizes = (str(a) if a == b else "any" if b == math.inf else f"{a}..{b}" for a, b in self.ranges)
        return f"{str(self.dtype or '').removeprefix('torch.')}[{', '.join(sizes)}]"


@dataclass(frozen=True)
class BuiltFile:
    path: Path
    inputs: Mapping[str, Input] | None  # None if it takes the model's tensors by position, and does not say more
    outputs: Sequence[str] | None  # None if it gives them as the model does
    start: Callable[[], Run]  # whatever this raises is a failure of the build
    onnx: OnnxFile | None = None
    fits_a_profile: Callable[[Mapping[str, Any]], bool] = lambda _: True

    def takes(self, given: Mapping[str, Any]) -> bool:
        bound = self.bound(given)
        return all(each.takes(bound[name]) for name, each in (self.inputs or {}).items()) and self.fits_a_profile(bound)

    def check(self, given: Mapping[str, Any], outputs: int, sample: str) -> None:
        """`given` has the model's flat inputs by name."""
        inputs = self.inputs or {}
        if not self.takes(given):
            raise InputError(
                f"{sample} does not fit the inputs of {self.path}.\n"
                f"the file takes  {', '.join(f'{name} {each}' for name, each in inputs.items())}\n"
                f"the model takes {', '.join(f'{name} {describe(value)}' for name, value in given.items())}"
            )
        if self.outputs is not None and len(self.outputs) != outputs:
            raise InputError(
                f"the outputs of {self.path} are not the model's: the file has {len(self.outputs)}, and the model has "
                f"{outputs}.\nPass the very module that was exported, with any wrapper that it had."
            )

    def feed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The model's flat inputs, by the file's names and in its dtypes."""
        dtypes = {name: each.dtype for name, each in (self.inputs or {}).items()}
        bound = self.bound(given).items()
        return {name: torch.as_tensor(x).to(dtypes[name]) if dtypes.get(name) else x for name, x in bound}

    def bound(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.inputs is None:
            return {name: value for name, value in given.items() if isinstance(value, Tensor)}
        return by_name_or_position(list(self.inputs), given)


def open_built(path: Path, backend: Backend, options: Mapping[str, Any], profile: Profile) -> BuiltFile:
    """`backend`, its `options` and the `profile` build a file that is ONNX."""
    kind = recognise_built(path)
    if kind is Built.ONNX:
        return _onnx(path, backend, options, profile)
    if kind is Built.ENGINE:
        return _engine(path)
    try:
        return _module(path, kind)
    except Inconclusive:
        raise
    except Exception as error:
        raise Inconclusive(
            f"{path} cannot be loaded here: {summarize(error, 300)}\nA compiled module needs the versions and the "
            "kind of GPU that it was built with, and any module that it names, which --import loads."
        ) from error


def external_weights(path: Path) -> set[Path]:
    """The files beside an ONNX file that hold its weights. There are none for a file that cannot be read as one."""
    with suppress(Exception):
        return {path.parent / name for name in OnnxFile.read(path).external}
    return set()


def _onnx(path: Path, backend: Backend, options: Mapping[str, Any], profile: Profile) -> BuiltFile:
    if not isinstance(backend, Exporter):
        raise InputError(f"{path} is an ONNX model.\nRun it with --backend onnx-tensorrt or --backend onnxruntime.")
    file = OnnxFile.read(path)
    outputs, inputs = file.outputs[: len(file.outputs) - file.barriers], {}
    for name, each in file.inputs.items():
        ranges: Ranges | None = None if each.shape is None else each.ranges
        if name in profile and each.dynamic:
            ranges = list(zip(profile[name][0], profile[name][2], strict=True))
        inputs[name] = Input(ranges, each.dtype)

    def start() -> Run:
        runtime = backend.open(path, options, {name: shapes for name, shapes in profile.items() if name in inputs})
        return lambda given: [x.to(backend.device) for x in runtime.run(given)[: len(outputs)]]

    return BuiltFile(path, inputs, outputs, start, file)


def _engine(path: Path) -> BuiltFile:
    trt = library()
    try:
        engine = Engine(path.read_bytes())
    except RuntimeError as error:
        raise Inconclusive(
            f"{path} cannot be loaded by {trt.__name__} {trt.__version__} on this {torch.cuda.get_device_name()}. An "
            "engine runs only with the TensorRT and on the kind of GPU that it was built for, and only if it is whole. "
            f"Run this where it was built, or pass its ONNX file.\n{error}"
        ) from error
    inputs = {name: Input(engine.ranges(name)) for name in engine.inputs}
    return BuiltFile(path, inputs, engine.outputs, lambda: engine.run, fits_a_profile=engine.takes)


def _module(path: Path, kind: Built) -> BuiltFile:
    if _has_engines(path):
        importlib.import_module("torch_tensorrt")  # it registers the op that runs them
    if kind is not Built.PROGRAM:
        module = torch.jit.load(path) if kind is Built.TORCHSCRIPT else torch_private.load_package(path)
        return BuiltFile(path, None, None, lambda: tensorrt_errors(running=True)(lambda given: module(*given.values())))
    with path.open("rb") as file:  # by its name, torch would insist on the suffix
        program = torch.export.load(file)
    binder, inputs = Binder(program), {}
    for name, example in zip(binder.names, binder.examples, strict=True):
        if isinstance(example, Tensor):
            inputs[name] = Input([(n, n) if isinstance(n, int) else _ANY_SIZE for n in example.shape], example.dtype)

    def start() -> Run:
        module = program.module()

        def run(given: Mapping[str, Any]) -> Any:
            args, kwargs = binder.arguments(given)
            with tensorrt_errors(running=True):
                return module(*args, **kwargs)

        return run

    return BuiltFile(path, inputs, None, start)


def _has_engines(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        graphs = (name for name in archive.namelist() if name.endswith((".json", ".py")))
        return any(b"execute_engine" in archive.read(name) for name in graphs)
