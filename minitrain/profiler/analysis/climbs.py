"""Memory that climbs and is released again and again, as a list of one epoch's losses is.

A climb looks like a leak and can hide one. What lasts shows in the steps that release them.
"""

from dataclasses import replace

from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.series import Series, TensorGrowth
from minitrain.profiler.run.records import Step

RELEASE = 8  # rises in a row that one step gives back; noise seldom does
FIRM_RISES = 3  # with fewer, the rate is that of the last climb alone


class Climbs:
    def __init__(self, first: Step, first_release: int) -> None:
        """`first` stands for the bottom of the first climb."""
        self._first_release, self._before, self.bottom = first_release, first, first
        self._bottoms = Series()
        self._bottoms.add(first)
        self._steps = self._bytes = 0  # of the longest and the highest
        self._blocks_per_step = 0.0  # of the last

    def add(self, top: Step, release: Step) -> None:
        steps, size, blocks = _between(self.bottom, top)
        self._steps, self._bytes = max(self._steps, steps), max(self._bytes, size)
        self._blocks_per_step = blocks / max(1, steps)
        self._before, self.bottom = self.bottom, release
        self._bottoms.add(release)

    def explain(self, now: Step) -> bool:
        """Whether the present climb is like those that were released."""
        steps, size, _ = _between(self.bottom, now)
        return steps <= 2 * self._steps and not notable(size - 2 * self._bytes, now.peak_bytes or 0)

    def growth(self, now: Step, every_step: Series, least_rises: int) -> TensorGrowth | None:
        found = self._bottoms.growth(self.bottom.step, 1)
        if found is not None and found.timing.rises < FIRM_RISES:
            found = self._of_last_climb(found)
        if found is None or self.bottom.step - found.timing.latest >= found.timing.interval:
            return None
        steps, size, blocks = _between(self.bottom, now)
        lacking = self._blocks_per_step * steps - blocks
        if lacking > max(RELEASE, found.blocks_per_step * steps / 2):
            return None  # the part that lasted has stopped, as a cache that is full does
        rate = found.bytes_per_step
        sure = rate is not None and found.timing.rises >= least_rises
        own = every_step.bytes.growth(now.step, least_rises)
        if own and own.since < self.bottom.step and not every_step.batches_explain(own, now.step):
            # The climbs are too small to hide it, unless it all came between two of them.
            sure |= 0 < (rate or 0) * max(1, steps) <= 2 * size
        return replace(found, first_release=self._first_release, tentative=not sure)

    def _of_last_climb(self, found: TensorGrowth) -> TensorGrowth | None:
        steps, size, blocks = _between(self._before, self.bottom)
        since = self._before.step if found.timing.rises == 1 else found.timing.since
        rate = size / steps if found.bytes_per_step and size > 0 else None
        timing = replace(found.timing, since=since, interval=steps)
        return TensorGrowth(timing, rate, max(0, blocks) / steps) if rate or blocks > 0 else None


def _between(first: Step, last: Step) -> tuple[int, int, int]:
    """The steps, bytes and blocks from the end of one to the end of the other."""
    size = (last.end_bytes or 0) - (first.end_bytes or 0)
    return last.step - first.step, size, (last.blocks or 0) - (first.blocks or 0)
