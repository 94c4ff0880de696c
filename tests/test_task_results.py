"""What a task returns counts whole: its keys, nesting, lengths and text. The faults are planted."""

from dataclasses import dataclass

import numpy
import pytest
import torch
from torch import nn

from support import Net
from trt_minimize import InputError, TensorRTMinimizer, TensorRTMinimizerSetting

NAMES = numpy.array(["cat", "dog", "eel", "fox"])
NEGATED = {"backend": "planted:backend", "options": {"faults": [{"at": "linear", "by": -1}]}}


def report(model, samples, **settings):
    chosen = TensorRTMinimizerSetting(**{"backend": "aot_eager", "device": "cpu"} | settings)
    return TensorRTMinimizer(model.eval(), samples, settings=chosen).report()


@dataclass
class Detection:
    boxes: torch.Tensor
    scores: torch.Tensor


TASKS = {
    "labels as keys": lambda model, x: {str(NAMES[int(model(x)[0].argmax())]): 1.0},
    "length": lambda model, x: [1.0] * (1 + int(model(x)[0].argmax())),
    "reversed channels": lambda model, x: model(x).numpy()[..., ::-1],
    "class names": lambda model, x: NAMES[model(x).argmax(-1).numpy()],
    "dataclass": lambda model, x: Detection(x * 1000, model(x).sigmoid()),
}


@pytest.mark.parametrize("task", TASKS)
def test_result_of_any_form(task):
    model, samples = nn.Linear(8, 4), [torch.randn(2, 8) for _ in range(2)]
    assert report(model, samples, task=TASKS[task]).verdict == "pass"
    found = report(model, samples, task=TASKS[task], **NEGATED)
    assert (found.verdict, [node.op for each in found.culprits for node in each.nodes]) == (
        "fail",
        ["aten.linear.default"],
    )


@torch.no_grad()
def test_labels_that_are_text():
    model, task = nn.Linear(8, 4), TASKS["class names"]
    samples = [(x, list(map(str, task(model, x)))) for x in torch.randn(3, 4, 8)]
    settings = {"task": task, "labels": 1, "metrics": {"accuracy": 0.01}}
    assert report(model, samples, **settings).verdict == "pass"
    assert report(model, samples, **settings, **NEGATED).verdict == "fail"


def test_code_of_a_method_is_lowered():
    class Encoder(nn.Sequential):
        def encode(self, x):
            return self[0](x).tanh()

    options = {"faults": [{"at": "tanh"}]}
    found = report(
        Encoder(nn.Linear(8, 8)),
        [torch.randn(2, 8)],
        task=lambda model, x: model.encode(x),
        backend="planted:backend",
        options=options,
    )
    assert (found.parts, [node.name for each in found.culprits for node in each.nodes]) == (["encode"], ["tanh"])


@torch.no_grad()
def test_accuracy_ignores_padded_labels_and_refuses_those_that_never_match():
    model, settings = nn.Linear(8, 4), {"labels": 1, "metrics": {"accuracy": 0.05}}
    labels = torch.full((100,), -100)
    x = torch.randn(100, 8)
    labels[:3] = model(x).argmax(-1)[:3]
    assert report(model, [(x, labels)], **settings, **NEGATED).verdict == "fail"
    with pytest.raises(InputError, match="no build could miss"):
        report(model, [(x, labels.abs() + 10)], **settings, **NEGATED)


def test_cosine_fails_one_sample_of_nan_among_many():
    samples = [(torch.rand(2, 8),) for _ in range(200)]
    samples[77][0][0, 0] = 50
    options = {"faults": [{"at": "abs", "how": "nan", "above": 20}]}
    found = report(Net(torch.abs), samples, backend="planted:backend", options=options, metrics={"cosine": 0.99})
    assert found.verdict == "fail"


def test_fault_that_only_a_later_state_shows():
    def forward(self, x):
        return self.total.add_(3).abs() + x

    model = Net(forward, unused=nn.Identity())
    model.register_buffer("total", torch.zeros(8))
    options = {"faults": [{"at": "abs", "above": 20}]}
    samples, task = list(torch.randn(8, 8)), lambda model, x: model(x)
    found = report(model, samples, task=task, backend="planted:backend", options=options)
    assert [node.op for each in found.culprits for node in each.nodes] == ["aten.abs.default"]
