"""Long runs and large traces."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn

from benchmarks.race import in_child, row
from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import BaseHook, MemTraceHook, TensorBoardHook

STEPS = 100_000


class _Marks(BaseHook):
    """The time and the process memory, every 1,000 steps."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[float, int]] = []

    def between_steps(self, trainer: Trainer) -> None:
        if not trainer.states["step"] % 1000:
            self.marks.append((time.perf_counter(), psutil.Process().memory_info().rss))


def _train(device: str, folder: str) -> list[tuple[float, int]]:
    model = nn.Linear(64, 4).to(device)
    engine = Engine(model, torch.optim.SGD(model.parameters()), nn.CrossEntropyLoss())
    batches, marks = [(torch.randn(16, 64), torch.randint(4, (16,)))] * 1000, _Marks()
    hooks = [MemTraceHook(), TensorBoardHook(), marks]
    Trainer(engine, hooks, log_dir=folder).fit(batches, max_steps=STEPS)
    return marks.marks


def _command_seconds(*arguments: str) -> str:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        command = [sys.executable, "-m", "minitrain", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times):.2f} s"


def long_run(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        marks = in_child(_train, device, folder)
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        row("what", "result", header=True)
        grown = (marks[-1][1] - marks[9][1]) / 2**20
        row("process memory at 100,000 steps, over that at 10,000", f"{grown:+.1f} MiB")
        for name, last in (("10,000", 9), ("100,000", 99)):
            seconds = [marks[n][0] - marks[n - 1][0] for n in range(last - 8, last + 1)]
            row(f"time a step, nearing {name}", f"{statistics.median(seconds):.3f} ms")
        size = sum(path.stat().st_size for path in files)
        row("disk a step, with TensorBoard's memory and loss scalars", f"{size / STEPS:.0f} bytes")
        row("`minitrain show`", _command_seconds("show", folder))
        row("`minitrain --help`", _command_seconds("--help"))


def _trace_cost(layers: int, device: str) -> tuple[float, int]:
    """Seconds and bytes that tracing adds to a step."""
    model = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(8, 8), nn.Tanh())))
    optimizer, costs = torch.optim.AdamW(model.to(device).parameters()), []
    with MemProfiler(model, optimizer, trace=[3]) as profiler:
        for _ in range(2):
            began = time.perf_counter()
            for _ in range(2):  # a trace starts as the step before it ends
                model(torch.ones(4, 8, device=device)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                profiler.step()
            most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            costs.append((time.perf_counter() - began, most))
    return costs[1][0] - costs[0][0], costs[1][1] - costs[0][1]


def large_trace(device: str) -> None:
    row("layers", "time added", "memory added", header=True)
    runs = [{n: in_child(_trace_cost, n, device) for n in (300, 3000)} for _ in range(3)]
    small, large = (
        [statistics.median(run[n][part] for run in runs) for part in (0, 1)] for n in (300, 3000)
    )
    for layers, (seconds, size) in ((300, small), (3000, large)):
        row(f"{layers:,}", f"{seconds:.2f} s", f"{size / 2**20:.0f} MiB")
    row("ratio", *(f"{b / a:.1f}" for a, b in zip(small, large, strict=True)))
