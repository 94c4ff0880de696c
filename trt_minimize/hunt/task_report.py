"""What a hunt on a task has learned, and that as a report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trt_minimize.diagnose.fix import apply_code
from trt_minimize.hunt.steps import culprit_of_file
from trt_minimize.hunt.verdict import concluded_task
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.merge import NO_VERDICT
from trt_minimize.report.model import Changes, Culprit, Error, Fix, Report, error_of
from trt_minimize.report.wording import modules_in_words, plural, short_op
from trt_minimize.search.findings import without_search
from trt_minimize.search.modules import GROSS, Plan
from trt_minimize.settings import Settings
from trt_minimize.task.census import Called
from trt_minimize.task.evaluation import Scores, outcome_of
from trt_minimize.task.planning import Planner

_MOST_RANKED = 8
_OVERFLOW = "With one such module alone in the narrow dtype, the model's outputs are grossly wrong in PyTorch too."
_NO_PLAN = "No set of modules short of the whole model met the limit."
_ONE_SAMPLE = "Hunt the model on one sample, without --task, to try options and decompositions."
_NO_NODE = (
    "The task is right in PyTorch, and holding the nodes that are wrong by themselves did not mend it. The backend's "
    "rounding may be adding up over the calls. Say how much error the task can bear with --metric."
)


@dataclass
class Known:
    report: Report  # with what does not depend on the search
    settings: Settings
    called: Mapping[str, Called] = field(default_factory=dict)
    searched: Sequence[int] = ()
    held_out: Sequence[int] = ()
    unfixed: Scores | None = None
    planner: Planner | None = None
    plan: Plan = ()
    graphs: Report | None = None
    blamed: list[Culprit] = field(default_factory=list)  # of those in `graphs`
    changes: Changes = field(default_factory=Changes)
    fixed: Scores | None = None  # of a build with `changes`
    tries: int = 0  # of fixes on the held-out samples
    saved: str | None = None
    excluded: list[str] = field(default_factory=list)  # the plan for AutoCast
    is_stale: bool = False  # the built file fails, and a fresh build is right
    ended: str = ""  # why the hunt did not finish

    def holds(self, scores: Scores | None) -> bool:
        """On the samples of the search, and by themselves on those that were held out."""
        groups = filter(None, (self.searched, self.held_out))
        return scores is not None and all(outcome_of(scores, each).status is Status.MATCH for each in groups)


def written(known: Known) -> Report:
    report = replace(known.report, finished=not known.ended, calls=list(known.report.samples))
    if known.unfixed is None:
        return replace(report, message=f"{known.ended} {NO_VERDICT}")
    observed = without_search(outcome_of(known.unfixed, range(len(report.samples))))
    is_mended = observed.status.failed and (known.is_stale or known.holds(known.fixed))
    report = concluded_task(report, observed, is_mended)
    report.parts = known.changes.parts
    report.notes = [*_sequences(known), *report.notes, *filter(None, [known.ended])]
    if not observed.status.failed:
        report.calls_compared = len(report.samples)
        return report
    if known.is_stale:
        return replace(report, culprits=[culprit_of_file(known.settings, observed)], fresh_build="right")
    planner, graphs = known.planner, known.graphs
    if planner:
        report.ranking = planner.ranking()
        ranked = [replace(_culprit(planner, [path]), stage=None) for path in report.ranking[:_MOST_RANKED]]
        report.culprits, report.suspects = (_culprits(planner, known.plan), []) if is_mended else ([], ranked)
        if not (known.plan or known.ended):
            report.notes.append(_NO_PLAN)
    if graphs:
        others = [each for each in graphs.culprits + graphs.latent if each not in known.blamed]
        report.culprits += (replace(each, samples=[], first_call=None) for each in known.blamed)
        (report.latent if is_mended else report.suspects).extend(replace(each, samples=[]) for each in others)
        report.coverage, report.graph = graphs.coverage, graphs.graph
        if not (is_mended or known.ended):
            report.notes.append(graphs.message if graphs.verdict == "inconclusive" else _NO_NODE)
    if known.settings.fix or (known.ended and planner):
        report.fix = _fix(known, report, is_mended)
    return report


def _sequences(known: Known) -> list[str]:
    scores = {} if isinstance(known.unfixed, Outcome) else known.unfixed or {}
    if not (changed := [index for index in sorted(scores) if scores[index].changed]):
        return []
    first, parting = known.report.samples[changed[0]], scores[changed[0]].parting
    count, total = (sum(getattr(each, key) for each in scores.values()) for key in ("changed", "sequences"))
    share = f"{count} of {plural(total, 'sequence')} changed. " if known.settings.metrics else ""
    return [f"{share}The first sequence that changed is in {first}, and {parting}."]


def _culprits(planner: Planner, plan: Plan) -> list[Culprit]:
    """A module that is wrong by itself is a culprit, and so is each quantized one. The others are one together."""
    alone = [path for path in plan if planner.narrowing.kind(planner.errors[path] >= GROSS) != "drift"]
    together = [path for path in plan if path not in alone]
    return [_culprit(planner, paths) for paths in (*([path] for path in alone), together) if paths]


def _culprit(planner: Planner, paths: list[str]) -> Culprit:
    error = sum(planner.errors[path] ** 2 for path in paths) ** 0.5
    kind = planner.narrowing.kind(len(paths) == 1 and error >= GROSS)
    nodes, shown = [planner.evaluator.called[path].node for path in paths], error if error < 1 else None
    culprit = Culprit(kind, nodes, Error("relative_l2", shown, relative_l2=shown))
    return replace(culprit, stage="precision", explanation=_OVERFLOW) if kind == "wrong_value" else culprit


def _fix(known: Known, report: Report, is_mended: bool) -> Fix:
    planner, plan, changes = known.planner, known.plan, known.changes
    if planner and not plan and (plan := planner.best() or ()):
        changes = planner.changes(plan)
    words = [planner.narrowing.words(modules_in_words(list(plan)))] if planner and plan else []
    if sites := changes.pytorch_sites:
        if known.settings.compiler.exports:
            return Fix(False, f"an ONNX graph cannot leave {_site(*sites[0])} to PyTorch. {_ONE_SAMPLE}", Changes())
        words.append(sites_in_words(sites))
    if not words:
        return Fix(False, "the search did not get that far." if known.ended else "no change met the limit.", Changes())

    def error_on(indices: Sequence[int]) -> Error | None:
        if known.fixed is not None and changes is known.changes:
            return error_of(outcome_of(known.fixed, indices).gap) if indices else None
        tried = planner.tried.get(plan) if planner and indices is known.searched else None
        return error_of(tried.gap) if tried else None

    recipe = planner.narrowing.code(changes) if planner and not sites else ""
    return Fix(
        verified=is_mended,
        description=", and ".join(words),
        changes=changes,
        code=apply_code(report.settings, changes, "", "model", "None") if is_mended else "",
        recipe=recipe and recipe + how_to_compile(known.settings, known.changes),
        error_before=report.error,
        error_after=error_on(known.searched),
        error_held_out=error_on(known.held_out),
        samples_searched=len(known.searched),
        samples_held_out=len(known.held_out),
        held_out_tries=known.tries if known.held_out else 0,
        precise_share=planner.share(plan) if planner else None,
        saved=known.saved,
        nodes_to_exclude=known.excluded,
    )


def sites_of(culprits: Iterable[Culprit]) -> list[list[str]]:
    """Their nodes, as `Changes.pytorch_sites` has them."""
    return sorted(map(list, {(node.module, node.op, node.source or "") for each in culprits for node in each.nodes}))


def sites_in_words(sites: Iterable[Sequence[str]]) -> str:
    return f"keep {', '.join(dict.fromkeys(_site(*each) for each in sites))} in PyTorch"


def _site(_module: str, op: str, source: str) -> str:
    return f"{short_op(op)} at {source}" if source else short_op(op)


def how_to_compile(settings: Settings, changes: Changes) -> str:
    if settings.compiler.exports or not (settings.compiler.compiles and settings.compiler.form):
        return ""
    options = {**settings.under_compile().options, **changes.options}
    arguments = f"backend={settings.backend!r}" + (f", options={options!r}" if options else "")
    lines = [f"import {settings.compiler.library}"] if settings.compiler.library else []
    if changes.parts == [""]:
        lines.append(f"model.forward = torch.compile(model.forward, {arguments})")
    else:
        lines.append(f"for part in map(model.get_submodule, {changes.parts!r}):")
        lines.append(f"    part.forward = torch.compile(part.forward, {arguments})")
    return "".join(f"\n{line}" for line in lines)
