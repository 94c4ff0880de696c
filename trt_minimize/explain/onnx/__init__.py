"""The explainers that search the graph of an ONNX file. The other modules here need the extra `onnx`."""

import importlib.util
import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from trt_minimize.explain.investigation import Cause, Investigation, Next
from trt_minimize.explain.races import may_race
from trt_minimize.frontend.formats import is_onnx
from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.findings import without_search
from trt_minimize.target.builds import OnnxBuild
from trt_minimize.trial.shipped import shipped, write_export

if TYPE_CHECKING:
    from trt_minimize.explain.onnx.search import FileSearch


def search_shipped(investigation: Investigation) -> Next:
    """If its nodes do not explain the failure, a fresh build may."""
    path, settings = investigation.target.shipped, investigation.build.settings
    if not (path and is_onnx(path) and settings.strategy == "auto" and settings.level == "aten"):
        return Next.GO_ON
    return _as_evidence(investigation, path, str(path), investigation.build.runner.submit(shipped, path))


def search_model(investigation: Investigation) -> Next:
    build = investigation.build
    assert isinstance(build, OnnxBuild)
    investigation.wait_for_verdict()
    _as_evidence(investigation, build.path, build.name, build.whole)
    return Next.STOP


def search_racing_export(investigation: Investigation) -> Next:
    """A race lies in the engine's fusions, which an export of each cut would change."""
    build = investigation.exported
    if not (build.settings.compiler.exports and investigation.may_blame_more_than_nodes):
        return Next.GO_ON
    investigation.wait_for_verdict()
    if not (may_race(build.whole.result(), build.case.calls) and (path := _exported(investigation))):
        return Next.GO_ON
    _as_evidence(investigation, path, "the exported file", build.whole)
    if investigation.onnx and investigation.onnx.culprits:
        return Next.STOP
    investigation.onnx = None
    return Next.GO_ON


def search_export(investigation: Investigation) -> "FileSearch | None":
    """For a fix: the search of the model's own export, whose findings are not reported."""
    if not (path := _exported(investigation)):
        return None
    search = _begin(investigation, path, "the exported file", investigation.build.runner.submit(shipped, path))
    return None if isinstance(search, Cause) else search


def _as_evidence(investigation: Investigation, path: Path, name: str, built: Future[Outcome]) -> Next:
    observed = investigation.evidence.observed
    assert observed
    is_in_doubt = observed.outcome.status is Status.MATCH and without_search(observed.outcome) is not observed.outcome
    if not (observed.outcome.status.failed or is_in_doubt):
        return Next.GO_ON
    search = _begin(investigation, path, name, built)
    if isinstance(search, Cause):
        investigation.causes.append(search)
        return Next.STOP
    investigation.onnx = search
    if search and search.run():
        return Next.STOP
    investigation.onnx = None
    return Next.GO_ON


def _begin(investigation: Investigation, path: Path, name: str, built: Future[Outcome]) -> "FileSearch | Cause | None":
    if not importlib.util.find_spec("onnxruntime"):
        return None
    from trt_minimize.explain.onnx.search import FileSearch

    return FileSearch.begin(investigation, path, name, built)


def _exported(investigation: Investigation) -> Path | None:
    build = investigation.build
    path = Path(tempfile.mkdtemp(dir=build.case.folder), "model.onnx")
    return path if build.runner.submit(write_export, path).result() is None else None
