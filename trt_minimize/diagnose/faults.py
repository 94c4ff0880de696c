"""A finished search, as diagnosis sees it."""

from dataclasses import dataclass

from trt_minimize.backends.base import Traits
from trt_minimize.graph.program import Program
from trt_minimize.report.model import Culprit, Report, faults
from trt_minimize.search.problem import Finding, NodeSet, Progress, nodes_of
from trt_minimize.settings import Settings
from trt_minimize.trial.oracle import Trials


@dataclass(frozen=True)
class Fault:
    """Culprits that are repeats of one another. Experiments run on the first, and speak for all."""

    culprits: list[Culprit]
    first: Finding
    nodes: NodeSet  # of all the repeats
    sample: int  # one that exposes the first


@dataclass(frozen=True)
class Case:
    trials: Trials
    traits: Traits
    report: Report
    findings: list[Finding]  # one for each of the report's culprits
    model_path: str | None
    input_paths: list[str]
    progress: Progress

    @property
    def program(self) -> Program:
        return self.trials.program

    @property
    def settings(self) -> Settings:
        return self.trials.context.settings

    def faults(self) -> list[Fault]:
        finding_of = {id(culprit): each for culprit, each in zip(self.report.culprits, self.findings, strict=True)}
        return [
            Fault(
                culprits=group,
                first=finding_of[id(group[0])],
                nodes=nodes_of(finding_of[id(culprit)] for culprit in group),
                sample=self.program.samples.index(group[0].samples[0]),
            )
            for group in faults(self.report.culprits)
        ]
