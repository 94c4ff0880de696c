"""Pretrained models for `benchmarks.fastest`, each with samples of one shape. A GPU gets larger ones."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from benchmarks.precision import FirstOutput
from benchmarks.tasks import crops
from examples import translate

COUNT = 8  # the samples that a tool gets, and as many new ones


def cosine(expected, got):
    pair = (torch.as_tensor(x).cpu().double().flatten() for x in (expected, got))
    return float(torch.cosine_similarity(*pair, dim=0))


@dataclass
class Case:
    model: nn.Module
    samples: list  # of tuples
    task: Callable | None = None
    parts: tuple = ("",)  # the modules that become files
    metric: Callable = cosine
    limit: float = 0.99

    def run(self, model, sample):
        return self.task(model, *sample) if self.task else model(*sample)


def sentences():
    tokenizer = transformers.AutoTokenizer.from_pretrained(translate.NAME)
    batches = translate.batches(0, 2 * COUNT)
    return [tokenizer.batch_decode(each.input_ids, skip_special_tokens=True) for each in batches]


def minilm(device):
    name, batches, length = "sentence-transformers/all-MiniLM-L6-v2", sentences(), 13
    if device == "cuda":
        length = 128
        batches = [[" ".join(each[at % 4] for at in torch.randperm(16)) for _ in range(32)] for each in batches]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = (tokenizer(each, truncation=True, max_length=length, return_tensors="pt").input_ids for each in batches)
    model = transformers.AutoModel.from_pretrained(name, use_cache=False, attn_implementation="eager")
    return Case(FirstOutput(model, ["input_ids"]).eval().to(device), [(x.to(device),) for x in ids])


def resnet50(device):
    batch, size = (16, 224) if device == "cuda" else (1, 112)
    images = torch.stack([x for _, x in crops(0, 2 * COUNT * batch, size)]).to(device)
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Case(FirstOutput(model, ["pixel_values"]).eval().to(device), [(x.clone(),) for x in images.split(batch)])


class Decoder(nn.Module):
    def __init__(self, t5):
        super().__init__()
        self.stack, self.head, self.scale = t5.decoder, t5.lm_head, t5.config.d_model**-0.5

    def forward(self, tokens, encoded, mask):
        hidden = self.stack(tokens, encoder_hidden_states=encoded, encoder_attention_mask=mask)[0]
        return self.head(hidden * self.scale)


def greedy(model, ids, mask):
    """It has no cache, so each of its modules can be one file."""
    encoded, tokens = model.encoder(ids, mask), ids.new_zeros(len(ids), 13)
    for at in range(12):
        tokens[:, at + 1] = model.decoder(tokens.clone(), encoded, mask)[:, at].argmax(-1)
    return tokens


def t5(device):
    name = "google-t5/t5-small"
    whole = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, use_cache=False, attn_implementation="eager")
    encoder = FirstOutput(whole.encoder, ["input_ids", "attention_mask"])
    model = nn.ModuleDict({"encoder": encoder, "decoder": Decoder(whole)}).eval().to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = (tokenizer(each, padding="max_length", max_length=24, return_tensors="pt") for each in sentences())
    samples = [(each.input_ids.to(device), each.attention_mask.to(device)) for each in batches]
    return Case(model, samples, greedy, tuple(model), translate.changed, 0.1)


CASES = {"minilm": minilm, "resnet50": resnet50, "t5": t5}
