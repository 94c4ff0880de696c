"""python -m benchmarks.scale: how time, memory and builds grow with the graph, workers and samples. CPU only."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from benchmarks.measure import measure


class Deep(nn.Module):
    """Residual blocks of three nodes, with one `atan` near the start and one `erf` near the end."""

    def __init__(self, nodes, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(nodes // 3))

    def forward(self, x):
        for at, layer in enumerate(self.layers):
            activation = {len(self.layers) // 10: torch.atan, len(self.layers) * 9 // 10: torch.erf}.get(at, torch.sin)
            x = torch.add(x, activation(layer(x)), alpha=0.5 if activation is torch.erf else 0.01)
        return x


def hunt(folder, nodes, *, width=32, rows=8, samples=1, pair=False, jobs=2):
    torch.manual_seed(0)
    model, report = folder / f"{nodes}-{width}-{rows}.pt2", folder / "report.json"
    if not model.exists():
        torch.export.save(torch.export.export(Deep(nodes, width).eval(), (torch.randn(rows, width),)), model)
    inputs = [folder / f"{at}.pt" for at in range(samples)]
    for path in inputs:
        torch.save(torch.randn(rows, width), path)
    flags = ["--backend", "benchmarks.instant:backend", "--option", f"with={['atan'] * pair}", "--device", "cpu"]
    run = measure(
        [sys.executable, "-m", "trt_minimize", model, *inputs, *flags, "--jobs", jobs, "--json", report], memory=True
    )
    found = json.loads(report.read_text())
    names = [[node["name"] for node in culprit["nodes"]] for culprit in found["culprits"]]
    assert found["complete"] and names == [["atan"] * pair + ["erf"]], names
    weights = nodes // 3 * width * width * 4 / 2**20
    cells = nodes, f"{weights:.0f} MiB", samples, "pair" if pair else "one node", jobs, found["stats"]["builds"]
    print("|", " | ".join(map(str, cells)), f"| {run.seconds:.1f} s | {run.host_bytes / 2**20:.0f} MiB |", flush=True)


if __name__ == "__main__":
    print("| nodes | weights | samples | fault | jobs | builds | time | peak memory |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as name:
        for pair in (False, True):
            for nodes in (300, 3000):
                hunt(Path(name), nodes, pair=pair)
        for jobs in (1, 4):
            hunt(Path(name), 48, width=4096, jobs=jobs)
        for samples in (4, 32):
            hunt(Path(name), 48, rows=16384, samples=samples)
