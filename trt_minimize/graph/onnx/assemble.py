"""Units of an ONNX file as a new file: a cut, the reference's form of a cut, or the whole file with some edits."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch

from trt_minimize.graph.onnx.draft import Draft, Rename, declared_shape, wide
from trt_minimize.graph.onnx.file import BARRIER, OnnxFile
from trt_minimize.graph.onnx.graph import OnnxGraph
from trt_minimize.graph.onnx.rewrites import add_rewritten
from trt_minimize.graph.onnx.units import Pair


@dataclass(frozen=True)
class Edits:
    """Changes to a file that keep its meaning, or give it back its reference's."""

    restored: frozenset[int] = frozenset()  # units that take the reference's form, which is in fp32 and unquantized
    rewritten: frozenset[int] = frozenset()  # units whose ops are written with other ops
    barriers: frozenset[str] = frozenset()  # values that pass through Max(x, x). TensorRT removes an Identity.
    outputs: frozenset[str] = frozenset()  # values that become outputs too

    def __or__(self, other: "Edits") -> "Edits":
        return Edits(
            self.restored | other.restored,
            self.rewritten | other.rewritten,
            self.barriers | other.barriers,
            self.outputs | other.outputs,
        )


UNEDITED = Edits()


def whole_file(pair: Pair, edits: Edits) -> Draft:
    """With the inputs and outputs that the file has."""
    file, draft = pair.file, Draft(pair.file)
    for name in file.inputs:
        draft.input(name, pair.dtypes[name], declared_shape(file, name))
    _add_units(draft, pair, range(len(pair.units)), edits)
    for name in file.outputs:
        if name in file.weights:
            draft.copy_weight(file, name, name)
        draft.output(name, file.dtype(name), declared_shape(file, name), file.values[name].doc_string)
    _add_outputs(draft, pair, edits.outputs.difference(file.outputs))
    replaced = (node for at in edits.restored for node in pair.units[at].nodes)
    draft.keep_overridable(file, but={name for node in replaced for name in file.operands[node]})
    return draft


def copy_file(given: Path, path: Path) -> None:
    """With its external weights, if it has any, in one file that is named after the copy."""
    if OnnxFile.read(given).external:
        ir.save(OnnxGraph(given).model, path, "protobuf", f"{path.name}.data")
    else:
        shutil.copyfile(given, path)


def with_opset(graph: OnnxGraph, opset: int, path: Path) -> Path:
    """Write the graph at `path`, converted."""
    from onnxscript import version_converter

    model = graph.model.clone()
    version_converter.convert_version(model, opset, fallback=True)
    ir.save(model, path, external_data=f"{path.name}.data")
    return path


def cuts(pair: Pair, parts: Sequence[Collection[int]], edits: Edits = UNEDITED) -> Draft:
    """Each part side by side, on inputs of its own. Its values have the names that `in_part` gives."""
    draft = Draft(pair.file)
    for number, units in enumerate(parts):
        rename, (reads, gives) = in_part(number), pair.edges(units)
        for name in dict.fromkeys([*reads, *pair.edges(edits.restored.intersection(units), of_reference=True)[0]]):
            if pair.unit_of.get(name) in units:
                continue
            if name in pair.folded or pair.extents[name].is_steady:
                draft.weight(rename(name), pair.values(pair.recorded[0])[pair.partners[name]].to(pair.dtypes[name]))
            else:
                draft.input(rename(name), pair.dtypes[name], pair.shape_of(name))
        _add_units(draft, pair, units, edits, rename)
        for name in gives:
            draft.output(rename(name), pair.dtypes[name])
        _add_outputs(draft, pair, [name for name in edits.outputs.difference(gives) if pair.unit_of[name] in units])
    return draft


def in_part(number: int) -> Rename:
    return lambda name: f"{name}@{number}" if number else name


def reference_cut(pair: Pair, units: Collection[int], outputs: Collection[str]) -> Draft:
    """The reference's form of these units. Its inputs and outputs are the file's values, in fp32."""
    draft = Draft(pair.reference)
    for name in pair.edges(units, of_reference=True)[0]:
        draft.input(name, wide(pair.dtypes[name]), None)
    for at in units:
        _add_reference(draft, pair, at, str)
    for name in outputs:
        draft.output(name, None)
    return draft


def switched(pair: Pair, units: Collection[int]) -> Draft:
    """The whole file in fp32. Each of `units` has an input, `switch_of` it, that gives it the reference's form."""
    file, draft = pair.file, Draft(pair.file)
    for name in file.inputs:
        draft.input(name, wide(pair.dtypes[name]), None)
    for at, unit in enumerate(pair.units):
        if at not in units:
            draft.copy(file, unit.nodes, widens=True)
            continue
        draft.input(switch_of(at), torch.bool, [])
        draft.copy(file, unit.nodes, _suffixed(unit.gives, "own"), widens=True)
        _add_reference(draft, pair, at, _suffixed(unit.gives, "restored"))
        for name in unit.gives:
            draft.op("Where", [switch_of(at), f"{name}/restored", f"{name}/own"], name)
    for name in file.outputs:
        draft.output(name, None)
    return draft


def switch_of(unit: int) -> str:
    return f"restores unit {unit}"


def _suffixed(names: Collection[str], suffix: str) -> Rename:
    return lambda name: f"{name}/{suffix}" if name in names else name


def _add_outputs(draft: Draft, pair: Pair, names: Collection[str]) -> None:
    for name in sorted(names):
        draft.output(name, pair.dtypes[name], [None] * len(pair.extents[name].shapes[0]), BARRIER)


def _add_units(draft: Draft, pair: Pair, units: Collection[int], edits: Edits, rename: Rename = str) -> None:
    restored = edits.restored.intersection(units)
    for at in units:
        unit = pair.units[at]
        behind = [name for name in unit.gives if name in edits.barriers]
        before = _suffixed(behind, "before")

        def named(name: str, before: Rename = before) -> str:
            return rename(before(name))

        if at in restored:
            _add_restored(draft, pair, at, restored, named)
        else:
            rewritten = unit.own if at in edits.rewritten else ()
            kept = [node for node in unit.nodes if not (node in rewritten and add_rewritten(draft, pair, node, named))]
            draft.copy(pair.file, kept, named)
        for name in behind:
            draft.op("Max", [named(name), named(name)], rename(name))


def _add_restored(draft: Draft, pair: Pair, at: int, restored: Collection[int], rename: Rename) -> None:
    """With casts at its edges. A value that goes from one restored unit to another is not rounded."""
    unit = pair.units[at]

    def wide_name(name: str) -> str:
        return rename(name) if pair.dtypes[name] is wide(pair.dtypes[name]) else f"{name}/fp32"

    for name in (name for name in unit.reference_reads.values() if pair.unit_of.get(name) not in restored):
        if wide_name(name) != rename(name):
            draft.cast(rename(name), torch.float32, wide_name(name))
    _add_reference(draft, pair, at, wide_name)
    for name in (name for name in unit.gives if wide_name(name) != rename(name)):
        draft.cast(wide_name(name), pair.dtypes[name], rename(name))


def _add_reference(draft: Draft, pair: Pair, at: int, outer: Rename) -> None:
    """`outer` gives the names that the values at the unit's edges have in the draft."""
    unit, reference = pair.units[at], pair.reference
    edges: Mapping[str, str] = {pair.partners[name]: name for name in unit.gives} | dict(unit.reference_reads)

    def rename(name: str) -> str:
        if name in edges:
            return outer(edges[name])
        return f"{name}/reference" if name in reference.constants else f"{name}/reference_{at}"

    draft.copy(reference, unit.reference, rename, widens=True)
    for name in unit.gives:  # a quantizer or a cast is nothing in the reference
        draft.op("Identity", [rename(pair.partners[name])], outer(name))
