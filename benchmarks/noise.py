"""python -m benchmarks.noise [--runs N]: how far the error of one fault varies between builds, on a GPU.

Each run is a command of its own, so no timing cache passes between them. The baseline gate's factor rests on this.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import measure

CASES = {  # the flags of each
    "bert_padded": [],
    "resnet50_uneven_pool": [],
    "resnet50_drift": ["--precision", "fp16"],
    "convnext_tiny": ["--precision", "fp16"],
}


def error(folder, case, run):
    path = folder / f"{case}-{run}.json"
    files = folder / f"{case}.pt2", folder / f"{case}.inputs.pt"
    measure([sys.executable, "-m", "trt_minimize", *files, *CASES[case], "--verdict-only", "--jobs", 1, "--json", path])
    return json.loads(path.read_text())["error"]["relative_l2"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4)
    runs = range(parser.parse_args().runs)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(8) as threads:
        list(threads.map(measure, ([sys.executable, "-m", "fixtures", name, case] for case in CASES)))
        answers = {case: [threads.submit(error, Path(name), case, run) for run in runs] for case in CASES}
        for case, each in answers.items():
            errors = [answer.result() for answer in each]
            print(f"| `{case}` | {min(errors):.4g} | {max(errors):.4g} | {max(errors) / min(errors):.3f} |", flush=True)


if __name__ == "__main__":
    main()
