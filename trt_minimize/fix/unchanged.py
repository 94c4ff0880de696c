"""A build that needs no change, as a candidate beside those that do."""

from dataclasses import replace

from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix.candidate import Candidate
from trt_minimize.fix.parts import candidate_of
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Changes
from trt_minimize.target.builds import CompileBuild, OnnxBuild


def as_it_is(investigation: Investigation, outcome: Outcome) -> Candidate:
    build = investigation.build
    if isinstance(build, CompileBuild):
        return replace(
            candidate_of(investigation, None, build.unchanged, outcome), is_tuned=True, tries=1, timed=build.timed
        )
    if isinstance(build, OnnxBuild):
        return Candidate(Changes(), "", outcome, is_applied=False, is_tuned=True, timed=build.timed)
    cast = build.case.saved.cast
    recipe = f"model = model.to({cast})  # and its float inputs" if cast else ""
    recipe = recipe if build.settings.precision else "# Build the model in fp32, as it is."
    return Candidate(Changes(), "", outcome, recipe, is_tuned=True, timed=build.timed)
