"""The graph of an ONNX file, with its values by name and its nodes by number. Weights stay on disk where they can."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ShapeInferencePass

from trt_minimize.errors import InputError, summarize
from trt_minimize.graph.onnx.file import DTYPES, read_proto, weights_file
from trt_minimize.graph.onnx.proto import tensors_in

CONTRACTIONS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention", "LSTM", "GRU", "RNN"})
CARRIERS = frozenset({"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"})  # the result stands for the operand
VIEWS = frozenset({"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Expand", "Slice", "Split"})
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class OnnxGraph:
    """`If`, `Loop` and calls of local functions are single nodes."""

    def __init__(self, path: Path) -> None:
        """Raises `InputError` if the file is no whole graph."""
        self.path, self.model = path, _load(path)
        graph = self.model.graph
        self.nodes = list(graph)
        self.weights = dict(graph.initializers)
        self.inputs = [str(each.name) for each in graph.inputs if each.name not in self.weights]
        self.outputs = [str(each.name) for each in graph.outputs]
        self.results = [[each.name for each in node.outputs if each.name] for node in self.nodes]
        self.producer = {name: at for at, names in enumerate(self.results) for name in names}
        given = (*graph.inputs, *self.weights.values(), *(each for node in self.nodes for each in node.outputs))
        self.values = {each.name: each for each in given if each.name}
        self.operands = [list(dict.fromkeys(self._operands(node))) for node in self.nodes]
        self.readers: dict[str, list[int]] = defaultdict(list)
        for at, names in enumerate(self.operands):
            for name in names:
                self.readers[name].append(at)
        for name in (name for name in (*self.readers, *self.outputs) if name not in self.values):
            raise InputError(f"{path} is not a valid ONNX model: nothing in it computes {name}.")

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def op(self, at: int) -> str:
        return self.nodes[at].op_type

    def dtype(self, name: str) -> torch.dtype | None:
        """None if the file and its inference do not tell, or if the value is no tensor that torch can hold."""
        kind = self.values[name].type
        return DTYPES.get(kind.dtype) if isinstance(kind, ir.TensorType) else None

    @cached_property
    def constants(self) -> frozenset[str]:
        """The weights, and what is computed from them alone."""
        return self._closed(self.weights, lambda _: False)

    @cached_property
    def sizes(self) -> frozenset[str]:
        """What is computed from shapes and constants alone."""
        return self._closed(self.weights, self._reads_only_a_shape) - self.constants

    @cached_property
    def structure(self) -> frozenset[str]:
        """What no float of the model's data or of its layers goes into: sizes, masks and positions."""
        integers = (name for name in (*self.inputs, *self.weights) if not self._is_float_data(name))
        return self._closed(integers, self._reads_only_a_shape) | self.sizes

    @cached_property
    def random(self) -> frozenset[str]:
        return self.downstream(name for at, names in enumerate(self.results) if self._draws(at) for name in names)

    @property
    def fixed(self) -> frozenset[str]:
        """What is the same in any call: the constants, and the sizes if every shape that is read is static."""
        read = (self.operands[at][0] for at in range(len(self.nodes)) if self._reads_only_a_shape(at))
        shapes = (self.values[name].shape for name in (*self.inputs, *read))
        return self.constants | self.sizes if all(x is not None and x.is_static() for x in shapes) else self.constants

    def downstream(self, names: Iterable[str]) -> frozenset[str]:
        """These values, and all that depend on them."""
        found = set(names)
        for operands, results in zip(self.operands, self.results, strict=True):
            if not found.isdisjoint(operands):
                found.update(results)
        return frozenset(found)

    def upstream(self, names: Iterable[str], is_given: Callable[[str], bool]) -> tuple[list[int], list[str]]:
        """The nodes that compute `names`, and the given values and inputs that they start from."""
        nodes, read, pending = set[int](), dict[str, None](), list(names)
        while pending:
            if (name := pending.pop()) in self.weights:
                continue
            if is_given(name) or name not in self.producer:
                read[name] = None
            elif (at := self.producer[name]) not in nodes:
                nodes.add(at)
                pending += self.operands[at]
        return sorted(nodes), sorted(read)

    def rows_indexed_by(self, name: str) -> Iterator[int]:
        """The length of each table of weights in which these values are looked up."""
        for at in self.readers.get(name, ()):
            node, (first, *others) = self.nodes[at], self.operands[at]
            if self.op(at) == "Gather" and others == [name] and first in self.constants:
                size = (shape := self.values[first].shape) and shape[node.attributes.get_int("axis", 0)]
                yield size if isinstance(size, int) else 2  # any table has so many
            elif self.op(at) in VIEWS | {"Cast"} and first == name:
                yield from self.rows_indexed_by(self.results[at][0])

    def _closed(self, given: Iterable[str], is_source: Callable[[int], bool]) -> frozenset[str]:
        found = set(given)
        for at, (operands, results) in enumerate(zip(self.operands, self.results, strict=True)):
            if is_source(at) or (found.issuperset(operands) and not self._draws(at)):
                found.update(results)
        return frozenset(found)

    def _reads_only_a_shape(self, at: int) -> bool:
        return self.op(at) in ("Shape", "Size")

    def _is_float_data(self, name: str) -> bool:
        """A table of 8-bit integers stands for floats too."""
        dtype, weight = self.dtype(name), self.values[name].const_value
        if weight is not None and weight.size <= 1:
            return False
        return dtype is None or dtype.is_floating_point or dtype in (torch.int8, torch.uint8)

    def _draws(self, at: int) -> bool:
        node = self.nodes[at]
        if node.op_type != "Dropout":
            return node.op_type.startswith(_RANDOM)
        training = node.inputs[2] if len(node.inputs) > 2 else None
        constant = ir.convenience.get_const_tensor(training) if training else None
        return training is not None and (constant is None or bool(constant.numpy()))

    def _operands(self, node: ir.Node) -> Iterator[str]:
        """With the values that its bodies read from the graph around them."""
        yield from (each.name for each in node.inputs if each and each.name)
        for body in (each.as_graph() for each in node.attributes.values() if each.type is ir.AttributeType.GRAPH):
            read = (each for inner in ir.traversal.RecursiveGraphIterator(body) for each in inner.inputs)
            yield from (each.name for each in read if each and each.name and self.values.get(each.name) is each)


def open_graph(path: Path) -> OnnxGraph:
    """A process reads each file once, for as long as it is unchanged."""
    return _cached(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=4)
def _cached(path: Path, _changed: int) -> OnnxGraph:
    return OnnxGraph(path)


def _load(path: Path) -> ir.Model:
    proto = read_proto(path)
    _name_nodes(proto.graph)
    for entry in (each for x in tensors_in(proto) for each in x.external_data if each.key == "location"):
        entry.value = str(weights_file(path, entry.value))
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
    except Exception as error:
        raise InputError(f"{path} is not a valid ONNX model: {summarize(error.__cause__ or error, 200)}") from error
    with suppress(Exception):  # a type that stays unknown is found when the graph is run
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    return model


def _name_nodes(graph: Any) -> None:
    """A node without a name of its own takes that of its result."""
    taken = set()
    for node in graph.node:
        if not node.name or node.name in taken:
            node.name = next(filter(None, node.output), node.op_type)
        taken.add(node.name)
