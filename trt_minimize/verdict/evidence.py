"""All that a hunt has seen. Its steps only add to it, so a hunt that ends early is decided by the same rules."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal

from trt_minimize.errors import Inconclusive, InputError, NothingToCompile, Stopped, no_room, summarize
from trt_minimize.outcome import Basis, Outcome, Status
from trt_minimize.report.model import (
    Coverage,
    Culprit,
    Fix,
    GraphNode,
    Node,
    OnnxReference,
    PrecisionCandidate,
    Quantization,
    Sizes,
    Stats,
    Unscanned,
)
from trt_minimize.settings import Settings, stored

Site = tuple[str, str, str]  # a node of any graph: its module, its op and its source line


@dataclass(frozen=True)
class Observation:
    """What the thing that the user runs did."""

    outcome: Outcome
    searched: bool = False  # a search has since told a hang from a slow build, and a rounding step from a fault
    sample: str | None = None  # of the script's first call that went wrong


@dataclass(frozen=True)
class Finding:
    """What one explainer has shown."""

    culprits: list[Culprit] = field(default_factory=list)
    verified_by: Basis | None = None  # what showed that, after the findings before it, no other culprit is left
    leaves_doubt: bool = False  # no later finding can make the list complete
    failed: bool | None = None  # whether the graph that it searched fails when it is built whole
    latent: list[Culprit] = field(default_factory=list)
    suspects: list[Culprit] = field(default_factory=list)
    unscanned: list[Unscanned] = field(default_factory=list)
    region: list[Node] = field(default_factory=list)
    ranking: list[str] = field(default_factory=list)
    graph: list[GraphNode] = field(default_factory=list)
    onnx_file: str | None = None  # whose nodes those are
    rules: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Proof:
    """A build of the whole of a model that has several graphs, with its culprits kept in fp32 or in PyTorch."""

    holds: bool
    sites: frozenset[Site] = frozenset()


class Graphs(Enum):
    """What the graphs of `torch.compile` count for, when each is built by itself."""

    JUDGE = "judge"  # each must match too, since a model may keep a result and not return it
    JUDGE_ALONE = "judge alone"  # the caller's own reference takes one graph at a time
    EXPLAIN = "explain"  # the user's metric says what matters
    NEED_PROOF = "need proof"  # a node is blamed only if the task holds without it


class Reason(Enum):
    STOPPED = "stopped"  # by a signal or the time limit
    UNKNOWN = "unknown"  # the machine or the model let nothing more be shown
    REFUSED = "refused"  # a file, an input or a setting is wrong
    BUG = "bug"


@dataclass(frozen=True)
class End:
    """Why a hunt did not finish."""

    reason: Reason
    message: str


@dataclass
class Setup:
    """What was hunted, for the report. The fields are its keys."""

    model: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    samples: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    reference: str | None = None
    onnx_reference: OnnxReference | None = None
    quantization: Quantization | None = None
    parts: list[str] = field(default_factory=list)
    sizes: list[Sizes] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    graph: list[GraphNode] = field(default_factory=list)
    fresh_build: Literal["right", "same", "different"] | None = None
    calls_compared: int | None = None
    compared_with: Literal["function", "graph", "program"] | None = None
    stats: Stats = field(default_factory=Stats)
    swept: list[str] = field(default_factory=list)  # the samples that --sweep has made; no key
    script: str | None = None  # the command whose graph this is, if the graph's files are not kept; no key


@dataclass
class Evidence:
    setup: Setup
    observations: list[Observation] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    graphs: list[tuple[str, "Evidence"]] = field(default_factory=list)  # of `torch.compile`, by name
    graphs_role: Graphs = Graphs.EXPLAIN
    proofs: list[Proof] = field(default_factory=list)
    details: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # fields of the culprit of that index
    fixes: list[Fix] = field(default_factory=list)  # the last one stands
    candidates: list[PrecisionCandidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # what was compiled and not compared, which rules out a pass
    script_step: Culprit | None = None  # what a script did with its build, which is at fault if a fresh one is right
    is_from_script_process: bool = False  # the hunt ran there, with whatever the script has registered
    is_explained: bool = False  # every explainer has had its turn
    end: End | None = None
    started: float = field(default_factory=time.monotonic)

    @property
    def observed(self) -> Observation | None:
        return self.observations[-1] if self.observations else None

    @classmethod
    def of(cls, model: Any, settings: Settings) -> "Evidence":
        """That of a hunt which has not begun."""
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__
        return cls(Setup(name, stored(settings)))

    def adopt(self, other: "Evidence") -> None:
        """Take all that a hunt of the same model under other settings has seen."""
        setup = replace(other.setup, model=self.setup.model, settings=self.setup.settings)
        vars(self).update(vars(other), setup=setup, started=self.started)

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """An error ends the hunt, and takes nothing from what it has seen. `Stopped` goes on to the caller."""
        try:
            yield
        except NothingToCompile:
            self.observations.append(Observation(Outcome(Status.NOT_LOWERED)))
            self.is_explained = True
        except Stopped as reason:
            self.end = End(Reason.STOPPED, str(reason))
            raise
        except InputError as error:
            self.end = End(Reason.REFUSED, str(error))
        except Inconclusive as error:
            self.end = End(Reason.UNKNOWN, str(error))
        except Exception as error:
            traceback.print_exc()  # only -v shows it
            bug = f"The hunt could not go on, which is a bug in trt-minimize: {summarize(error, 200)}"
            self.end = End(Reason.UNKNOWN, advice) if (advice := no_room(error)) else End(Reason.BUG, bug)


def site_of(node: Node) -> Site:
    return node.module, node.op, node.source or ""
