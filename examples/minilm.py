"""A pretrained sentence encoder. Each function returns a model and its inputs: trt-minimize minilm.py:encoder"""

import torch
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The harbour froze early that year, and the ferry stayed in port until the middle of March.",
    "How do I reset my password?",
    "Preheat the oven, then fold the egg whites into the batter.",
    "Shares fell by four percent after the company cut its forecast.",
]


def encoder(**options):
    model = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32, use_cache=False, **options)
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    return model, dict(batch)


def int8():
    return _quantized("INT8_DEFAULT_CFG")


def fp8():
    return _quantized("FP8_DEFAULT_CFG")


def _quantized(config):
    import modelopt.torch.quantization as mtq

    model, batch = encoder(attn_implementation="eager")
    return mtq.quantize(model, getattr(mtq, config), lambda model: model(**batch)), batch
