"""For a shipped file or a script's own build: whether a fresh build fails in the same way."""

from dataclasses import replace
from pathlib import Path

from trt_minimize.explain.investigation import Cause, Investigation, Next
from trt_minimize.frontend.formats import Built, recognise_built
from trt_minimize.graph.onnx.file import OnnxFile, changed_weight
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Culprit, culprit_at
from trt_minimize.search.findings import without_search
from trt_minimize.target.builds import CompileBuild
from trt_minimize.trial.context import Context
from trt_minimize.trial.same_failure import file_fails_alike
from trt_minimize.verdict.evidence import Finding

_MADE_OTHERWISE = "So the file was made from another model or with other settings, or was changed afterwards."
_QUANTIZED = (
    "The file is quantized and the model is not, so quantization loses too much. Calibrate it on data like this, or "
    "leave its sensitive layers in float."
)
_UNLIKE_FILE = "A fresh build fails too, but not as the built file does. So the file may have a fault of its own."
_ONLY_IN_SCRIPT = (
    "A fresh build of this graph is right on the calls that were kept, so no node is blamed. The fault may need the "
    "calls before it, which a larger --max-calls keeps."
)
_UNLIKE_SCRIPT = "A fresh build of this graph fails in another way, so it cannot show which node is at fault."


def compare(investigation: Investigation) -> Next:
    """If the fresh build is right, what sets the user's apart from it is the culprit."""
    evidence, shipped = investigation.evidence, investigation.target.shipped
    if investigation.is_fresh or evidence.observed is None:
        return Next.GO_ON
    observed = evidence.observed.outcome
    if observed.status.right:  # a script's graph is searched for latent faults, and any whose match is in doubt
        return Next.STOP if shipped and without_search(observed).status.right else Next.GO_ON
    if not without_search(observed).status.failed:
        return Next.STOP

    investigation.step("building the graph afresh")
    fresh = investigation.build.whole.result()
    if fresh.status is Status.UNKNOWN:
        evidence.notes.append(f"A fresh build gave no result: {fresh.message}")
        return Next.STOP
    if fresh.status.right:
        evidence.setup.fresh_build = "right"
        if culprit := _wrong_file(investigation, observed, shipped) if shipped else evidence.script_step:
            investigation.causes.append(Cause(culprit, explains_all=True))
        else:
            evidence.notes.append(_ONLY_IN_SCRIPT)
        return Next.STOP
    if fresh.status.broke != observed.status.broke:
        evidence.setup.fresh_build = "different"
        evidence.notes.append(_UNLIKE_FILE if shipped else _UNLIKE_SCRIPT)
        return Next.STOP

    evidence.setup.fresh_build = "same"
    if shipped and observed.status is Status.MISMATCH and not _gives_the_same(investigation, observed):
        evidence.findings.append(Finding(leaves_doubt=True, notes=[_UNLIKE_FILE]))
    return Next.GO_ON


def _gives_the_same(investigation: Investigation, observed: Outcome) -> bool:
    if isinstance(build := investigation.build, CompileBuild):
        return False
    return build.runner.submit(file_fails_alike, observed.calls, lowers=()).result() is True


def _wrong_file(investigation: Investigation, observed: Outcome, path: Path) -> Culprit:
    build = investigation.build
    said = f"A fresh build with {build.settings.backend} is right on the same inputs."
    difference = build.runner.submit(_difference, path, lowers=()).result() if build.settings.compiler.exports else ""
    said += f" {difference if difference and isinstance(difference, str) else _MADE_OTHERWISE}"
    return replace(culprit_at("built_file", said, observed), source=str(path))


def _difference(context: Context, path: Path) -> str:
    """What sets an ONNX file apart from the model, as far as the file itself shows."""
    if recognise_built(path) is not Built.ONNX:
        return ""
    if OnnxFile.read(path).is_quantized and not context.case.is_quantized_onnx:
        return _QUANTIZED
    module = context.case.load_reference()
    if name := changed_weight(path, module):
        return f"The file is stale or was changed: its weight {name} is not the model's. Export it again."
    return ""
