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
from trt_minimize.config.suite_file import Plan, read_suite
from trt_minimize.errors import InputError
from trt_minimize.frontend.sources import files_named
from trt_minimize.hunt.verdict import settle_unlowered
from trt_minimize.report import baseline
from trt_minimize.report.model import Suite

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
    """Find the nodes of a PyTorch model that Torch-TensorRT gets wrong.

    MODEL is a .pt2, a module saved with torch.save, or file.py:function. It is a program: loading it runs its code.
    INPUTS are files or folders with one sample in each file. A .pt2 may use its own example inputs.
    """
    settings = settings_from(flags)
    outputs = Outputs(flags, files_named(model, inputs, settings))
    with open_session(flags, outputs.guard) as session:
        report = session.hunt(model, list(inputs) or None, settings)
    outputs.deliver(report)
    return session.exit_code(report.exit_code)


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
    outputs = Outputs(flags, [file, *(path for plan in listed.plans for path in plan.files)], of_suite=True)
    plans = [_checked(plan, outputs) for plan in listed.plans][shard]
    with open_session(flags | {"jobs": 0} if flags["ray"] else flags, outputs.guard) as session:
        if flags["ray"]:
            with cluster.connected(flags["ray"], file.parent, plans):
                hunts = cluster.hunt_on_ray(session, plans, file.parent, flags)
        else:
            hunts = [plan.run(session.hunt) for plan in plans]
        settle_unlowered(hunts)
        for plan, entry in zip(plans, hunts, strict=True):
            if entry.report and plan.baseline:
                baseline.compare(plan.baseline, entry.report)
    result = Suite(hunts=hunts, notes=listed.notes, partial=listed.partial)
    outputs.deliver(result, partial=len(hunts) < len(listed.plans))
    return session.exit_code(result.exit_code)


def _checked(plan: Plan, outputs: Outputs) -> Plan:
    """A broken entry is reported, and the rest still run."""
    try:
        if plan.settings.save_fix:
            outputs.guard.claim(f"the save_fix of {plan.name!r}", plan.settings.save_fix)
        return replace(plan, settings=for_baseline(plan.settings)) if outputs.baseline else plan
    except InputError as error:
        return replace(plan, error=str(error))
