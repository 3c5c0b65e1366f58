import gc
import os
import subprocess

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # two test workers share two cores
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ["PYTHONPATH"] = os.path.dirname(os.path.dirname(__file__))  # for the fork server

import torch

from minitrain.profiler.capture.meters import meter_for
from tests import models


def pytest_addoption(parser):
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", default=default, help="where tests that take a device run")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_collection_finish():
    """Load the models' libraries now, so that they are frozen with the rest."""
    for build in (models.gpt2, models.llama, models.bert, models.resnet):
        build()
    meter_for(torch.device("cpu"))  # and before that, or every run would warn of it


@pytest.fixture
def device(request):
    gc.collect()  # earlier tests' garbage would count towards a peak
    torch.cuda.empty_cache()  # and their cache would look like fragmentation
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _earlier_objects_frozen():
    """Libraries and their caches hold a million, which every collection and census would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def on_a_disk():
    """Where files are kept in memory, the system cannot take their pages back."""
    if b"tmpfs" in subprocess.check_output(["stat", "-f", "."]):
        pytest.skip("the temporary folder is in memory")
