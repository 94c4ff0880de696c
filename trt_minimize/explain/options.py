"""A compile option as the cause of a failure."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from trt_minimize.explain.investigation import Cause, Investigation, Next, Workaround
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes, culprit_at
from trt_minimize.report.wording import short_op
from trt_minimize.search.findings import standing
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.target.builds import ExportBuild
from trt_minimize.trial import direct
from trt_minimize.trial.options import Defaults, needed_options


def behind_build_errors(investigation: Investigation) -> Next:
    """Nodes that break the build are innocent if the backend builds the same nodes with its default options."""
    build = investigation.exported
    if not (investigation.may_blame_more_than_nodes and investigation.searches and build.traits.defaults):
        return Next.GO_ON
    if any(name in build.traits.detours for name, _ in build.traits.defaults):
        return Next.GO_ON
    oracle, evidence = investigation.searches[-1].oracle, investigation.searches[-1].search.evidence
    broken = [each for each in standing(evidence) if each.outcome.status.broke]
    by_op = {short_op(evidence.topology.families[min(each.nodes)]): each for each in broken}
    if not (by_op and build.whole.result().status.broke):
        return Next.GO_ON
    plain = [oracle.probe(each.witness, variant=Variant(build.traits.defaults)) for each in by_op.values()]
    if not all(each.result().status is Status.MATCH and not each.result().left for each in plain):
        return Next.GO_ON
    return _blame(investigation, [op for op in by_op if op])


def behind_the_rest(investigation: Investigation) -> Next:
    """For a failure that nothing else has explained."""
    is_explained = investigation.causes or any(each.findings.culprits for each in investigation.searched())
    return _blame(investigation, []) if investigation.may_blame_more_than_nodes and not is_explained else Next.GO_ON


def with_options(build: ExportBuild, description: str, options: Defaults) -> Workaround:
    traits = build.traits
    recipe = traits.call(traits.environment["compile_options"] | dict(options)) if traits.call else ""
    return Workaround(
        description, Changes(options=dict(options)), build.runner.submit(direct.whole, Variant(options)), recipe
    )


def _blame(investigation: Investigation, ops: Sequence[str]) -> Next:
    """`ops` are those whose nodes break the build by themselves."""
    build = investigation.exported
    failure = build.whole.result()
    if not failure.status.failed or failure.rate or failure.status is Status.TIMEOUT:
        return Next.GO_ON

    def rebuild(variant: Variant) -> Future[Outcome]:
        return build.runner.submit(direct.whole, variant)

    if not (needed := needed_options(build.traits.defaults, rebuild, failure)):
        return Next.GO_ON
    if build.runner.submit(direct.whole, PLAIN, attempt=1).result().signature != failure.signature:
        return Next.GO_ON

    given = build.settings.options | build.traits.environment.get("compile_options", {})
    names = " and ".join(f"{name}={given[name]!r}" for name, _ in needed)
    said = f"It fails with {names}, and matches with the default options."
    if len(ops) > 2:
        said += f" Nodes of {len(ops)} ops then fail by themselves, such as {' and '.join(ops[:2])}."
    elif ops:
        said += f" Nodes of {' and '.join(ops)} then fail by themselves."
    culprit = replace(culprit_at("option", said, failure), needs_options=[name for name, _ in needed])
    resets = needed if rebuild(Variant(needed)).result().status is Status.MATCH else build.traits.defaults
    words = "compile with " + " and ".join(f"{name}={value!r}" for name, value in resets)
    investigation.causes.append(Cause(culprit, explains_all=True, workaround=with_options(build, words, resets)))
    return Next.STOP
