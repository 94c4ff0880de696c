import importlib.util

import pytest
import torch

pytest.register_assert_rewrite("support")
torch.set_num_threads(1)  # tests run side by side, and threads that spin for one core make small ops crawl
PACKAGES = {"tensorrt": "torch_tensorrt", "nvfuser": "nvfuser_direct", "onnx_tensorrt": "onnxscript"}  # by marker


def pytest_runtest_setup(item):
    markers = {marker.name for marker in item.iter_markers()}
    if markers & {"gpu", *PACKAGES} and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    for package in (PACKAGES[name] for name in markers & PACKAGES.keys()):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
