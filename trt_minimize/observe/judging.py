"""Putting a live call to the judge, with the criteria that a hunt of the same build has."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from trt_minimize.backends import open_backend
from trt_minimize.backends.base import Backend
from trt_minimize.backends.one_op import OrderingOps
from trt_minimize.compare import Rule, lowest
from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.frontend.results import Results, outputs_among
from trt_minimize.graph.capture import DTYPES
from trt_minimize.graph.layout import example_of
from trt_minimize.judge.judge import Criteria, judge
from trt_minimize.judge.metrics import refuse_unless_met
from trt_minimize.judge.reference import CallReference
from trt_minimize.observe.journal import BuildRequest, Journal
from trt_minimize.outcome import Gap
from trt_minimize.settings import RULES
from trt_minimize.torch_private import pytree

Again = Callable[..., Callable[[], Results]]  # as in `CallReference`


class LiveCriteria:
    """Those of one build."""

    def __init__(
        self, journal: Journal, build: BuildRequest, narrowest: torch.dtype, floor: torch.dtype | None
    ) -> None:
        """`narrowest` is the model's own lowest precision, and `floor` is one to which the build lowers floats."""
        self._settings = settings = build.settings(journal.settings, journal.folder)
        self._device, self._has_checked_metrics = build.device, False
        self.floor, self.narrowest = floor, narrowest
        is_widened = settings.reference or settings.precision  # the reference then computes in fp32
        low_dtypes = (floor, DTYPES.get(settings.precision or ""), self.narrowest if is_widened else None)
        self._criteria = Criteria(
            settings.metrics, excuses=None, low_dtypes=tuple(filter(None, low_dtypes)), returns_to_python=True
        )
        self._rule = Rule(lowest(*low_dtypes), rtol=settings.rtol, atol=settings.atol)

    def gaps(
        self, expected: Results, got: Results, inputs: Sequence[Any], again: Again | None, varied: bool = False
    ) -> dict[str, Gap]:
        """`inputs` are those of the call, as they were before it."""
        if (count := len(outputs_among(got))) != (wanted := len(outputs_among(expected))):
            return {"outputs": Gap(False, "type", detail=f"expected {wanted} outputs, got {count}")}
        reference = CallReference(expected, self._rule, lambda: (x for x in inputs if isinstance(x, Tensor)), again)
        if self._criteria.metrics and not self._has_checked_metrics:
            refuse_unless_met(gap for gap in judge(reference, expected, self._criteria).values() if gap.weight)
            self._has_checked_metrics = True

        own = {label: got[label] for label in expected}
        gaps = judge(reference, own, self._criteria, varied)
        if not (self._criteria.metrics or all(gap.ok for gap in gaps.values())):
            gaps = judge(reference, own, self._with_excuses, varied)

        # Inputs that only the build writes to
        if unchanged := {f"input {at}": x for at, x in enumerate(inputs) if f"input {at}" in got.keys() - own.keys()}:
            plain = CallReference(unchanged, self._rule, list, None)
            gaps |= judge(plain, {label: got[label] for label in unchanged}, Criteria(excuses=None))
        return gaps

    @cached_property
    def _with_excuses(self) -> Criteria:
        """Only a miss opens the backend, so a healthy script never pays for that."""
        try:
            backend: Backend = open_backend(replace(self._settings, device=self._device))
        except (InputError, Inconclusive):
            return replace(self._criteria, excuses=RULES)
        return replace(self._criteria, excuses=backend.traits.rules, run_alone=OrderingOps(lambda: backend))


def is_evidence(expected: Results) -> bool:
    """Whether a match with these results of the reference shows anything. It does not if they are all NaN."""
    return not expected or not all(x.numel() and x.is_floating_point() and (x != x).all() for x in expected.values())


def narrowest_in(module: fx.GraphModule) -> torch.dtype:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    values = (leaf for graph in graphs for node in graph.nodes for leaf in pytree.tree_leaves(example_of(node)))
    return lowest(*(value.dtype for value in values if isinstance(value, Tensor)))
