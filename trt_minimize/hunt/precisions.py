"""Precisions side by side: each is hunted and fixed as any build is, and those that hold are timed together."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from trt_minimize.errors import InputError
from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix.candidate import Candidate, assemble
from trt_minimize.fix.latency import with_latency
from trt_minimize.fix.unchanged import as_it_is
from trt_minimize.fix.weights import weight_size
from trt_minimize.frontend import modelopt, widening
from trt_minimize.frontend.workload import Workload
from trt_minimize.hunt.investigate import investigate
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import PrecisionCandidate, error_of
from trt_minimize.report.wording import describe_error
from trt_minimize.settings import Settings
from trt_minimize.target.builds import Build, OnnxBuild
from trt_minimize.trial import budget
from trt_minimize.trial.timing import Latency, time_builds
from trt_minimize.verdict.decide import decide
from trt_minimize.verdict.evidence import Evidence, Observation, Reason

Start = Callable[[Workload, Settings, Evidence], Investigation]  # it returns once the build has begun
_ONLY_BUILDS: dict[str, Any] = {"save_fix": None, "repro": None, "explain": False, "thorough": False}
_WIDEST_TIE = 1.05
_SWITCH_OFF = 'import modelopt.torch.quantization as mtq\n\nmtq.disable_quantizer(model, "*")'


@dataclass
class _Contender:
    settings: Settings
    formats: list[str]  # of its quantizers
    evidence: Evidence
    investigation: Investigation | None = None
    build: Candidate | None = None  # the one that holds
    latency: Latency | None = None

    @property
    def has_plan(self) -> bool:
        return bool(self.build and self.build.description)

    @cached_property
    def size_bytes(self) -> int | None:
        """Of the weights of its build, once it has finished."""
        return weight_size(self.investigation, self.build) if self.build and self.investigation else None


def fastest(
    workload: Workload, settings: Settings, evidence: Evidence, start: Start
) -> tuple[Investigation, Candidate | None] | None:
    """For --precision auto. `evidence` gets the fastest build that holds or, if none does, the failure of the first."""
    simplest, *rest = _settings_to_try(workload, settings)
    simplest = replace(simplest, explain=settings.explain, thorough=settings.thorough)
    first = _started(workload, simplest, evidence, start)
    others: Iterable[_Contender] = (_started(workload, each, evidence, start) for each in rest)
    if first.investigation and _can_overlap(first.investigation.build, 1 + len(rest)):
        others = list(others)  # or else each starts when the one before it has finished

    contenders = []
    for contender in map(_finished, itertools.chain([first], others)):
        if contender is first and first.evidence.end and first.evidence.end.reason is Reason.REFUSED:
            raise InputError(first.evidence.end.message)
        contenders.append(contender)
        evidence.candidates.append(_row(contender, is_chosen=False))  # for a hunt that is stopped before it chooses

    holding = [each for each in contenders if each.build]
    _time(holding)
    chosen = _choose(holding)
    evidence.adopt(_as_passing(chosen) if chosen else first.evidence)
    evidence.candidates = [_row(each, each is chosen) for each in contenders]
    return (chosen.investigation, chosen.build) if chosen and chosen.investigation else None


def has_half_to_beat(investigation: Investigation) -> bool:
    """Whether its fix is for quantization, in a model that can also be cast."""
    build = investigation.build
    is_loss = any(each.kind == "quantization" for each in decide(investigation.evidence).culprits)
    can_be_cast = not (isinstance(build, OnnxBuild) or build.runner.context.builds_our_graph)
    return (is_loss or build.prepared.quantization == "loss") and can_be_cast


def compare_with_half(investigation: Investigation, fixed: Candidate, start: Start) -> None:
    """Time a quantized fix beside the build without it, and beside the model in plain fp16."""
    build, evidence = investigation.build, investigation.evidence
    plain = replace(build.settings, precision="fp16", built=None, fix=False, verdict_only=True, **_ONLY_BUILDS)
    half = _finished(_started(Workload.of(build.case, investigation.target.files), plain, evidence, start))
    formats = ["quantized"] if investigation.target.shipped else modelopt.formats_of(build.case.load_module())
    own = _Contender(build.settings, formats, evidence, investigation, fixed)
    holding = [each for each in (own, half) if each.build]
    (unfixed,) = _time(holding, investigation)
    evidence.fixes.append(with_latency(evidence.fixes[-1], own.latency, unfixed))
    chosen = _choose(holding)
    evidence.candidates = [_row(each, each is chosen) for each in (own, half)]


def _settings_to_try(workload: Workload, asked: Settings) -> Iterator[Settings]:
    """The simplest first. A model that is given in half precision has no fp32 to ship."""
    is_quantized = bool(modelopt.formats_of(workload.model))
    is_half = widening.main_dtype(widening.weights_of(workload.model)) in widening.HALVES
    base = replace(
        asked,
        precision=None,
        fix=True,
        plans_only=True,
        reference="float" if is_quantized or is_half else None,
        **_ONLY_BUILDS,
    )
    for precision in (None, "fp16", "bf16")[is_half:]:
        yield replace(base, precision=precision, unquantized=is_quantized)
    for precision in (None, "fp16")[is_half:] if is_quantized else ():
        yield replace(base, precision=precision)


def _can_overlap(build: Build, count: int) -> bool:
    """Whether so many such builds can be made at once. A builder that times its kernels needs the device to itself."""
    return not build.traits.times_kernels and budget.fits_at_once(build.runner.pool, build.runner.context, count)


def _started(workload: Workload, settings: Settings, outer: Evidence, start: Start) -> _Contender:
    if settings.unquantized:
        workload = workload.without_quantizers(torch.device(settings.device or "cpu"))
    contender = _Contender(settings, modelopt.formats_of(workload.model), Evidence.of(workload.model, settings))
    contender.evidence.setup.environment = dict(outer.setup.environment)
    with contender.evidence.keeping_errors():
        contender.investigation = start(workload, settings, contender.evidence)
    return contender


def _finished(contender: _Contender) -> _Contender:
    """With the build that holds, if there is one: as it is, or under a plan."""
    if (investigation := contender.investigation) is None:
        return contender
    with contender.evidence.keeping_errors():
        build = investigate(investigation)
        decision = decide(contender.evidence)
        if build is None and decision.verdict == "pass" and decision.outcome:
            build = as_it_is(investigation, decision.outcome)
        if build and build.outcome.holds:
            contender.build = build
    return contender


def _time(holding: Sequence[_Contender], unfixed: Investigation | None = None) -> list[Latency | None]:
    """Gives each contender its latency. Returns that of the `unfixed` build."""
    timed = [(each, each.build.timed) for each in holding if each.build and each.build.timed]
    builds = [*(build for _, build in timed), *([unfixed.target.timed] if unfixed else [])]
    latencies = time_builds(builds, settles_ties=True) if builds else []
    for (contender, _), latency in zip(timed, latencies, strict=False):
        contender.latency = latency
    return latencies[len(timed) :]


def _choose(holding: Sequence[_Contender]) -> _Contender | None:
    """The simplest of those that are as fast as the fastest."""
    best = min((each.latency for each in holding if each.latency), key=lambda each: each.ms, default=None)
    tied = [each for each in holding if best is None or (each.latency and _is_tie(each.latency, best))]
    return min(tied, key=lambda each: (each.has_plan, bool(each.formats)), default=None)


def _is_tie(latency: Latency, best: Latency) -> bool:
    """Noise that more rounds did not settle is no reason to take a build that was much slower."""
    return latency.is_as_fast_as(best) and latency.ms <= best.ms * _WIDEST_TIE


def _as_passing(chosen: _Contender) -> Evidence:
    """Its build with the plan was observed on every sample, so that is what the report speaks of."""
    assert chosen.build and chosen.investigation
    settings, build = chosen.settings, chosen.build
    recipe = f"{_SWITCH_OFF}\n{build.recipe}" if build.recipe and settings.unquantized else build.recipe
    description = ", and ".join(filter(None, [f"use {' with '.join(_uniform(chosen))}", build.description]))
    fix = assemble(replace(build, description=description, recipe=recipe), chosen.investigation, verified=True)
    fix = replace(fix, changes=replace(fix.changes, precision=settings.precision, unquantized=settings.unquantized))
    return Evidence(
        chosen.evidence.setup,
        [Observation(build.outcome)],
        fixes=[with_latency(fix, chosen.latency)],
        notes=chosen.investigation.build.prepared.notes,
        is_explained=True,
    )


def _uniform(contender: _Contender) -> list[str]:
    return [*contender.formats, contender.settings.precision or "fp32"]


def _row(contender: _Contender, is_chosen: bool) -> PrecisionCandidate:
    build, latency, decision = contender.build, contender.latency, decide(contender.evidence)
    outcome = build.outcome if build else decision.outcome
    keeps_fp32 = build and (build.changes.fp32_nodes or build.changes.fp32_modules or build.changes.onnx_restored)
    return PrecisionCandidate(
        precisions=list(dict.fromkeys([*_uniform(contender), *(["fp32"] if keeps_fp32 else [])])),
        plan=build.description if build else "",
        holds=build is not None,
        chosen=is_chosen,
        reason="" if build else _why_not(contender.evidence, outcome),
        error_searched=error_of(outcome.searched) if outcome else None,
        error_held_out=error_of(outcome.held_out) if outcome else None,
        latency_ms=latency.ms if latency else None,
        latency_spread_ms=latency.spread_ms if latency else None,
        size_bytes=contender.size_bytes,
    )


def _why_not(evidence: Evidence, outcome: Outcome | None) -> str:
    decision = decide(evidence)
    if decision.verdict == "inconclusive" or outcome is None:
        return decision.message
    if outcome.status.broke:
        return f"It cannot be built or run: {outcome.message}"
    if decision.verdict == "pass" or (evidence.fixes and evidence.fixes[-1].verified):
        return "It misses on the samples that were held out."
    no_plan = ", and no plan was found that holds" if evidence.setup.settings.get("fix") else ""
    return f"It misses ({describe_error(error_of(outcome.gap))}){no_plan}."
