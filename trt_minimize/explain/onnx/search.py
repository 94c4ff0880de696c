"""One search of an ONNX file, from choosing its reference graph to its finding."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trt_minimize.explain import describe, races
from trt_minimize.explain.investigation import Cause, Investigation
from trt_minimize.explain.onnx.naming import Names
from trt_minimize.explain.onnx.output_order import swapped_outputs
from trt_minimize.explain.onnx.stages import start_stage
from trt_minimize.graph.onnx.assemble import UNEDITED
from trt_minimize.graph.onnx.graph import CARRIERS, VIEWS
from trt_minimize.graph.program import Call
from trt_minimize.outcome import TRIES, Outcome, Status
from trt_minimize.report.model import Culprit
from trt_minimize.search.driver import Search
from trt_minimize.search.log import Suspect
from trt_minimize.search.problem import NodeSet
from trt_minimize.settings import PLAIN
from trt_minimize.target.builds import OnnxBuild
from trt_minimize.target.checks import between
from trt_minimize.trial.onnx.oracle import OnnxOracle, QuantizedOnnxOracle
from trt_minimize.trial.onnx.pairing import pair_in, pair_up
from trt_minimize.trial.onnx.probes import without_nodes
from trt_minimize.trial.onnx.racing import RacingOnnxOracle
from trt_minimize.trial.onnx.whole import edited
from trt_minimize.trial.runner import Runner
from trt_minimize.trial.shipped import shipped
from trt_minimize.verdict.evidence import Finding, Observation

_WORST_SAMPLES, _OTHER_SAMPLES = 4, 3  # of many, those on which cuts are tried
_FEW_CALLS = 32  # mostly enough to measure a race, since half of them find the GPU busy
_MOST_UNALIGNED = 12  # computing nodes in one unit; a larger one says that the graphs differ, and not where
_ROUNDED = (
    "Each fp16 result was rounded, as on a GPU. By itself, ONNX Runtime on a CPU computes fp16 in fp32 and hides this."
)


@dataclass
class FileSearch:
    investigation: Investigation
    oracle: OnnxOracle
    name: str  # of the file, for its user
    rate: tuple[int, int] | None  # the wrong calls among so many, if the fault comes and goes
    search: Search = field(init=False)
    facts: dict[NodeSet, dict[str, Any]] = field(default_factory=dict)  # more fields of each culprit

    def __post_init__(self) -> None:
        self.names = Names(self.oracle.pair)
        self._start(self.oracle)

    @classmethod
    def begin(
        cls, investigation: Investigation, path: Path, name: str, built: Future[Outcome]
    ) -> "FileSearch | Cause | None":
        """A `Cause` if the fault lies outside the nodes.

        None if the file has no reference graph, if it is right when `built`, or if no node makes it fail.
        """
        build, runner = investigation.build, investigation.build.runner
        is_model = isinstance(build, OnnxBuild) and build.path == path
        failure = built.result()
        if not (failure.status.failed or (failure.gap and failure.gap.unexcused)):
            return None
        investigation.step("recording the reference graph")
        folder = Path(tempfile.mkdtemp(dir=build.case.folder))
        paired = runner.submit(pair_up, path, _recorded(runner, failure), build.settings.profile, folder)
        rate = _rate(runner, path, failure) if races.may_race(failure, build.case.calls) else None
        if paired.result().status is not Status.MATCH:
            if is_model:  # no other explainer follows
                investigation.evidence.notes.append(f"No node could be tested, since {paired.result().message}.")
            return None
        if pair_in(folder).swapped and failure.status is Status.MISMATCH:
            return swapped_outputs(runner, pair_in(folder), failure)
        if failure.status is Status.ERROR and (why := _why_no_node(runner, path, folder, failure)):
            investigation.evidence.notes.append(f"No node of {name} is to blame, since {why}")
            return None
        if rate:
            racing = RacingOnnxOracle(runner, folder, failure, rate, races.enough_calls(*rate))
            return cls(investigation, racing, name, rate)
        has_loss = pair_in(folder).is_converted and pair_in(folder).quantized and failure.status is Status.MISMATCH
        kind = QuantizedOnnxOracle if has_loss else OnnxOracle
        return cls(investigation, kind(runner, folder, built), name, None)

    @property
    def culprits(self) -> list[Suspect]:
        return self.search.findings().culprits

    def run(self) -> bool:
        """Returns whether the file's nodes have anything to say."""
        if isinstance(oracle := self.oracle, QuantizedOnnxOracle):
            self.search.attribute_loss(oracle, wants_room=self._holds_out())
            if not self.culprits:  # the file misses without its quantizers too
                self._start(OnnxOracle(oracle.runner, oracle.folder, oracle.whole()))
        if not isinstance(self.oracle, QuantizedOnnxOracle):
            self.search.auto(first=() if self.rate else None)  # a race seldom lies in one node, so none is scanned
        if self.oracle.pair.is_converted and not (self.culprits and all(map(self._is_located, self.culprits))):
            return False
        stages = {each.nodes: start_stage(self.oracle, each) for each in self.culprits}
        self.facts = {nodes: stage() for nodes, stage in stages.items()}
        return True

    def observations(self, observed: Observation | None) -> list[Observation]:
        """One, if the search has settled what the user's build left in doubt."""
        whole = self.search.findings().whole
        is_in_doubt = observed and observed.outcome.status in (Status.MATCH, Status.TIMEOUT)
        return [Observation(whole, searched=True)] if whole and is_in_doubt else []

    def finding(self) -> Finding:
        naming = describe.Naming(self.names.nodes, self._culprit, self.names.graph)
        prepared = replace(self.investigation.build.prepared, quantization=None)
        found = describe.finding_of(self.search.evidence, self.search.findings(), naming, prepared, is_last=True)
        said = ["A new build was wrong in {} of {} calls with the same inputs.".format(*self.rate)] if self.rate else []
        if self._rests_on_rounding():
            said.append(_ROUNDED)
        return replace(found, onnx_file=self.name, notes=said + found.notes)

    def _rests_on_rounding(self) -> bool:
        settings, stages = self.investigation.build.settings, [each.get("stage") for each in self.facts.values()]
        return settings.backend == "onnxruntime" and "provider" not in settings.options and "precision" in stages

    def _start(self, oracle: OnnxOracle) -> None:
        progress = self.investigation.resources.progress

        def on_tried(nodes: NodeSet, outcome: Outcome) -> None:
            if outcome.status.failed:
                self.investigation.tell_of_suspect([each.name for each in self.names.nodes(nodes)])

        self.oracle, self.search = oracle, Search(oracle.topology(), oracle, self._scope(), progress, on_tried)

    def _scope(self) -> list[int]:
        """--start, --end and --skip name nodes of a model that is an ONNX file."""
        pair, build = self.oracle.pair, self.investigation.build
        if not isinstance(build, OnnxBuild):
            return sorted(self.oracle.everything)
        names, asked = [str(node.name) for node in pair.file.nodes], build.settings
        chosen = set(between(names, asked.start, asked.end, asked.skip))
        own = ({names[node] for node in unit.own} for unit in pair.units)
        return [at for at, each in enumerate(own) if each & chosen and each.isdisjoint(asked.skip)]

    def _holds_out(self) -> bool:
        build = self.investigation.build
        return build.settings.fix and any(call.held_out for call in build.case.calls)

    def _is_located(self, suspect: Suspect) -> bool:
        pair = self.oracle.pair
        sizes = (sum(pair.file.op(node) not in CARRIERS | VIEWS for node in pair.units[at].own) for at in suspect.nodes)
        return max(sizes) <= _MOST_UNALIGNED

    def _culprit(self, suspect: Suspect) -> Culprit:
        found = describe.culprit_of(suspect, self.names.nodes(suspect.nodes), self.oracle.runner.context.case.calls)
        if self.rate and not found.flaky:
            found = replace(found, flaky=True, failure_rate=self.rate[0] / self.rate[1], first_call=None)
        return replace(found, **self.facts.get(suspect.nodes, {}))


def _why_no_node(runner: Runner, path: Path, folder: Path, failure: Outcome) -> str:
    """A backend may refuse a file for what is around its nodes. Every cut would then fail, or none."""
    empty, rewritten = runner.submit(without_nodes, folder), runner.submit(edited, folder, UNEDITED)
    if empty.result().signature == failure.signature:
        return "the backend refuses it even without them. Check its opsets and its IR version."
    if rewritten.result().status is not Status.MATCH:
        return ""
    again = [runner.submit(shipped, path, PLAIN, None, attempt=at) for at in range(1, TRIES)]
    if all(each.result().signature == failure.signature for each in again):  # otherwise the error comes and goes
        return "the backend takes the same nodes once they have unique names and the unused ones are gone."
    return ""


def _recorded(runner: Runner, failure: Outcome) -> Sequence[Call]:
    """The calls that go wrong the most, a few others, and those in which some axis is shortest or longest."""
    case = runner.context.case
    wrong = [*failure.calls[:1], *[at for at in failure.worst_calls if at in failure.calls][:_WORST_SAMPLES]]
    distinct = {call.values: call for call in reversed(case.calls)}
    invented = [call for call in case.calls if call.varied][:_OTHER_SAMPLES]

    by_axis: dict[tuple[str, int], dict[int, Call]] = defaultdict(dict)  # and then by size
    for call in distinct.values():
        for name, x in case.named(case.arguments(call)).items():
            for dim, size in enumerate(getattr(x, "shape", ())):
                by_axis[name, dim][size] = call
    extreme = [calls[end(calls)] for calls in by_axis.values() if len(calls) > 1 for end in (min, max)]
    chosen = [*(case.calls[at] for at in wrong), case.calls[0], *extreme, *invented]
    return list({call.values: distinct[call.values] for call in chosen}.values())


def _rate(runner: Runner, path: Path, failure: Outcome) -> tuple[int, int] | None:
    """None if a new build is always right, or always wrong alike."""
    call = replace(runner.context.case.calls[failure.calls[0]], fresh=False)

    def repeat(count: int) -> Outcome:
        outcome: Outcome = runner.with_case(calls=(call,) * count).submit(shipped, path, PLAIN, None).result()
        return outcome

    wrong, count = races.count_wrong(repeat, (_FEW_CALLS, *races.RATE_CALLS))
    return (wrong, count) if 0 < wrong < count or repeat(count).varies else None
