"""Each tool's peak for a steady step, against the allocator's own events."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import sizes
from benchmarks.peers import peers
from benchmarks.race import in_child, row
from benchmarks.workloads import Workload
from minitrain.profiler import MemProfiler


def _truth(build: Callable[[], Workload], device: str) -> tuple[int, int]:
    """Bytes live before the third step, and at its peak. minitrain takes no part."""
    if device != "cpu":
        workload = _warm(build)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        workload.step()
        return before, torch.cuda.max_memory_allocated()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        workload = _warm(build)
        with torch.autograd.profiler.record_function("measured"):
            workload.step()
    live, before, peak = 0, None, 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "measured":
            before = peak = live
        live += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, live)
    return before, peak


def _warm(build: Callable[[], Workload]) -> Workload:
    workload = build()
    workload.step()
    workload.step()
    return workload


def _minitrain(workload: Workload, trace: list[int]) -> dict:
    with MemProfiler(workload.model, workload.optimizer, trace=trace) as profiler:
        workload.step()
        profiler.step()
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(profiler.to_file(Path(folder, "run.json")).read_text())


def main(device: str) -> None:
    tools = {
        "minitrain's counters": lambda workload: _minitrain(workload, [])["peak_bytes"],
        "minitrain's trace": lambda workload: _minitrain(workload, [0])["trace"]["peak_bytes"],
        **peers(device),
    }
    row("workload", "true peak, bytes", *tools, header=True)
    for _, label, build in sizes.on(device):
        (before, truth), cells = in_child(_truth, build, device), []
        for tool, measure in tools.items():
            peak = in_child(lambda own, make: own(_warm(make)), measure, build)
            # The tools that see only the step are given what was live before it.
            error = peak + before * (not tool.startswith(("minitrain", "MemTracker"))) - truth
            cells.append(f"{error:+,} ({error / truth:+.2%})" if error else "0")
        row(label, f"{truth:,}", *cells)
