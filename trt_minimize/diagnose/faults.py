"""A finished search, as diagnosis sees it."""

from dataclasses import dataclass
from typing import Any

from trt_minimize.backends.base import Traits
from trt_minimize.explain.investigation import Investigation
from trt_minimize.frontend.workload import Files
from trt_minimize.graph.program import Call
from trt_minimize.report.model import Culprit, faults
from trt_minimize.search.log import Suspect, nodes_of
from trt_minimize.search.problem import NodeSet
from trt_minimize.settings import Settings
from trt_minimize.trial.oracles import GraphOracle, Searched
from trt_minimize.verdict.decide import decide

Facts = dict[int, dict[str, Any]]  # the index of a culprit -> fields of `Culprit` that a step has found


@dataclass(frozen=True)
class Fault:
    """Culprits that are repeats of one another. Experiments run on the first, and speak for all."""

    indices: list[int]
    entry: Culprit  # the first, as the report has it
    oracle: GraphOracle
    first: Suspect
    nodes: NodeSet  # of all the repeats

    @property
    def names(self) -> list[str]:
        return self.oracle.program.listed(self.oracle.names(self.nodes))

    @property
    def call(self) -> Call:
        """One that exposes the first."""
        return self.oracle.program.calls[min(self.first.outcome.calls, default=0)]

    def facts(self, **fields: Any) -> Facts:
        return dict.fromkeys(self.indices, fields)


@dataclass(frozen=True)
class Inquiry:
    """The culprits that have nodes, as they are known at one moment."""

    searches: list[Searched]
    suspects: list[tuple[GraphOracle, Suspect]]  # one for each of the culprits
    culprits: list[Culprit]
    traits: Traits
    files: Files

    @classmethod
    def of(cls, investigation: Investigation) -> "Inquiry":
        searches = [each.result() for each in investigation.searches]
        failing = (
            each for each in investigation.searched() if not each.findings.whole or each.findings.whole.status.failed
        )
        suspects = [(each.oracle, suspect) for each in failing for suspect in each.findings.culprits]
        culprits = decide(investigation.evidence).culprits[: len(suspects)]
        return cls(
            searches, suspects[: len(culprits)], culprits, investigation.build.traits, investigation.target.files
        )

    @property
    def settings(self) -> Settings:
        return self.searches[0].oracle.context.settings

    def faults(self) -> list[Fault]:
        index_of = {id(culprit): at for at, culprit in enumerate(self.culprits)}
        found = []
        for group in faults(self.culprits):
            indices = [index_of[id(culprit)] for culprit in group]
            oracle, first = self.suspects[indices[0]]
            found.append(Fault(indices, group[0], oracle, first, nodes_of(self.suspects[at][1] for at in indices)))
        return found
