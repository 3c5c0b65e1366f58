"""What a trace's memory is made of, at its peak or at any other moment."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.stretches import steps_since_resume
from minitrain.profiler.run.records import CATEGORIES, Block, Rank, Trace, bytes_by

ROOT = "(model)"
NO_MODULE = "(no module)"


def module_label(module: str | None) -> str:
    return NO_MODULE if module is None else module or ROOT


def curve(blocks: Iterable[Block], moments: int) -> list[int]:
    """The live bytes at each of the first `moments` moments."""
    changes = [0] * moments
    for block in blocks:
        changes[block.start] += block.bytes
        if block.end is not None:
            changes[block.end] -= block.bytes
    return list(itertools.accumulate(changes))


def phase_at(trace: Trace, moment: int) -> str:
    return trace.phases[bisect_right(trace.phases, moment, key=itemgetter(0)) - 1][1]


def total_by(blocks: Iterable[Block], key: Callable[[Block], Any]) -> dict[Any, int]:
    """Largest first."""
    return dict(bytes_by(blocks, key).most_common())


@dataclass(frozen=True, slots=True)
class Peak:
    trace: Trace
    curve: list[int]
    moment: int
    bytes: int
    phase: str
    blocks: list[Block]  # live then, largest first

    @property
    def categories(self) -> dict[str, int]:
        return dict.fromkeys(CATEGORIES, 0) | total_by(self.blocks, lambda block: block.category)

    @property
    def modules(self) -> dict[str, int]:
        return total_by(self.blocks, lambda block: module_label(block.module))

    @property
    def recomputed_bytes(self) -> int:
        """Over the whole step."""
        return sum(block.bytes for block in self.trace.blocks if block.recomputed)


def find_peak(trace: Trace) -> Peak:
    moments = max((block.end or block.start for block in trace.blocks), default=0) + 1
    live = curve(trace.blocks, moments)
    moment = live.index(max(live))
    return Peak(trace, live, moment, live[moment], phase_at(trace, moment), trace.live_at(moment))


def highest_peak(peaks: list[Peak]) -> Peak | None:
    """Of several that are as high, the last."""
    return max(reversed(peaks), key=lambda peak: peak.bytes, default=None)


def run_peak(rank: Rank) -> int | None:
    peaks = [step.peak_bytes for step in rank.steps if step.peak_bytes is not None]
    ends = [*rank.earlier_ends, rank.end_phases]
    peaks += [sizes[0] for phases in ends for sizes in phases.values() if sizes]
    return max(peaks, default=None)


def lower_since_resume(rank: Rank) -> int | None:
    """The peak since the run last resumed, if the earlier one is far higher or over the limit."""
    if not rank.start.resumed_at:
        return None
    steps = steps_since_resume(rank)
    if rank.status != "out_of_memory" and all(step.mode != "train" for step in steps):
        return None
    whole, since = run_peak(rank) or 0, run_peak(replace(rank, steps=steps, earlier_ends=[])) or 0
    over = since < whole and whole > (rank.start.limit_bytes or whole)
    return since if since and (over or notable(whole - since, whole)) else None
