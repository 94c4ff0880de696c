"""One fix for all the graphs of a model that cannot be exported, verified on the whole model."""

from typing import Any

from trt_minimize.diagnose.fix import apply_code, options_in_words
from trt_minimize.hunt.task_report import how_to_compile, sites_in_words, sites_of
from trt_minimize.hunt.whole import ALL_PARTS, WholeModel, changed
from trt_minimize.report.model import Changes, Fix, Report, Suite, error_of
from trt_minimize.report.wording import describe_error
from trt_minimize.settings import stored

_BY_GRAPH = "build each graph from an export of it, which has fixed integers and takes its inputs on one device"


def fix_whole(whole: WholeModel, graphs: Suite, report: Report) -> Fix:
    """The first of the changes that the graphs suggest with which the model matches. All are built side by side."""
    if (ready := whole.ready) is None:
        return Fix(False, f"none can be tested on the whole model. {whole.why_not}", Changes())
    ladder = _ladder(graphs)
    answers = [ready.runner.submit(changed, changes) for changes in ladder]
    for changes, answer in zip(ladder, answers, strict=True):
        if (outcome := answer.result()).status.right:
            is_plain = not (changes.pytorch_sites or changes.functional)
            return Fix(
                verified=True,
                description=_describe(changes),
                changes=changes,
                code=apply_code(stored(whole.settings), changes, "", "model", "None"),
                recipe=how_to_compile(whole.settings, changes).strip() if is_plain else "",
                error_before=report.error,
                error_after=error_of(outcome.gap),
                samples_searched=len(report.samples),
            )
    why = outcome.message or describe_error(error_of(outcome.gap))
    return Fix(False, f"the whole model did not match with any change tried. The last gave: {why}", Changes())


def _ladder(graphs: Suite) -> list[Changes]:
    """Compile options, if they mend each graph that fails. Then our own build of each, with its culprits in PyTorch."""
    failing = [each.report for each in graphs.hunts if each.report and each.report.verdict == "fail"]
    mended = [each for each in failing if each.fix and each.fix.verified and _is_of_options(each.fix.changes)]

    def options_of(reports: list[Report]) -> dict[str, Any]:
        return {name: value for each in reports if each.fix for name, value in each.fix.changes.options.items()}

    sites = sites_of(culprit for each in failing for culprit in each.culprits + each.latent)
    needed = options_of([each for each in mended if any(c.stage in ("option", "runtime") for c in each.culprits)])
    last = Changes(needed, functional=not sites, parts=ALL_PARTS, pytorch_sites=sites)
    return [Changes(options_of(mended), parts=ALL_PARTS), last] if mended and mended == failing else [last]


def _is_of_options(changes: Changes) -> bool:
    return bool(changes.options) and changes == Changes(changes.options, following_casts=changes.following_casts)


def _describe(changes: Changes) -> str:
    words = options_in_words(changes.options)
    if changes.pytorch_sites or changes.functional:
        words.append(sites_in_words(changes.pytorch_sites) if changes.pytorch_sites else _BY_GRAPH)
    return ", and ".join(words)
