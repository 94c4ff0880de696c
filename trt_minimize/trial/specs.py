"""The trials that a search asks for. Each is frozen data, which is all that the log keeps and a worker is sent."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trt_minimize.graph.program import Call
from trt_minimize.outcome import Outcome
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial import direct, probes
from trt_minimize.trial.context import Context
from trt_minimize.trial.sensitivity import Sensitivity, sensitivity

Names = frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Trial(ABC):
    attempt: int = 0  # another attempt is another build of the same trial

    @property
    def cached_as(self) -> Any:
        """The type of its result, if `--cache` may keep that."""
        return None

    @abstractmethod
    def run(self, context: Context) -> Any:
        """In a worker."""

    def lowers(self, context: Context) -> Collection[str] | None:
        """The nodes that it builds, which decide the memory that it needs. None stands for the whole model."""
        return None


@dataclass(frozen=True, kw_only=True)
class Lasting(Trial):
    """It gives an outcome that depends on nothing but the graph, its values and the set-up."""

    @property
    def cached_as(self) -> Any:
        return Outcome


@dataclass(frozen=True)
class Whole(Trial):
    """The user's own build, called as they call it. It gives the verdict."""

    variant: Variant = PLAIN

    def run(self, context: Context) -> Outcome:
        def kept(index: int, _: direct.Results, got: direct.Results) -> direct.Results:
            for label, tensor in got.items() if context.is_large else ():
                context.case.built(index)[label] = tensor
            return got

        build = partial(direct.users_build, context, self.variant)
        return direct.run_model(context, build, kept if self == Whole() else None)[0]


@dataclass(frozen=True)
class Rejudge(Trial):
    """What a script's own build gave for some samples, judged with the named rules too. It costs no build."""

    results: tuple[tuple[str, Path], ...]

    def run(self, context: Context) -> Outcome:
        return direct.judge_saved(context, dict(self.results))

    def lowers(self, context: Context) -> Collection[str] | None:
        return ()


@dataclass(frozen=True)
class Probe(Lasting):
    """`nodes`, or with None the whole functional graph, lowered as one graph on recorded inputs."""

    nodes: Names | None
    variant: Variant = PLAIN
    also: Names = frozenset()  # values to compare although nothing outside reads them
    carry: bool = False  # the outputs of earlier such probes take the place of recorded inputs

    def run(self, context: Context) -> Outcome:
        return probes.probe(context, self.nodes, self.variant, self.also, self.carry)

    def lowers(self, context: Context) -> Collection[str] | None:
        return self.nodes

    @property
    def cached_as(self) -> Any:
        return None if self.carry else Outcome


@dataclass(frozen=True)
class Scan(Lasting):
    """Many units in one graph, each on its own recorded inputs. It gives an outcome for each, or one for all."""

    units: tuple[tuple[str, ...], ...]

    def run(self, context: Context) -> list[Outcome] | Outcome:
        return probes.scan(context, self.units)

    def lowers(self, context: Context) -> Collection[str] | None:
        return [name for unit in self.units for name in unit]

    @property
    def cached_as(self) -> Any:
        return list[Outcome] | Outcome


@dataclass(frozen=True)
class Verify(Lasting):
    """The functional graph with `held` in PyTorch and all else lowered."""

    held: Names

    def run(self, context: Context) -> Outcome:
        outcome, program = probes.verify(context, self.held), context.program
        values = (program.values[name] for name in self.held if name in program.values)
        if outcome.status.right and context.is_whole_model and any(v.number or v.data_dependent for v in values):
            # One graph is built again for each such value, which hides a fault that takes a second call to show.
            return direct.run_model(context, partial(direct.partly_lowered, context, self.held, PLAIN))[0]
        return outcome

    def lowers(self, context: Context) -> Collection[str] | None:
        return context.program.nodes.keys() - self.held


@dataclass(frozen=True)
class OnlyRounds(Lasting):
    producers: Names
    consumer: Names

    def run(self, context: Context) -> bool:
        return probes.only_rounds(context, self.producers, self.consumer)

    def lowers(self, context: Context) -> Collection[str] | None:
        return self.producers | self.consumer

    @property
    def cached_as(self) -> Any:
        return bool | Outcome


@dataclass(frozen=True)
class Rank(Lasting):
    errors: tuple[tuple[str, float], ...]  # of each lowered node by itself
    call: Call

    def run(self, context: Context) -> Sensitivity | None:
        return sensitivity(context, dict(self.errors), self.call)

    @property
    def cached_as(self) -> Any:
        return Sensitivity


@dataclass(frozen=True)
class InPlace(Lasting):
    """The original graph with only `nodes` lowered, called as the user calls their model."""

    nodes: Names
    variant: Variant = PLAIN

    def run(self, context: Context) -> Outcome:
        return direct.run_model(context, partial(direct.only_lowered, context, self.nodes, self.variant))[0]
