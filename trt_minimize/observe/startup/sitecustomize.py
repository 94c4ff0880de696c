"""`run` puts this folder on PYTHONPATH, so that every Python process of the script starts observing by itself."""

import importlib.util
import os
import sys
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the one that this file hides
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)
    folder = Path(os.environ.get("TRT_MINIMIZE_JOURNAL", os.devnull))
    if not folder.is_dir() or not importlib.util.find_spec("torch"):
        return
    sys.path.append(str(here.parents[2]))
    try:
        from trt_minimize.observe.process import observe_this_process

        observe_this_process(folder)
    except ImportError as error:
        with (folder / "unjudged.txt").open("a", encoding="utf-8") as file:
            print(f"The script started {sys.executable}, which could not be observed: {error}.", file=file)
    finally:
        sys.path.remove(str(here.parents[2]))


_start()
