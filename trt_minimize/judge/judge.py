"""Deciding whether a cut's results are right: which reference, which allowance, and which named rule excuses a miss."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.backends.base import InvalidCut, Traits
from trt_minimize.compare import MOST_GROWTH, Rule, compare, compare_parts, lowest
from trt_minimize.errors import summarize
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.ir import Node, call, execute, preferring, refs
from trt_minimize.graph.precision import Dtypes
from trt_minimize.graph.program import Call, Program, Reader, boxed
from trt_minimize.graph.record import exactly
from trt_minimize.judge import noise, steps, ties
from trt_minimize.judge.caller import ask_compare_fn, run_reference
from trt_minimize.judge.hooks import Hooks
from trt_minimize.judge.metrics import by_metrics, looks_like_scores
from trt_minimize.judge.parts import labelling, part_labels
from trt_minimize.judge.sums import HalfSums
from trt_minimize.judge.varied import on_varied_call
from trt_minimize.outcome import Gap
from trt_minimize.settings import Settings

Values = Mapping[str, Any]
Alone = Callable[[str, Reader], Values]  # (a node, its inputs) -> what the backend gives for that node by itself

_BY_ALLOWANCE = ("relative_l2", "element", "bulk", "bias")


class Judge:
    def __init__(
        self, program: Program, plan: Dtypes, settings: Settings, hooks: Hooks, traits: Traits, alone: Alone
    ) -> None:
        self._program, self._plan, self._settings, self._hooks = program, plan, settings, hooks
        self._traits, self._alone = traits, alone
        self._precise: tuple[object, Values] = None, {}  # the last run in float64, since calls are repeated

    def gaps(self, cut: Cut, each: Call, got: Values, reference: Values | None = None) -> dict[str, Gap]:
        """A gap for each of the cut's outputs that is in `got`. `reference` takes the place of recorded values.

        Under the user's metrics, the whole model gets a gap for each metric instead.
        """
        names = [name for name in dict.fromkeys(cut.graph.outputs) if name in got]
        read, rules = self.reader(cut, each), self.rules(cut)
        expected = self._expected(cut, preferring(reference or {}, read), read, names)
        if cut.whole and self._settings.metrics:
            state = {self._program.mutations[name] for name in self._program.state} - set(refs(self._program.results))
            pairs = {name: (expected[name], got[name]) for name in names if name not in state}
            scores = [pair for name, pair in pairs.items() if looks_like_scores(self._program, name)]
            return by_metrics(self._settings.metrics, list(pairs.values()), scores, each.varied) if pairs else {}
        if self._hooks.compare:
            origins, outputs = self._program.origins, cut.graph.outputs
            known_as = [origins[name].name if name in origins else name for name in outputs]
            gaps = dict.fromkeys(names, ask_compare_fn(self._hooks.compare, outputs, known_as, expected, got))
        else:
            gaps = self._by_rule(cut, each, {name: got[name] for name in names}, expected, rules)
        if each.varied:
            return {name: on_varied_call(gaps[name], expected[name], got[name], rules[name]) for name in names}
        return gaps

    def _by_rule(self, cut: Cut, each: Call, got: Values, expected: Values, rules: dict[str, Rule]) -> dict[str, Gap]:
        """After a miss, each exception that the backend claims gives a second opinion, on top of those before it."""
        read, claimed = self.reader(cut, each), self._traits.rules
        gaps = {name: self._compare(cut, name, each, expected[name], got[name], rules[name]) for name in got}

        def missed(near: bool = True) -> list[str]:
            return [name for name, gap in gaps.items() if not gap.ok and (gap.metric in _BY_ALLOWANCE or not near)]

        def retry(exception: str, name: str, rule: Rule, reference: Tensor | None = None) -> None:
            second = self._compare(cut, name, each, expected[name] if reference is None else reference, got[name], rule)
            if second.ok or not rule.noise:
                gaps[name] = replace(second, rules=(*second.rules, *gaps[name].rules, exception))

        if (
            "ties" in claimed
            and missed(near=False)
            and any(ties.free_indices(self._program, n) for n in cut.graph.nodes)
        ):
            expected = self.run(cut, read, partial(self._adopting_ties, each, got))
            for name in missed(near=False):
                retry("ties", name, rules[name])
        if any(gaps[name].severity[1] <= MOST_GROWTH for name in missed()):
            rules = self.allowing_for_sums(cut, read, expected)
            for name in (name for name in missed() if rules[name].summing):
                retry("fp16_sums", name, rules[name])
        if missed():
            rules = self.allowing_for_steps(cut, read, rules)
            for name in (name for name in missed() if rules[name].stepping):
                before = gaps[name]
                retry("steps", name, rules[name])
                gaps[name] = replace(gaps[name], unexcused=before if gaps[name].ok else None)
        if "cancellation" in claimed and missed():
            most, with_fills = noise.most_cancellation(map(read, cut.graph.inputs))
            near = [name for name in missed() if (gaps[name].max_abs or math.inf) < 100 * with_fills]
            if near and self._precise[0] != (cut.graph, each.values):
                self._precise = (cut.graph, each.values), self.in_double(cut, read)
            precise = self._precise[1]
            for name in near:
                if level := min(noise.distance(expected[name], precise.get(name)), most):
                    nearest = noise.between(expected[name], precise[name], got[name])
                    retry("cancellation", name, replace(rules[name], noise=level), nearest)
        contraction = len(cut.graph.nodes) == 1 and cut.graph.nodes[0].is_contraction and not cut.whole
        for name in missed() if "tf32" in claimed and contraction and self._program.device.type == "cuda" else ():
            rounded = self.run(cut, lambda operand: noise.as_tf32(read(operand)))[name]
            if level := noise.distance(expected[name], rounded):
                retry("tf32", name, replace(rules[name], noise=level))
        return gaps

    def rules(self, cut: Cut) -> dict[str, Rule]:
        return self._plan.rules(cut, self._settings, self._traits.rounding)

    def allowing_for_sums(self, cut: Cut, read: Reader, expected: Values) -> dict[str, Rule]:
        """The rules, widened by how far the noise of fp16 sums moves each output. It costs a run in PyTorch."""
        rules, floor = self.rules(cut), self._traits.rounding
        halves = (n for n in cut.graph.nodes if lowest(floor, self._plan.dtype(n.name)) is torch.float16)
        sums = HalfSums(self._program, (n for n in halves if n.is_contraction and "fp16_sums" in self._traits.rules))
        noisy = self._run_changed(cut, read, sums) if sums.steps else {}
        for name in noisy.keys() & expected.keys():
            if moved := compare(expected[name], noisy[name], rules[name]).relative_l2:
                peak = noise.concentration(expected[name], noisy[name])
                rules[name] = replace(rules[name], summing=min(moved, sums.unamplified), peak=peak)
        return rules

    def allowing_for_steps(self, cut: Cut, read: Reader, rules: dict[str, Rule]) -> dict[str, Rule]:
        """`rules`, widened by how far the values on a quantization boundary can move each output. It costs two runs."""
        tf32 = "tf32" in self._traits.rules and self._program.device.type == "cuda"
        doubts = steps.doubts(cut.graph, self._plan, self._traits.rounding, tf32)
        if not doubts or "steps" not in self._traits.rules:
            return rules
        up, down = (self._run_changed(cut, read, steps.Nudged(doubts, sign)) for sign in (1, -1))
        widened = dict(rules)
        for name in up.keys() & down.keys():
            if moved := compare(up[name], down[name], rules[name]).relative_l2:
                peak = max(rules[name].peak, noise.concentration(up[name], down[name]))
                widened[name] = replace(rules[name], stepping=moved, peak=peak)
        return widened

    def reader(self, cut: Cut, each: Call) -> Reader:
        """The reference's inputs. A part of the model gets them rounded as the lowered side does, so that it is
        not blamed for the cast before it; but what the cast destroys, it gets whole."""
        recorded = self._program.reader(each)
        if cut.whole or not self._program.precision:
            return recorded

        def rounded(name: str) -> Tensor:
            tensor, dtype = recorded(name), self._plan.dtype(name)
            assert dtype is not None
            return tensor.to(dtype).to(tensor.dtype) if self._program.values[name].representable else tensor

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
        except (RuntimeError, AssertionError):  # ops that are written in Python assert
            return {}

    def _expected(self, cut: Cut, results: Reader, read: Reader, names: list[str]) -> Values:
        if self._hooks.reference:
            return run_reference(self._hooks.reference, self._program, cut.graph, read)
        if cut.whole or not self._program.precision:
            return {name: results(name) for name in (cut.graph.outputs if self._hooks.compare else names)}
        try:
            return self.run(cut, read)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InvalidCut(f"PyTorch cannot run it on rounded inputs: {summarize(error)}") from error

    def _compare(self, cut: Cut, name: str, each: Call, expected: Tensor, got: Any, rule: Rule) -> Gap:
        program = self._program
        gap, node = compare(expected, got, rule), program.nodes.get(name)
        is_predicate = self._settings.route == "compile" and expected.dtype is torch.bool and not expected.dim()
        if is_predicate and gap.metric == "shape" and got.numel() == 1:  # a graph ends there for Python to branch on it
            return replace(compare(expected, got.reshape(()), rule), rules=("predicate",))
        if node and node.is_uninitialised and not gap.misshapen:
            return Gap(True, "exact", 0.0, 0.0)
        if gap.ok and gap.max_abs and not rule.overridden:
            nodes = labelling(cut.graph, name, program.is_tensor)
            labels = part_labels(nodes, program.unboxed(program.reader(each)))
            if labels is not None and (part := compare_parts(expected, got, rule, labels)):
                return replace(part, rules=("parts",))
        return gap

    def _adopting_ties(self, each: Call, got: Values, node: Node, read: Callable[[str], Any]) -> Any:
        """Run a node, breaking ties as the backend does: as its outputs show, or else as the node does alone."""
        if (indices := ties.free_indices(self._program, node)) is None:
            return call(node, read)
        if indices not in got and ties.has_ties(node, keys := read(node.operands[0])):
            got = self._alone(node.name, preferring({node.operands[0]: keys}, self._program.reader(each)))
        return ties.call_adopting(node, read, got.get(indices))
