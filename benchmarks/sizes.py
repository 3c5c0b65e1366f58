"""Size the workloads for steps of about 10, 80 and 350 ms, on one CPU thread or on an H100."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator

from benchmarks.race import plain, race
from benchmarks.workloads import Build, Workload, gpt2, resnet

SMALL, MEDIUM, LARGE = "small GPT-2", "ResNet", "large GPT-2"
SHORTER = "small GPT-2, batch 1"  # costs are nearly fixed, so this shows what a shorter step pays
# The longest that a plain step may take, in seconds.
ON_CPU = {
    SHORTER: (gpt2(2, 64, 4, 32), None),
    SMALL: (gpt2(2, 64, 4, 32), 0.010),
    MEDIUM: (resnet(32, 64), 0.080),
    LARGE: (gpt2(4, 256, 4, 128), 0.350),
}
# The batch size. With the CPU's models, a GPU's step is little more than launching its kernels.
ON_GPU = {
    SHORTER: (gpt2(2, 64, 4, 32), 1),
    SMALL: (gpt2(4, 64, 4, 32), 5),
    MEDIUM: (resnet(192, 224), 104),
    LARGE: (gpt2(2, 4096, 32, 1024), 6),
}
chosen = set(ON_CPU)  # set by --workload


def _largest_batch(build: Build, seconds: float) -> int:
    """The targets are shares of a step of a given time, and CPUs differ in speed by half."""

    def too_long(batch: int) -> bool:
        steps = 10 if seconds < 0.05 else 1
        times = race({"plain": plain}, functools.partial(build, "cpu", batch), 7, steps)
        return statistics.median(times["plain"][2:]) > seconds

    return next(filter(too_long, itertools.count(2))) - 1


def on(device: str, *names: str) -> Iterator[tuple[str, str, Callable[[], Workload]]]:
    """The name, the row's label and a builder of each chosen workload, out of `names` or all."""
    for name in filter(chosen.__contains__, names or ON_CPU):
        if device == "cpu":
            build, seconds = ON_CPU[name]
            batch = 1 if seconds is None else _largest_batch(build, seconds)
        else:
            build, batch = ON_GPU[name]
        label = name if name == SHORTER else f"{name}, batch {batch}"
        yield name, label, functools.partial(build, device, batch)
