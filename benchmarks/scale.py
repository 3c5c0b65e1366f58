"""Long runs and large traces."""

import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import nn

from benchmarks.race import Contender, in_child, race, ratios, row, spread
from benchmarks.workloads import Workload
from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.profiler.capture.meters import meter_for
from minitrain.profiler.run.reader import read_run
from minitrain.sizes import format_size
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import MemTraceHook, TensorBoardHook

STEPS = 100_000
_TURNS, _TURN_STEPS = 40, 50


class _Tiny(nn.Linear):
    def forward(self, points: torch.Tensor, labels: torch.Tensor) -> SimpleNamespace:
        return SimpleNamespace(loss=nn.functional.cross_entropy(super().forward(points), labels))


def _tiny(device: str) -> Workload:
    batch = {"points": torch.randn(16, 64), "labels": torch.randint(4, (16,))}
    return Workload(_Tiny(64, 4), batch, device)


def _trained_for(steps: int, folder: Path) -> Contender:
    """Trains alone in its first turn, so that its last turn ends at `steps`."""

    def contender(workload: Workload, batches: Iterator[Any]) -> None:
        alone = itertools.repeat(workload.batch, steps - _TURNS * _TURN_STEPS)
        engine = Engine(workload.model, workload.optimizer)
        Trainer(engine, [MemTraceHook(), TensorBoardHook()], folder).fit(
            itertools.chain(alone, batches)
        )

    return contender


def _command_seconds(*arguments: str) -> str:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        command = [sys.executable, "-m", "minitrain", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times):.2f} s"


def long_run(device: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        short, long = Path(scratch, "short"), Path(scratch, "long")
        contenders = {"short": _trained_for(STEPS // 10, short), "long": _trained_for(STEPS, long)}
        times = race(contenders, lambda: _tiny(device), _TURNS, _TURN_STEPS)
        steps = read_run(long)[0].steps
        grown = (steps[STEPS - 1].process_bytes - steps[STEPS // 10].process_bytes) / 2**20
        size = sum(path.stat().st_size for path in long.rglob("*") if path.is_file())
        row("what", "result", header=True)
        row("process memory, over that at 10,000 steps", f"{grown:+.1f} MiB")
        slowdown = spread(ratios(times["long"][1:-1], times["short"][1:-1]))
        row("time a step, as a multiple of that at 10,000 steps", slowdown)
        row("disk a step, with TensorBoard's memory and loss scalars", f"{size / STEPS:.0f} bytes")
        row("`minitrain show`", _command_seconds("show", str(long)))
        row("`minitrain --help`", _command_seconds("--help"))


class _Repeat(nn.Linear):
    times = 1

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        points = super().forward(points)
        for _ in range(self.times):
            points = points.tanh()
        return points


def _layers(count: int) -> nn.Module:
    return nn.Sequential(*(m for _ in range(count) for m in (nn.Linear(8, 8), nn.Tanh())))


def _ops(count: int) -> nn.Module:
    model = _Repeat(8, 8)
    model.times = count
    return model


def _tensors(count: int) -> nn.Module:
    model = nn.Linear(8, 8)
    meter_for(torch.device("cpu"))  # as `minitrain train` does before it builds a data set
    pairs = range(count // 2)
    model.samples = [(torch.from_numpy(numpy.ones(8)), torch.ones(8)) for _ in pairs]
    return model


def _costs(build: Callable[[int], nn.Module], size: int, device: str) -> tuple[float, int, float]:
    """The seconds and bytes that tracing adds to a step, and the seconds that `enable` takes."""
    with torch.device(device):
        model = build(size)
    optimizer, costs = torch.optim.AdamW(model.parameters()), []

    def step() -> None:
        model(torch.ones(4, 8, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # the first makes the optimizer's state, and on CUDA loads cuBLAS and the kernels
    began = time.perf_counter()
    with MemProfiler(model, optimizer, trace=[3]) as profiler:
        enabling = time.perf_counter() - began
        for _ in range(2):
            began = time.perf_counter()
            for _ in range(2):  # a trace starts as the step before it ends
                step()
                profiler.step()
            most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            costs.append((time.perf_counter() - began, most))
    return costs[1][0] - costs[0][0], costs[1][1] - costs[0][1], enabling


def large_trace(device: str) -> None:
    row("from, to", "time added", "memory added", "`enable`", header=True)
    cases = {"layers": (_layers, 300), "ops": (_ops, 3000), "live tensors": (_tensors, 10_000)}
    seconds = "{:.2f} s".format
    for name, (build, size) in cases.items():
        runs = [[in_child(_costs, build, n, device) for n in (size, 10 * size)] for _ in range(5)]
        cells = []
        for part, show in enumerate((seconds, format_size, seconds)):
            small, large = ([run[index][part] for run in runs] for index in (0, 1))
            medians = ", ".join(show(statistics.median(own)) for own in (small, large))
            cells.append(f"{medians}: {spread(ratios(large, small), 1)}")
        row(f"{size:,}, {10 * size:,} {name}", *cells)
