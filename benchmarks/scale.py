"""Long runs and large traces."""

import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarks.race import Contender, in_child, race, ratios, row, spread
from benchmarks.workloads import Workload
from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.profiler.run.reader import read_run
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
