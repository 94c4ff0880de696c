"""The commands that hunt: one model, or a suite of them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from trt_minimize import __version__
from trt_minimize.cli import cluster
from trt_minimize.cli.outputs import Outputs
from trt_minimize.cli.session import open_session
from trt_minimize.config.flags import GROUPS, PATH, command, for_baseline, settings_from
from trt_minimize.config.suite_file import SuiteHunt, read_suite
from trt_minimize.errors import InputError
from trt_minimize.frontend.sources import files_named
from trt_minimize.report import baseline
from trt_minimize.report.model import Entry, Suite
from trt_minimize.verdict.evidence import End, Evidence, Reason
from trt_minimize.verdict.report import entries_of

_EPILOG = """\b
Exit codes: 0 pass, 1 fail, 2 bad flags or files, 3 inconclusive.

\b
Other commands, each with its own --help:
  trt-minimize run SCRIPT.py        Hunt in whatever a script compiles.
  trt-minimize suite HUNTS.toml     Run many hunts on one pool.
  trt-minimize diff OLD NEW         Compare two reports.
  trt-minimize show REPORT          Show or convert a saved report.
  trt-minimize doctor               Check the install.
"""


@command(*GROUPS, epilog=_EPILOG, no_args_is_help=True)
@click.argument("model")
@click.argument("inputs", nargs=-1, type=PATH)
@click.version_option(__version__, prog_name="trt-minimize")
def hunt(model: str, inputs: tuple[Path, ...], **flags: Any) -> int:
    """Find the nodes of a PyTorch or ONNX model that TensorRT gets wrong.

    MODEL is a .pt2, an .onnx, a module saved with torch.save, or file.py:function. Loading it can run its code.
    INPUTS are files or folders with one sample in each file. A .pt2 may use its own example inputs.
    """
    settings = settings_from(flags, model)
    outputs = Outputs(flags, files_named(model, inputs, settings))
    with open_session(flags, outputs.guard) as session:
        report = session.hunt(model, list(inputs) or None, settings)
    return session.exit_code(outputs.deliver(report))


def _shard(_: click.Context, __: click.Parameter, text: str) -> slice:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{text!r} is not K/N with K from 1 to N, such as 2/4.")
    return slice(int(match[1]) - 1, None, int(match[2]))


@command("Output", "Running")
@click.argument("file", type=PATH)
@click.option("--shard", metavar="K/N", default="1/1", callback=_shard, help="Run every Nth hunt, from the Kth.")
@click.option("--ray", metavar="ADDRESS", help="Run each hunt as a task on this Ray cluster, or on `local`.")
def suite(file: Path, shard: slice, **flags: Any) -> int:
    """Run the hunts in a TOML file on one pool, with one summary and one exit code."""
    listed = read_suite(file)
    outputs = Outputs(flags, [file, *(path for each in listed.hunts for path in each.files)], of_suite=True)
    hunts = [_checked(each, outputs) for each in listed.hunts][shard]
    evidence = {each.name: Evidence.of(each.model, each.settings) for each in hunts}
    for each in hunts:
        if each.error:
            evidence[each.name].end = End(Reason.REFUSED, each.error)

    runnable = [each for each in hunts if not each.error]
    with open_session(flags | {"jobs": 0} if flags["ray"] else flags, outputs.guard) as session:
        if flags["ray"]:
            with cluster.connected(flags["ray"], file.parent, hunts):
                evidence |= cluster.gather_on_ray(session, runnable, file.parent, flags)
        else:
            for each in runnable:
                session.gather(*each.arguments, evidence[each.name])

    entries = [_against_its_baseline(*pair) for pair in zip(hunts, entries_of(list(evidence.items())), strict=True)]
    result = Suite(hunts=entries, notes=listed.notes, partial=listed.partial)
    return session.exit_code(outputs.deliver(result, partial=len(hunts) < len(listed.hunts)))


def _against_its_baseline(listed: SuiteHunt, entry: Entry) -> Entry:
    if entry.report and listed.baseline:
        return Entry(entry.name, baseline.compared(listed.baseline, entry.report))
    return entry


def _checked(listed: SuiteHunt, outputs: Outputs) -> SuiteHunt:
    """A broken entry is reported, and the rest still run."""
    try:
        if listed.settings.save_fix:
            outputs.guard.claim(f"the save_fix of {listed.name!r}", listed.settings.save_fix)
        return replace(listed, settings=for_baseline(listed.settings)) if outputs.baseline else listed
    except InputError as error:
        return replace(listed, error=str(error))
