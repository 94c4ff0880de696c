"""The shapes that the values of a graph take, and the values of those that hold sizes. A cut is built for them all."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from trt_minimize.graph.onnx.evaluate import Evaluator, Values, in_fp32
from trt_minimize.graph.onnx.graph import OnnxGraph
from trt_minimize.graph.onnx.units import Extent

_MOST_SIZES = 64  # in one value; a longer one is data, such as a mask


class Extents:
    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph
        self._shapes: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        self._sizes: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        self._usual = 0

    def add(self, values: Values) -> None:
        """Those of one call."""
        for name, value in values.items():
            self._add(name, tuple(value.shape), value)

    def add_profile(self, corners: Sequence[Values]) -> None:
        """The graph's inputs at the min, opt and max shapes. Only shapes leave the graph, which bounds the memory."""
        names = list(self._shapes)
        draft = in_fp32(self._graph, self._graph.sizes.intersection(names))
        for name in names:
            draft.output(draft.op("Shape", [name], f"{name}/shape"), torch.int64)
        evaluate = Evaluator.ONNX_RUNTIME.open(draft)
        results = [evaluate(corner) for corner in corners]
        self._usual = len(self._shapes[names[0]]) + 1
        for got in results:
            for name in names:
                self._add(name, tuple(got[f"{name}/shape"].tolist()), got.get(name))

    def of(self, name: str) -> Extent:
        shapes, sizes = self._shapes[name], self._sizes[name]
        holds_sizes = len(sizes) == len(shapes) and len(set(shapes)) == 1
        return Extent(tuple(shapes), tuple(sizes) if holds_sizes else (), self._usual)

    def _add(self, name: str, shape: tuple[int, ...], value: Tensor | None) -> None:
        self._shapes[name].append(shape)
        if value is not None and name in self._graph.sizes and value.numel() <= _MOST_SIZES:
            self._sizes[name].append(tuple(value.flatten().tolist()))
