"""One hunt from start to finish. However it ends, it gives a report."""

import os
import time
from dataclasses import replace
from typing import Any

from trt_minimize.backends import versions
from trt_minimize.errors import Inconclusive, InputError, Stopped, no_room, summarize
from trt_minimize.frontend.sources import files_named
from trt_minimize.frontend.subject import choose_device, input_paths
from trt_minimize.hunt.case import CaseHunt, functional_oracle
from trt_minimize.hunt.loading import Resources, load_once, loaded
from trt_minimize.hunt.scope import find_scope
from trt_minimize.hunt.sizes import Swept, swept, with_sizes
from trt_minimize.outcome import Observed, Outcome
from trt_minimize.report.merge import NO_VERDICT
from trt_minimize.report.model import Report
from trt_minimize.settings import PLAIN, Settings, stored
from trt_minimize.trial import probes


def hunt_one(model: Any, inputs: Any, settings: Settings, shared: Resources, observed: Observed | None) -> Report:
    """Raises `InputError`. Every other end gives a report, with what was found by then."""
    path, pool = os.fspath(model) if isinstance(model, str | os.PathLike) else None, shared.pool
    report = Report(model=path or type(model).__name__, settings=stored(settings))
    started, builds, ended = time.monotonic(), pool.builds, ""
    shared.guard.protect(files_named(model, input_paths(inputs), settings))
    if settings.save_fix:
        shared.guard.check("--save-fix", settings.save_fix)
    try:
        report.environment = versions(choose_device(settings))
        blank, before = report, Swept()
        if settings.sweep:
            model = load_once(model, inputs, settings, shared)
            before = swept(model, inputs, settings, shared)
        for sizes in before.batches:
            report = blank
            with loaded(model, inputs, replace(settings, sizes=sizes), shared, build=not settings.built) as ready:
                hunt = CaseHunt(ready, shared, observed, started)
                try:
                    hunt.search()
                finally:
                    report = with_sizes(hunt.report(report), ready.prepared, before)
                for fuller in hunt.diagnose(report, path, [str(each) for each in input_paths(inputs)]):
                    report = fuller
            if report.verdict != "pass":
                break
    except (Inconclusive, Stopped) as reason:
        shared.progress.stopped |= isinstance(reason, Stopped)
        is_undecided = isinstance(reason, Stopped) and report.verdict == "inconclusive"
        ended = f"{reason} {NO_VERDICT}" if is_undecided else str(reason)
    except InputError:
        raise
    except Exception as error:  # an instrument that fails takes nothing from the verdict
        if not (ended := no_room(error)) and report.verdict == "inconclusive":
            raise
        ended = ended or f"The hunt could not go on, which is a bug in trt-minimize: {summarize(error, 200)}"
    notes = [ended] if ended and report.verdict != "inconclusive" else []
    if not any(each.nodes for each in report.culprits):
        why = "no node is at fault" if report.culprits else "no culprit was found"
        unsaved = {"pass": "there is no fault to fix", "fail": why}.get(report.verdict, "there is no verdict")
        unsaved = "this fix changes how the model is built, and not its graph" if report.fix else unsaved
        if settings.save_fix:
            notes.append(f"{settings.save_fix} was not written, since {unsaved}.")
        if settings.repro and report.verdict == "fail":
            notes.append(f"No reproducer was written, since {why}.")
    notes, pool.notes = report.notes + notes + pool.notes, []
    seconds, message = round(time.monotonic() - started, 2), ended if report.verdict == "inconclusive" else ""
    stats = replace(report.stats, builds=pool.builds - builds, seconds=seconds, jobs=pool.size)
    return replace(report, finished=not ended, message=message or report.message, notes=notes, stats=stats)


def run_range(model: Any, inputs: Any, settings: Settings, shared: Resources, every_value: bool) -> Outcome:
    """Only lower the nodes in scope as one graph and compare its outputs or, with `every_value`, all its nodes'."""
    with loaded(model, inputs, settings, shared, build=False) as ready:
        if (oracle := functional_oracle(ready)) is None:
            raise Inconclusive(f"The nodes cannot be cut out: {ready.prepared.problem}.")
        names = oracle.names(frozenset(find_scope(oracle.program, ready.prepared.user_nodes, settings).nodes))
        outcome: Outcome = oracle.submit(probes.probe, names, PLAIN, names if every_value else ()).result()
        return outcome
