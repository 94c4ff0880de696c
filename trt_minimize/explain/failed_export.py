"""A model that has no graph to search, because its export raises: the line at which it does."""

from dataclasses import replace

from trt_minimize.explain.investigation import Cause, Investigation, Next
from trt_minimize.report.model import culprit_at

_ADVICE = (
    "The exporter raises at this line. Usually a size or a branch here depends on the values in a tensor. "
    "Compute it from shapes and Python numbers, or use torch.cond."
)


def name_the_line(investigation: Investigation) -> Next:
    build = investigation.compiled
    if not build.settings.compiler.exports or build.case.task or investigation.target.shipped:
        return Next.GO_ON
    failure = build.whole.result()
    if (line := failure.raised_at) is None:
        return Next.GO_ON
    culprit = replace(culprit_at("export", _ADVICE, failure), source=line.place, code=line.code)
    investigation.causes.append(Cause(culprit, explains_all=True))
    return Next.STOP
