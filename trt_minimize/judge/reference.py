"""What the judge is told of PyTorch's side of one call."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trt_minimize.compare import Rule, lowest
from trt_minimize.frontend import modelopt
from trt_minimize.graph.ir import GETITEM, Node, Ref, call, map_leaves, op_name
from trt_minimize.judge import steps
from trt_minimize.judge.rounding import Rounding
from trt_minimize.torch_private import OpOverload, TorchDispatchMode, dispatching_whole_ops

Values = Mapping[str, Tensor]
RunNode = Callable[[Node, Callable[[str], Any]], Any]  # as `ir.call`


@dataclass(frozen=True)
class Trace:
    """The ops that a call runs."""

    nodes: Sequence[Node] = ()
    producers: Mapping[str, str] | None = None  # a result's label -> the value that it is, where that is known
    narrowest: torch.dtype = torch.float64  # the lowest precision in which any of them computes


class Reference(ABC):
    """PyTorch's results, and the means to compute them again with other arithmetic."""

    results: Values
    is_whole = True  # the results are the model's, and not those of some nodes inside it
    is_one_product = False  # they come from a single matrix product, convolution or attention

    @abstractmethod
    def rule(self, label: str) -> Rule:
        """What a result is allowed before any excuse."""

    @abstractmethod
    def inputs(self) -> Iterable[Tensor]: ...

    @abstractmethod
    def lowered_dtype(self, name: str, value: Tensor) -> torch.dtype:
        """The precision that a value of the trace has in the build."""

    @property
    @abstractmethod
    def trace(self) -> Trace: ...

    @abstractmethod
    def _run(self, run_node: RunNode) -> Values: ...

    def rerun(self, run_node: RunNode) -> Values:
        """The results when each op goes through `run_node`. There are none if the model refuses its values."""
        try:
            return self._run(run_node)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return {}

    def rounded(self, seed: int) -> Values:
        """The results with the noise of another kernel's rounding."""
        return self.rerun(Rounding(self.lowered_dtype, seed))

    def across_steps(self, with_tf32: bool) -> tuple[Values, Values]:
        """The results when the values on the boundary of a quantization step go one way, and when they go the other."""
        if not (quantizers := steps.quantizers(self.trace.nodes)):
            return {}, {}
        up, down = (self.rerun(steps.Nudged(quantizers, self.lowered_dtype, with_tf32, sign)) for sign in (1, -1))
        return up, down

    def name(self, label: str) -> str:
        """What the user calls a result."""
        return label

    def part_labels(self, label: str) -> Tensor | None:
        """For each element of a result, the number of the tensor that it was joined from, where a graph tells."""
        return None


class CallReference(Reference):
    """Any Python code. Its ops are seen as they run, so it needs no graph."""

    def __init__(
        self,
        results: Values,
        rule: Rule,
        inputs: Callable[[], Iterable[Tensor]],
        again: Callable[[], Callable[[], Values]] | None,
    ) -> None:
        """`rule` has the precision to which the build lowers every float.

        `again` prepares a function that repeats the call from the same state. It is None if that cannot be done.
        """
        self.results, self._rule, self._inputs, self._again = results, rule, inputs, again

    def rule(self, label: str) -> Rule:
        dtype = self.results[label].dtype
        own = dtype if dtype.is_floating_point or dtype.is_complex else torch.float32
        return replace(self._rule, rounding=lowest(self._rule.rounding, own))

    def inputs(self) -> Iterable[Tensor]:
        return self._inputs()

    def lowered_dtype(self, name: str, value: Tensor) -> torch.dtype:
        return lowest(self._rule.rounding, value.dtype)

    @property
    def trace(self) -> Trace:
        return self._trace

    @cached_property
    def _trace(self) -> Trace:
        mode = _Intercepting(call)
        try:
            results = self._run_in(mode)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return Trace()
        producers = {label: mode.names[value] for label, value in results.items() if value in mode.names}
        return Trace(mode.nodes, producers, lowest(*mode.dtypes))

    def _run(self, run_node: RunNode) -> Values:
        return self._run_in(_Intercepting(run_node))

    def _run_in(self, mode: "_Intercepting") -> Values:
        if self._again is None:
            return {}
        run = self._again()
        with modelopt.exporting(), dispatching_whole_ops(), mode:
            return run()


class OnnxReference(CallReference):
    """An ONNX graph. torch does not see its ops, so it simulates rounding by itself, given a seed and a sign."""

    def __init__(
        self, results: Values, rule: Rule, rounded: Callable[[int, int], Values], is_quantized: bool, is_whole: bool
    ) -> None:
        super().__init__(results, rule, list, None)
        self._rounded, self._is_quantized, self.is_whole = rounded, is_quantized, is_whole

    def rounded(self, seed: int) -> Values:
        return self._rounded(seed, 1)

    def across_steps(self, with_tf32: bool) -> tuple[Values, Values]:
        return (self._rounded(0, 1), self._rounded(0, -1)) if self._is_quantized else ({}, {})


class _Intercepting(TorchDispatchMode):
    """Gives each op to `run_node` as a node of our graphs. Two runs of the same ops give them the same names."""

    supports_higher_order_operators = True

    def __init__(self, run_node: RunNode) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.names: Any = WeakIdKeyDictionary()
        self.dtypes: set[torch.dtype] = set()
        self._run_node, self._numbers = run_node, itertools.count()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, OpOverload):
            return op(*args, **(kwargs or {}))
        operands: dict[str, Tensor] = {}

        def named(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if leaf not in self.names:
                self.names[leaf] = f"given_{next(self._numbers)}"
            operands[self.names[leaf]] = leaf
            return Ref(self.names[leaf])

        name = f"{op.__name__.partition('.')[0]}_{next(self._numbers)}"
        self.nodes.append(node := Node(name, op_name(op), *map_leaves((tuple(args), kwargs or {}), named)))
        self._name(result := self._run_node(node, operands.__getitem__), name)
        return result

    def _name(self, result: Any, name: str) -> None:
        if isinstance(result, Tensor):
            self.names[result] = name
            self.dtypes.add(result.dtype)
        for at, element in enumerate(result if isinstance(result, tuple | list) else ()):
            self.nodes.append(Node(f"{name}_{at}", GETITEM, (Ref(name), at)))
            self._name(element, f"{name}_{at}")
