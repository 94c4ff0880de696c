"""The fix of a cause that lies in no node: the option or setting with which the user's own build is right."""

from trt_minimize.explain.investigation import Workaround
from trt_minimize.fix.candidate import Candidate, Candidates


def candidates(workaround: Workaround) -> Candidates:
    outcome = workaround.outcome.result()
    yield Candidate(workaround.changes, workaround.description, outcome, recipe=workaround.recipe, is_applied=False)
    return f"the model still does not match if you {workaround.description}."
