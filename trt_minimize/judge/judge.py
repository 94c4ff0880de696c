"""Deciding whether a cut's results are right: which reference, which allowance, and a second opinion on a miss."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.backends.base import InvalidCut
from trt_minimize.compare import MOST_GROWTH, Rule, compare, lowest, rms, worst
from trt_minimize.errors import InputError, summarize
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.ir import Node, call, execute, preferring, to_module
from trt_minimize.graph.precision import Plan
from trt_minimize.graph.program import Program, Reader, boxed
from trt_minimize.graph.record import exactly
from trt_minimize.hooks import Hooks
from trt_minimize.judge import ties
from trt_minimize.judge.parts import concatenated_parts
from trt_minimize.judge.sums import HalfSums
from trt_minimize.outcome import Gap
from trt_minimize.settings import Settings

Values = Mapping[str, Any]
# (a node, a sample, its inputs) -> what the backend gives for that node by itself
Alone = Callable[[str, int, Reader], Values]

_BY_ALLOWANCE = ("relative_l2", "element", "bulk")
_CANCELLATION_ULPS = 16  # fp32 noise is believed up to this many last places of the inputs' norm


class Judge:
    def __init__(
        self, program: Program, plan: Plan, settings: Settings, hooks: Hooks, floor: torch.dtype | None, alone: Alone
    ) -> None:
        """`floor` is a precision to which the backend lowers floats on its own."""
        self._program, self._plan, self._settings, self._hooks = program, plan, settings, hooks
        self._floor, self._alone = floor, alone

    def gaps(self, cut: Cut, sample: int, got: Values) -> dict[str, Gap]:
        """A gap for each of the cut's outputs that is in `got`."""
        names = [name for name in dict.fromkeys(cut.graph.outputs) if name in got]
        read = self.reader(cut, sample)
        expected = self._expected(cut, sample, read, names if not self._hooks.compare else cut.graph.outputs)
        if self._hooks.compare:
            return dict.fromkeys(names, self._ask_caller(cut, expected, got))
        rules = self.rules(cut)
        gaps = {name: self._compare(cut, name, sample, expected[name], got[name], rules[name]) for name in names}
        missed = [name for name in names if not gaps[name].ok]
        if missed and any(ties.free_indices(self._program, node) for node in cut.graph.nodes):
            expected = self.run(cut, read, partial(self._adopting_ties, sample, got))
            gaps |= {name: self._compare(cut, name, sample, expected[name], got[name], rules[name]) for name in missed}
        missed = [name for name in missed if gaps[name].metric in _BY_ALLOWANCE and not gaps[name].ok]
        if any(gaps[name].severity[1] <= MOST_GROWTH for name in missed):
            rules = self.allowing_for_sums(cut, read, expected)
        for name in missed:
            rule = replace(rules[name], noise=self._noise(cut, read, expected, name, gaps[name].max_abs or math.inf))
            if rule.noise or rule.summing:
                second = self._compare(cut, name, sample, expected[name], got[name], rule)
                gaps[name] = second if second.ok or not rule.noise else gaps[name]
        return gaps

    def rules(self, cut: Cut) -> dict[str, Rule]:
        return self._plan.rules(cut, self._settings, self._floor)

    def allowing_for_sums(self, cut: Cut, read: Reader, expected: Values) -> dict[str, Rule]:
        """The rules, widened by how far the noise of fp16 sums moves each output. It costs a run in PyTorch."""
        rules = self.rules(cut)
        halves = (n for n in cut.graph.nodes if lowest(self._floor, self._plan.dtype(n.name)) is torch.float16)
        sums = HalfSums(self._program, (node for node in halves if node.is_contraction))
        noisy = self._run_changed(cut, read, sums) if sums.unamplified else {}
        for name in noisy.keys() & expected.keys():
            if moved := compare(expected[name], noisy[name], rules[name]).relative_l2:
                rules[name] = replace(rules[name], summing=min(moved, sums.unamplified))
        return rules

    def reader(self, cut: Cut, sample: int) -> Reader:
        """The reference's inputs. A part of the model gets them rounded as the lowered side does, so that it is
        not blamed for the cast before it; but what the cast destroys, it gets whole."""
        recorded = self._program.reader(sample)
        if cut.whole or not self._program.precision:
            return recorded

        def rounded(name: str) -> Tensor:
            tensor, dtype = recorded(name), self._plan.dtype(name)
            assert dtype is not None
            return tensor.to(dtype).to(tensor.dtype) if self._program.values[name].holdable else tensor

        return rounded

    def run(self, cut: Cut, read: Reader, run_node: Callable[..., Any] = call) -> dict[str, Tensor]:
        """The cut's outputs in PyTorch."""
        wanted = set(cut.graph.outputs)
        with exactly():
            values = execute(cut.graph.nodes, self._program.unboxed(read), run_node)
            found = {name: boxed(value) for name, value in values if name in wanted}
        return found | {name: read(name) for name in wanted - found.keys()}

    def in_double(self, cut: Cut, read: Reader) -> dict[str, Tensor]:
        """The cut's outputs with float64 arithmetic, or nothing if its ops refuse that."""
        return self._run_changed(cut, lambda name: x.double() if (x := read(name)).is_floating_point() else x)

    def _run_changed(self, cut: Cut, read: Reader, run_node: Callable[..., Any] = call) -> dict[str, Tensor]:
        """As `run`, on values that the model may refuse. Then it gives nothing."""
        try:
            return self.run(cut, read, run_node)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return {}

    def _expected(self, cut: Cut, sample: int, read: Reader, names: Any) -> Values:
        if self._hooks.reference:
            return self._run_callers_reference(cut, read)
        if cut.whole or not self._program.precision:
            return {name: read(name) for name in names}
        try:
            return self.run(cut, read)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InvalidCut(f"PyTorch cannot run it on rounded inputs: {summarize(error)}") from error

    def _compare(self, cut: Cut, name: str, sample: int, expected: Tensor, got: Any, rule: Rule) -> Gap:
        gap, node = compare(expected, got, rule), self._program.nodes.get(name)
        if node and node.is_uninitialised and gap.metric not in ("type", "shape", "dtype"):
            return Gap(True, "exact", 0.0, 0.0)
        if gap.ok and gap.max_abs and not rule.overridden:
            parts = concatenated_parts(cut.graph, name, self._program.unboxed(self._program.reader(sample)))
            gaps = [compare(expected[at], got.to(expected.device)[at], rule) for at in parts if expected[at].any()]
            return worst([each for each in gaps if not each.ok] or [gap])
        return gap

    def _adopting_ties(self, sample: int, got: Values, node: Node, read: Callable[[str], Any]) -> Any:
        """Run a node, breaking ties as the backend does: as its outputs show, or else as the node does alone."""
        if (indices := ties.free_indices(self._program, node)) is None:
            return call(node, read)
        if indices not in got and ties.has_ties(node, keys := read(node.operands[0])):
            got = self._alone(node.name, sample, preferring({node.operands[0]: keys}, self._program.reader(sample)))
        return ties.call_adopting(node, read, got.get(indices))

    def _noise(self, cut: Cut, read: Reader, expected: Values, name: str, error: float) -> float:
        """The RMS error that honest rounding causes where terms cancel, which the result's own size understates."""
        floats = [x for x in map(read, cut.graph.inputs) if x.is_floating_point()]
        norm = max((rms(x.double().nan_to_num(0, 0, 0)) * math.sqrt(x.numel()) for x in floats), default=1.0)
        limit = _CANCELLATION_ULPS * torch.finfo(torch.float32).eps * norm
        noise = 0.0
        if error < 100 * limit and (precise := self.in_double(cut, read).get(name)) is not None:
            noise = min(_distance(expected[name], precise), limit)
        contraction = len(cut.graph.nodes) == 1 and cut.graph.nodes[0].is_contraction
        if contraction and not cut.whole and self._program.device.type == "cuda":
            noise = max(noise, _distance(expected[name], self.run(cut, lambda n: _as_tf32(read(n)))[name]))
        return noise

    def _run_callers_reference(self, cut: Cut, read: Reader) -> Values:
        assert self._hooks.reference
        graph = cut.graph
        module = to_module(graph, {name: read(name) for name in graph.constants}, unwrap=True)
        try:
            with exactly():
                results = self._hooks.reference(module, list(map(self._program.unboxed(read), graph.inputs)))
            results = results if isinstance(results, tuple | list) else [results]
            return dict(zip(graph.outputs, map(boxed, results), strict=True))
        except Exception as error:
            raise InputError(f"run_a raised {summarize(error)}") from error

    def _ask_caller(self, cut: Cut, expected: Values, got: Values) -> Gap:
        assert self._hooks.compare
        outputs, origins = cut.graph.outputs, self._program.origins
        a, b = (tuple(side.get(name, expected[name]) for name in outputs) for side in (expected, got))
        names = [origins[name].name if name in origins else name for name in outputs]
        try:
            score, ok = self._hooks.compare(a[0] if len(a) == 1 else a, b[0] if len(b) == 1 else b, names)
            return Gap(bool(ok), "compare_fn", float(score) if math.isfinite(score) else None)
        except Exception as error:
            for name in got.keys() & expected.keys():
                if (gap := compare(expected[name], got[name], Rule())).metric in ("type", "shape", "dtype"):
                    return gap
            raise InputError(f"compare_fn must return (score, ok), but the call ended in {summarize(error)}") from error


def _distance(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape or first.is_complex():
        return 0.0
    return rms((first.double() - second.double()).nan_to_num(0, 0, 0))


def _as_tf32(tensor: Tensor) -> Tensor:
    """Rounded to the 10 bits of mantissa that tensor cores multiply."""
    if tensor.dtype is not torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
