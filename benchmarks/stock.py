"""python -m benchmarks.stock [NAME...]: hunts of the models in `fixtures/stock.py` on a GPU, against their floors.

The floor of a model that cannot be built ends at its first error, while a hunt needs a whole build that succeeds. The
floor makes one call, so it misses a fault that comes and goes.
With `--at-once`, hunts share cores and ratios are rough.
"""

import argparse
import inspect
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.measure import measure
from benchmarks.speed import PYTHON, summary
from fixtures import stock

MODELS = [name for name, each in vars(stock).items() if inspect.isfunction(each) and not name.startswith("_")]
SECONDS = 240


def floor_of(name):
    return measure([*PYTHON, "benchmarks.peers", "stock", name], timeout=SECONDS)


def against_floor(folder, name, floor):
    """The hunt's time ends with its list of culprits. The search for a fix is timed apart."""
    path = folder / f"{name}.json"
    flags = "--fix", "--time-limit", SECONDS, "--json", path, "--log", path.with_suffix(".log")
    run = measure([*PYTHON, "trt_minimize", f"{stock.__file__}:{name}", *flags], timeout=2 * SECONDS)
    path.with_suffix(".txt").write_text(run.out)
    report = json.loads(path.read_text())
    seconds = run.first_seen.get("fix", run.seconds)
    fix = f"; fix verified: {report['fix']['verified']}, after {run.seconds:.1f} s" if report["fix"] else ""
    print(
        f"{name}: floor {floor.seconds:.1f} s ({floor.out.strip() or f'exit {floor.code}'}); "
        f"hunt {seconds:.1f} s ({seconds / floor.seconds:.2f}): {summary(report)}{fix}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--at-once", type=int, default=1, help="models that are measured side by side")
    parser.add_argument("--folder", type=Path, help="keep the reports here")
    arguments = parser.parse_args()
    measure([sys.executable, "-c", "import timm, torch_tensorrt, transformers, trt_minimize.hunt.pipeline"])  # bytecode
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(arguments.at_once) as threads:
        (folder := arguments.folder or Path(name)).mkdir(exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count() // 2) as others:  # a floor keeps about one core busy
            floors = list(others.map(floor_of, arguments.names))
        list(threads.map(partial(against_floor, folder), arguments.names, floors))
