"""The commands that work on saved reports."""

from pathlib import Path
from typing import Any

import click

from trt_minimize.cli.outputs import Outputs
from trt_minimize.config.flags import PATH, command
from trt_minimize.report import baseline
from trt_minimize.report.files import read_report


@command("Output")
@click.argument("report", type=PATH)
def show(report: Path, **flags: Any) -> int:
    """Show a saved report, or write it in another format. Exits 0 whatever its verdict."""
    Outputs(flags, [report]).deliver(read_report(report))
    return 0


@command("Output")
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
def diff(old: Path, new: Path, **flags: Any) -> int:
    """Sort NEW's culprits into new, known and fixed against OLD. Exits as a hunt with --baseline would."""
    return Outputs(flags, [old, new]).deliver(baseline.compared(read_report(old), read_report(new)))
