"""The one place where a fix is verified and put together, whatever kind of change it is."""

import pprint
import textwrap
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trt_minimize.explain.investigation import Investigation
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Changes, Fix, error_of
from trt_minimize.settings import APPLIED
from trt_minimize.trial.timing import Timed
from trt_minimize.verdict.decide import decide


@dataclass(frozen=True)
class Candidate:
    """A change, and what the whole model did when it was built with it."""

    changes: Changes
    description: str
    outcome: Outcome
    recipe: str = ""
    graph: str = ""  # the digest of the one in which `changes` names nodes
    is_applied: bool = True  # by `apply_fix`
    is_tuned: bool = False  # to some of the samples, so it must hold by itself on those that were held out
    tries: int = 1  # the changes that were tested on those, with this one
    measures: Mapping[str, Any] = field(default_factory=dict)  # more fields of `Fix`
    timed: Timed | None = None
    write: Callable[[Path], Future[Outcome]] | None = None  # a file that is not the model's graph, and a build of that

    @property
    def holds(self) -> bool:
        return self.outcome.holds if self.is_tuned else self.outcome.status.right


Candidates = Generator[Candidate, None, str]  # the cheapest first. It returns why none of them holds.


def first_that_holds(candidates: Candidates) -> Candidate | str:
    """Or else why none does."""
    with closing(candidates):
        while True:
            try:
                candidate = next(candidates)
            except StopIteration as end:
                return str(end.value)
            if candidate.holds:
                return candidate


def assemble(candidate: Candidate, investigation: Investigation, verified: bool) -> Fix:
    evidence, outcome = investigation.evidence, candidate.outcome
    calls = investigation.build.case.calls
    held_out = {call.sample for call in calls if call.held_out} if candidate.is_tuned else set()
    unfixed = decide(evidence).outcome

    # The change was tested in a build without the earlier causes, so its code must remove them too.
    settings = [cause.setting for cause in investigation.causes if cause.setting and not cause.explains_all]
    return Fix(
        verified=verified,
        description=candidate.description,
        changes=candidate.changes,
        code=_code(candidate, investigation) if verified and candidate.is_applied else "",
        recipe="\n".join([*settings, candidate.recipe]) if candidate.recipe else "",
        graph=candidate.graph,
        error_before=error_of(unfixed.gap if unfixed else None),
        error_after=error_of((held_out and outcome.searched) or outcome.gap),
        error_held_out=error_of(outcome.held_out) if held_out else None,
        samples_searched=len(evidence.setup.samples) - len(held_out),
        samples_held_out=len(held_out),
        held_out_tries=candidate.tries if held_out and outcome.held_out else 0,
        **candidate.measures,
    )


def _code(candidate: Candidate, investigation: Investigation) -> str:
    """The call of `apply_fix`."""
    files, stored = investigation.target.files, investigation.evidence.setup.settings
    model, inputs = "model", "inputs"
    if candidate.changes.parts:
        inputs = "None"
    else:
        if files.model:
            model, inputs = repr(files.model), "None"
        if files.inputs:
            inputs = repr(list(files.inputs) if len(files.inputs) > 1 else files.inputs[0])

    settings = {key: value for key, value in stored.items() if key in APPLIED or (key == "labels" and inputs != "None")}
    made = {key: value for key, value in asdict(candidate.changes).items() if value}
    report = {"settings": settings, "fix": {"changes": made, "graph": candidate.graph}}
    listed = pprint.pformat(report, width=100, compact=True, sort_dicts=False)
    arguments = textwrap.indent(",\n".join((model, inputs, listed)), "    ")
    return f"import trt_minimize\n\nfixed = trt_minimize.apply_fix(\n{arguments},\n)"
