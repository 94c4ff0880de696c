"""python -m benchmarks.onnx_script: what `run` adds to a healthy script that exports a model and calls it 20 times."""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure

RUNS = 3
SCRIPT = """
import sys, onnxruntime, torch, transformers

if sys.argv[1] == "resnet50":
    model, x = transformers.ResNetForImageClassification(transformers.ResNetConfig()), torch.randn(1, 3, 224, 224)
else:
    model, x = transformers.BertForSequenceClassification(transformers.BertConfig()), torch.randint(9999, (1, 64))
torch.onnx.export(model.eval(), (x,), "model.onnx", input_names=["x"], verbose=False)
session = onnxruntime.InferenceSession("model.onnx")
for call in range(20):
    session.run(None, {"x": x.roll(call, -1).numpy()})
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(SCRIPT)
        for model in ("resnet50", "bert"):
            commands = (
                [sys.executable, "script.py", model],
                [sys.executable, "-m", "trt_minimize", "run", "script.py", model],
            )
            runs = [[measure(command, cwd=folder) for command in commands] for _ in range(RUNS)]
            alone, observed = (statistics.median(run.seconds for run in each) for each in zip(*runs, strict=True))
            codes = {run.code for pair in runs for run in pair}
            print(
                f"| {model} | {alone:.1f} s | {observed:.1f} s | {observed / alone:.2f} | exit codes {codes}",
                flush=True,
            )


if __name__ == "__main__":
    main()
