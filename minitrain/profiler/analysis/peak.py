"""What a trace's memory is made of, at its peak or at any other moment."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from minitrain.profiler.run.records import CATEGORIES, Block, Trace, bytes_by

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
