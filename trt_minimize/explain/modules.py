"""The fewest modules that must stay in fp32 or unquantized, where PyTorch itself misses in low precision."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from trt_minimize.compare import Rule, compare
from trt_minimize.executor.pool import InlinePool
from trt_minimize.executor.reply import failure
from trt_minimize.explain.investigation import Investigation, Next
from trt_minimize.explain.low_precision import Cast, LowPrecision, Quantized
from trt_minimize.frontend import modelopt
from trt_minimize.frontend.census import floats_in
from trt_minimize.graph.capture import DTYPES
from trt_minimize.graph.exact import exactly
from trt_minimize.judge.hooks import Hooks
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes, Culprit, Error
from trt_minimize.runtime.parts import in_low_precision
from trt_minimize.search.module_tree import GROSS, Plan, is_at_or_inside, is_inside, outermost
from trt_minimize.search.planner import Planner
from trt_minimize.trial.calls import Model, simulate
from trt_minimize.trial.context import Context
from trt_minimize.trial.runner import Runner
from trt_minimize.verdict.evidence import Finding, Graphs, Proof

_RANKING_EVALUATIONS, _PROBES = 16, (48, 400)  # what the ranking may cost, and its least and most runs
_WIDER_PLANS, _MOST_PRUNED, _MOST_RANKED = 4, 8, 8
_OVERFLOW = "With one such module alone in low precision, the model's outputs are grossly wrong in PyTorch too."
_NO_PLAN = "No set of modules short of the whole model met the limit."


def plan_precision(investigation: Investigation) -> Next:
    """For a task, and for the loss from quantization. Any other model gets nodes as its culprits."""
    build = investigation.compiled
    if investigation.evidence.graphs_role is not Graphs.NEED_PROOF:
        return Next.GO_ON
    investigation.wait_for_verdict()
    if not build.whole.result().status.failed:
        return Next.GO_ON

    base = build.unchanged
    if build.prepared.quantization == "loss" and build.settings.precision:  # a plan has three levels
        layers = sorted({name.rpartition(".")[0] for name in modelopt.quantizers(build.runner.context.given_model)})
        if half := ModulePlans.if_pytorch_misses(investigation, replace(base, unquantized_modules=layers)):
            investigation.modules.append(half)
            if not half.search():
                return Next.GO_ON
            if half.confirm(base := replace(investigation.attempts[-1], unquantized_modules=[])).holds:
                return Next.STOP
    if not (plans := ModulePlans.if_pytorch_misses(investigation, base)):
        return Next.GO_ON
    investigation.modules.append(plans)
    return Next.STOP if plans.search() else Next.GO_ON


class ModulePlans:
    """Its fields say what is known, whenever the search is stopped."""

    def __init__(self, investigation: Investigation, base: Changes) -> None:
        """Each plan adds to `base`: modules in fp32 if that has no quantizers, and otherwise unquantized ones."""
        self._investigation, self._base, build = investigation, base, investigation.compiled
        self._build, self._case, self.census = build, build.case, build.census
        settings = replace(build.settings, backend="eager", options={}, experimental_rt=False, save_fix=None)
        hooks = Hooks(compare=investigation.resources.hooks.compare)
        context = Context(build.case, settings, hooks, None, None)
        self._runner = Runner(context, InlinePool(build.case.folder), investigation.resources.log)
        self.low_precision: LowPrecision
        if build.prepared.quantization == "loss" and not base.unquantized_modules:
            self.low_precision = Quantized(self.census, tuple(modelopt.quantizers(context.given_model)))
        else:
            self.low_precision = Cast(self.census, DTYPES[settings.precision or ""])
        self.errors: dict[str, float] = {}  # with only that module in low precision
        self.planner: Planner[str] | None = None
        self._changes: dict[Plan, Changes] = {}
        self._first_results: dict[int, list[Tensor]] = {}
        self._calls = self._distinct_calls(with_held_out=False)

    @classmethod
    def if_pytorch_misses(cls, investigation: Investigation, base: Changes) -> "ModulePlans | None":
        build = investigation.compiled
        if not (build.settings.precision or build.prepared.quantization == "loss"):
            return None
        investigation.step("running the model in low precision in PyTorch")
        plans = cls(investigation, base)
        if (outcome := plans.in_pytorch(base)).holds:
            return None
        if not plans._case.is_stateful:
            worst = [at for at in outcome.worst_calls if at in plans._calls]
            plans._calls = list(dict.fromkeys([*worst, *plans._calls]))
        return plans

    def search(self) -> bool:
        """Returns whether a build with one of the plans holds."""
        investigation, tree = self._investigation, self.low_precision.tree
        worst = self._calls[: 1 + (len(self._calls) >= 32)]
        budget = min(max(_PROBES[0], _RANKING_EVALUATIONS * len(self._calls) // len(worst)), _PROBES[1])
        for path, error in tree.measure(partial(self._alone, worst), budget):
            self.errors[path] = error
            investigation.resources.progress.step("ranking modules", len(self.errors), max(budget, len(self.errors)))

        investigation.step("trying plans in PyTorch")
        # The number of modules counts too, since a profiler misses some, and those without weights also take time.
        costs = {path: self._cost(path) + tree.sizes[path] / len(tree.sizes) for path in self.errors}
        self.planner = Planner(tree.ladder(self.errors, costs), self._simulate, _WIDER_PLANS, _MOST_PRUNED)
        for plan in self.planner.plans():
            outcome = self.confirm(self.changes(plan))
            if outcome.holds or (outcome.status is not Status.MISMATCH and not outcome.status.right):
                return outcome.holds
        return False

    def confirm(self, changes: Changes) -> Outcome:
        """Build the whole model with these changes."""
        self._investigation.step("confirming the plan")
        self._investigation.attempts.append(changes)
        outcome = self._build.changed(changes).result()
        self._investigation.evidence.proofs.append(Proof(outcome.holds))
        return outcome

    def in_pytorch(self, changes: Changes) -> Outcome:
        """On every sample, with those that are held out."""
        outcome: Outcome = self._runner.submit(
            _in_pytorch, changes, self._distinct_calls(with_held_out=True), False
        ).result()
        return outcome

    def changes(self, plan: Plan) -> Changes:
        if plan not in self._changes:
            gross = [path for path in plan if self.errors[path] >= GROSS]
            *ways, last = self.low_precision.undone(self._base, plan, gross)
            tried = ((each, self._runner.submit(_in_pytorch, each, self._calls[:1], True)) for each in ways)
            self._changes[plan] = next((each for each, answer in tried if not answer.result().status.broke), last)
        return self._changes[plan]

    def best(self) -> tuple[Changes, Outcome] | None:
        """The smallest plan that has held in PyTorch, or else the one that came closest."""
        tried = self.planner.tried if self.planner else {}

        def standing(plan: Plan) -> tuple[bool, float]:
            gap = tried[plan].gap
            if gap is None:
                return True, math.inf
            return (False, self.share(plan)) if gap.ok else gap.severity

        plan = min(tried, key=standing, default=None)
        return None if plan is None else (self._changes[plan], tried[plan])

    def share(self, plan: Sequence[str]) -> float:
        """Of the weights."""
        uses = self.census.modules
        total = sum(uses[path].weights for path in self._outermost)
        return min(1.0, sum(uses[path].weights for path in plan) / max(total, 1))

    def quantizers_in(self, plan: Sequence[str]) -> list[str]:
        quantizers = modelopt.quantizers(self._runner.context.given_model)
        return [name for name in quantizers if any(is_inside(name, path) for path in plan)]

    def finding(self) -> Finding:
        investigation, tree = self._investigation, self.low_precision.tree
        innermost = (path for path in self.errors if not any(child in self.errors for child in tree.children[path]))
        ranking = sorted((path for path in innermost if self.errors[path]), key=lambda path: -self.errors[path])
        proven = [
            each
            for each, proof in zip(investigation.attempts, investigation.evidence.proofs, strict=False)
            if proof.holds
        ]
        if proven:
            return Finding(
                self._culprits([path for path in self.low_precision.plan_in(proven[-1]) if path in self.errors]),
                ranking=ranking,
            )
        ranked = [replace(self._culprit([path]), stage=None) for path in ranking[:_MOST_RANKED]]
        has_no_plan = investigation.evidence.is_explained and not any(
            each.fp32_modules or each.unquantized_modules for each in investigation.attempts
        )
        return Finding(suspects=ranked, ranking=ranking, notes=[_NO_PLAN] if has_no_plan else [])

    @cached_property
    def _outermost(self) -> Plan:
        return outermost(self.census.modules)

    def _cost(self, path: str) -> float:
        """A module's share of the build's time or, where no profiler tells that, of the weights."""
        times: dict[str, float] = dict(self._build.whole.result().module_ms)
        if not (total := sum(times.values())):
            return self.share([path])
        return sum(ms for inner, ms in times.items() if is_at_or_inside(inner, path)) / total

    def _distinct_calls(self, with_held_out: bool) -> list[int]:
        """The first call of each sample. A model with a state needs them all, in order."""
        first: dict[str, int] = {}
        for at, call in enumerate(self._case.calls):
            if with_held_out or self._case.is_stateful or not call.held_out:
                first.setdefault(call.sample, at)
        return list(first.values())

    def _simulate(self, plan: Plan) -> Outcome:
        outcome: Outcome = self._runner.submit(_in_pytorch, self.changes(plan), self._calls, True).result()
        return replace(outcome, status=Status.MATCH) if outcome.holds_when_searched else outcome

    def _culprits(self, plan: Sequence[str]) -> list[Culprit]:
        """A module that is wrong by itself is a culprit, and so is each quantized one. The others are one together."""
        alone = [path for path in plan if self.low_precision.kind(self.errors[path] >= GROSS) != "drift"]
        together = [path for path in plan if path not in alone]
        return [self._culprit(paths) for paths in (*([path] for path in alone), together) if paths]

    def _culprit(self, paths: list[str]) -> Culprit:
        error = math.hypot(*(self.errors[path] for path in paths))
        kind, shown = self.low_precision.kind(len(paths) == 1 and error >= GROSS), error if error < 1 else None
        culprit = Culprit(
            kind, [self.census.modules[path].node for path in paths], Error("relative_l2", shown, relative_l2=shown)
        )
        return replace(culprit, stage="precision", explanation=_OVERFLOW) if kind == "wrong_value" else culprit

    def _alone(self, worst: list[int], path: str) -> float:
        """The relative error of the model's first results, with only one module in low precision.

        An overflow may show only in another sample than the worst.
        """
        groups = worst, [at for at in self.low_precision.overflowing(path) if at not in worst]
        return max(self._error_with(path, indices) for indices in groups if indices)

    def _error_with(self, path: str, indices: list[int]) -> float:
        context = self._runner.context
        for index in (index for index in indices if index not in self._first_results):
            self._first_results[index] = self._first(self._fresh_reference(context), index)
        with self.low_precision.only(self._fresh_reference(context), path) as model:
            try:
                got = [x for index in indices for x in self._first(model, index)]
            except Exception as error:
                failure(error)  # raises if memory has run out
                return 1.0
        expected = (x for index in indices for x in self._first_results[index])
        errors = [compare(a, b, Rule()).relative_l2 for a, b in zip(expected, got, strict=False)]
        return math.hypot(*(1.0 if each is None else each for each in errors)) / math.sqrt(len(errors) or 1)

    def _fresh_reference(self, context: Context) -> nn.Module:
        return self._case.load_reference() if self._case.is_stateful else context.reference_model

    def _first(self, model: nn.Module, index: int) -> list[Tensor]:
        """What each part gives in its first call. The task is cut short once all have been called."""
        parts, results, call = self.census.parts, dict[str, list[Tensor]](), self._case.calls[index]

        def keep(path: str, _module: nn.Module, _args: Any, result: Any) -> None:
            results.setdefault(path, [x.float() for x in floats_in(result)])
            if len(results) == len(parts):
                raise _Enough

        modules = (path for path in parts if path in self.census.modules)
        hooks = [model.get_submodule(path).register_forward_hook(partial(keep, path)) for path in modules]
        try:
            with suppress(_Enough), exactly():
                results["the task"] = floats_in(self._case.call(model, self._case.arguments(call), call.sample)[0])
        finally:
            for hook in hooks:
                hook.remove()
        return list(itertools.chain(*results.values()))


class _Enough(BaseException):
    """Not an `Exception`, so that the task lets it through."""


def _in_pytorch(context: Context, changes: Changes, indices: Sequence[int], until_miss: bool) -> Outcome:
    model = in_low_precision(context.given_model, context.settings, changes)
    with exactly():
        return simulate(context, Model(model, casts=changes.low_precision_results), indices, until_miss)
