"""Flags in, exit code out. torch is imported only when a hunt starts."""

import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

import click

from trt_minimize import scratch
from trt_minimize.cli.doctor import doctor
from trt_minimize.cli.models import hunt, suite
from trt_minimize.cli.saved import diff, show
from trt_minimize.cli.script import run_script
from trt_minimize.errors import Inconclusive, InputError, no_room, summarize
from trt_minimize.report.wording import inert, printable

_COMMANDS = {"run": run_script, "suite": suite, "diff": diff, "show": show, "doctor": doctor}
_BISECT_SKIP = 125


def main(arguments: Sequence[str]) -> int:
    name = arguments[0] if arguments and arguments[0] in _COMMANDS else None
    command, rest = (_COMMANDS[name], arguments[1:]) if name else (hunt, arguments)
    try:
        code: int = command.main(list(rest), f"trt-minimize {name or ''}".strip(), standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = 2
    except click.Abort:
        code = 130
    except InputError as error:
        _complain(str(error))
        code = 2
    except Exception as error:
        if not {"-v", "--verbose"}.isdisjoint(arguments):
            traceback.print_exc()
        bug = (
            f"a bug in trt-minimize: {summarize(error)}\nPlease report it, with the output of the same command and -v."
        )
        _complain(str(error) if isinstance(error, Inconclusive) else no_room(error) or bug)
        code = 3
    # Read from the raw arguments, since a revision with other flags must be skipped too.
    return _BISECT_SKIP if code in (2, 3) and "--bisect" in arguments else code


def run() -> None:
    """The console script. Leaves at once when done: tearing torch and CUDA down would take a second more."""
    for name in ("stdin", "stdout", "stderr"):  # one that is closed would lend its number to the next file opened
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))
    code = main(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    scratch.close_all()
    os._exit(code)


def _complain(message: str) -> None:
    click.echo(inert("error: " + printable(message).replace("\n", "\n       ")), err=True)
