"""A new ONNX file, put together from nodes of others. Values are known by name, so nodes may come in any order."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype

from trt_minimize.graph.onnx.graph import OnnxGraph

Rename = Callable[[str], str]
Shape = Sequence[int | str | None]
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")
_WIDE_FUNCTION = "_fp32"
_MOST_INSIDE = 2**30  # bytes of weights; protobuf holds no more than twice as many
_LEAST_IR_VERSION = 4  # from which a weight need not be an input too


class Draft:
    def __init__(self, like: OnnxGraph) -> None:
        """It has the opsets and the metadata of `like`."""
        self._like, self._opsets = like.model, dict(like.model.opset_imports)
        self._values: dict[str, ir.Value] = {}
        self._nodes: dict[str, ir.Node] = {}
        self._inputs: list[ir.Value] = []
        self._outputs: list[ir.Value] = []
        self._weights: list[ir.Value] = []
        self._functions: dict[Any, ir.Function] = {}

    @property
    def inputs(self) -> list[str]:
        return [str(each.name) for each in self._inputs]

    @property
    def outputs(self) -> list[str]:
        return [str(each.name) for each in self._outputs]

    def has(self, name: str) -> bool:
        """Whether that value is an input, a weight or a result already."""
        value = self._values.get(name)
        return bool(value and (value.producer() or value.const_value is not None or value in self._inputs))

    def input(self, name: str, dtype: torch.dtype, shape: Shape | None) -> None:
        self._inputs.append(self._typed(name, dtype, shape))

    def output(self, name: str, dtype: torch.dtype | None, shape: Shape | None = None, doc: str | None = None) -> None:
        """With no `dtype`, only ONNX Runtime takes the file."""
        self._outputs.append(value := self._typed(name, dtype, shape))
        value.doc_string = doc

    def declare(self, name: str, dtype: torch.dtype) -> None:
        """Give a value another dtype than the node that is copied to make it has."""
        self._value(name).type = ir.TensorType(from_torch_dtype(dtype))

    def weight(self, name: str, data: Any) -> str:
        """`data` is a tensor of torch, NumPy or ONNX."""
        if not self.has(name):
            is_torch = isinstance(data, torch.Tensor)
            tensor = TorchTensor(data.contiguous()) if is_torch else ir.tensor(data)
            self._weights.append(_holding(self._value(name), tensor))
        return name

    def op(self, op_type: str, operands: Sequence[str], result: str, **attributes: Any) -> str:
        """A new node, named after its result, unless that is there already."""
        if not self.has(result):
            inputs = [self._value(name) if name else None for name in operands]
            self._add(ir.node(op_type, inputs, attributes, outputs=[self._value(result)], name=result))
        return result

    def cast(self, name: str, dtype: torch.dtype, result: str) -> str:
        return self.op("Cast", [name], result, to=int(from_torch_dtype(dtype)))

    def copy(self, graph: OnnxGraph, nodes: Iterable[int], rename: Rename = str, widens: bool = False) -> None:
        """Add these nodes, and the weights that they read. With `widens`, their fp16 and bf16 become fp32."""
        self._opsets = graph.model.opset_imports | self._opsets
        copier = _Copier(graph.model, rename, widens, self._functions)
        for at in nodes:
            for name in (name for name in graph.operands[at] if name in graph.weights):
                self.copy_weight(graph, name, rename(name), widens)
            if not any(self.has(rename(name)) for name in graph.results[at]):
                self._add(copier.node(graph.nodes[at], ChainMap(self._values)))

    def copy_weight(self, graph: OnnxGraph, name: str, new_name: str, widens: bool = False) -> None:
        if not self.has(new_name):
            self.weight(new_name, _tensor(graph.weights[name].const_value, widens))

    def keep_overridable(self, graph: OnnxGraph, but: Collection[str]) -> None:
        """A caller may feed a weight that `graph` lists as an input. `but` has those of which nodes read a copy."""
        listed = graph.model.graph.inputs if graph.model.ir_version >= _LEAST_IR_VERSION else ()
        for name in (str(each.name) for each in listed if each.name in graph.weights and each.name not in but):
            self.copy_weight(graph, name, name)
            self._inputs.append(self._value(name))

    @property
    def is_large(self) -> bool:
        return sum(each.const_value.nbytes for each in self._weights if each.const_value) > _MOST_INSIDE

    def save(self, path: Path, external: bool = False) -> Path:
        """Large or `external` weights go into one file beside it."""
        ir.save(self._model(), path, "protobuf", f"{path.name}.data" if external or self.is_large else None)
        return path

    def serialized(self) -> bytes:
        return bytes(ir.serde.serialize_model(self._model()).SerializeToString())

    def _model(self) -> ir.Model:
        """It uses the draft up. Nodes that no output needs are left out."""
        like = self._like
        graph = ir.Graph(
            self._inputs,
            self._outputs,
            nodes=self._nodes.values(),
            initializers=self._weights,
            opset_imports=self._opsets,
            name=like.graph.name or "graph",
        )
        graph.sort()
        model = ir.Model(
            graph,
            ir_version=max(like.ir_version, _LEAST_IR_VERSION),
            producer_name=like.producer_name,
            producer_version=like.producer_version,
            doc_string=like.doc_string,
            functions=list(self._functions.values()),
            metadata_props=dict(like.metadata_props),
        )
        RemoveUnusedNodesPass()(model)
        RemoveUnusedFunctionsPass()(model)
        return model

    def _value(self, name: str) -> ir.Value:
        return self._values.setdefault(name, ir.Value(name=name))

    def _typed(self, name: str, dtype: torch.dtype | None, shape: Shape | None) -> ir.Value:
        value = self._value(name)
        value.type = ir.TensorType(from_torch_dtype(dtype)) if dtype else value.type
        value.shape = None if shape is None else ir.Shape(shape)
        return value

    def _add(self, node: ir.Node) -> None:
        while node.name in self._nodes:
            node.name = f"{node.name}_"
        self._nodes[str(node.name)] = node


class _Copier:
    def __init__(self, model: ir.Model, rename: Rename, widens: bool, functions: dict[Any, ir.Function]) -> None:
        self._model, self._rename, self._widens, self._functions = model, rename, widens, functions

    def node(self, node: ir.Node, scope: ChainMap[str, ir.Value]) -> ir.Node:
        inputs = [self._value(each, scope) if each and each.name else None for each in node.inputs]
        outputs = [self._value(each, scope) if each.name else ir.Value(name="") for each in node.outputs]
        for old, new in zip(node.outputs, outputs, strict=True):
            new.type = new.type or self._type(old.type)
        return ir.Node(
            node.domain,
            self._function(node),
            inputs,
            [self._attribute(each, scope) for each in node.attributes.values()],
            overload=node.overload,
            outputs=outputs,
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )

    def _value(self, old: ir.Value, scope: ChainMap[str, ir.Value]) -> ir.Value:
        if (name := self._rename(str(old.name))) not in scope:
            scope[name] = ir.Value(name=name)
        return scope[name]

    def _type(self, kind: Any) -> Any:
        if not self._widens or kind is None:
            return kind
        if isinstance(kind, ir.SequenceType | ir.OptionalType):
            return type(kind)(self._type(kind.elem_type))
        return ir.TensorType(ir.DataType.FLOAT) if kind.dtype in _HALVES else kind

    def _attribute(self, attribute: ir.Attr, scope: ChainMap[str, ir.Value]) -> ir.Attr:
        if attribute.is_ref():
            return attribute
        if attribute.type is ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self._body(attribute.as_graph(), scope))
        if attribute.type is ir.AttributeType.TENSOR:
            return ir.AttrTensor(attribute.name, _tensor(attribute.as_tensor(), self._widens))
        if self._widens and attribute.name in _DTYPE_ATTRIBUTES and attribute.value in _HALVES:
            return ir.AttrInt64(attribute.name, ir.DataType.FLOAT)
        return attribute

    def _body(self, body: ir.Graph, outer: ChainMap[str, ir.Value]) -> ir.Graph:
        own = (*body.inputs, *body.initializers.values(), *(each for node in body for each in node.outputs))
        names = [self._rename(each.name) for each in own if each.name]
        scope = ChainMap({name: ir.Value(name=name) for name in names}, *outer.maps)
        for node in body:  # a value of the graph around it belongs to that graph, even if it is named here first
            for each in (each for each in node.inputs if each and each.name and self._rename(each.name) not in scope):
                self._value(each, ChainMap(outer.maps[-1]))

        def declared(old: ir.Value) -> ir.Value:
            new = self._value(old, scope)
            new.type, new.shape = self._type(old.type), old.shape
            return new

        return ir.Graph(
            [declared(each) for each in body.inputs],
            [declared(each) for each in body.outputs],
            nodes=[self.node(each, scope) for each in body],
            initializers=[
                _holding(self._value(each, scope), _tensor(each.const_value, self._widens))
                for each in body.initializers.values()
            ],
            opset_imports=dict(body.opset_imports),
            name=body.name,
        )

    def _function(self, node: ir.Node) -> str:
        """Copy the local function that a node calls, if it calls one. Gives the op type of the node's copy."""
        if (function := self._model.functions.get(node.op_identifier())) is None:
            return node.op_type
        name = node.op_type + (_WIDE_FUNCTION if self._widens else "")
        if (key := (node.domain, name, node.overload)) not in self._functions:
            body = _Copier(self._model, str, self._widens, self._functions)._body(function.graph, ChainMap())
            self._functions[key] = ir.Function(*key, graph=body, attributes=list(function.attributes.values()))
        return name


def _tensor(tensor: Any, widens: bool) -> Any:
    """An external weight is mapped, so that the new file does not name the one that holds it."""
    if widens and tensor.dtype in _HALVES:
        return ir.Tensor(tensor.numpy().astype(numpy.float32))
    return ir.Tensor(tensor.numpy(), tensor.dtype) if isinstance(tensor, ir.ExternalTensor) else tensor


def _holding(value: ir.Value, tensor: Any) -> ir.Value:
    value.const_value, value.type, value.shape = tensor, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    return value


def declared_shape(graph: OnnxGraph, name: str) -> Shape | None:
    shape = graph.values[name].shape
    return None if shape is None else [each if isinstance(each, int) else each.value for each in shape]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
