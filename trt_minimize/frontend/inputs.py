"""INPUTS -> tensors and Python values, in plain tuples, lists and dicts."""

import pickle
import re
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor, nn

from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend import formats, onnx_inputs
from trt_minimize.frontend.formats import Format
from trt_minimize.torch_private import pytree

MAX_DEPTH = 64
MAX_ITEMS = 100_000


@dataclass(frozen=True)
class Sample:
    """One set of inputs. It is read when it is needed, so that only one is in memory at a time."""

    name: str
    read: Callable[[], Any]
    truth: Callable[[], Any] = lambda: None  # reads its labels
    outputs: Callable[[], Sequence[Tensor]] = tuple  # reads the right outputs, if those are stored with it
    held_out: bool = False
    resized: bool = False  # it is made from one of the user's, at another size

    def mapped(self, change: Callable[[Any], Any]) -> "Sample":
        return replace(self, read=lambda: change(self.read()))

    @classmethod
    def of(cls, name: str, inputs: Any) -> "Sample":
        return cls(name, lambda: _plain(inputs, name))


def is_stream(inputs: Any) -> bool:
    """Whether it gives many samples, as a `DataLoader` or a generator does."""
    is_one = (
        isinstance(inputs, Tensor | numpy.ndarray | Mapping | tuple | list | str)
        or pytree.tree_structure(inputs).num_children
    )
    return not is_one and isinstance(inputs, Iterable | torch.utils.data.Dataset)


def streamed(samples: Iterable[Any]) -> Iterator[Sample]:
    try:
        for number, inputs in enumerate(samples, 1):
            yield Sample.of(f"sample {number}", inputs)
    except Exception as error:
        raise InputError(f"reading the samples raised {summarize(error)}") from error


def find_samples(paths: Sequence[Path], trusted: bool) -> list[Sample]:
    """The files given, and those in the folders given. A sample has its file's name, or its path if two share one."""
    files: list[Path] = []
    for path in paths:
        found = (onnx_inputs.data_sets_in(path) or formats.samples_in(path)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"the folder {path} holds no input files.")
        files += found
    files = list(dict.fromkeys(files))
    distinct = len({file.name for file in files}) == len(files)
    return [each for file in files for each in _samples_at(file, file.name if distinct else str(file), trusted)]


def _samples_at(path: Path, name: str, trusted: bool) -> list[Sample]:
    if path.is_dir():
        inputs, outputs = (partial(onnx_inputs.read_tensors, path, kind) for kind in ("input", "output"))
        return [Sample(name, inputs, outputs=outputs)]
    if path.suffix.lower() == ".json":
        feeds = onnx_inputs.read_polygraphy(path)
        return [Sample.of(f"{name} #{at}" if len(feeds) > 1 else name, feed) for at, feed in enumerate(feeds, 1)]
    return [Sample(name, partial(load_inputs, path, trusted))]


def load_inputs(path: Path, trusted: bool) -> Any:
    found = formats.recognise(path, formats.MAX_INPUT_BYTES)
    if found in (Format.PT2, Format.ONNX):
        raise _is_a_model(path)
    try:
        if found is Format.PICKLE:
            loaded = _unpickle(path, trusted)
        elif found is Format.SAFETENSORS:
            loaded = safetensors.torch.load_file(path)
        elif found is Format.NPY:
            loaded = numpy.load(path, mmap_mode="r")
        else:
            with numpy.load(path) as archive:
                unnamed = [f"arr_{index}" for index in range(len(archive))]
                loaded = tuple(archive[key] for key in unnamed) if set(archive) == set(unnamed) else dict(archive)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be loaded: {summarize(error)}\nIt may be truncated or damaged.") from error
    if isinstance(loaded, nn.Module):
        raise _is_a_model(path)
    return _plain(loaded, str(path))


def _is_a_model(path: Path) -> InputError:
    return InputError(f"{path} holds a model, not inputs.\n{formats.SWAPPED}")


class _Batch(UserDict[str, Any]):
    """Stands in for transformers' batch classes, so that their tensors load and none of their code runs."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.data = state.get("data", {})


class _Ignored:
    """Stands in for a fast tokenizer's offsets, which no model reads."""

    def __setstate__(self, state: Any) -> None:
        pass


_STAND_INS = {"BatchEncoding": _Batch, "BatchFeature": _Batch, "Encoding": _Ignored}


def _unpickle(path: Path, trusted: bool) -> Any:
    if trusted:
        return torch.load(path, map_location="cpu", weights_only=False)
    allowed: list[Any] = [OrderedDict, defaultdict]
    while True:  # each turn admits one more stand-in, or ends
        try:
            with torch.serialization.safe_globals(allowed):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not (needed := re.search(r"GLOBAL ([\w.]+)", str(error))):
                reason = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
                raise InputError(
                    f"{path} cannot be loaded as plain data: {reason or summarize(error)}\n"
                    "Save it with torch.save's defaults or, if you trust its author, pass --trust-inputs."
                ) from error
            name = needed[1]
        stand_in = _STAND_INS.get(name.rpartition(".")[2]), name
        if name.startswith(("torch.nn.", "torch.fx.")):
            raise _is_a_model(path)
        if not stand_in[0] or not name.startswith(("transformers.", "tokenizers.")) or stand_in in allowed:
            raise InputError(
                f"{path} needs {name}, and loading that can run code from the file.\n"
                "Save plain tensors, tuples, lists and dicts or, if you trust its author, pass --trust-inputs."
            )
        allowed.append(stand_in)


def _plain(inputs: Any, name: str) -> Any:
    """`inputs` with every mapping a dict, and every array a tensor that needs no gradient."""
    items = size = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal items, size
        items += 1
        if depth > MAX_DEPTH:
            raise InputError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.")
        if items > MAX_ITEMS:
            raise InputError(f"{name} holds more than the limit of {MAX_ITEMS:,} items.")
        if isinstance(value, numpy.generic):
            return value.item()
        if isinstance(value, numpy.ndarray) and value.dtype.kind == "U":
            return value.tolist()
        if isinstance(value, numpy.ndarray | Tensor):
            if isinstance(value, Tensor) and (value.layout is not torch.strided or value.is_meta or value.is_nested):
                raise InputError(f"{name} holds a sparse, nested or meta tensor. Only dense tensors can be inputs.")
            size += value.nbytes
            formats.check_size(name, size, formats.MAX_INPUT_BYTES)
            return value.detach() if isinstance(value, Tensor) else _from_numpy(value, name)
        if isinstance(value, Mapping):
            return {key: convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, tuple | list):
            parts = [convert(item, depth + 1) for item in value]
            named = getattr(value, "_make", None)
            return named(parts) if named else parts if isinstance(value, list) else tuple(parts)
        return value

    return convert(inputs, 0)


def _from_numpy(array: numpy.ndarray[Any, Any], name: str) -> Tensor:
    try:
        return torch.from_numpy(numpy.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    except TypeError as error:
        raise InputError(f"{name} holds an array of {array.dtype}, which no tensor can hold.") from error
