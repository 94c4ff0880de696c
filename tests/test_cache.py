"""`--cache` and `--max-memory`. The faults are planted."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from support import chain, planted, run, save

FLAGS = ("--cache", "cache", "--log", "log.jsonl")


def scanned():
    trials = map(json.loads, Path("log.jsonl").read_text().splitlines())
    return {name for each in trials if each["kind"] == "Scan" for (name,) in each["trial"]["units"]}


def without_stats(result):
    return {key: value for key, value in result.report.items() if key not in ("stats", "graph")}


def layers():
    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(8, 8, bias=False), nn.Tanh())))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, 0.7)
    return model


@pytest.mark.parametrize(
    ("fault", "tried"),
    [("tanh", {"tanh"}), ({"at": "exp", "with": ["add"]}, {"add", "exp"}), ({"at": "add", "how": "raise"}, {"add"})],
)
def test_second_hunt_tries_only_what_was_wrong(fault, tried):
    arguments = (*save(chain), *planted(fault), *FLAGS)
    first, second = run(*arguments), run(*arguments)
    assert first.report["complete"] and without_stats(first) == without_stats(second)
    assert scanned() <= tried and second.report["stats"]["cached"] == 6 - len(tried)


def test_new_weights_are_still_steered():
    model, x = layers(), torch.randn(4, 8)
    run(*save(model, x), *planted("tanh_5"), *FLAGS).found("tanh_5")
    model[8].weight.data *= 2
    run(*save(model, x), *planted("tanh_5"), *FLAGS).found("tanh_5")
    assert scanned() == {"tanh_5"}


def test_new_inputs_show_a_fault_in_a_node_that_was_right():
    fault = planted({"at": "mul", "above": 1}, "neg")
    run(*save(chain, torch.full((4, 8), -1.0)), *fault, *FLAGS).found("neg")
    run(*save(chain, torch.full((4, 8), 1.0)), *fault, *FLAGS).found("mul", "neg")


PLUG_IN = """import json, os, planted
def backend(gm, inputs):
    is_smoke_build = any(node.name == "smoke" for node in gm.graph.nodes)
    return gm if is_smoke_build else planted.backend(gm, inputs, {"faults": json.loads(os.environ["FAULTS"])})
"""


@pytest.mark.parametrize("how", ["scale", "nan"])
def test_edit_that_no_key_can_see_blames_no_innocent_node(how, monkeypatch):
    Path("reads_variable.py").write_text(PLUG_IN)
    arguments = (*save(chain), "--backend", "reads_variable.py:backend", *FLAGS)
    for names in (["sin"], ["exp"], ["exp", "neg"][: 1 + (how == "scale")], ["sin"]):
        monkeypatch.setenv("FAULTS", json.dumps([{"at": name, "how": how} for name in names]))
        run(*arguments).found(*names)
    monkeypatch.setenv("FAULTS", "[]")
    run(*arguments).passed()


def test_damaged_cache_is_a_miss():
    arguments = (*save(chain), *planted("tanh"), *FLAGS)
    first = run(*arguments)
    for file in Path("cache").rglob("cache.db*"):
        file.unlink()
    Path("cache/nodes-v1/cache.db").write_bytes(os.urandom(4096))
    second = run(*arguments)
    assert without_stats(first) == without_stats(second) and second.report["stats"]["cached"] == 0


@pytest.mark.slow
def test_memory_cap():
    files = save(nn.Sequential(nn.Linear(8, 2**20), nn.Tanh()))
    for cap in ("24", "0G"):
        run(*files, "--max-memory", cap).refused("such as 24G")
    assert not run(*files, "--max-memory", "host=520 MiB").inconclusive("needs about 0.535 GiB").report["calls"]
    flags = (*planted("tanh", log="builds.log"), "--jobs", 2, "--max-memory", "1.2GB")
    run(*files, *flags).found("tanh")
    assert len({line.split()[0] for line in Path("builds.log").read_text().splitlines()}) == 1
