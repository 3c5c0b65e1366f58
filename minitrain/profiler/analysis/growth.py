"""Find lasting growth of tensors, by comparing the steps that are alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from minitrain.profiler.analysis.climbs import RELEASE, Climbs
from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.floor import Growth
from minitrain.profiler.analysis.jumps import Jumps, JumpsAmidCreep
from minitrain.profiler.analysis.series import Series, TensorGrowth
from minitrain.profiler.run.records import Step

_LEAST_RISES = 4


class TensorTrend:
    """What is live at the end of each step. Fed one step at a time, in constant memory."""

    def __init__(self) -> None:
        self._series = Series()
        self._first: Step | None = None
        self._before = self._latest = Step(0, "", {})
        self._jumps, self._amid_creep = Jumps(0, 0), JumpsAmidCreep()
        self._climbs: Climbs | None = None
        self._quiet_since: Step | None = None  # a release after which a look found nothing
        self._noise = 0  # the most bytes that a step gave back, apart from releases
        # If a loop accumulates across steps, gradients come and go, and can hide a leak.
        self._updates: TensorTrend | None = None  # of only the steps in which the optimizer ran

    def add(self, step: Step) -> None:
        if "optimizer" not in step.phases:
            if self._updates is None and "backward" in step.phases:
                self._updates = TensorTrend()
        elif self._updates is not None:
            self._updates.add(step)
        if (size := step.end_bytes) is None or step.blocks is None:
            return
        before = self._before = self._latest
        self._latest = step
        same = size == before.end_bytes and step.blocks == before.blocks
        if same and step.batch_bytes == before.batch_bytes:  # as most steps are
            return
        noise = self._series.bytes.deepest_fall
        if self._first is None:
            self._first, self._jumps = step, Jumps(step.step, size)
        elif self._jumps.add(step.step, size, size - (before.end_bytes or 0), noise):
            self._quiet_since = None
        if self._amid_creep.add(before, step, noise):
            self._quiet_since = None
        if self._series.add(step) < RELEASE:
            self._noise = max(self._noise, (before.end_bytes or 0) - size)
        elif step.collected_bytes:
            pass  # the collector leaves some garbage for its rarer full runs
        elif self._climbs is None:
            self._climbs = Climbs(self._first, before, step)
        else:
            self._climbs.add(before, step)

    @property
    def flat(self) -> bool:
        """Whether there was no growth at the latest look, and nothing that matters has changed."""
        if self._climbs is not None and self._climbs.bottom is self._quiet_since:
            return self._climbs.explain(self._latest, self._noise)
        return self._series.flat and (self._updates is None or self._updates.flat)

    @property
    def released(self) -> bool:
        """Whether the latest step released a climb."""
        return self._climbs is not None and self._climbs.bottom is self._latest

    @property
    def shrank(self) -> bool:
        """Whether the latest batch was smaller than the one before it."""
        return (self._latest.batch_bytes or 0) < (self._before.batch_bytes or 0)

    def growth(self, least_rises: int = _LEAST_RISES) -> TensorGrowth | None:
        plain = self._series.growth(self._latest.step, least_rises)
        found = self._in_jumps_or_updates(plain, least_rises)
        self._quiet_since = None
        if self._climbs is None or not self._climbs.explain(self._latest, self._noise):
            return found
        own = plain.of_bytes if plain else None
        lasting = self._climbs.growth(self._latest, own, self._noise, least_rises)
        if found and found.in_jumps:  # they need not come with the releases
            return replace(found, blocks_per_step=lasting.blocks_per_step if lasting else 0)
        if lasting is None:
            self._quiet_since = self._climbs.bottom
        return lasting

    def step_by_step(self) -> TensorGrowth | None:
        """With no regard to whether such growth was released before."""
        plain = self._series.growth(self._latest.step, _LEAST_RISES)
        return self._in_jumps_or_updates(plain, _LEAST_RISES)

    def _in_jumps_or_updates(
        self, found: TensorGrowth | None, least_rises: int
    ) -> TensorGrowth | None:
        """What all steps show, unless those fewer steps show it better."""
        if jumps := self._growth_of_jumps(found, least_rises):
            blocks = found.blocks_per_step if found else 0
            found = TensorGrowth(jumps, jumps.per_step, blocks, in_jumps=True)
        own = self._updates.growth(least_rises) if self._updates else None
        if own is None or self._latest.step - own.timing.latest > own.timing.interval:
            return found
        # Its rate is free of gradients, but updates may have begun long after the growth did.
        older = found and found.timing.since < own.timing.since - own.timing.interval
        return found if older else own

    def _growth_of_jumps(self, plain: TensorGrowth | None, least_rises: int) -> Growth | None:
        now, climbs = self._latest.step, self._climbs
        if plain and plain.bytes_per_step is not None:
            jumps = self._jumps.growth(now, least_rises)
            if jumps and jumps.interval > plain.timing.interval:
                return jumps
        jumps = self._amid_creep.growth(now, least_rises)
        if jumps and climbs and jumps.since + jumps.interval >= climbs.bottom.step:
            return None if climbs.explain(self._latest, self._noise) else jumps  # it may be one
        return jumps


def tensor_growths(steps: Sequence[Step], died: bool = False) -> Iterator[TensorGrowth]:
    """The likeliest first. Less is asked of a run that `died` of memory."""
    trend = TensorTrend()
    for step in steps:
        trend.add(step)
    found = trend.growth()
    # Few copies of a large model fit.
    if died and (early := trend.growth(3)) and (not found or early.in_jumps > found.in_jumps):
        yield replace(early, tentative=True)
    if found:
        yield found
    if died and (climb := trend.step_by_step()):
        grown = (climb.bytes_per_step or 0) * (climb.timing.latest - climb.timing.since)
        if notable(grown, steps[-1].peak_bytes or 0):
            yield climb
