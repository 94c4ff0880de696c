"""python -m benchmarks.onnx_speed [FOLDER]: the ONNX route on a GPU, against one export and build, and Polygraphy.

It uses ConvNeXt, because TensorRT-RTX 1.4 on an H200 gets the ONNX export of ResNet-50 wrong in about half its calls.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import measure
from benchmarks.speed import PYTHON, figures, files, ours, polygraphy

MODEL = "convnext_tiny"
BACKEND = "--backend", "onnx-tensorrt"
FLOOR = """
import sys, torch
from trt_minimize.backends.onnx.builder import Builder
program, (x,) = torch.export.load(sys.argv[1]), torch.load(sys.argv[2])
torch.onnx.export(program, (), sys.argv[3], input_names=["x"], verbose=False)
(got,) = Builder(sys.argv[3]).run({"x": x.cuda()})
with torch.no_grad():
    expected = program.module().cuda()(x.cuda())
print(f"error {(got - expected).norm() / expected.norm():.2g}")
"""
WRITE = f"import pathlib, sys, benchmarks.nan_node as n; n.write(pathlib.Path(sys.argv[1]), {MODEL!r}, 'features.5.2')"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else name)
        folder.mkdir(exist_ok=True)
        list(threads.map(measure, ([*PYTHON, "fixtures", folder, MODEL], [sys.executable, "-c", WRITE, folder])))
        peer = threads.submit(polygraphy, folder)
        floor = measure([sys.executable, "-c", FLOOR, *files(folder, MODEL), folder / "floor.onnx"])
        print(f"{MODEL}, floor: {floor.out.strip() or floor.screen[-300:]}; {figures(floor, floor)}", flush=True)
        run = ours(folder, MODEL, *BACKEND)
        print(f"{MODEL}: {run.out}; {figures(run, floor)}", flush=True)
        (planted := folder / "planted.py").write_text("import benchmarks.nan_node as n; n.plant_in_exporter()")
        run = ours(folder, "nan_node", *BACKEND, "--import", planted)
        print(f"nan_node: {run.out}; {figures(run, floor)}", flush=True)
        peer.result()
