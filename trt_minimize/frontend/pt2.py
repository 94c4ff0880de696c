"""Opening a .pt2 archive on any machine, whatever device and libraries it was saved with."""

import logging
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.export import ExportedProgram

from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.custom_ops import library_of
from trt_minimize.frontend.formats import already_compiled
from trt_minimize.frontend.imports import import_module
from trt_minimize.graph.ir import resolve
from trt_minimize.store.mapped import Archive
from trt_minimize.torch_private import loading_devices_as, loading_weights_from, resolving_annotations_once

_MOST_GPUS = 128
_OP = re.compile(r'"torch\.ops\.(\w+\.\w+\.\w+)"')
_CONTAINER = re.compile(r'\\"type\\": \\"([\w.]+)\.(\w+)\\"')  # in a pytree spec, which is JSON inside JSON


def load_pt2(path: Path, device: torch.device) -> ExportedProgram:
    """What was saved on a GPU is put on `device`."""
    try:
        with zipfile.ZipFile(path) as archive:
            models = [name for name in archive.namelist() if re.search(r"(^|/)models/[^/]+\.json$", name)]
            text = "".join(archive.read(name).decode() for name in models)
        _check_ops(path, text)
        _register_containers(path, text)
        with (
            _gpu_mapped_to(device),
            loading_weights_from(Archive(path).flat),
            resolving_annotations_once(),
            path.open("rb") as file,
            _logged_errors() as causes,
        ):
            try:
                return torch.export.load(file)
            except Exception as error:
                raise (causes[0] if causes else error) from None
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be loaded by torch {torch.__version__}: {summarize(error)}\n"
            "It may be damaged, come from a newer torch, or need --import for a type that it uses."
        ) from error


def _check_ops(path: Path, text: str) -> None:
    for op in dict.fromkeys(_OP.findall(text)):
        library = op.partition(".")[0]
        if op.startswith("tensorrt.") and "engine" in op:
            raise already_compiled(f"{path} holds a module that Torch-TensorRT has already compiled")
        if (module := library_of(op)) == modelopt.PACKAGE:
            modelopt.require(path)
        elif module:
            with suppress(InputError):
                import_module(module)
        try:
            resolve(op)
        except AttributeError:
            raise InputError(
                f"{path} uses the custom op {library}::{op.split('.')[1]}, which is not registered.\n"
                "Name the module or .py file that defines it with --import."
            ) from None


def _register_containers(path: Path, text: str) -> None:
    """transformers registers its output types with pytree when their module is imported."""
    for module, name in dict.fromkeys(_CONTAINER.findall(text)):
        if module.partition(".")[0] in ("transformers", "diffusers"):
            try:
                import_module(module)
            except InputError as error:
                raise InputError(f"{path} uses {module}.{name}, but {error}") from error


@contextmanager
def _gpu_mapped_to(device: torch.device) -> Iterator[None]:
    with (
        loading_devices_as(lambda kind: device if kind == "cuda" else torch.device(kind)),
        patch.object(torch, "load", partial(torch.load, map_location=gpu_to(device))),
    ):
        yield


def gpu_to(device: torch.device) -> dict[str, str]:
    """A `map_location` that leaves CPU tensors where they are. It is no function, which tensor subclasses refuse."""
    places = ("", *(f":{index}" for index in range(_MOST_GPUS)))
    return {kind + place: str(device) for kind in ("cuda", "mps", "xpu") for place in places}


@contextmanager
def _logged_errors() -> Iterator[list[BaseException]]:
    """`torch.export.load` logs the real cause of a failure, and then raises about a legacy format."""
    found: list[BaseException] = []

    def keep(record: logging.LogRecord) -> bool:
        if isinstance(record.exc_info, tuple) and record.exc_info[1]:
            found.append(record.exc_info[1])
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep)
    try:
        yield found
    finally:
        logger.removeFilter(keep)
