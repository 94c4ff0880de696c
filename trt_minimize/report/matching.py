"""Whether a culprit in one report stands where a culprit of an earlier report stood, however the model was edited.

If the graph has changed, a place is known by its source line, its module path and its neighbours. So new weights, a
wrapper or a renamed layer do not fail the gate. Two drift culprits are the same if they share a node.
"""

from collections import Counter, defaultdict

from trt_minimize.report.growth import is_same_error
from trt_minimize.report.model import Culprit, Node, Report

_SAME_MODEL = 0.5  # the share of their kinds of node that two versions of one model have in common


class _Graph:
    def __init__(self, report: Report) -> None:
        nodes = report.graph
        self.nodes = {node.aten_name: node for node in nodes}
        self.position = {name: at for at, name in enumerate(self.nodes)}
        self.structure = [(node.op, [self.position.get(name) for name in node.inputs]) for node in nodes]
        # A kind of node is an op with the ops that feed it.
        self._kinds = {n.aten_name: (n.op, *(self.nodes[i].op for i in n.inputs if i in self.nodes)) for n in nodes}
        self.kinds = Counter(self._kinds.values())
        self._readers = defaultdict(set)
        for node in nodes:
            for name in node.inputs:
                self._readers[name].add(node.op)

    def lists(self, node: Node) -> bool:
        return node.aten_name in self.nodes and self.nodes[node.aten_name].op == node.op

    def kind(self, node: Node) -> tuple[str, ...] | None:
        return self._kinds[node.aten_name] if self.lists(node) else None

    def neighbours(self, node: Node) -> object:
        """None if it has none to be known by."""
        kind, readers = self.kind(node), self._readers[node.aten_name]
        return (kind, readers) if kind and (kind[1:] or readers) else None


class Matcher:
    def __init__(self, old: Report, new: Report, same_program: bool = False) -> None:
        self._old, self._new = _Graph(old), _Graph(new)
        before, after = self._old.kinds.keys(), self._new.kinds.keys()
        self.unchanged = not (before and after) or self._old.structure == self._new.structure
        likeness = 1.0 if self.unchanged else 2 * len(before & after) / (len(before) + len(after))
        self.same_model = same_program or likeness >= _SAME_MODEL

    def closeness(self, old: Culprit, new: Culprit) -> int:
        """2 for the same place, 1 for one that has moved or been renamed, and 0 for another."""
        if not (old.nodes or new.nodes):  # a step of a script
            if (old.stage, old.needs_options) != (new.stage, new.needs_options):
                return 0
            if old.stage == "built_file" and not is_same_error(old.error, new.error):
                return 0
            if old.stage == "output_order" and old.code != new.code:
                return 0
            return 2 if old.code == new.code else 1
        if old.kind == new.kind == "drift":  # the ends of the range move with the weights
            return max((self._closeness(a, b) for a in old.nodes for b in new.nodes), default=0)
        if len(old.nodes) != len(new.nodes):
            return 0
        return min(map(self._closeness, old.nodes, new.nodes), default=0)

    def spare_copies(self, old: Culprit, new: Culprit) -> int:
        """How many more of the code at `old` the model has than it had, if `new` is that code too."""
        if not self.same_model or len(old.nodes) != len(new.nodes):
            return 0
        pairs = list(zip(old.nodes, new.nodes, strict=True))
        if not all(a.op == b.op and _is_same_line(a, b) for a, b in pairs):
            return 0
        kinds = [self._new.kind(b) for a, b in pairs if a.source or self._old.kind(a) == self._new.kind(b)]
        return min((self._new.kinds[kind] - self._old.kinds[kind] for kind in kinds if kind), default=0)

    def _closeness(self, old: Node, new: Node) -> int:
        if old.op != new.op:
            return 0
        same_count, same_line = old.occurrence == new.occurrence, bool(old.source) and _is_same_line(old, new)
        same_path = same_count and _within(old.module, new.module)
        neighbours = self._old.neighbours(old)
        same_neighbours = neighbours is not None and neighbours == self._new.neighbours(new)
        signs = sum([same_line, same_path, same_neighbours])
        is_related = self.same_model or signs > 1
        if is_related and old.module == new.module and same_count:
            return 2
        if self.unchanged and self._old.lists(old) and self._new.lists(new):
            return int(self._old.position[old.aten_name] == self._new.position[new.aten_name])
        if not (is_related and signs):
            return 0
        remains = any(n.op == old.op and _within(old.module, n.module) for n in self._new.nodes.values())
        return int(same_path or (same_count and not remains))


def _is_same_line(old: Node, new: Node) -> bool:
    """A report of a file that kept only the frames of `forward` has the caller's place for a helper's."""
    return old.source == new.source or (new.caller is not None and old.source == new.caller)


def _within(first: str, second: str) -> bool:
    """Whether one module path is the other, or the other inside a wrapper."""
    shorter, longer = sorted((first, second), key=len)
    return bool(shorter) and f".{longer}".endswith(f".{shorter}")
