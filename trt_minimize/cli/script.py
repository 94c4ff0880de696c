"""`trt-minimize run`: run a script as `python` would, judge its builds, and hunt in those that go wrong."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from trt_minimize.cli.outputs import Outputs
from trt_minimize.cli.session import Session, open_session
from trt_minimize.config.flags import GROUPS, PATH, command, settings_from
from trt_minimize.errors import InputError, Stopped
from trt_minimize.frontend.imports import absolute
from trt_minimize.hunt.script import ScriptHunts
from trt_minimize.observe.graphs import CapturedGraphs
from trt_minimize.observe.journal import Journal
from trt_minimize.observe.process import ScriptProcess
from trt_minimize.report.model import Suite
from trt_minimize.scratch import Scratch
from trt_minimize.settings import FASTEST, MAX_CALLS, MAX_MIB
from trt_minimize.verdict.evidence import Evidence

_NOTHING = (
    "The script compiled nothing. It must reach torch.compile, Torch-TensorRT, AOTInductor or torch.onnx.export, and a "
    "function that torch.compile returns must be called."
)


@command(*GROUPS, no_args_is_help=True, interspersed=False)
@click.argument("script", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT [ITS ARGUMENTS]...")
@click.option("--scan", is_flag=True, help="Search the graphs that match too, for latent faults.")
@click.option("--save", type=PATH, metavar="DIR", help="Keep the graphs, with a suite.toml that hunts them again.")
@click.option(
    "--max-calls",
    type=click.IntRange(1),
    default=MAX_CALLS,
    metavar="N",
    help=f"Keep this many first calls of each graph, and as many that fail (default {MAX_CALLS}).",
)
@click.option(
    "--max-mib",
    type=click.IntRange(1),
    default=MAX_MIB,
    metavar="N",
    help=f"MiB of inputs to keep in all (default {MAX_MIB}).",
)
def run_script(script: tuple[str, ...], **flags: Any) -> int:
    """Run SCRIPT, or -m MODULE, as python would, and compare every call of what it compiles with PyTorch.

    A graph that goes wrong is then hunted. --backend, --precision and --option override the script's own choices.
    """
    if script == ("-m",) or (script[0] != "-m" and not Path(script[0]).is_file()):
        raise InputError(f"there is no script {script[0]}.\nGive the flags first, then SCRIPT.py or -m MODULE.")
    with Scratch() as scratch:
        journal = journal_from(flags, Path((save := flags["save"]) or scratch).resolve())
        outputs = Outputs(flags, filter(os.path.isfile, script), of_suite=True)
        if save and save.is_dir() and any(save.iterdir()):
            raise InputError(f"--save {save} is not empty.\nName a new folder, so that nothing in it is lost.")
        output = os.dup(2 if outputs.piped else 1), os.dup(2)
        with open_session(flags, outputs.guard) as session:
            journal.folder.mkdir(parents=True, exist_ok=True)
            result = _observe(script, journal, output, session, flags["scan"], save=bool(save))
    return session.exit_code(outputs.deliver(result))


def journal_from(flags: Mapping[str, Any], folder: Path) -> Journal:
    settings = settings_from(flags)
    if settings.task or settings.labels is not None or settings.holdout:
        raise InputError(
            "--task, --labels and --holdout need the model itself.\nPass it as file.py:function, without `run`."
        )
    if settings.built_files or settings.precision == FASTEST:
        raise InputError(
            "--built and --precision auto need the model itself.\nPass it as file.py:function, without `run`."
        )
    if settings.save_fix:
        raise InputError("--save-fix writes one model. Keep the graphs with --save DIR, and hunt one of them.")
    settings = replace(  # the script may change its working folder
        settings,
        backend=absolute(settings.backend),
        imports=tuple(map(absolute, settings.imports)),
        metrics={absolute(name): limit for name, limit in settings.metrics.items()},
    )
    keeps_all = flags["scan"] or bool(flags["save"])
    return Journal(
        folder, settings, flags["backend"] is not None, keeps_all, flags["max_calls"], flags["max_mib"] * 2**20
    )


def _observe(
    script: tuple[str, ...], journal: Journal, output: tuple[int, int], session: Session, scan: bool, save: bool
) -> Suite:
    """After Ctrl-C, the hunt goes on with what was observed."""
    process, ending = ScriptProcess(script, journal, output), ""
    hunts = ScriptHunts(CapturedGraphs(journal), " ".join(script), keeps_files=save)
    for handle in output:
        os.close(handle)
    sys.path.append(str(Path.cwd() if script[0] == "-m" else Path(script[0]).resolve().parent))  # for the workers too
    try:
        try:
            with session.stoppable():
                process.wait(on_miss=partial(session.warm_up, CapturedGraphs(journal).likely_settings))
        except Stopped as reason:
            process.close()
            session.go_on_after(signal.SIGINT)
            ending = f"The script did not finish. {reason}"
        if save:
            hunts.save()
        gathered = hunts.gather(session.gather, partial(_in_script, process, session), scan)
    finally:
        code = process.close()
    if code and not ending:
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"failed with exit code {code}"
        ending = f"The script {how}."
    if not (gathered or journal.notes()[0]):
        ending += f" {_NOTHING}"
    result = hunts.suite(gathered, ending.strip())
    if save:
        hunts.save(gathered, result)
        journal.clear()
    return result


def _in_script(process: ScriptProcess, session: Session, task: Callable[[], Evidence]) -> Evidence | None:
    try:
        with session.stoppable():
            session.progress.step("hunting in the script's process")
            return process.run(task)
    except Stopped:
        return None
