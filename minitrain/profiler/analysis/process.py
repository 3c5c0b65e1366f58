"""Tell lasting growth of the process from a heap that settles or swings."""

import itertools
import statistics
from collections.abc import Sequence

from minitrain.profiler.analysis.finding import Finding, at
from minitrain.profiler.run.records import Step
from minitrain.sizes import format_size

_WINDOWS = 5
_LEAST_PROCESS_GROWTH = 16 * 2**20


def process_growth(steps: Sequence[Step], tensors_inside: bool) -> tuple[int, float] | None:
    """The first step and the bytes a step by which the process grows, apart from its tensors."""
    known = [s for s in steps if s.process_bytes is not None]
    known = known[len(known) // 4 :]  # early growth is the heap settling, and traces
    width = len(known) // _WINDOWS
    if width < 2:
        return None
    known = known[-width * _WINDOWS :]
    sizes = [(s.process_bytes or 0) - tensors_inside * (s.end_bytes or 0) for s in known]
    floors = [min(sizes[start : start + width]) for start in range(0, len(sizes), width)]
    rises = [after - before for before, after in itertools.pairwise(floors)]
    typical = statistics.median(rises)
    # The heap's slack swings with the tensors that pass through it.
    swing = tensors_inside * max((s.peak_bytes or 0) - (s.end_bytes or 0) for s in known)
    if min(rises) < typical / 3 or typical * _WINDOWS < max(_LEAST_PROCESS_GROWTH, swing / 2):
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
    return known[0].step, typical / width


def process_finding(since: int, rate: float, counted: bool, total: str | None) -> Finding:
    tensors = ", and it is not tensors"
    if not counted:
        tensors = ". This run could not count tensors, so look first for ones that are kept"
    return Finding(
        "process_growth",
        round(rate),
        total,
        f"Process growth: {format_size(rate)} a step since step {since} or before"
        f"{tensors}. {sum_advice(total)} "
        f"{'If it still grows,' if total else 'Otherwise'} look for NumPy arrays or Python objects "
        "that are kept each step, in hooks and the data set; tracemalloc or memray will name the "
        "line.",
    )


def sum_advice(source: str | None) -> str:
    if source is None:
        return "A running `total += loss` keeps each step's graph: add loss.item() in its place."
    return (
        f"Unless it is soon reset, the running sum{at(source)} keeps each step's autograd graph: "
        "add the value's .item() or .detach() in its place."
    )
