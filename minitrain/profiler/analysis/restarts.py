"""Growth that the steps since the latest resume or pause are too few to show."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from minitrain.profiler.analysis.finding import Finding, notable
from minitrain.profiler.analysis.run_peak import run_peak
from minitrain.profiler.analysis.stretches import steady_steps, steps_since_resume
from minitrain.profiler.run.records import Rank, Trace
from minitrain.sizes import format_size

_LEAST_STEPS = 8  # since a restart, to show that growth has stopped
_LEAST_RISES = 4


def _starts(rank: Rank) -> list[int]:
    """The train steps at which this process began to record, each with a warm-up."""
    train = (step for step in steps_since_resume(rank) if step.mode == "train")
    stretches = itertools.groupby(train, lambda step: step.warmup)
    return [next(steps).step for warm, steps in stretches if warm]


class _Retained(NamedTuple):
    bytes: int
    beside_data: list[int]  # the sizes of what cannot be data, which may grow by stages


def _retained(trace: Trace) -> _Retained:
    inputs = (block.shape or () for block in trace.blocks if block.category == "inputs")
    widths = [shape[-1:] for shape in inputs if len(shape) > 1]
    old = [block for block in trace.blocks if not block.start and block.category == "retained"]
    floats = (block for block in old if "int" not in (block.dtype or ""))
    rest = [block.bytes for block in floats if (block.shape or [])[-1:] not in widths]
    return _Retained(sum(block.bytes for block in old), rest)


def _retained_at(starts: list[int], rank: Rank) -> dict[int, _Retained]:
    """By the first trace since each. Steps would count weights and state, which grow by stages."""
    kept: dict[int, _Retained] = {}
    for trace in rank.traces:
        stretch = bisect.bisect(starts, trace.step) if trace.mode == "train" else 0
        if stretch and starts[stretch - 1] not in kept:
            kept[starts[stretch - 1]] = _retained(trace)
    return kept


def _gain(first: int, second: int, rank: Rank) -> int:
    """In retained bytes, from one start to the next. 0 if either has no trace."""
    kept = _retained_at([first, second], rank)
    return kept[second].bytes - kept[first].bytes if len(kept) == 2 else 0


def before_restart(rank: Rank, growth: Callable[[Rank], Iterable[Finding]]) -> Iterator[Finding]:
    """The `growth` of the stretch before the latest one, if that is short."""
    starts = _starts(rank)
    paused_at = starts[-1] if len(starts) > 1 else None
    cut = paused_at or rank.start.resumed_at
    if not cut or len(steady_steps(rank, "train")) >= _LEAST_STEPS:
        return
    steps = [step for step in rank.steps if step.mode == "train" and step.step < cut]
    traces = [trace for trace in rank.traces if trace.mode == "train" and trace.step < cut]
    earlier = Rank(rank.rank, replace(rank.start, resumed_at=None), "finished", steps, traces)
    # How that stretch ended is not known, and only that tells a small leak from a hook's list.
    length, peak = len(steady_steps(earlier, "train")), run_peak(earlier) or 0
    stayed = _gain(starts[-2], paused_at, rank) if paused_at else math.inf
    event = "the profiler was paused" if paused_at else "the resume"
    doubt = f" That was before {event} at step {cut}; too few steps have run since to tell."
    for own in growth(earlier):
        half = (own.bytes or 0) * length / 2
        if notable(half, peak) and stayed > half:
            yield replace(own, message=own.message + doubt)


def over_pauses(rank: Rank) -> Iterator[Finding]:
    """What a loop around `fit` keeps."""
    starts = _starts(rank)
    kept = _retained_at(starts, rank) if len(starts) > _LEAST_RISES else {}
    steps, rises = list(kept), 0
    for new, old in itertools.pairwise(own.beside_data for own in reversed(kept.values())):
        if sum(new) <= sum(old) or len(new) <= len(old):  # a larger data set is no more tensors
            break
        rises += 1
    if rises < _LEAST_RISES:
        return
    first, last = steps[-1 - rises], steps[-1]
    grown = kept[last].bytes - kept[first].bytes
    sure = sum(kept[last].beside_data) - sum(kept[first].beside_data)
    if notable(min(grown, sure), run_peak(rank) or 0):
        yield Finding(
            "leak",
            max(1, round(grown / (last - first))),
            None,
            f"Leak: {format_size(grown / rises)} more was retained each time that the profiler "
            f"started again, as it does at each fit, {rises} times since step {first}. To see the "
            "line and the holder, keep it on: put the whole loop inside `with MemProfiler(...)`.",
        )
