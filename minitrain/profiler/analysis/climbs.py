"""Memory that climbs and is released again and again, as a list of one epoch's losses is.

A climb looks like a leak and can hide one. What lasts shows in the steps that release them.
"""

from dataclasses import replace
from typing import NamedTuple

from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.floor import Growth
from minitrain.profiler.analysis.series import Series, TensorGrowth
from minitrain.profiler.run.records import Step

RELEASE = 8  # rises in a row that one step gives back; noise seldom does
FIRM_RISES = 3  # with fewer, the rate is that of the last climb alone
_ALIKE = 1.25  # times the longest and the highest climb


class _Change(NamedTuple):
    steps: int
    bytes: int
    blocks: int

    def lacks(self, other: "_Change") -> float:
        """How many more blocks it would have gained at the other's pace."""
        return other.blocks * self.steps / max(1, other.steps) - self.blocks


def _between(first: Step, last: Step) -> _Change:
    size = (last.end_bytes or 0) - (first.end_bytes or 0)
    return _Change(last.step - first.step, size, (last.blocks or 0) - (first.blocks or 0))


class Climbs:
    def __init__(self, first: Step, top: Step, release: Step) -> None:
        self._first_release, self.bottom = release.step, first
        self._longest = self._highest = 0
        self._last = _Change(0, 0, 0)
        self._bottoms = Series()
        # The first step is some way up its climb already.
        size = min(first.end_bytes or 0, release.end_bytes or 0)
        blocks = min(first.blocks or 0, release.blocks or 0)
        self._bottoms.add(Step(first.step, first.mode, {}, end_bytes=size, blocks=blocks))
        self.add(top, release)

    def add(self, top: Step, release: Step) -> None:
        self._before_last, self._last = self._last, _between(self.bottom, top)
        self._lasted, self.bottom = _between(self.bottom, release), release
        self._longest = max(self._longest, self._last.steps)
        self._highest = max(self._highest, self._last.bytes)
        self._bottoms.add(release)

    def explain(self, now: Step, noise: int) -> bool:
        """Whether the present climb is like those that were released, give or take the `noise`."""
        steps, size, _ = _between(self.bottom, now)
        higher = notable(size - _ALIKE * self._highest - 2 * noise, now.peak_bytes or 0)
        return steps <= _ALIKE * self._longest + RELEASE and not higher

    def growth(
        self, now: Step, own: Growth | None, noise: int, least_rises: int
    ) -> TensorGrowth | None:
        """`own` is the growth of the bytes over all steps."""
        found = self._bottoms.growth(self.bottom.step, 1)
        if found is not None and found.timing.rises < FIRM_RISES:
            found = self._of_last_climb(found, noise)
        blocks = found.blocks_per_step if found else 0
        if self._has_stopped(_between(self.bottom, now), blocks):
            return None
        if own and own.since < self.bottom.step and self._release_was_slight(noise):
            return TensorGrowth(own, own.per_step, blocks)
        if found is None or self.bottom.step - found.timing.latest >= found.timing.interval:
            return None
        sure = found.bytes_per_step is not None and found.timing.rises >= least_rises
        return replace(found, first_release=self._first_release, tentative=not sure)

    def _release_was_slight(self, noise: int) -> bool:
        """In bytes, so that it hid no growth, and brought none."""
        steps, size, _ = self._last
        own_step = size / max(1, steps)
        return abs(self._lasted.bytes - size) <= size / 16 + own_step + 2 * noise

    def _has_stopped(self, present: _Change, blocks_per_step: float) -> bool:
        """Whether this climb or the last lacks the part that lasted, as once a cache is full."""
        if present.lacks(self._last) > max(RELEASE, blocks_per_step * present.steps / 2):
            return True
        return self._last.lacks(self._before_last) > max(RELEASE, self._lasted.blocks)

    def _of_last_climb(self, found: TensorGrowth, noise: int) -> TensorGrowth | None:
        steps, size, blocks = self._lasted
        since = self.bottom.step - steps if found.timing.rises == 1 else found.timing.since
        rate = size / steps if found.bytes_per_step and size > 2 * noise else None
        timing = replace(found.timing, since=since, interval=steps)
        return TensorGrowth(timing, rate, max(0, blocks) / steps) if rate or blocks > 0 else None
