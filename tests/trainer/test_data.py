import multiprocessing
import os
import subprocess
import time

import psutil
import pytest
import torch

from minitrain.trainer.data import Loader
from tests.helpers import python


class Decoded:
    """Stops a decoder once it has read enough, as with ffmpeg."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        decoder = subprocess.Popen(["sleep", "20"])
        decoder.terminate()
        return decoder.wait()


def test_a_worker_can_terminate_a_process_that_it_starts():
    assert [batch.tolist() for batch in Loader(Decoded(), 1, num_workers=1)] == [[-15]]


class Stuck:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        time.sleep(600 * index)
        return os.getpid()


def test_a_stuck_worker_ends_with_its_iterator(monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)
    batches = iter(Loader(Stuck(), 1, num_workers=1))
    pid = int(next(batches))
    (worker,) = [child for child in multiprocessing.active_children() if child.pid == pid]
    del batches
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_stuck_worker_does_not_hold_up_the_exit(method):
    code = f"""
import multiprocessing
from tests.trainer.test_data import Loader, Stuck
multiprocessing.set_start_method("{method}")
batches = iter(Loader(Stuck(), 1, num_workers=1))
print(int(next(batches)))
"""
    result = python("-c", code)
    assert not psutil.pid_exists(int(result.stdout)) and not result.stderr
