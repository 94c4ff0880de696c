"""The process in which a script runs, as `python` would run it. Imports no torch."""

import atexit
import pickle
import runpy
import sys
import traceback
from pathlib import Path

from trt_minimize.observe.patching import capturing


def main() -> None:
    """The arguments are a file that holds the recorder, and then what would follow `python`."""
    _, recorder, target, *arguments = sys.argv
    atexit.register(capturing(pickle.loads(Path(recorder).read_bytes())).close)  # after the script's own handlers
    try:
        if target == "-m":
            sys.argv, sys.path[0] = arguments, str(Path.cwd())
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = [target, *arguments], str(Path(target).resolve().parent)
            path, namespace = str(Path(target).absolute()), vars(sys.modules["__main__"])
            namespace["__file__"] = path
            exec(compile(Path(path).read_bytes(), path, "exec"), namespace)
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in ("runpy", __name__):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
