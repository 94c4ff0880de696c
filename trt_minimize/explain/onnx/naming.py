"""The units of an ONNX file as the nodes of a report."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from trt_minimize.graph.ir import dtype_name
from trt_minimize.graph.onnx.origins import Origin, origin_of
from trt_minimize.graph.onnx.units import Pair
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import GraphNode, Node
from trt_minimize.search.problem import NodeSet


class Names:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    def nodes(self, units: NodeSet) -> list[Node]:
        return [self._nodes[node] for at in sorted(units) for node in self._pair.units[at].own]

    def graph(self, alone: Mapping[int, Outcome]) -> list[GraphNode]:
        file, graph = self._pair.file, []
        for at, unit in enumerate(self._pair.units):
            gap = alone[at].gap if at in alone else None
            error, allowed = (gap.relative_l2 if gap.value is None else gap.value, gap.allowed) if gap else (None, None)
            for number in unit.own:
                made = (self._nodes.get(file.producer.get(name, -1)) or name for name in file.operands[number])
                inputs = [
                    each.name if isinstance(each, Node) else each
                    for each in made
                    if isinstance(each, Node) or each in file.inputs
                ]
                node = self._nodes[number]
                graph.append(GraphNode(node.name, node.name, node.op, inputs, error, allowed, node.module))
        return graph

    @cached_property
    def _nodes(self) -> dict[int, Node]:
        pair, file, seen, found = self._pair, self._pair.file, Counter[tuple[str, str]](), {}
        for at, unit in enumerate(pair.units):
            for number in unit.own:
                name, op, origin = str(file.nodes[number].name), file.op(number), self._origin(at, number)
                found[number] = Node(
                    name, op, origin.module, origin.source, name, seen[origin.module, op], code=origin.code
                )
                seen[origin.module, op] += 1
                if (result := next(iter(file.results[number]), "")) in pair.extents:
                    found[number].shape, found[number].dtype = (
                        list(pair.extents[result].shapes[0]),
                        dtype_name(pair.dtypes[result]),
                    )
        return found

    def _origin(self, at: int, number: int) -> Origin:
        """A node that a converter has added has the origin of the value that it gives."""
        pair, reference = self._pair, self._pair.reference
        own = origin_of(pair.file.nodes[number])
        given = (pair.partners.get(name) for name in (*pair.file.results[number], *pair.units[at].gives))
        made_by = next((reference.producer[name] for name in given if name in reference.producer), None)
        if own.source or made_by is None or not pair.is_converted:
            return own
        other = origin_of(reference.nodes[made_by], pair.is_our_export)
        return other if other.source or not own.module else own
