"""The rises of one number that it has never given back."""

import itertools
import statistics
from dataclasses import dataclass
from typing import NamedTuple

_REMEMBERED = 2048  # rises


@dataclass(frozen=True, slots=True)
class Growth:
    since: int  # the step before the first rise
    latest: int  # the step of the latest rise
    rises: int
    interval: int  # steps between rises
    per_step: float
    usual: int  # of the latest rises

    @property
    def total(self) -> float:
        return self.per_step * (self.latest - self.since)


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

    def add(self, step: int, value: int) -> int:
        """Returns how many of the rises since the last fall this gives back."""
        levels, level, undone, fell = self._levels, None, 0, self.last_fall
        while levels and levels[-1].value > value:
            level, self.last_fall = levels.pop(), step
            undone += level.step > fell
        if not levels or levels[-1].value < value:
            levels.append(level._replace(value=value) if level else _Level(step, value, self._high))
            if len(levels) > 2 * _REMEMBERED:
                del levels[1:_REMEMBERED]
        self._high = max(self._high, value)
        self.deepest_fall = max(self.deepest_fall, self._high - value)
        return undone

    @property
    def last_rise(self) -> int:
        return self._levels[-1].step

    def swings_explain(self, growth: Growth) -> bool:
        return self.last_fall > growth.since and growth.total < 2 * self.deepest_fall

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
        start = first if rises > 1 else base
        rate = (last.value - start.value) / (last.step - start.step)
        since = max(base.step, first.step - interval)
        if len(self._levels) > _REMEMBERED and rises == len(gaps):
            since = max(
                self._levels[0].step, int(since - (base.value - self._levels[0].value) / rate)
            )
        usual = statistics.median_low(b.value - a.value for a, b in itertools.pairwise(levels[-9:]))
        return Growth(since, last.step, rises, interval, rate, usual)
