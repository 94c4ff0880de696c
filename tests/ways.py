"""Every way in which one model, its samples and a backend can be handed over. Each gives an `Answer`."""

import copy
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import trt_minimize
from trt_minimize import TensorRTMinimizer, TensorRTMinimizerSetting
from trt_minimize.frontend.imports import find_function


@dataclass(frozen=True)
class Answer:
    verdict: str
    ops: frozenset[str]  # of the culprits
    complete: bool
    fixed: bool = False

    @classmethod
    def of(cls, *reports):
        verdict = min((each.verdict for each in reports), key=["fail", "inconclusive", "pass"].index)
        ops = {node.op.split(".")[1] for each in reports for culprit in each.culprits for node in culprit.nodes}
        fixed = all(each.fix and each.fix.verified for each in reports)
        return cls(verdict, frozenset(ops), all(each.complete for each in reports), fixed)


class Branching(nn.Module):
    """torch.export refuses it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs) if inputs[0].isfinite().all() else None


def _hunt(model, inputs, **settings):
    chosen = TensorRTMinimizerSetting(device="cpu", **settings)
    return Answer.of(TensorRTMinimizer(model, inputs, settings=chosen).report())


def one_sample(model, samples, **settings):
    return _hunt(model, samples[0], **settings)


def files(model, samples, **settings):
    folder = tempfile.mkdtemp(dir=".")
    for number, sample in enumerate(samples):
        torch.save(sample, Path(folder, f"{number}.pt"))
    return _hunt(model, folder, **settings)


def a_list(model, samples, **settings):
    return _hunt(model, list(samples), **settings)


def stream(model, samples, **settings):
    return _hunt(model, iter(samples), **settings)


def task(model, samples, **settings):
    return _hunt(model, list(samples), task=lambda model, *inputs: model(*inputs), **settings)


def unexportable(model, samples, **settings):
    return _hunt(Branching(model).eval(), list(samples), **settings)


def live_calls(model, samples, **settings):
    with trt_minimize.capture(device="cpu", **settings) as captured, torch.no_grad():
        compiled = torch.compile(copy.deepcopy(model), backend="eager")
        results = [compiled(*copy.deepcopy(sample)) for sample in (*samples, *samples)]
    del results  # they were held until now, so that an overwrite counts
    return Answer.of(*(entry.report for entry in captured.report().hunts))


def built_file(model, samples, **settings):
    """The file is an export of what the backend makes of the model, so it holds only faults in values."""
    graph = torch.export.export(model, copy.deepcopy(samples[0])).module(check_guards=False)
    options = {"options": settings["options"]} if "options" in settings else {}
    lowered = find_function(settings["backend"])(graph, list(samples[0]), **options)
    with torch.no_grad():
        traced = torch.fx.experimental.proxy_tensor.make_fx(lowered)(*copy.deepcopy(samples[0]))
    torch.export.save(torch.export.export(traced, copy.deepcopy(samples[0])), "shipped.pt2")
    return _hunt(model, list(samples), built="shipped.pt2", **settings)


WAYS = (one_sample, files, a_list, stream, task, unexportable, live_calls, built_file)
