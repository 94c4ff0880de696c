"""The search's questions about node ids, turned into tasks for the pool. No trial runs twice."""

import itertools
import shutil
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from trt_minimize.executor.pool import Pool
from trt_minimize.graph import cuts
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.problem import NodeSet, Topology
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial import probes, stages
from trt_minimize.trial.context import Context

_CONTRACTION_COST = 4.0  # build time, where a pointwise op takes 1
_BYTES_PER_COST = 2**23


class Trials:
    """Implements `search.problem.Oracle`. The search's node `i` is the program's unit `i`."""

    def __init__(self, context: Context, pool: Pool) -> None:
        self.context, self.program, self.pool = context, context.program, pool
        self._futures: dict[Hashable, Future[Any]] = {}
        self._shelves = itertools.count()
        self.everything = frozenset(range(len(self.program.units)))

    def topology(self) -> Topology:
        program = self.program
        unit_of = {name: index for index, unit in enumerate(program.units) for name in unit}
        producers, costs, families = [], [], []
        for index, unit in enumerate(program.units):
            operands = {operand for name in unit for operand in program.nodes[name].operands}
            first = program.nodes[unit[0]]
            producers.append(frozenset(unit_of[name] for name in operands if name in unit_of) - {index})
            size = program.nbytes((*unit, *operands)) / _BYTES_PER_COST
            costs.append((_CONTRACTION_COST if first.is_contraction else 1.0) + size)
            families.append("" if unit[-1] in program.constants else first.op)
        views = frozenset(unit_of[node.name] for node in program.graph.nodes if node.is_view)
        return Topology(tuple(producers), tuple(costs), tuple(families), replaceable=views)

    def names(self, nodes: NodeSet) -> frozenset[str]:
        return frozenset(name for index in nodes for name in self.program.units[index])

    def submit(self, task: Callable[..., Any], *args: Any, home: Hashable = None) -> Future[Any]:
        """Run `task(context, *args)` on the pool."""
        return self.pool.submit(partial(task, self.context, *args), self.context.settings.timeout, home)

    def whole(self, attempt: int = 0) -> Future[Outcome]:
        return self._once(
            ("whole", attempt), lambda: self.submit(probes.probe, None, home=None if attempt else "whole")
        )

    def scan(self, pack: Sequence[int]) -> Future[list[Outcome] | Outcome]:
        units = [self.program.units[index] for index in pack]
        return self._once(("scan", tuple(pack)), lambda: self.submit(probes.scan, units))

    def probe(self, nodes: NodeSet, attempt: int = 0, variant: Variant = PLAIN) -> Future[Outcome]:
        if nodes == self.everything and len(nodes) > 1 and variant == PLAIN:
            return self.whole(attempt)
        return self._once((nodes, attempt, variant), lambda: self.submit(probes.probe, self.names(nodes), variant))

    def probe_carrying(self, nodes: NodeSet) -> Future[Outcome]:
        return self.submit(probes.probe, self.names(nodes), PLAIN, (), "carried")

    def verify(self, held: NodeSet, attempt: int = 0) -> Future[Outcome]:
        if not held:
            return self.whole(attempt)
        return self._once(("verify", held, attempt), lambda: self._start_stages(held, attempt))

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        answer = self.submit(probes.only_rounds, self.names(producers), self.program.units[consumer]).result()
        return answer is True

    def _once(self, key: Hashable, start: Callable[[], Future[Any]]) -> Future[Any]:
        if key not in self._futures or self._futures[key].cancelled():
            self._futures[key] = start()
        return self._futures[key]

    def _start_stages(self, held: NodeSet, attempt: int) -> Future[Outcome]:
        """Build all stages side by side, then pass the values through them in turn, each where it was built."""
        steps = cuts.stages(self.program, self.names(held))
        homes = [(stage.lowered, stage.constants, attempt) for stage in steps]
        if self.pool.size > 1:
            longest_first = sorted(zip(steps, homes, strict=True), key=lambda pair: -len(pair[0].lowered))
            for stage, home in longest_first:
                if stage.lowered:
                    self._once(home, partial(self.submit, stages.build_stage, stage, attempt, home=home))
        carry = f"stages-{next(self._shelves)}"

        def run() -> Outcome:
            try:
                for stage, home in zip(steps, homes, strict=True):
                    built = self._futures[home].result() if home in self._futures else None
                    outcome: Outcome = built or self.submit(stages.run_stage, stage, attempt, carry, home=home).result()
                    if outcome.status is not Status.MATCH:
                        return outcome
                return cast(Outcome, self.submit(stages.judge_carried, carry, home=home).result())
            finally:
                shutil.rmtree(self.program.folder / carry, ignore_errors=True)

        return self.pool.spawn(run)
