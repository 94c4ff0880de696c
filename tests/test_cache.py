"""`--cache` and `--max-memory`. The faults are planted."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from support import COMMAND, ENVIRONMENT, chain, planted, process, run, save
from trt_minimize.store import cache

FLAGS = ("--cache", "cache", "--log", "log.jsonl")


def built():
    """The trials of the last hunt that did not come from the cache."""
    return [each for each in map(json.loads, Path("log.jsonl").read_text().splitlines()) if each["seconds"]]


def without_stats(result):
    return {key: value for key, value in result.report.items() if key != "stats"}


def layers():
    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(8, 8, bias=False), nn.Tanh())))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, 0.7)
    return model


@pytest.mark.parametrize("fault", ["tanh", {"at": "exp", "with": ["mul"]}, {"at": "add", "how": "raise"}])
def test_second_hunt_builds_only_the_verdict(fault):
    arguments = (*save(chain), *planted(fault), *FLAGS)
    first, second = run(*arguments), run(*arguments)
    assert first.report["complete"] and without_stats(first) == without_stats(second)
    assert {each["kind"] for each in built()} == {"Whole"} and second.report["stats"]["cached"] > 1


def test_explain_afterwards_repeats_no_trial():
    arguments = (*save(chain), *planted("tanh"), *FLAGS)
    run(*arguments)
    before = {each["hash"] for each in built() if each["kind"] != "Whole"}
    assert run(*arguments, "--explain").field("stage") == ["engine"]
    assert before and before.isdisjoint(each["hash"] for each in built())


def test_after_an_edit_only_what_it_touches_is_scanned():
    model, x = layers(), torch.randn(4, 8)
    run(*save(model, x), *planted("tanh_5"), *FLAGS).found("tanh_5")
    model[8].weight.data *= 2
    run(*save(model, x), *planted("tanh_5"), *FLAGS).found("tanh_5")
    scanned = {name for each in built() if each["kind"] == "Scan" for (name,) in each["trial"]["units"]}
    assert scanned == {"linear_4", "tanh_4", "linear_5", "tanh_5"}


def test_a_change_to_the_options_the_inputs_or_the_code_is_a_miss():
    files = save(chain)
    run(*files, *planted("tanh"), *FLAGS).found("tanh")
    run(*files, *planted("exp"), *FLAGS).found("exp")

    fault = planted({"at": "mul", "above": 1}, "neg")
    run(*save(chain, torch.full((4, 8), -1.0)), *fault, *FLAGS).found("neg")
    run(*save(chain, torch.full((4, 8), 1.0)), *fault, *FLAGS).found("mul", "neg")

    Path("plug.py").write_text(
        "def backend(gm, inputs):\n import which, planted\n return planted.backend(gm, inputs, which.OPTIONS)"
    )
    for name in ("sin", "tanh"):
        Path("which.py").write_text(f"OPTIONS = {{'faults': [{{'at': '{name}'}}]}}")
        process(*files, "--backend", "plug.py:backend", "--device", "cpu", "--jobs", 0, *FLAGS).found(name)


PLUG_IN = """import json, os, pathlib, planted
def backend(gm, inputs):
    is_canary = any(node.name == "canary" for node in gm.graph.nodes)
    return gm if is_canary else planted.backend(gm, inputs, {"faults": [json.loads(%s)]})
"""


def test_a_change_to_a_data_file_of_the_plug_in_is_a_miss():
    """Both faults make the same error at the outputs, so the verdict cannot tell them apart."""
    Path("reads_file.py").write_text(PLUG_IN % "pathlib.Path('fault.json').read_text()")
    files = save(chain)
    for name in ("exp", "neg"):
        Path("fault.json").write_text(json.dumps({"at": name}))
        run(*files, "--backend", "reads_file.py:backend", *FLAGS).found(name)


def test_a_change_that_only_the_verdict_shows_is_a_miss(monkeypatch):
    Path("reads_variable.py").write_text(PLUG_IN % "os.environ['FAULT']")
    arguments = (*save(chain), "--backend", "reads_variable.py:backend", *FLAGS)
    for name, recalls in (("sin", False), ("exp", False), ("exp", True), ("sin", False)):
        monkeypatch.setenv("FAULT", json.dumps({"at": name}))
        assert bool(run(*arguments).found(name).report["stats"]["cached"]) == recalls


def test_torn_and_foreign_entries_are_misses_and_the_size_is_bounded(monkeypatch):
    arguments = (*save(chain), *planted("tanh"), *FLAGS)
    first, entries = run(*arguments), sorted(Path("cache").rglob("*.trial"))
    contents = [entry.read_bytes() for entry in entries]
    for at, entry in enumerate(entries):
        entry.write_bytes([contents[at][:-3], contents[at - 1], b"", os.urandom(64)][at % 4])
    second = run(*arguments)
    assert without_stats(first) == without_stats(second) and second.report["stats"]["cached"] == 0

    monkeypatch.setattr(cache, "MAX_BYTES", 2 * 4096)
    Path("cache/mine.txt").write_text("kept")
    cache.TrialCache(Path("cache"))
    assert len(list(Path("cache").rglob("*.trial"))) == 2 and Path("cache/mine.txt").exists()


def test_unknown_outcomes_are_not_kept():
    arguments = (*save(chain), *planted({"at": "sin", "how": "oom", "with": ["sin"]}), *FLAGS)
    run(*arguments)
    unknown = {each["hash"] for each in built() if "unknown" in json.dumps(each["outcome"])}
    run(*arguments)
    assert len(unknown) > 1 and unknown <= {each["hash"] for each in built()}


def test_killed_hunt_goes_on():
    arguments = [
        *save(layers()),
        *planted({"at": "tanh_4", "with": ["tanh_1"]}),
        "--device",
        "cpu",
        "--jobs",
        "1",
        *FLAGS,
    ]
    with subprocess.Popen([*COMMAND, *arguments], env=ENVIRONMENT, stdout=subprocess.DEVNULL) as hunt:
        while hunt.poll() is None and len(list(Path("cache").rglob("*.trial"))) < 4:
            time.sleep(0.01)
        hunt.kill()
    assert process(*arguments, "--jobs", 0).found(["tanh_1", "tanh_4"]).report["stats"]["cached"] > 0


def test_memory_cap():
    files = save(nn.Sequential(nn.Linear(8, 2**20), nn.Tanh()))
    for cap in ("24", "0G"):
        run(*files, "--max-memory", cap).refused("such as 24G")
    assert not run(*files, "--max-memory", "host=520 MiB").inconclusive("needs about 0.535 GiB").report["calls"]
    flags = (*planted("tanh", log="builds.log"), "--jobs", 2, "--max-memory", "1.2GB")
    run(*files, *flags).found("tanh")
    assert len({line.split()[0] for line in Path("builds.log").read_text().splitlines()}) == 1
