"""Running a pass while the user's build is still being made, so that workers do not stand idle until the verdict."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from typing import Any

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.log import Asker, Kind, SearchLog, T
from trt_minimize.search.problem import NONE, NodeSet


class _Overtaken(Exception):
    """The verdict has come."""


@contextmanager
def speculating(asker: Asker, whole: Future[Outcome]) -> Iterator[Asker]:
    """An asker whose evidence is thrown away, so that timing changes no answer. Its builds are there for the real pass.

    The block ends when the verdict comes, unless that is a steady mismatch and the pass has seen some nodes fail.
    """
    with suppress(_Overtaken):
        yield _Speculator(asker, whole)


class _Speculator(Asker):
    def __init__(self, asker: Asker, whole: Future[Outcome]) -> None:
        super().__init__(asker.oracle, SearchLog(asker.topology))
        self._whole, self.started = whole, asker.started

    def start(self, kind: Kind, nodes: NodeSet = NONE, tries: int = 1) -> list[Future[Outcome]]:
        self._check()
        return super().start(kind, nodes, tries)

    def wait(self, answer: Future[T]) -> T:
        self._check()
        wait(list[Future[Any]]([answer, self._whole]), return_when=FIRST_COMPLETED)
        self._check()
        return answer.result()

    def _check(self) -> None:
        if self._whole.running():
            return
        verdict = self._whole.result() if self.evidence.region else None
        if not (verdict and verdict.status is Status.MISMATCH and not verdict.rate):
            raise _Overtaken
