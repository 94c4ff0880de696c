"""A folder for each fault of an ONNX file: the culprit as a small file, with random data where that shows the fault."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any

import numpy
import onnx
import torch
from torch import Tensor

from trt_minimize.backends.tensorrt.launches import on_a_busy_gpu
from trt_minimize.diagnose.bug_report import bug_report
from trt_minimize.diagnose.faults import Facts
from trt_minimize.diagnose.symptom import fault_in, is_like, symptom_of
from trt_minimize.errors import Inconclusive
from trt_minimize.excerpt import excerpt
from trt_minimize.explain.onnx.search import FileSearch
from trt_minimize.graph.onnx.assemble import cuts
from trt_minimize.graph.onnx.draft import wide
from trt_minimize.graph.onnx.evaluate import in_fp32
from trt_minimize.graph.onnx.graph import OnnxGraph
from trt_minimize.graph.onnx.proto import tensors_in
from trt_minimize.outcome import Status
from trt_minimize.report.files import PRIVATE, new_folder, private_folder
from trt_minimize.report.model import Culprit, Repro, faults
from trt_minimize.search.log import Suspect
from trt_minimize.trial.context import Context
from trt_minimize.trial.onnx.pairing import pair_in
from trt_minimize.trial.onnx.probes import Cut, Recorded, Units

_MOST_SIZES = 8  # integers in a tensor that is taken for a shape or for axes, which are kept
_CALLS, _FLAKY_CALLS = 4, 200
_NO_FAULT = "No reproducer was written for {}, since that is no fault of the backend."
_IMPORTS = ("import math", "import sys", "from pathlib import Path", "import numpy", "import torch")
_SCRIPT = Template('''\
"""Builds model.onnx and compares its results with expected.npz. It exits 1 while the fault is there."""

$imports

HERE = Path(__file__).resolve().parent
FILES = HERE if (HERE / "model.onnx").exists() else HERE.with_name(HERE.name + $private)
DTYPES_OF_INPUTS, LIMIT, CALLS = $dtypes, $limit, $calls

$helpers


def error_of(got, expected):
    got, expected = got.cpu().double(), torch.from_numpy(expected).double()
    if got.shape != expected.shape or not torch.equal(got.isfinite(), expected.isfinite()):
        return math.inf
    return float((got - expected)[got.isfinite()].norm() / expected[got.isfinite()].norm().clamp(min=1e-30))


def main():
    path = str(FILES / "model.onnx")
    given, expected = numpy.load(FILES / "inputs.npz"), numpy.load(FILES / "expected.npz")
    inputs = {name: torch.from_numpy(given[name]).to(dtype) for name, dtype in DTYPES_OF_INPUTS.items()}
    try:
        runtime, errors = $runtime, []
        for call in range(CALLS):
            with on_a_busy_gpu(call % 2 == 1):
                errors += map(error_of, runtime.run(inputs), expected.values())
    except (ImportError, Inconclusive) as error:
        print(f"This script cannot run here: {error}")
        return 2
    except Exception as error:
        print(f"FAULT: {type(error).__name__}: {error}")
        return 1
    verdict = "FAULT: wrong values" if max(errors) > LIMIT else "The fault is gone"
    print(f"{verdict}: relative L2 error {max(errors):.3g}, limit {LIMIT:.3g}")
    return int(max(errors) > LIMIT)


sys.exit(main())
''')


def write_reproducers(search: FileSearch, culprits: list[Culprit], root: Path) -> Facts:
    """`culprits` are those of the search, as the report has them."""
    evidence, facts = search.investigation.evidence, Facts()
    suspects = {
        id(culprit): (at, suspect) for at, (culprit, suspect) in enumerate(zip(culprits, search.culprits, strict=False))
    }
    for number, repeats in enumerate(faults(culprits[: len(suspects)]), 1):
        culprit, (_, suspect) = repeats[0], suspects[id(repeats[0])]
        if suspect.drift or culprit.stage == "built_file":
            evidence.notes.append(_NO_FAULT.format(culprit.nodes[0].name))
            continue
        ops = list(dict.fromkeys(node.op for node in culprit.nodes))
        try:
            folder = new_folder(root, f"{number:02}-{'-'.join(filter(str.isalnum, ops[:2]))}")
            repro, said, graph, command = _write(search, suspect, folder)
            report = bug_report(evidence.setup, culprit, repro, said, graph, [], command)
            (folder / "REPORT.md").write_text(report, encoding="utf-8")
        except OSError as error:
            evidence.notes.append(f"A reproducer could not be written: {error}")
            continue
        repro = replace(repro, size_bytes=sum(file.stat().st_size for file in folder.iterdir()))
        facts |= {suspects[id(each)][0]: {"repro": repro} for each in repeats}
    return facts


def _write(search: FileSearch, suspect: Suspect, folder: Path) -> tuple[Repro, str, str, str]:
    """The reproducer, what it printed, its ops, and its command for Polygraphy."""
    oracle, index = search.oracle, min(suspect.outcome.calls, default=0)
    calls = _FLAKY_CALLS if search.rate else _CALLS
    for is_random in (True, False):
        draft = Path(tempfile.mkdtemp(dir=oracle.folder))
        command = oracle.submit(_draft, oracle.folder, suspect.witness, index, is_random, calls, draft).result()
        if said := isinstance(command, str) and _fault_shown(draft, suspect, oracle.runner.timeout):
            break

    real = [] if is_random else ["the inputs and weights of these nodes"]
    for file in (file for file in draft.iterdir() if file.is_file()):
        place = private_folder(folder) if real and file.name != "repro.py" else folder
        place.mkdir(exist_ok=True)
        shutil.copyfile(file, place / file.name)
    repro = Repro(str(folder), bool(said), real, private_folder=str(private_folder(folder)) if real else None)
    ops = "\n".join(
        f"{node.op}  # {node.dtype}{node.shape}" if node.dtype else node.op
        for node in search.names.nodes(suspect.witness)
    )
    return repro, said or "", ops, command if isinstance(command, str) else ""


def _fault_shown(draft: Path, suspect: Suspect, timeout: float) -> str:
    """What the script says in a new process, if it fails as the culprit does."""
    with suppress(subprocess.TimeoutExpired):
        command = [sys.executable, str(draft / "repro.py")]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
        outcome, said = suspect.outcome, fault_in(done.stdout).strip()
        if outcome.status is Status.CRASH and done.returncode not in (0, 1, 2):
            return f"The process ends with the code {done.returncode}."
        symptom = symptom_of(outcome.message) if outcome.status.broke else None
        return said if is_like(symptom, outcome.status, said) else ""
    return ""


def _draft(context: Context, folder: Path, units: Units, index: int, is_random: bool, calls: int, draft: Path) -> str:
    """Write the files. Returns the command that runs them in Polygraphy."""
    pair, seeded = pair_in(folder), numpy.random.default_rng(0)
    model = onnx.load(path := cuts(pair, [units]).save(draft / "model.onnx"))
    _strip(model)
    for tensor in tensors_in(model) if is_random else ():
        array = onnx.numpy_helper.to_array(tensor)
        if array.size > (_MOST_SIZES if array.dtype.kind in "iub" else 1):  # the others are a part of the graph
            tensor.CopyFrom(onnx.numpy_helper.from_array(_like(array, seeded), tensor.name))
    for file in list(draft.iterdir()):
        file.unlink()
    onnx.save(model, path, save_as_external_data=model.ByteSize() > 2**30, location="model.onnx.data")

    graph, recorded = OnnxGraph(path), Recorded(pair, context.case.calls[index])
    inputs: dict[str, Tensor] = {}
    for name in graph.inputs:
        is_data = is_random and name not in pair.file.sizes
        value = torch.from_numpy(_like(recorded[name].numpy(), seeded)) if is_data else recorded[name]
        inputs[name] = value.to(pair.dtypes[name])
    snippet = context.backend.snippet(None, False)
    assert snippet
    with suppress(Exception):  # random indices may be out of range, and then the script shows no fault
        expected = pair.evaluator.open(in_fp32(graph, graph.outputs))(inputs)
        numpy.savez(draft / "expected.npz", *(expected[name].numpy() for name in graph.outputs))
    arrays = {name: (x.to(wide(x.dtype)) if x.dtype is torch.bfloat16 else x).numpy() for name, x in inputs.items()}
    numpy.savez(draft / "inputs.npz", **arrays)  # type: ignore[arg-type]
    ours = excerpt(Inconclusive, on_a_busy_gpu, *snippet.helpers)
    script = _SCRIPT.substitute(
        imports="\n".join(dict.fromkeys([*_IMPORTS, *ours.imports])),
        private=repr(PRIVATE),
        dtypes={name: x.dtype for name, x in inputs.items()},
        limit=Cut(context, pair, units).limit,
        calls=calls,
        helpers=ours.code,
        runtime=snippet.runtime,
    )
    for name, text in {"repro.py": script, **snippet.files}.items():
        (draft / name).write_text(text, encoding="utf-8")
    return snippet.command


def _strip(model: onnx.ModelProto) -> None:
    """An exporter notes the paths and lines of the user's code."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    noted: list[Any] = [model]
    while pending:
        graph = pending.pop()
        noted += (graph, *graph.node)
        pending += (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    for each in (*noted, *tensors_in(model)):
        each.ClearField("doc_string")
        each.ClearField("metadata_props")


def _like(array: numpy.ndarray, seeded: numpy.random.Generator) -> numpy.ndarray:
    """Random values of about the same range."""
    values = numpy.nan_to_num(array.astype(numpy.float64), posinf=0, neginf=0)
    low, high = (values.min(), values.max()) if values.size > 1 else sorted([0, 2 * values.sum()])
    drawn = numpy.asarray(seeded.uniform(low, high, array.shape))
    return numpy.asarray(drawn.round() if array.dtype.kind in "iub" else drawn, array.dtype)
