"""Trials of a whole ONNX file: with some units left to the reference, or with edits."""

from collections import defaultdict
from pathlib import Path

from torch import Tensor

from trt_minimize.backends.built import Run
from trt_minimize.graph.layout import identical
from trt_minimize.graph.onnx.assemble import Edits, reference_cut, whole_file
from trt_minimize.graph.onnx.evaluate import Values
from trt_minimize.graph.onnx.file import OnnxFile
from trt_minimize.graph.onnx.units import Pair
from trt_minimize.outcome import Outcome
from trt_minimize.scratch import Scratch
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.context import Context
from trt_minimize.trial.onnx.pairing import ours, pair_in
from trt_minimize.trial.onnx.probes import BuiltCuts, Units, without_rate
from trt_minimize.trial.shipped import ShippedFile


def verify(context: Context, folder: Path, fallback: Units) -> Outcome:
    """Every other unit goes into one build, so that units on both sides of a fallback one still meet in the backend.

    The results of the fallback units are inputs of that build. The reference computes them from its outputs, and it
    runs again, until each has passed through all the fallback units before it.
    """
    pair = pair_in(folder)
    file, everything = ShippedFile(context, pair.path), frozenset(range(len(pair.units)))
    fed, outputs = pair.edges(fallback)[1], file.file.outputs or ()

    def start() -> Run:
        built = BuiltCuts(context, pair, [everything - fallback]) if everything - fallback else None
        with ours():
            first, again = (pair.evaluator.open(reference_cut(pair, units, fed)) for units in (everything, fallback))

        def run(feed: Values) -> list[Tensor]:
            with ours():
                values = {name: x.cpu() for name, x in feed.items()} | first(feed)
            for _round in range(_depth(pair, fallback) if built else 0):
                assert built
                values |= built.run(values)[0]
                with ours():
                    before, values = values, values | again(values)
                if all(identical(values[name], before[name]) for name in fed):
                    break
            stored = pair.values(pair.recorded[0])  # an output may be a weight
            return [values[name] if name in values else stored[pair.partners[name]] for name in outputs]

        return run

    return without_rate(file.judged(start if fallback else None))


def _depth(pair: Pair, fallback: Units) -> int:
    """The runs of the build after which every value has its final form."""
    passed: dict[int | None, int] = defaultdict(int)  # the fallback units on the longest way to a unit
    for at, unit in enumerate(pair.units):
        before = [pair.unit_of.get(name) for name in (*unit.reads, *unit.reference_reads.values())]
        passed[at] = max((passed[each] + (each in fallback and at not in fallback) for each in before), default=0)
    return 1 + max(passed.values())


def edited(context: Context, folder: Path, edits: Edits, variant: Variant = PLAIN, path: Path | None = None) -> Outcome:
    """A build of the file with these edits. The file is left at `path`, if there is one."""
    with Scratch(folder) as scratch:
        return without_rate(
            ShippedFile(context, write(folder, edits, path or scratch / "model.onnx"), dict(variant.options)).judged()
        )


def write(folder: Path, edits: Edits, path: Path) -> Path:
    pair = pair_in(folder)
    return whole_file(pair, edits).save(path, external=bool(OnnxFile.read(pair.path).external))
