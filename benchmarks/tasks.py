"""python -m benchmarks.tasks [CASE...]: hunts of tasks on the CPU, each with its fix tried on new samples.

It needs transformers, ModelOpt, and the photographs that ship with scikit-image.

The images are random crops of those. The ResNet's labels are model-labelled: they are the float model's own answers.
"""

import copy
import itertools
import random
import sys
import time

import torch
import transformers
from skimage import data

from examples import translate
from trt_minimize import TensorRTMinimizer, TensorRTMinimizerSetting, apply_fix

PHOTOS = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]


def crops(seed, count, size):
    """Each is the index of a photograph, and a random part of it as the models take it."""
    rng, mean, deviation = random.Random(seed), torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    for _ in range(count):
        photo = torch.from_numpy(PHOTOS[at := rng.randrange(len(PHOTOS))])
        side = int(min(photo.shape[:2]) * rng.uniform(0.6, 1))
        top, left = (rng.randint(0, length - side) for length in photo.shape[:2])
        part = ((photo[top : top + side, left : left + side] / 255 - mean) / deviation).permute(2, 0, 1)
        yield at, torch.nn.functional.interpolate(part[None], size, mode="bilinear", antialias=True)[0]


def t5():
    settings = {"task": translate.translate, "precision": "fp16", "metrics": {translate.changed: 0.1}}
    return translate.build()[0], lambda new: translate.batches(24 * new, 24), settings


def detect(model, pixel_values):
    outputs = model(pixel_values=pixel_values)
    return outputs.logits.softmax(-1)[0, :, :-1].amax(-1), outputs.pred_boxes[0] * pixel_values.shape[-1]


def box_shift(expected, got):
    """The mean shift, in pixels, of the boxes that the reference finds."""
    found = expected[0] >= min(0.5, expected[0].max())
    return (expected[1] - got[1])[found].abs().amax(-1).mean()


def detr(pixels=1.0):
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    settings = {"task": detect, "precision": "bf16", "metrics": {box_shift: pixels}}
    return model, lambda new: (x[None] for _, x in crops(new, 32, 320)), settings


def detr_strict():
    return detr(0.5)


def int8():
    """Each crop is labelled by the float model."""
    import modelopt.torch.quantization as mtq

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    labeller = copy.deepcopy(model)

    def batches(new, count=32):
        images = (x for _, x in crops(new, 8 * count, 160))
        while batch := list(itertools.islice(images, 8)):
            yield (x := torch.stack(batch)), labeller(x).logits.argmax(-1)

    mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda model: [model(x) for x, _ in batches(7, 4)])
    return model, batches, {"reference": "float", "labels": 1, "metrics": {"accuracy": 0.05}}


def error_on(samples, model, fixed, settings):
    """The metric's error, computed here and not by the package. Also the seconds that `fixed` took."""
    (metric,), errors, seconds = settings["metrics"], [], 0.0
    for sample in samples:
        args, kwargs = (
            ((), sample) if hasattr(sample, "keys") else (sample[:1] if metric == "accuracy" else [sample], {})
        )
        task = settings.get("task", lambda model, x: model(x).logits.argmax(-1))
        expected, started = task(model, *args, **kwargs), time.perf_counter()
        got = task(fixed, *args, **kwargs)
        seconds += time.perf_counter() - started
        right = [(each == sample[1]).float().mean() for each in (expected, got)] if metric == "accuracy" else None
        errors.append(float(right[0] - right[1] if right else metric(expected, got)))
    return sum(errors) / len(errors), seconds / len(errors)


@torch.no_grad()
def measure(case):
    model, samples, settings = case()
    chosen = TensorRTMinimizerSetting(backend="eager", device="cpu", fix=True, **settings)
    hunt = TensorRTMinimizer(model.eval(), samples(0), settings=chosen)
    report, reference = hunt.report(), copy.deepcopy(model)
    hunt.print_reports()
    for module in reference.modules():
        getattr(module, "disable", lambda: None)()  # its quantizers
    error, seconds = error_on(samples(1), reference, apply_fix(model, None, report), settings)
    evaluations = report.stats.seconds / (seconds * report.fix.samples_searched)
    print(
        f"{case.__name__}: {error:.3g} on new samples; {report.stats.seconds:.0f} s, or {evaluations:.0f} evaluations"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("t5", "detr", "detr_strict", "int8"):
        with torch.no_grad():
            measure(globals()[name])
