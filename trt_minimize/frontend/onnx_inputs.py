"""Samples as the tools around ONNX store them: Polygraphy's JSON, and ONNX's own folders of test data."""

import base64
import io
import itertools
import json
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from trt_minimize.errors import InputError, summarize
from trt_minimize.frontend import formats


def read_polygraphy(path: Path) -> list[Any]:
    """The samples that `polygraphy run --save-inputs` wrote."""
    try:
        formats.check_size(path, path.stat().st_size, formats.MAX_INPUT_BYTES)
        loaded = json.loads(path.read_bytes(), object_hook=_decoded)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as Polygraphy's inputs: {summarize(error, 200)}") from error
    samples = loaded if isinstance(loaded, list) else [loaded]
    for sample in samples:
        if not (isinstance(sample, dict) and all(isinstance(x, numpy.ndarray | Tensor) for x in sample.values())):
            raise InputError(f"{path} holds no inputs that Polygraphy saved.\nWrite them with --save-inputs.")
    return samples


def _decoded(entry: dict[str, Any]) -> Any:
    kind = entry.get("polygraphy_class")
    if kind == "ndarray":
        return numpy.load(io.BytesIO(base64.b64decode(entry["array"])))
    if kind == "Tensor":
        return torch.load(io.BytesIO(base64.b64decode(entry["tensor"])), "cpu", weights_only=True)
    return entry.get("values", entry.get("outputs", entry)) if kind else entry


def data_sets_in(folder: Path) -> list[Path]:
    """The folder itself if it is one set of test data, or else those in it."""
    folders = (folder, *sorted(folder.glob("test_data_set_*"), key=formats.as_counted))
    return [each for each in folders if (each / "input_0.pb").is_file() or (each / "output_0.pb").is_file()]


def read_tensors(folder: Path, kind: str) -> tuple[Tensor, ...]:
    """The files input_0.pb, input_1.pb and so on, or those of another `kind`."""
    import onnx

    tensors = []
    for path in itertools.takewhile(Path.is_file, (folder / f"{kind}_{at}.pb" for at in itertools.count())):
        try:
            proto = onnx.load_tensor(str(path), "protobuf")
            if proto.external_data:
                raise ValueError("its data is in another file")
            array = numpy.array(onnx.numpy_helper.to_array(proto))
            is_bf16 = proto.data_type == onnx.TensorProto.BFLOAT16
            tensors.append(torch.from_numpy(array.astype("float32")).bfloat16() if is_bf16 else torch.from_numpy(array))
        except Exception as error:
            raise InputError(f"{path} holds no tensor that torch can hold: {summarize(error, 200)}") from error
    return tuple(tensors)
