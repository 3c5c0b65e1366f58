"""Time contenders in turn, each in a process of its own.

The counting allocator stays for the life of a process, so "plain" has to be another process.
Short turns put each pair of timings under the same machine load.
"""

import ctypes
import math
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy
import torch

from benchmarks.workloads import Workload

Contender = Callable[[Workload, Iterator[Any]], None]  # takes one step for each batch
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FORK = multiprocessing.get_context("fork")
most_races, most_seconds = sys.maxsize, math.inf  # for each figure; set by --races and --seconds
LEAST_RACES = 3  # for quartiles


def each_step(step: Callable[[Workload], object]) -> Contender:
    def contender(workload: Workload, batches: Iterator[Any]) -> None:
        for _ in batches:
            step(workload)

    return contender


plain = each_step(Workload.step)


def in_child(function: Callable[..., Any], *args: Any) -> Any:
    ours, theirs = _FORK.Pipe()
    process = _FORK.Process(target=lambda: theirs.send(function(*args)))
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def _shuffle_heap() -> None:
    """Or each fork's heap grows at the same steps, and more races never average that cost out."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    blocks = [libc.malloc(int(2 ** random.uniform(4, 16))) for _ in range(1000)]
    for block in random.sample(blocks, 500):
        libc.free(ctypes.c_void_p(block))


def _compete(
    contender: Contender, build: Callable[[], Workload], turns: int, steps: int, pipe: Connection
) -> None:
    # Left alone, glibc hands freed memory back and faults it in again, by an amount that differs
    # from process to process by more than the costs that are measured here.
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
    _shuffle_heap()
    workload = build()
    workload.step()  # every contender starts with the optimizer's state and warm kernels

    def end_turn(began: float) -> None:
        if workload.device != "cpu":
            torch.cuda.synchronize()
        pipe.send(time.perf_counter() - began)

    def batches() -> Iterator[Any]:
        nonlocal began
        for turn in range(turns):
            if turn:
                end_turn(began)
                pipe.recv()
                began = time.perf_counter()
            yield from [workload.batch] * steps

    pipe.send("ready")
    pipe.recv()
    began = time.perf_counter()
    contender(workload, batches())
    end_turn(began)


def race(
    contenders: dict[str, Contender], build: Callable[[], Workload], turns: int, steps: int
) -> dict[str, list[float]]:
    """Seconds a step in each turn. The first includes setting up, and the last, closing down."""
    pipes, processes = {}, []  # in any order: the first and the last run twice in a row
    for name, contender in random.sample(list(contenders.items()), len(contenders)):
        pipes[name], theirs = _FORK.Pipe()
        args = contender, build, turns, steps, theirs
        # A daemon, or when one fails, the others would wait for their turn for ever.
        processes.append(_FORK.Process(target=_compete, args=args, daemon=True))
        processes[-1].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(turns):
        for name in reversed(pipes) if turn % 2 else pipes:
            pipes[name].send("go")
            times[name].append(pipes[name].recv() / steps)
    for process in processes:
        process.join()
    return times


def repeated(
    contenders: dict[str, Contender],
    build: Callable[[], Workload],
    races: int,
    turns: int,
    steps: int,
) -> list[dict[str, list[float]]]:
    """It takes many races, since each process keeps a bias of about 2% for life."""
    results, deadline = [], time.monotonic() + most_seconds
    for done in range(min(races, most_races)):
        if done < LEAST_RACES or time.monotonic() < deadline:
            results.append(race(contenders, build, turns, steps))
    return results


def steady(
    contenders: dict[str, Contender],
    build: Callable[[], Workload],
    races: int,
    turns: int,
    steps: int,
) -> dict[str, list[float]]:
    """Seconds a step in each race, over its middle turns: a mean, so that rare costs count."""
    results = repeated(contenders, build, races, turns + 3, steps)
    return {name: [statistics.mean(times[name][2:-1]) for times in results] for name in contenders}


def interval(values: Sequence[float]) -> str:
    """A 95% interval for the median, by resampling. Fewer than 5 values cannot give one."""
    if len(values) < 5:
        return "too few"
    medians = numpy.median(numpy.random.default_rng(0).choice(values, (2000, len(values))), axis=1)
    return "{:.3f} to {:.3f}".format(*numpy.percentile(medians, (2.5, 97.5)))


def spread(values: Sequence[float], digits: int = 3) -> str:
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratios(times: Sequence[float], base: Sequence[float]) -> list[float]:
    return [own / other for own, other in zip(times, base, strict=True)]


def row(*cells: object, header: bool = False) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("|" + "---|" * len(cells))
