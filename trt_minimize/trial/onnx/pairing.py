"""Finding the reference graph of an ONNX file, and recording its values. It is trusted only once it is right."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.backends.onnx.export import export
from trt_minimize.backends.onnx.options import EXPORTER
from trt_minimize.compare import rms
from trt_minimize.errors import InvalidTrial, no_room, summarize
from trt_minimize.graph.onnx.alignment import align
from trt_minimize.graph.onnx.assemble import with_opset
from trt_minimize.graph.onnx.evaluate import Evaluator, Values, in_fp32
from trt_minimize.graph.onnx.graph import OnnxGraph, open_graph
from trt_minimize.graph.onnx.units import Pair, find_units, store_of
from trt_minimize.graph.program import Call
from trt_minimize.graph.shapes import resized
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.findings import without_search
from trt_minimize.settings import Profile
from trt_minimize.trial.context import Context
from trt_minimize.trial.onnx.extents import Extents
from trt_minimize.trial.shipped import ShippedFile

_PAIR = "pair.pickle"
_NO_REFERENCE = "neither ONNX Runtime nor ONNX's reference evaluator gets the graph right"


def pair_up(context: Context, path: Path, calls: Sequence[Call], profile: Profile, folder: Path) -> Outcome:
    """If this matches, `pair_in(folder)` has the file and its reference, with the values of `calls`.

    The reference is the file's own graph if that is right. Otherwise it is the model's graph, if that is right.
    Cuts will be built for the shapes of those calls, and of `profile`.
    """
    file = ShippedFile(context, path)
    stored = context.case.onnx_outputs and context.reference_model.has_stored_outputs
    try:
        with ours():
            for evaluator in Evaluator if stored else [Evaluator.ONNX_RUNTIME]:
                if _is_right(file, evaluator):
                    return _record(file, file, evaluator, calls, profile, folder)
            source = ShippedFile(context, _source(context, open_graph(path), folder))
            if source.file.path != path and _is_right(source, Evaluator.ONNX_RUNTIME):
                return _record(file, source, Evaluator.ONNX_RUNTIME, calls, profile, folder)
    except InvalidTrial as error:
        return Outcome(Status.UNKNOWN, message=str(error))
    return Outcome(Status.UNKNOWN, message=_NO_REFERENCE)


@lru_cache(maxsize=2)
def pair_in(folder: Path) -> Pair:
    pair: Pair = pickle.loads((folder / _PAIR).read_bytes())
    return pair


@contextmanager
def ours() -> Iterator[None]:
    """Whatever fails in this block is no fault of the backend."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError | InvalidTrial) or no_room(error):
            raise
        raise InvalidTrial(f"trt-minimize cannot cut or run its own copy of the graph: {summarize(error)}") from error


def _is_right(file: ShippedFile, evaluator: Evaluator) -> bool:
    def start() -> Callable[[Values], list[Tensor]]:
        outputs = file.file.outputs or ()
        evaluate = evaluator.open(in_fp32(open_graph(file.file.path), outputs))
        return lambda feed: list(map(evaluate(feed).__getitem__, outputs))

    return without_search(file.judged(start)).status.right


def _source(context: Context, file: OnnxGraph, folder: Path) -> Path:
    """The model as an ONNX file that is as like `file` as can be: of its opset, and by the same exporter."""
    case, path = context.case, folder / "source.onnx"
    if case.onnx_outputs:
        given: Any = context.reference_model
        return Path(given.path) if given.graph.opset == file.opset else with_opset(given.graph, file.opset, path)

    is_traced = not any(node.metadata_props for node in file.nodes) and any("/" in str(n.name) for n in file.nodes)
    options = {"dynamo": not is_traced} | {k: v for k, v in context.settings.options.items() if k in EXPORTER}
    options |= {"opset_version": file.opset}
    shapes = [[getattr(x, "shape", ()) for x in case.named(case.arguments(call)).values()] for call in case.calls]
    dynamic = [
        {dim: (0, sizes[0], max(sizes)) for dim, sizes in enumerate(zip(*each, strict=True)) if len(set(sizes)) > 1}
        for each in zip(*shapes, strict=True)
    ]
    with torch.no_grad():
        export(
            case.load_reference(), case.arguments(case.calls[0]), dynamic, options, path, case.names, notes_lines=True
        )
    return path


def _record(
    file: ShippedFile, source: ShippedFile, evaluator: Evaluator, calls: Sequence[Call], profile: Profile, folder: Path
) -> Outcome:
    graph, reference = open_graph(file.file.path), open_graph(source.file.path)
    between = (
        name for at, names in enumerate(reference.results) if reference.op(at) != "QuantizeLinear" for name in names
    )
    evaluate = evaluator.open(in_fp32(reference, [*between, *reference.outputs]))
    edges, partners = _edges(file, source), dict[str, str]()
    dtypes, extents = dict[str, torch.dtype](), Extents(reference)
    for call in calls:
        values = evaluate(feed := source.feed(call)) | {name: x.cpu() for name, x in feed.items()}
        if not partners:
            partners = {name: name for name in values} if file is source else align(graph, reference, edges, values)
            dtypes = _dtypes(graph, {name: values[partner] for name, partner in partners.items()})
        for name, partner in list(partners.items()):
            if name not in edges and not (partner in values and _fits(values[partner], dtypes[name])):
                del partners[name]
        for partner in set(partners.values()):
            store_of(folder, call.values)[partner] = values[partner]
        extents.add({partner: values[partner] for partner in partners.values()})
    if ranges := {edges[name]: shapes for name, shapes in profile.items() if name in graph.inputs}:
        corners = [feed | {name: resized(feed[name], each[at]) for name, each in ranges.items()} for at in range(3)]
        with suppress(Exception):  # the graph itself may not take them
            extents.add_profile(corners)

    pair = Pair(
        folder=folder,
        path=graph.path,
        reference_path=reference.path,
        evaluator=evaluator,
        units=find_units(graph, reference, partners),
        partners=partners,
        dtypes=dtypes,
        extents={name: extents.of(partner) for name, partner in partners.items()},
        folded=graph.fixed.intersection(partners),
        recorded=tuple(call.values for call in calls),
        is_our_export=reference.path.parent == folder and not file.context.case.onnx_outputs,
        swapped=_swapped(file, edges, partners),
    )
    (folder / _PAIR).write_bytes(pickle.dumps(pair))
    return Outcome(Status.MATCH) if pair.units else Outcome(Status.UNKNOWN, message="the graph has none")


def _edges(file: ShippedFile, source: ShippedFile) -> dict[str, str]:
    """The file's inputs and outputs, each with the source's."""
    case = file.context.case
    given = case.named(case.arguments(case.calls[0]))
    names = {id(x): name for name, x in source.file.bound(given).items()}
    inputs = {name: names[id(x)] for name, x in file.file.bound(given).items()}
    own, other = (open_graph(each.file.path).outputs for each in (file, source))
    return inputs | {own[a]: other[b] for a, b in zip(file.places(), source.places(), strict=True)}


def _swapped(file: ShippedFile, edges: Mapping[str, str], partners: Mapping[str, str]) -> tuple[int, ...]:
    """As `Pair.swapped`. An output that is no tensor has no partner."""
    outputs = open_graph(file.file.path).outputs
    expected = {at: edges[outputs[at]] for at in file.places()}
    found = {at: partners.get(outputs[at], partner) for at, partner in expected.items()}
    moved = {partner: at for at, partner in found.items() if partner != expected[at]}
    return tuple(moved.get(partner, at) for at, partner in expected.items()) if moved else ()


def _dtypes(graph: OnnxGraph, values: Mapping[str, Tensor]) -> dict[str, torch.dtype]:
    """Where inference does not tell, as after an op of another domain, a float has the dtype of the first operand."""
    found = {name: dtype for name in graph.values if (dtype := graph.dtype(name))}
    for name in (name for name in (*graph.inputs, *graph.producer) if name in values and name not in found):
        operands = graph.operands[graph.producer[name]] if name in graph.producer else []
        floats = (found[each] for each in operands if each in found and found[each].is_floating_point)
        found[name] = next(floats, values[name].dtype) if values[name].is_floating_point() else values[name].dtype
    return found


def _fits(value: Tensor, dtype: torch.dtype) -> bool:
    """A value that the file's dtype cannot hold can be no input of a cut."""
    if dtype is not torch.float16 or not value.numel():
        return True
    finite, limits = value.nan_to_num(0, 0, 0), torch.finfo(dtype)
    return bool(finite.abs().max() <= limits.max) and not 0 < rms(finite) < limits.tiny
