"""python -m benchmarks.precision [MODEL...]: our error under --precision beside a direct cast's."""

import copy
import sys

import torch
import transformers
from torch import nn

from trt_minimize.executor.pool import open_pool
from trt_minimize.hunt.pipeline import hunt
from trt_minimize.settings import Settings
from trt_minimize.target.resources import Resources

TEXT = "The harbour froze early that year, and the ferry stayed in port until the middle of March."


class FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def text(name, kind, *more):
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    model = kind.from_pretrained(name)
    for part in model.modules():
        if hasattr(part, "config"):
            part.config.use_cache = False
    return FirstOutput(model, ["input_ids", *more]), (ids, *(ids.clone() for _ in more))


def image(name, kind):
    smooth = nn.functional.interpolate(torch.randn(1, 3, 14, 14), size=112, mode="bicubic")
    return FirstOutput(kind.from_pretrained(name), ["pixel_values"]), (smooth,)


def speech(name):
    seconds = torch.arange(8000) / 16000
    sweep = torch.sin(2 * torch.pi * 200 * seconds * (1 + 2 * seconds)) + 0.1 * torch.randn(8000)
    return FirstOutput(transformers.AutoModelForCTC.from_pretrained(name), ["input_values"]), (sweep[None],)


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": lambda name: text(name, transformers.AutoModel),
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda name: text(name, transformers.AutoModelForCausalLM),
    "google/flan-t5-small": lambda name: text(name, transformers.AutoModelForSeq2SeqLM, "decoder_input_ids"),
    "facebook/dinov2-small": lambda name: image(name, transformers.AutoModel),
    "microsoft/resnet-50": lambda name: image(name, transformers.AutoModelForImageClassification),
    "facebook/wav2vec2-base-960h": speech,
}


@torch.no_grad()
def direct(model, inputs, dtype):
    def called(dtype):
        return copy.deepcopy(model).to(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in inputs)).double()

    expected = called(torch.float32)
    return float((called(dtype) - expected).norm() / expected.norm())


def main():
    for name in sys.argv[1:] or MODELS:
        torch.manual_seed(0)
        model, inputs = MODELS[name](name)
        cells = []
        for precision, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
            settings = Settings(backend="eager", precision=precision, device="cpu", verdict_only=True)
            with open_pool(0) as pool:
                report = hunt(model.eval(), inputs, settings, Resources(pool))
            cells += [f"{direct(model, inputs, dtype):.2e}", f"{report.error.relative_l2:.2e} ({report.verdict})"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
