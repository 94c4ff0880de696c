"""Telling what a file is by its content, and refusing early what cannot be used. Imports no torch."""

import os
import re
import zipfile
from contextlib import suppress
from enum import Enum
from pathlib import Path

from trt_minimize.errors import InputError

GIB = 2**30
MAX_INPUT_BYTES = 32 * GIB
MAX_MODEL_BYTES = 1024 * GIB
MAX_EXPANSION = 100  # how many times its own size an archive may unpack to, once it passes 1 GiB
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # opens the format that came before zip
_NOT_SAMPLES = frozenset(".md .txt .json .jsonl .csv .py .ini .db .toml .yaml .yml .log .xml .html".split())  # noqa: SIM905
SWAPPED = "The model comes first and its inputs second: are the two swapped?"
EXPORT_ADVICE = 'torch.export.save(torch.export.export(model, inputs), "model.pt2")'


class Format(Enum):
    PICKLE = "a torch.save file"
    PT2 = "an exported program"
    NPY = "a NumPy array"
    NPZ = "a NumPy archive"
    SAFETENSORS = "a safetensors file"
    ONNX = "an ONNX model"


class Built(Enum):
    ONNX = "an ONNX model"
    ENGINE = "a TensorRT engine"
    PROGRAM = "an exported program"
    PACKAGE = "an AOTInductor package"
    TORCHSCRIPT = "a TorchScript module"


def recognise_built(path: Path) -> Built:
    """The format of a file for --built."""
    head = _head(path)
    if not head.startswith(b"PK"):
        if found := _built_without_archive(head):
            return found
    elif "archive_format" in (names := _members(path, MAX_MODEL_BYTES)):
        return Built.PACKAGE if any(name.startswith("data/aotinductor") for name in names) else Built.PROGRAM
    elif "constants.pkl" in names:
        return Built.TORCHSCRIPT
    raise InputError(f"--built {path} is not an ONNX model, a TensorRT engine, or a module that Torch-TensorRT saved.")


def _built_without_archive(head: bytes) -> Built | None:
    if b"trt" in head[:4]:  # after a letter that depends on the version
        return Built.ENGINE
    if head[2:6] == b'\0\0{"':  # the length of some JSON, which Ultralytics writes before the plan
        return Built.ENGINE
    is_onnx = head[0] == 0x08 and head[2:3] in (
        b"\x12",
        b"\x1a",
        b"\x22",
        b"\x28",
        b"\x32",
        b"\x3a",
    )  # a ModelProto's fields
    return Built.ONNX if is_onnx else None


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if not head:
        raise InputError(f"{path} is empty.\nSave or copy it again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself.\nFetch it with `git lfs pull`.")
    return head


def recognise(path: Path, limit: int) -> Format:
    """The file's format. Raises `InputError` if it is none of ours, or would unpack to more than `limit` bytes."""
    head = _head(path)
    if head.startswith(b"PK"):
        return _recognise_archive(path, limit)
    check_size(path, path.stat().st_size, limit)
    if head.startswith(b"\x93NUMPY"):
        return Format.NPY
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        return Format.SAFETENSORS
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        if _TORCH_MAGIC not in head[:32]:
            raise InputError(f"{path} was written by pickle, or is damaged.\nSave it with torch.save.")
        return Format.PICKLE
    if (built := _built_without_archive(head)) is Built.ENGINE:
        raise already_compiled(f"{path} is a TensorRT engine")
    if built:
        return Format.ONNX
    raise InputError(f"{path} is not a file that torch.save, torch.export.save, NumPy or safetensors wrote.")


def is_onnx(model: object) -> bool:
    """Whether MODEL names an ONNX file."""
    with suppress(InputError, ValueError):
        return isinstance(model, str | os.PathLike) and _built_without_archive(_head(Path(model))) is Built.ONNX
    return False


def samples_in(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if path.is_file() and may_be_sample(path)), key=as_counted)


def as_counted(path: Path) -> list[int | str]:
    """A key that sorts by name, with numbers as they are counted: 10.pt comes after 9.pt."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", path.name))]


def may_be_sample(path: Path) -> bool:
    """Notes, and the files that Windows and macOS leave in folders, are not."""
    return not path.name.startswith(".") and path.suffix.lower() not in _NOT_SAMPLES


def check_size(what: object, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{what} unpacks to {size / GIB:,.0f} GiB, over the limit of {limit // GIB} GiB.")


def already_compiled(what: str) -> InputError:
    return InputError(
        f"{what}, so the original graph is gone.\n"
        "Pass the model as it was before it was compiled, and this file with --built."
    )


def torchscript(what: str) -> InputError:
    return InputError(
        f"{what} is TorchScript, which Torch-TensorRT's dynamo path does not take.\n"
        f"Export the Python model: {EXPORT_ADVICE}"
    )


def _members(path: Path, limit: int) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}).\nSave or copy it again.") from error
    size = sum(member.file_size for member in members)
    check_size(path, size, limit)
    if size > max(GIB, MAX_EXPANSION * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to {size / GIB:,.1f} GiB, over the limit of {MAX_EXPANSION} times its own size.\n"
            "Save it without compression."
        )
    return {member.filename.partition("/")[2] or member.filename for member in members}


def _recognise_archive(path: Path, limit: int) -> Format:
    names = _members(path, limit)
    if "archive_format" in names:
        if any(name.startswith("models/") for name in names):
            return Format.PT2
        raise already_compiled(f"{path} is an AOTInductor package")
    if "constants.pkl" in names:
        raise torchscript(str(path))
    if "data.pkl" in names:
        return Format.PICKLE
    if names and all(name.endswith(".npy") for name in names):
        return Format.NPZ
    if "serialized_exported_program.json" in names:
        raise InputError(f"{path} was exported by a torch older than 2.8.\nExport it again with torch 2.11 or later.")
    raise InputError(f"{path} is a zip archive that holds neither a model nor tensors.")
