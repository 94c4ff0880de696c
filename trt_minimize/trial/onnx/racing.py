"""The oracle of an ONNX file that is wrong in only some calls."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from trt_minimize.executor.pool import Lazy
from trt_minimize.graph.onnx.assemble import UNEDITED, Edits
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.problem import NodeSet, Ranking
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.onnx import whole
from trt_minimize.trial.onnx.oracle import OnnxOracle
from trt_minimize.trial.onnx.probes import without_rate
from trt_minimize.trial.runner import Runner

_CALLS_FOR_A_FIX = 200


class RacingOnnxOracle(OnnxOracle):
    """Its trials make enough calls to show the race, so none is built twice.

    Rounding is the same in each call, so it explains nothing. Nor does a fusion that is cut off from the kernels
    with which it races.
    """

    def __init__(self, runner: Runner, folder: Path, failure: Outcome, rate: tuple[int, int], more: int) -> None:
        """Each trial repeats the first call that went wrong up to so many `more` times."""
        calls = runner.context.case.calls
        extra = replace(calls[failure.calls[0]], fresh=False, is_extra=True)
        observed = Future[Outcome]()
        observed.set_result(without_rate(failure))
        super().__init__(runner.with_case(calls=(*calls, *[extra] * more)), folder, observed)
        self.for_fixes = runner.with_case(calls=(*calls, *[extra] * max(more, _CALLS_FOR_A_FIX - len(calls))))
        self._rate, self._topology = rate, self.topology()

    def whole(self, attempt: int = 0) -> Future[Outcome]:
        return super().whole(0)

    def probe(
        self, nodes: NodeSet, attempt: int = 0, edits: Edits = UNEDITED, variant: Variant = PLAIN
    ) -> Future[Outcome]:
        return super().probe(nodes, 0, edits, variant)

    def verify(self, fallback: NodeSet, attempt: int = 0) -> Future[Outcome]:
        """Taking nodes out changes how the rest shares memory, which can start races that the file does not have.

        So it is enough if the file matches with a barrier in each part of `fallback`. A failure has the race's rate,
        so that no search takes it for rounding that adds up.
        """
        builds = [super().verify(fallback)]
        barriers = [self._barrier_in(part) for part in self._parts(fallback)]
        if barriers and all(barriers):
            builds.insert(0, self.for_fixes.submit(whole.edited, self.folder, Edits(barriers=frozenset(barriers))))

        def first_match() -> Outcome:
            outcomes = (each.result() for each in builds)
            outcome = next((each for each in outcomes if each.status is Status.MATCH), None) or builds[-1].result()
            return replace(outcome, rate=self._rate) if outcome.status is Status.MISMATCH else outcome

        return Lazy(first_match)

    def rank(self, errors: Mapping[int, float], failure: Outcome) -> Ranking | None:
        return None

    def wrong_fusions(self) -> Sequence[NodeSet]:
        return ()

    def only_rounds(self, producers: NodeSet, consumer: int) -> bool:
        return False

    def _barrier_in(self, part: NodeSet) -> str:
        """Its last inner value, if the part is wrong by itself, and right with a barrier there."""
        last = self.pair.inner_edges(part)[-1:]
        if not (last and self.probe(part).result().status.failed):
            return ""
        return last[0] if self.probe(part, edits=Edits(barriers=frozenset(last))).result().status.right else ""

    def _parts(self, nodes: NodeSet) -> Iterator[NodeSet]:
        """Those that no edge joins."""
        while nodes:
            part = frozenset([min(nodes)])
            while more := self._topology.neighbours(part) & nodes:
                part |= more
            yield part
            nodes -= part
