import importlib.util

import pytest
import torch

pytest.register_assert_rewrite("support")
torch.set_num_threads(1)  # tests run side by side, and threads that spin for one core make small ops crawl


def pytest_runtest_setup(item):
    needs_tensorrt = item.get_closest_marker("tensorrt")
    if (needs_tensorrt or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if needs_tensorrt and not importlib.util.find_spec("torch_tensorrt"):
        pytest.skip("needs Torch-TensorRT")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
