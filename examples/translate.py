"""A pretrained translator, its task and its data: trt-minimize translate.py:build --task translate.py:translate"""

import itertools
import random

import torch
import transformers

NAME = "google/flan-t5-small"
WHO = ["The mayor", "My neighbour", "A young doctor", "The old teacher", "Our team", "Her brother", "The company"]
WHAT = ["bought a small house", "lost the keys", "wrote a long letter", "opened a new shop", "sold the red car"]
WHEN = ["last week", "in the winter", "after the meeting", "near the station", "without any help", "on Monday"]


def batches(first, count):
    """Batches of four sentences, from the `first` on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    texts = [f"translate English to German: {' '.join(words)}." for words in itertools.product(WHO, WHAT, WHEN)]
    random.Random(0).shuffle(texts)
    for at in range(first, first + count):
        yield tokenizer(texts[4 * at : 4 * at + 4], padding=True, return_tensors="pt")


def build():
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32), batches(0, 16)


def translate(model, input_ids, attention_mask):
    return model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=12, do_sample=False)


def changed(expected, got):
    """The share of sentences that are translated differently."""
    length = max(expected.shape[1], got.shape[1])
    a, b = (torch.nn.functional.pad(each, (0, length - each.shape[1])) for each in (expected, got))
    return (a != b).any(1).float().mean()
