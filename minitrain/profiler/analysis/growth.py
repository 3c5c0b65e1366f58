"""Tell lasting growth of tensors from noise, a warm-up, or a cache that fills and stops."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minitrain.profiler.analysis.finding import NOTABLE_BYTES
from minitrain.profiler.run.records import Step

_REMEMBERED = 2048  # rises


@dataclass(frozen=True, slots=True)
class Growth:
    since: int  # the step before the first rise
    latest: int  # the step of the latest rise
    rises: int
    interval: int  # steps between rises
    per_step: float


class _Level(NamedTuple):
    step: int
    value: int
    earlier_high: int


class Floor:
    """The levels that a series has reached and never gone below again."""

    def __init__(self) -> None:
        self._levels: list[_Level] = []
        self._high = 0
        self.last_fall, self.deepest_fall = -1, 0

    def add(self, step: int, value: int) -> None:
        levels, level = self._levels, None
        while levels and levels[-1].value > value:
            level, self.last_fall = levels.pop(), step
        if not levels or levels[-1].value < value:
            levels.append(level._replace(value=value) if level else _Level(step, value, self._high))
            if len(levels) > 2 * _REMEMBERED:
                del levels[1:_REMEMBERED]
        self._high = max(self._high, value)
        self.deepest_fall = max(self.deepest_fall, self._high - value)

    @property
    def last_rise(self) -> int:
        return self._levels[-1].step

    def swings_explain(self, growth: Growth) -> bool:
        grown = growth.per_step * (growth.latest - growth.since)
        return self.last_fall > growth.since and grown < 2 * self.deepest_fall

    def growth(self, now: int, least_rises: int) -> Growth | None:
        """The run of regular rises that reaches the present, if there is one."""
        levels = self._levels[-_REMEMBERED:]
        if len(levels) <= least_rises:
            return None
        gaps = [after.step - before.step for before, after in itertools.pairwise(levels)]
        recent = gaps[-16:]
        interval = statistics.median_low(recent)
        if now - levels[-1].step > min(max(recent), 4 * interval):
            return None  # it has stopped
        longest = max(4 * interval, 8)
        rises = sum(1 for _ in itertools.takewhile(lambda gap: gap <= longest, reversed(gaps)))
        rises = min(rises + 1, len(gaps))  # the first rise may follow any quiet
        base, first, last = levels[-rises - 1], levels[-rises], levels[-1]
        if rises < least_rises or last.value <= first.earlier_high:
            return None  # it has been this high before, and was given back
        middle = levels[-(rises + 1) // 2]
        early = (middle.value - first.value) / max(1, middle.step - first.step)
        late = (last.value - middle.value) / max(1, last.step - middle.step)
        if late < early / 2:
            return None  # it is levelling off
        rate = (last.value - first.value) / (last.step - first.step)
        since = max(base.step, first.step - interval)
        if len(self._levels) > _REMEMBERED and rises == len(gaps):
            since = max(
                self._levels[0].step, int(since - (base.value - self._levels[0].value) / rate)
            )
        return Growth(since, last.step, rises, interval, rate)


@dataclass(frozen=True, slots=True)
class TensorGrowth:
    timing: Growth
    bytes_per_step: float | None  # None while batches of varying size hide it
    blocks_per_step: float
    in_jumps: bool = False  # `timing` is that of the notable rises, with small ones between them
    same_blocks: bool = False  # their number has long been level, so no collection is filling


class TensorTrend:
    """What is live at the end of each step. Fed one step at a time, in constant memory."""

    def __init__(self) -> None:
        self._bytes, self._blocks, self._batches = Floor(), Floor(), Floor()
        self._jumps = Floor()  # of the bytes, at the steps that change them notably
        self._now, self._latest = 0, (0, 0, -1)
        self.flat = True  # there was no growth at the latest look, and nothing has changed since
        # If a loop accumulates across steps, gradients come and go, and can hide a leak.
        self._updates: TensorTrend | None = None  # of only the steps in which the optimizer ran

    def add(self, step: Step) -> None:
        if "optimizer" not in step.phases:
            if self._updates is None and "backward" in step.phases:
                self._updates = TensorTrend()
        elif self._updates is not None:
            self._updates.add(step)
        if step.end_bytes is not None and step.blocks is not None:
            self._now, values = step.step, (step.end_bytes, step.blocks, step.batch_bytes or 0)
            if values != self._latest:  # most steps change nothing
                notable = max(NOTABLE_BYTES, 4 * self._bytes.deepest_fall)  # above the noise
                if abs(values[0] - self._latest[0]) >= notable or self._latest[2] < 0:
                    self._jumps.add(step.step, values[0])
                self._latest, self.flat = values, False
                self._bytes.add(step.step, values[0])
                self._blocks.add(step.step, values[1])
                self._batches.add(step.step, values[2])

    def growth(self, least_rises: int = 4) -> TensorGrowth | None:
        found = self._growth(least_rises)
        own = self._updates.growth(least_rises) if self._updates else None
        if own is None or self._now - own.timing.latest > own.timing.interval:
            return found
        self.flat = False
        # Its rate is free of gradients, but updates may have begun long after the growth did.
        older = found and found.timing.since < own.timing.since - own.timing.interval
        return found if older else own

    def _growth(self, least_rises: int) -> TensorGrowth | None:
        size = self._bytes.growth(self._now, least_rises)
        blocks = self._blocks.growth(self._now, least_rises)
        self.flat = size is None and blocks is None
        if size is None or self._batches_explain(size):
            # The tensors of an episode come and go, and get more as an agent learns.
            swings = size is None or self._bytes.swings_explain(size)
            if blocks is None or (swings and self._blocks.swings_explain(blocks)):
                return None
            return TensorGrowth(blocks, None, blocks.per_step)
        timing = blocks or size  # the same blocks may also get larger, as by `torch.cat`
        blocks_per_step = blocks.per_step if blocks else 0
        jumps = self._jumps.growth(self._now, least_rises)
        if jumps and jumps.interval > timing.interval:
            return TensorGrowth(jumps, jumps.per_step, blocks_per_step, in_jumps=True)
        # Varying batches make a few more rises after a collection is full.
        filled = self._blocks.last_rise
        level = size.latest - filled > max(16 * size.interval, filled - size.since)
        return TensorGrowth(timing, size.per_step, blocks_per_step, same_blocks=level)

    def _batches_explain(self, size: Growth) -> bool:
        """Whether batches that grow or vary could have made these rises."""
        if self._bytes.last_fall <= size.since:
            return self._batches.growth(self._now, 2) is not None
        grown = size.per_step * (size.latest - size.since)
        clear = size.rises >= 16 and grown > 8 * self._bytes.deepest_fall
        return not clear or self._batches.growth(self._now, 8) is not None


def tensor_growth(steps: Sequence[Step]) -> TensorGrowth | None:
    trend = TensorTrend()
    for step in steps:
        trend.add(step)
    return trend.growth()
