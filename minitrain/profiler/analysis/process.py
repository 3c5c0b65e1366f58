"""Tell lasting growth of the process from a heap that settles or swings."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minitrain.profiler.analysis.finding import Finding, at, notable, step_name
from minitrain.profiler.run.records import Step
from minitrain.sizes import format_size

_WINDOWS = 5
_LEAST_PROCESS_GROWTH = 16 * 2**20
_IN_WORKERS = (
    "mostly in its children, such as the loader's workers. Look for a cache in the data set. A "
    "forked worker also copies each Python object that it reads, so keep a large index in NumPy "
    "arrays or tensors."
)


class ProcessGrowth(NamedTuple):
    first: Step
    rate: float  # bytes a step
    in_workers: bool


def growth_before_death(steps: Sequence[Step], tensors_inside: bool) -> ProcessGrowth | None:
    """It may have begun late. Over fewer steps, it must be a notable part of the process."""
    count = len(steps)
    while count >= 2 * _WINDOWS:
        found = process_growth(steps, tensors_inside, count)
        if found and notable(found.rate * count, steps[-1].process_bytes or 0):
            return found
        count //= 2
    return None


def process_growth(
    steps: Sequence[Step], tensors_inside: bool, last: int | None = None
) -> ProcessGrowth | None:
    """Apart from its tensors, and from mapped files, whose pages the system can take back."""
    known = [s for s in steps if s.process_bytes is not None]
    # Early growth is the heap settling, and traces.
    known = known[-last:] if last else known[len(known) // 4 :]
    width = len(known) // _WINDOWS
    if width < 2:
        return None
    known = known[-width * _WINDOWS :]
    sizes = [
        (s.process_bytes or 0) - (s.mapped_bytes or 0) - tensors_inside * (s.end_bytes or 0)
        for s in known
    ]
    floors = [min(sizes[start : start + width]) for start in range(0, len(sizes), width)]
    rises = [after - before for before, after in itertools.pairwise(floors)]
    typical = statistics.median(rises)
    # The heap's slack swings with the tensors that pass through it.
    swing = tensors_inside * max((s.peak_bytes or 0) - (s.end_bytes or 0) for s in known)
    if min(rises) < typical / 3 or typical * _WINDOWS < max(_LEAST_PROCESS_GROWTH, swing / 2):
        return None
    # A mapped page that is written to only moves from the one share to the other.
    first_mapped, last_mapped = _floors(known, width, lambda step: step.mapped_bytes)
    if 2 * (first_mapped - last_mapped) > floors[-1] - floors[0]:
        return None
    # Kernels cache a plan for each new shape, so growth must also show at shapes seen before.
    first = {str(step.batch_shape): step.step for step in reversed(steps)}
    pairs = zip(known[1:], itertools.pairwise(sizes), strict=True)
    repeats = [b - a for step, (a, b) in pairs if first[str(step.batch_shape)] < step.step]
    if new := len(known) - 1 - len(repeats):
        # A median misses growth at an interval. A mean is safe only if new shapes are rare.
        mean = statistics.mean(repeats) if 10 * new < len(repeats) else 0
        if len(repeats) < _WINDOWS or max(mean, statistics.median(repeats)) < typical / width / 3:
            return None
    first_workers, last_workers = _floors(known, width, lambda step: step.worker_bytes)
    in_workers = 2 * (last_workers - first_workers) > floors[-1] - floors[0]
    return ProcessGrowth(known[0], typical / width, in_workers)


def _floors(steps: list[Step], width: int, size: Callable[[Step], int | None]) -> list[int]:
    """In the first window and the last."""
    return [min(size(step) or 0 for step in own) for own in (steps[:width], steps[-width:])]


def process_finding(growth: ProcessGrowth, total: str | None, device: str) -> Finding:
    first, rate, in_workers = growth
    message = f"Process growth: {format_size(rate)} a step since "
    message += f"{step_name(first.step, first.mode)} or before"
    if in_workers:
        return Finding("process_growth", round(rate), None, f"{message}, {_IN_WORKERS}")
    if first.end_bytes is None:
        message += ". This run could not count tensors, so look first for ones that are kept. "
    elif device == "cpu":
        message += ", and it is not tensors. "
    else:
        message += f". Only tensors on {device} are counted, so look first for .cpu() copies. "
    if first.mode == "train":
        message += f"{sum_advice(total)} {'If it still grows,' if total else 'Otherwise'} look"
    else:
        message += "Look"
    message += (
        " for NumPy arrays or Python objects that are kept each step, in hooks and the data set; "
        "tracemalloc or memray will name the line."
    )
    return Finding("process_growth", round(rate), total, message)


def process_buildup(evaluation: Sequence[Step], device: str) -> Iterator[Finding]:
    """It may all be given back at the end, so it must be a notable part of the process."""
    growth = process_growth(evaluation, device == "cpu")
    if growth is None or growth.in_workers:  # each evaluation's new workers take their memory
        return
    last = evaluation[-1]
    size = round(growth.rate * (last.step - growth.first.step))
    if notable(size, last.process_bytes or 0):
        evidence = process_finding(growth, None, device).message
        message = f"Build-up: {format_size(size)} or more in the last evaluation. {evidence}"
        yield Finding("buildup", size, None, message)


def sum_advice(source: str | None) -> str:
    if source is None:
        return "A running `total += loss` keeps each step's graph: add loss.item() in its place."
    return (
        f"Unless it is soon reset, the running sum{at(source)} keeps each step's autograd graph: "
        "add the value's .item() or .detach() in its place."
    )
