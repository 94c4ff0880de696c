"""python -m benchmarks.speed [CASE...] [--peers NAME...]: whole commands on a GPU, against the floor and the peers."""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import measure
from trt_minimize.report.wording import short_op

CASES = {  # the compile options of each
    "bert_padded": {},
    "resnet50_uneven_pool": {},
    "resnet50": {},
    "bert_wide_multiply": {"attn_bias_is_causal": False},
    "resnet50_drift": {},
    "uneven_pool": {},
    "llama_1b_fp16": {},
    "llama_3b_fp16": {},
    "llama_8b_fp16": {},
}
FLAGS = {"resnet50_drift": ["--precision", "fp16", "--explain", "--fix"]}
JUST_ABOVE = 1.05  # times the floor's memory, for --capped
PEERS = ("sequential", "binary", "block", "polygraphy")
PYTHON = (sys.executable, "-m")


def files(folder, case):
    return folder / f"{case}.pt2", folder / f"{case}.inputs.pt"


def peer(folder, method, case, memory=False):
    return measure([*PYTHON, "benchmarks.peers", method, *files(folder, case), json.dumps(CASES[case])], memory=memory)


def ours(folder, case, *flags, memory=False):
    path = folder / f"{case}.json"
    options = [f"--option={key}={value}" for key, value in CASES.get(case, {}).items()]
    run = measure(
        [
            *PYTHON,
            "trt_minimize",
            *files(folder, case),
            *options,
            *flags,
            "--json",
            path,
            "--log",
            path.with_suffix(".log"),
        ],
        memory=memory,
    )
    run.out = summary(json.loads(path.read_text()))
    return run


def summary(report):
    ops = sorted({" + ".join(short_op(node["op"]) for node in each["nodes"]) for each in report["culprits"]})
    found = f"{report['verdict']}, {len(report['culprits'])} culprits {ops}"
    return f"{found}, complete: {report['complete']}, {report['stats']['builds']} builds"


def against_floor(folder, case, capped):
    large = case.startswith("llama")
    floor = peer(folder, "floor", case, large)
    print(f"{case}, floor: {floor.out.strip() or floor.screen[-300:]}; {figures(floor, floor)}", flush=True)
    runs = {case: FLAGS.get(case, ())}
    if large and capped:
        host, gpu = (int(peak * JUST_ABOVE / 2**20) for peak in (floor.host_bytes, floor.gpu_bytes))
        runs[f"{case}, capped"] = ["--max-memory", f"host={host}M,gpu={gpu}M"]
    for name, flags in runs.items():
        run = ours(folder, case, *flags, memory=large)
        print(f"{name}: {run.out}; {figures(run, floor)}", flush=True)


def figures(run, floor):
    facts = [f"{run.seconds:.1f} s ({run.seconds / floor.seconds:.2f})"]
    for place in ("host", "gpu"):
        if peak := getattr(run, f"{place}_bytes"):
            facts.append(f"{place} {peak / 2**30:.1f} GiB ({peak / getattr(floor, f'{place}_bytes'):.2f})")
    if "suspect" in run.first_seen:
        facts.append(f"first suspect at {run.first_seen['suspect']:.1f} s")
    return ", ".join(facts)


def diagnosis(folder):
    """What the three steps add to the hunt of a small model."""
    alone, full = (
        ours(folder, "uneven_pool", *flags) for flags in ([], ["--explain", "--fix", "--repro", folder / "repro"])
    )
    print(f"uneven_pool: {alone.seconds:.1f} s, and {full.seconds:.1f} s with --explain --fix --repro", flush=True)


def fx_minimizer(folder, method):
    run = peer(folder, method, "bert_padded")
    names = run.out.split()
    right = sum(name.startswith("scaled_dot_product_attention") for name in names)
    print(
        f"bert_padded, {method}: {run.seconds:.1f} s, exit {run.code}, {right} of 12, {len(names) - right} others",
        flush=True,
    )


def polygraphy(folder):
    tool = [sys.executable, "-c", "import sys, polygraphy.tools as t; sys.exit(t.main(sys.argv[1:]))"]
    check = [*tool, "run", "polygraphy_debug.onnx", "--trt", "--validate"]
    run = measure([*tool, "debug", "reduce", "nan_node.onnx", "-o", "reduced.onnx", "--check", *check], cwd=folder)
    count = "import onnx; print(*(node.op_type for node in onnx.load('reduced.onnx').graph.node))"
    left = measure([sys.executable, "-c", count], cwd=folder).out.split()
    print(
        f"nan_node, polygraphy debug reduce: {run.seconds:.1f} s, exit {run.code}, {len(left)} nodes left {left[:6]}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--folder", type=Path, help="keep the models and reports here")
    parser.add_argument("--capped", action="store_true", help="also hunt each Llama with --max-memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(8) as threads:
        folder = arguments.folder or Path(name)
        folder.mkdir(exist_ok=True)
        needed = {*arguments.cases, *["bert_padded"] * bool(arguments.peers)}
        set_up = [[*PYTHON, "fixtures", folder, case] for case in needed if not files(folder, case)[0].exists()]
        set_up.append([sys.executable, "-c", "import torch_tensorrt, trt_minimize.hunt.pipeline"])  # warms the bytecode
        if "polygraphy" in arguments.peers:
            set_up.append(
                [
                    sys.executable,
                    "-c",
                    f"import pathlib, benchmarks.nan_node as n; n.write(pathlib.Path({str(folder)!r}))",
                ]
            )
        list(threads.map(measure, set_up))

        # Each peer keeps one core busy for minutes, so they run beside everything else.
        jobs = [
            threads.submit(polygraphy, folder)
            if method == "polygraphy"
            else threads.submit(fx_minimizer, folder, method)
            for method in arguments.peers
        ]
        if "polygraphy" in arguments.peers:
            run = ours(folder, "nan_node", "--backend", "benchmarks.nan_node:backend")
            print(f"nan_node, trt-minimize: {run.seconds:.1f} s; {run.out}", flush=True)
        for case in arguments.cases:
            diagnosis(folder) if case == "uneven_pool" else against_floor(folder, case, arguments.capped)
        for job in jobs:
            job.result()


if __name__ == "__main__":
    main()
