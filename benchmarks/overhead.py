"""What the profiler and the trainer cost."""

import importlib
import logging
import math
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

from benchmarks import sizes
from benchmarks.peers import peers
from benchmarks.race import (
    Contender,
    each_step,
    interval,
    plain,
    ratios,
    repeated,
    row,
    spread,
    steady,
)
from benchmarks.sizes import LARGE, MEDIUM, SHORTER, SMALL
from benchmarks.workloads import Workload
from minitrain.engine import Engine
from minitrain.profiler import MemProfiler
from minitrain.trainer import Trainer
from minitrain.trainer.hooks import MemTraceHook, TensorBoardHook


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
    columns = "with the profiler", "95% interval", "after a trace", "plain again"
    row("workload", "races", "plain step", *columns, header=True)
    contenders = {"plain": plain, "profiled": profiled(trace=[])}
    contenders |= {"after": profiled(trace=[0]), "again": plain}  # the first turns are not timed
    # Each race times a multiple of 10 steps, so that it has its share of TensorBoard's flushes.
    plan = {SHORTER: (80, 10, 5), SMALL: (80, 10, 5), MEDIUM: (50, 10, 1), LARGE: (20, 10, 1)}
    for name, label, build in sizes.on(device):
        times = steady(contenders, build, *plan[name])
        base = times.pop("plain")
        ours, after, again = (ratios(own, base) for own in times.values())
        cells = spread(ours), interval(ours), spread(after), spread(again)
        row(label, len(ours), _milliseconds(base), *cells)


def default_run(device: str) -> None:
    columns = "with the profiler", "95% interval", "start-up and traces", "the rest"
    row("workload", "runs", "plain run", *columns, header=True)
    contenders = {"plain": plain, "profiled": profiled()}
    plan = {SHORTER: (11, 10), SMALL: (30, 10), MEDIUM: (5, 2)}
    for name, label, build in sizes.on(device, *plan):
        races, steps = plan[name]
        results = repeated(contenders, build, races, 2000 // steps, steps)
        base, ours = ([steps * sum(times[own]) for times in results] for own in contenders)
        cells = spread(ratios(ours, base)), interval(ratios(ours, base))
        turns = math.ceil(3 / steps)  # the traces are of steps 0 and 2
        first = [steps * (sum(t["profiled"][:turns]) - sum(t["plain"][:turns])) for t in results]
        later = [sum(t["profiled"][turns:]) / sum(t["plain"][turns:]) for t in results]
        parts = _milliseconds(first), f"{statistics.median(later):.3f}"
        row(label, len(results), f"{statistics.median(base):.1f} s", *cells, *parts)


def traced(device: str) -> None:
    contenders = {"plain": plain, "minitrain": profiled(trace=range(100))}
    contenders |= {name: each_step(step) for name, step in peers(device).items()}
    row("ms added to a step of", *list(contenders)[1:], "minitrain / MemTracker", header=True)
    for _, label, build in sizes.on(device):
        times = steady(contenders, build, 7, 2, 1)
        base = times.pop("plain")
        added = {n: [1000 * (a - b) for a, b in zip(times[n], base, strict=True)] for n in times}
        share = spread(ratios(added["minitrain"], added["MemTracker"]), 2)
        row(f"{label}, {_milliseconds(base)}", *(spread(own, 0) for own in added.values()), share)


def _minitrain(workload: Workload, batches: Iterator[Any]) -> None:
    Trainer(Engine(workload.model, workload.optimizer)).fit(batches)


def _as_launched(workload: Workload, batches: Iterator[Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        hooks = [MemTraceHook(trace=[]), TensorBoardHook()]
        Trainer(Engine(workload.model, workload.optimizer), hooks, folder).fit(batches)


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
    importlib.import_module("lightning")  # once, and not in every race
    contenders = {
        "by hand": plain,
        "minitrain, profiler off": _minitrain,
        "Lightning, barebones": _lightning,
        "minitrain with the profiler and TensorBoardHook, untraced": _as_launched,
    }
    _, first, *others = contenders
    row("workload", "races", "step by hand", first, "95% interval", *others, header=True)
    for _, label, build in sizes.on(device, SHORTER, SMALL):
        times = steady(contenders, build, 60, 10, 5)
        base = times.pop("by hand")
        ours, *rest = (ratios(own, base) for own in times.values())
        row(label, len(base), _milliseconds(base), spread(ours), interval(ours), *map(spread, rest))
