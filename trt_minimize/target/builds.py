"""The ways in which a model is built afresh, and the target that holds one of them."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from trt_minimize.backends.base import Traits
from trt_minimize.frontend.case import Case
from trt_minimize.frontend.census import Census, take_census
from trt_minimize.frontend.parts import WHOLE_MODEL
from trt_minimize.frontend.prepare import Prepared
from trt_minimize.frontend.workload import Files
from trt_minimize.graph.program import Program
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Changes
from trt_minimize.settings import PLAIN, Settings
from trt_minimize.trial import direct
from trt_minimize.trial.calls import USERS
from trt_minimize.trial.runner import Runner
from trt_minimize.trial.shipped import shipped, shipped_model
from trt_minimize.trial.shipped_parts import Parts
from trt_minimize.trial.smoke_build import SmokeBuild
from trt_minimize.trial.timing import Timed


@dataclass(frozen=True)
class Build:
    prepared: Prepared
    runner: Runner
    smoke_build: SmokeBuild

    @property
    def traits(self) -> Traits:
        """It waits for the backend's smoke build."""
        return self.smoke_build.traits.as_asked

    @property
    def case(self) -> Case:
        return self.prepared.case

    @property
    def settings(self) -> Settings:
        return self.prepared.settings

    @property
    def whole(self) -> Future[Outcome]:
        """The model, built and called as the user would. It is built once, however often this is read."""
        return self.runner.submit(direct.whole, PLAIN, True)

    @property
    def timed(self) -> Timed:
        """The same build as `whole`."""
        return Timed(self.runner, direct.users_build)


@dataclass(frozen=True)
class ExportBuild(Build):
    """The model is one exported graph, whose nodes can be searched."""

    takes_any_graph: bool  # the backend is promised no functional graph

    def with_case(self, **changes: Any) -> "ExportBuild":
        """The same model, called in another way."""
        runner, functional = self.runner.with_case(**changes), self.prepared.functional
        case = runner.context.case
        prepared = replace(self.prepared, case=case, functional=functional and replace(functional, calls=case.calls))
        return replace(self, prepared=prepared, runner=runner)

    def ready_for_cuts(self) -> "ExportBuild":
        """The same build, with all that a search needs of its functional graph."""
        program, record = self.runner.context.functional, self.prepared.record_for_cuts
        if program is None or record is None:
            return self
        build = self.with_program(replace(record(), follows=program.follows))
        return replace(build, prepared=replace(build.prepared, record_for_cuts=None))

    def with_program(self, program: Program) -> "ExportBuild":
        """The same build, whose functional graph is tried on other calls."""
        context = self.runner.context
        if program is context.functional:
            return self
        searched = program if context.searched is context.functional else context.searched
        runner = Runner(replace(context, functional=program, searched=searched), self.runner.pool, self.runner.log)
        runner.submit(direct.whole, PLAIN, True, begun=self.whole)
        return replace(self, prepared=replace(self.prepared, functional=program), runner=runner)


@dataclass(frozen=True)
class CompileBuild(Build):
    """The model is lowered as it is called, through `torch.compile` or an exporter. It may have many graphs."""

    @property
    def traits(self) -> Traits:
        return self.smoke_build.traits.under_compile

    @cached_property
    def census(self) -> Census:
        return take_census(self.case)

    @cached_property
    def unchanged(self) -> Changes:
        """The changes that only say what is lowered."""
        if not self.case.task:
            return Changes(parts=[WHOLE_MODEL])
        reads_weights = self.census.reads_weights and bool(self.settings.precision)
        return Changes(parts=self.census.parts, low_precision_results=reads_weights)

    @property
    def whole(self) -> Future[Outcome]:
        return super().whole if self._is_given_whole else self.changed(self.unchanged)

    @property
    def timed(self) -> Timed:
        return super().timed if self._is_given_whole else self.timed_with(self.unchanged)

    def timed_with(self, changes: Changes) -> Timed:
        return Timed(self.runner, partial(direct.with_parts_lowered, changes=changes))

    @property
    def _is_given_whole(self) -> bool:
        takes_the_module = self.settings.compiler.form_on("compile") == "module" and not self.runner.context.hooks.lower
        return takes_the_module and not self.case.task

    def changed(self, changes: Changes) -> Future[Outcome]:
        """The model as `apply_fix` gives it, on every sample."""
        return self.runner.submit(direct.compiled_parts, changes)


@dataclass(frozen=True)
class OnnxBuild(Build):
    """The model is an ONNX file, which the backend builds as it is or, under --precision, after a cast."""

    path: Path  # of the file that is built
    name: str  # of that file, for its user
    has_stored_outputs: bool  # they are its reference

    @property
    def whole(self) -> Future[Outcome]:
        return self.runner.submit(shipped, self.path, PLAIN, USERS)

    @property
    def timed(self) -> Timed:
        return Timed(self.runner, partial(shipped_model, path=self.path))


@dataclass(frozen=True)
class Target:
    build: Build
    files: Files
    shipped: Path | None = None  # the file that the user runs. A fresh build only explains what that does.

    @property
    def shipped_parts(self) -> Parts:
        """Or the files that they run in place of some modules."""
        return tuple(self.build.settings.built_parts.items())

    @property
    def timed(self) -> Timed:
        return Timed(self.build.runner, partial(shipped_model, path=self.shipped)) if self.shipped else self.build.timed
