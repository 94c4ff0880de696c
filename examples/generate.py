"""Generate text under torch.compile: python generate.py [MODEL]. With no MODEL, a small Llama gets random weights."""

import sys

import torch
import transformers

if torch.cuda.is_available():
    import torch_tensorrt  # noqa: F401

torch.manual_seed(0)
if len(sys.argv) > 1:
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
else:
    sizes = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2))
model = model.eval().to("cuda" if torch.cuda.is_available() else "cpu")

model.forward = torch.compile(model.forward, backend="tensorrt", dynamic=False)
prompt = torch.tensor([[464, 262, 286, 318, 257]], device=model.device)
model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2, do_sample=False)
