"""`trt-minimize run`: run a script in a process of its own, and hunt what it compiles."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trt_minimize.cli.models import baseline_of, finish, hunt_all
from trt_minimize.cli.outputs import Outputs
from trt_minimize.cli.session import Session, open_session
from trt_minimize.config.flags import GROUPS, PATH, check_has_culprits, command, settings_from
from trt_minimize.config.suite_file import read_suite
from trt_minimize.errors import InputError, Stopped
from trt_minimize.frontend.imports import absolute
from trt_minimize.observe.recorder import Recorder
from trt_minimize.report.files import check_writable
from trt_minimize.report.model import Suite
from trt_minimize.settings import MAX_CALLS, MAX_MIB, Settings

_GRACE_SECONDS = 1.0, 10.0  # for a script to end by itself, and then after it is signalled
_NOTHING = (
    "The script compiled nothing. It must reach torch.compile or Torch-TensorRT's compile in its own process, and a "
    "function that torch.compile returns must be called."
)


@command(*GROUPS, no_args_is_help=True, interspersed=False)
@click.argument("script", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT [ITS ARGUMENTS]...")
@click.option("--save", type=PATH, metavar="DIR", help="Keep the cases, with a suite.toml that replays them.")
@click.option(
    "--max-calls",
    type=click.IntRange(1),
    default=MAX_CALLS,
    metavar="N",
    help=f"Calls to keep of each graph (default {MAX_CALLS}).",
)
@click.option(
    "--max-mib",
    type=click.IntRange(1),
    default=MAX_MIB,
    metavar="N",
    help=f"MiB of inputs to keep in all (default {MAX_MIB}).",
)
def run_script(script: tuple[str, ...], save: Path | None, max_calls: int, max_mib: int, **flags: Any) -> int:
    """Run SCRIPT, or -m MODULE, as python would, and hunt in every graph that it compiles.

    While it runs, it gets PyTorch's results. --backend, --precision and --option override its own choices.
    """
    settings = settings_from(flags)
    if script == ("-m",) or (script[0] != "-m" and not Path(script[0]).is_file()):
        raise InputError(f"there is no script {script[0]}.\nGive the flags first, then SCRIPT.py or -m MODULE.")
    if settings.save_fix:
        raise InputError("--save-fix writes one model. Keep the graphs with --save DIR, and hunt one of them.")
    outputs, earlier = Outputs(flags, [*script, *settings.imports]), baseline_of(flags, Suite)
    if earlier:
        check_has_culprits(settings)
    for folder in filter(None, (save, settings.repro)):
        check_writable(folder, folder=True)
    if save and save.is_dir() and any(save.iterdir()):
        raise InputError(f"--save {save} is not empty.\nName a new folder, so that nothing in it is lost.")

    stdout = os.dup(2 if outputs.takes_stdout else 1), os.dup(2)
    with open_session(flags) as session:
        (folder := (save or session.folder / "cases").resolve()).mkdir(parents=True, exist_ok=True)
        recorder = Recorder(folder, _overrides(settings), max_calls, max_mib * 2**20)
        recorder.write()
        ending = _run_child(script, recorder, stdout, session, settings)
        listed = read_suite(folder / "suite.toml", may_be_empty=True)
        notes = [*filter(None, [ending]), *listed.notes, *[_NOTHING] * (not listed.plans)]
        result = Suite(script=" ".join(script), notes=notes, partial=listed.partial or bool(ending) or not listed.plans)
        result.hunts = hunt_all(session, [plan.with_settings(settings) for plan in listed.plans], earlier)
    for report in (entry.report for entry in result.hunts if entry.report and not save):
        report.model = result.script or ""
        if report.fix and report.fix.code:  # the files that it names are gone
            report.fix.code = "# Add --save DIR to get code that applies this fix to the saved graph."
    return session.exit_code(finish(result, earlier, outputs))


def _overrides(settings: Settings) -> dict[str, Any]:
    """The flags that change what is built, as a suite writes them, so that a replay builds the same."""

    chosen = click.get_current_context().get_parameter_source("backend") is not ParameterSource.DEFAULT
    given = {
        "backend": absolute(settings.backend) if chosen else None,
        "precision": settings.precision,
        "options": {key: list(x) if isinstance(x, set) else x for key, x in settings.options.items() if x is not None},
        "import": list(map(absolute, settings.imports)),
        "device": settings.device,
        "reference": settings.reference,
        "metric": {absolute(name): limit for name, limit in settings.metrics.items()},
        "rtol": settings.rtol,
        "atol": settings.atol,
    }
    return {key: value for key, value in given.items() if value not in (None, [], {})}


def _run_child(
    script: tuple[str, ...], recorder: Recorder, output: tuple[int, int], session: Session, settings: Settings
) -> str:
    """Returns how the script ended, if not well. After Ctrl-C, the hunt goes on with what was captured."""
    (handed := session.folder / "recorder.pickle").write_bytes(pickle.dumps(recorder))
    ours = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({ours!r}); __import__('trt_minimize.observe.child').observe.child.main()"
    with subprocess.Popen([sys.executable, "-c", code, handed, *script], stdout=output[0], stderr=output[1]) as child:
        for handle in output:
            os.close(handle)
        try:
            with session.waiting(settings):
                child.wait()
        except Stopped as reason:
            for seconds, stop in zip(_GRACE_SECONDS, (child.terminate, child.kill), strict=True):
                with suppress(subprocess.TimeoutExpired):
                    child.wait(seconds)
                stop()
            session.go_on_after(signal.SIGINT)
            return f"The script did not finish. {reason}"
    if child.returncode < 0:
        return f"The script died of {signal.Signals(-child.returncode).name}."
    return f"The script failed with exit code {child.returncode}." if child.returncode else ""
