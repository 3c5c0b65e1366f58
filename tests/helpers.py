"""Ways to run the product, shared by the tests."""

import gc
import inspect
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from minitrain.profiler import MemProfiler

ROOT = Path(__file__).parents[1]
MIB = 2**20
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch is too new")
TOY = """\
seed: 0
model: {type: Linear, in_features: 8, out_features: 2}
criterion: {type: CrossEntropyLoss}
optimizer:
  type: AdamW
  lr: 0.001
data:
  train: {type: tests.helpers.blobs, size: 64}
  batch_size: 8
engine:
  gradient_accumulation: 2
  gradient_clipping: 1.0
trainer:
  max_steps: 4
"""


def blobs(size=64):
    points = torch.randn(size, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(points, (points.sum(1) > 0).long())


def images():
    return TensorDataset(torch.rand(512, 1, 8, 8), torch.randint(10, (512,)))


def unpicklable_blobs():
    """Only a forked worker can be given these."""
    data = blobs()
    data.transform = lambda sample: sample
    return data


def write(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def environment(**extra):
    return {**os.environ, **extra}


def python(*args, check=True, typed=None, **env):
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(
        command, input=typed, capture_output=True, text=True, env=environment(**env), timeout=400
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def heeding_modes(*args):
    """The command, in a process that files' modes bind, even if it is root's."""
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root may read and write any file")
    as_user = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    command = [*as_user, sys.executable, "-m", "minitrain", *args]
    return subprocess.run(command, capture_output=True, text=True, env=environment())


def torchrun(*args, ranks=2, check=True):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    enough = torch.cuda.device_count() >= ranks
    env = {} if enough else {"CUDA_VISIBLE_DEVICES": ""}
    return python("-m", "torch.distributed.run", *options, *args, check=check, **env)


def report(source, **choice):
    """What `show --json` prints, for a run's folder or a profiler."""
    from minitrain.profiler.analysis.summary import summarize
    from minitrain.profiler.run.reader import read_run
    from minitrain.profiler.views.as_json import summary_json

    run = source.log_dir if isinstance(source, MemProfiler) else Path(source)
    return json.loads(json.dumps(summary_json(summarize(read_run(run), **choice))))


def scalars(run, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.value for event in EventAccumulator(run).Reload().Scalars(tag)]


def train_steps(result):
    return [step for step in result["steps"] if step["mode"] == "train"]


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


def line_of(function, text):
    """The end of the source string of the one line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    (number,) = [first + index for index, line in enumerate(lines) if text in line]
    return f"{Path(inspect.getsourcefile(function)).name}:{number}"


def nbytes(tensors):
    """What distinct tensors take on their device: CUDA rounds each up to 512 bytes."""
    return sum(-(-t.nbytes // 512) * 512 if t.is_cuda else t.nbytes for t in tensors)


def mlp(width=64, layers=2):
    stack = [m for _ in range(layers) for m in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*stack)


def loop(model, optimizer, loss_of, steps=4, each=None, **options):
    """A plain loop under the profiler. Returns its report."""
    gc.collect()  # earlier tests' garbage would count, until it is freed in some step
    with MemProfiler(model, optimizer, **options) as profiler:
        for step in range(steps):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            if each is not None:
                each(step)
            profiler.step()
    return report(profiler)


def same_weights(one, other, **tolerance):
    one, other = (m.state_dict() if isinstance(m, nn.Module) else m for m in (one, other))
    torch.testing.assert_close(dict(one), dict(other), **(tolerance or {"rtol": 0, "atol": 0}))
