"""What the profiler and the trainer cost."""

import functools
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.peers import peers
from benchmarks.race import Contender, race, ratios, row, spread, steady
from benchmarks.workloads import LARGE, MEDIUM, SMALL, WORKLOADS, Workload
from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.trainer import Trainer


def each_step(step: Callable[[Workload], object]) -> Contender:
    def contender(workload: Workload, batches: Iterator[Any]) -> None:
        for _ in batches:
            step(workload)

    return contender


plain = each_step(Workload.step)


def profiled(**options: Any) -> Contender:
    def contender(workload: Workload, batches: Iterator[Any]) -> None:
        with (
            tempfile.TemporaryDirectory() as folder,
            MemProfiler(workload.model, workload.optimizer, log_dir=folder, **options) as profiler,
        ):
            for _ in batches:
                workload.step()
                profiler.step()

    return contender


def _milliseconds(times: list[float]) -> str:
    return f"{1000 * statistics.median(times):.1f} ms"


def untraced(device: str) -> None:
    row("workload", "plain step", "with the profiler", "plain again (the noise)", header=True)
    contenders = {"plain": plain, "profiled": profiled(trace=[]), "again": plain}
    for name, turns, steps in ((SMALL, 40, 10), (MEDIUM, 25, 2), (LARGE, 15, 1)):
        times = steady(contenders, functools.partial(WORKLOADS[name], device), turns, steps)
        cells = (spread(ratios(times[own], times["plain"])) for own in ("profiled", "again"))
        row(name, _milliseconds(times["plain"]), *cells)


def default_run(device: str) -> None:
    row("workload", "plain", "with the profiler", "ratio of totals", "ratio of turns", header=True)
    for name, steps in ((SMALL, 10), (MEDIUM, 2)):
        build = functools.partial(WORKLOADS[name], device)
        times = race({"plain": plain, "profiled": profiled()}, build, 2000 // steps, steps)
        base, ours = (steps * sum(times[own]) for own in times)
        turns = spread(ratios(times["profiled"], times["plain"]))
        row(name, f"{base:.1f} s", f"{ours:.1f} s", f"{ours / base:.3f}", turns)


def traced(device: str) -> None:
    contenders = {"plain": plain, "minitrain": profiled(trace=range(100))}
    contenders |= {name: each_step(step) for name, step in peers(device).items()}
    row("ms added to a step of", *list(contenders)[1:], "minitrain / MemTracker", header=True)
    for name, build in WORKLOADS.items():
        times = steady(contenders, functools.partial(build, device), 7, 1)
        base = times.pop("plain")
        added = {n: [1000 * (a - b) for a, b in zip(times[n], base, strict=True)] for n in times}
        share = spread(ratios(added["minitrain"], added["MemTracker"]), 2)
        row(f"{name}, {_milliseconds(base)}", *(spread(own, 0) for own in added.values()), share)


def _minitrain(workload: Workload, batches: Iterator[Any]) -> None:
    Trainer(Engine(workload.model, workload.optimizer)).fit(batches)


def _lightning(workload: Workload, batches: Iterator[Any]) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = workload.model

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return workload.optimizer

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    # Barebones is Lightning at its fastest: no logger, bar, checkpoints or summary.
    options = {"accelerator": workload.device, "devices": 1, "max_epochs": 1, "barebones": True}
    lightning.Trainer(**options).fit(Module(), batches)


def trainer(device: str) -> None:
    contenders = {"by hand": plain, "minitrain": _minitrain, "Lightning": _lightning}
    times = steady(contenders, functools.partial(WORKLOADS[SMALL], device), 40, 10)
    row("hand-written step", "minitrain, profiler off", "Lightning, barebones", header=True)
    base = times.pop("by hand")
    row(_milliseconds(base), *(spread(ratios(own, base)) for own in times.values()))
